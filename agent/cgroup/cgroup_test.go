package cgroup

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestFind(t *testing.T) {
	const hybrid = "5:cpuset:/slurm/job_9\n2:cpu,cpuacct:/a:b\n0::/system.slice\n"
	for controller, want := range map[string]Place{
		"cpuset": {"cpuset", "/slurm/job_9"}, "cpu": {"cpu,cpuacct", "/a:b"}, "": {"", "/system.slice"}, "devices": {},
	} {
		if got := Find(hybrid, controller); got != want {
			t.Errorf("%q: got %+v, want %+v", controller, got, want)
		}
	}
}

func TestTreeAndList(t *testing.T) {
	job := t.TempDir()
	for dir, procs := range map[string]string{".": "7\n", "step_0": "", "step_0/task_0": "8\n9\n"} {
		if err := os.MkdirAll(filepath.Join(job, dir), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(filepath.Join(job, dir, Procs), []byte(procs), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	var got []int
	for _, dir := range Tree(job) {
		got = append(got, List(dir, Procs)...)
	}
	if !slices.Equal(got, []int{7, 8, 9}) {
		t.Errorf("the job has %v", got)
	}
	if got := Tree(filepath.Join(job, "gone")); got != nil {
		t.Errorf("a cgroup that has gone has %v", got)
	}
}
