package loans

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestLocate(t *testing.T) {
	const step = "/slurm/uid_7/job_9/step_batch"
	const usual = "6:freezer:" + step + "\n3:cpuset:" + step + "\n"
	for cgroups, want := range map[string]string{
		usual + "1:cpu:/\n2:cpuacct:" + step:                 "/root/cpuset/slurm/uid_7/job_9",
		usual + "1:cpu,cpuacct:/system.slice/slurmd.service": "/root/cpuset/slurm/uid_7/job_9",
		usual + "1:cpu,cpuacct:" + step + "/task_0":          "jobacct_gather/linux",
		usual + "1:cpu,memory:" + step:                       "cpu controller mounted by itself",
		"6:freezer:" + step + "\n3:cpuset:/\n1:cpu:/":        "ConstrainCores=yes",
		"6:freezer:/\n3:cpuset:" + step + "\n1:cpu:/":        "proctrack/cgroup",
	} {
		got, err := Locate("/root", cgroups)
		if got != want && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%q: got %q and %v, want %q", cgroups, got, err, want)
		}
	}
}

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

func TestV2IsRefusedWithTheReason(t *testing.T) {
	root := t.TempDir()
	write(t, filepath.Join(root, "cgroup.controllers"), "cpuset cpu")
	if err := Check(root); err == nil || !strings.Contains(err.Error(), "cgroup v2") {
		t.Errorf("the error is %v", err)
	}
}

func TestSurveySeesOtherUsersAndReservedCores(t *testing.T) {
	tree := t.TempDir()
	want := map[string]string{"uid_1/job_1": "0-1", "uid_2/job_2": "2", "system": "7"}
	for dir, cpus := range want {
		write(t, filepath.Join(tree, dir, cpusFile), cpus+"\n")
	}
	job := filepath.Join(tree, "uid_1/job_1")
	before := Survey(job)
	for dir, cpus := range want {
		if got := before[filepath.Join(tree, dir)].CPUs.String(); got != cpus {
			t.Errorf("%s holds %q, not %s", dir, got, cpus)
		}
	}
	write(t, filepath.Join(job, "step_0", cpusFile), "0")
	if Survey(job)[job].Equal(before[job]) {
		t.Error("a new step went unseen")
	}
}
