// Package e2e runs jobs on a real, private Slurm with emulated GPUs, through the programs in bin/.
package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

// patience bounds every wait. Nothing should come near it, even on a loaded machine.
const patience = 3 * time.Minute

// thorough is set by make test-thorough, which has the time for every test at its full size.
var thorough = os.Getenv("COTENANT_THOROUGH") != ""

func onlyIfThorough(t *testing.T) {
	if !thorough {
		t.Skip("this is slow: run make test-thorough")
	}
}

func size(quick, full int) int {
	if thorough {
		return full
	}
	return quick
}

// Two accounts that every Debian system has.
const (
	alice = 13 // proxy: Slurm 26.05 knows no user called nobody
	bob   = 1  // daemon
)

// rig is a sandbox and a folder, writable by all, in which its commands and jobs run.
type rig struct {
	*cluster.Cluster
	t    *testing.T
	work string
	uid  int // who runs commands; -1 for the test's own user
}

// start runs the test in parallel on a cluster of its own: one node of 16 cores and two GPUs, unless changed.
func start(t *testing.T, changes ...func(*cluster.Options)) *rig {
	t.Helper()
	t.Parallel()
	return startAlone(t, changes...)
}

// startAlone is for a test that no other may run beside.
func startAlone(t *testing.T, changes ...func(*cluster.Options)) *rig {
	t.Helper()
	options := cluster.Defaults()
	options.CPUs, options.Products = 16, filepath.Dir(emutest.Product(t, "cotenantd"))
	options.Site = os.Getenv("COTENANT_TEST_SITE") != ""
	for _, change := range changes {
		change(&options)
	}
	c, err := cluster.New(options)
	must(t, err)
	r := &rig{Cluster: c, t: t, work: c.Path("work"), uid: -1}
	t.Cleanup(func() {
		if t.Failed() {
			r.dumpLogs()
		}
		must(t, c.Stop())
	})
	must(t, c.Start(t.Context()))
	must(t, os.Mkdir(r.work, 0o777))
	must(t, os.Chmod(r.work, 0o777))
	t.Cleanup(r.wantNoDrain)
	return r
}

func set(settings ...string) func(*cluster.Options) {
	return func(o *cluster.Options) { o.Set = append(o.Set, settings...) }
}

func slurmConf(lines ...string) func(*cluster.Options) {
	return func(o *cluster.Options) { o.SlurmConf = append(o.SlurmConf, lines...) }
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (r *rig) dumpLogs() {
	logs, _ := filepath.Glob(r.Log("cotenantd-*"))
	outputs, _ := filepath.Glob(filepath.Join(r.work, "*.out"))
	for _, path := range append(logs, outputs[:min(len(outputs), 12)]...) {
		text, _ := os.ReadFile(path)
		r.t.Logf("%s:\n%s", filepath.Base(path), text[max(len(text)-4000, 0):])
	}
	queue, _ := r.try("squeue -t all -o '%i %T %r %b %k' | head -n 40")
	r.t.Log(queue)
	if r.Accounting {
		records, _ := r.try("sacct -aDXP -o JobID,JobIDRaw,UID,State,Submit,Start,End,NodeList,AllocTRES,AdminComment | cut -c 1-300; cotenant jobs -D")
		r.t.Log(records)
	}
}

func (r *rig) wantNoDrain() {
	if r.PID("slurmctld") == 0 {
		return
	}
	if drained, _ := r.try("sinfo --noheader --states=drain,down --format='%N %E'"); drained != "" {
		r.t.Errorf("a node went out of service: %s", drained)
	}
}

// in is the same rig for a subtest.
func (r *rig) in(t *testing.T) *rig {
	sub := *r
	sub.t = t
	return &sub
}

// as is the same rig for another user. It skips the test unless run by root.
func (r *rig) as(uid int) *rig {
	if os.Geteuid() != 0 {
		r.t.Skip("running jobs as other users needs root")
	}
	other := *r
	other.uid = uid
	return &other
}

func (r *rig) needCgroups() {
	if r.Cgroups == "" {
		r.t.Skip("this needs Slurm's cgroups, and so root")
	}
}

func (r *rig) command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := r.Command(ctx, name, args...)
	cmd.Dir, cmd.WaitDelay = r.work, time.Second
	if r.uid >= 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(r.uid), Gid: uint32(r.uid)}}
	}
	return cmd
}

// try runs a shell script, and returns its output and errors together.
func (r *rig) try(format string, args ...any) (string, error) {
	if len(args) > 0 {
		format = fmt.Sprintf(format, args...)
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	output, err := r.command(ctx, "bash", "-c", format).CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

// sh runs a script that must succeed.
func (r *rig) sh(format string, args ...any) string {
	r.t.Helper()
	output, err := r.try(format, args...)
	if err != nil {
		r.t.Fatalf("%s %v: %v\n%s", format, args, err, output)
	}
	return output
}

// refused runs a script that must fail, saying each of the phrases.
func (r *rig) refused(script string, phrases ...string) {
	r.t.Helper()
	output, err := r.try("%s", script)
	if err == nil {
		r.t.Errorf("%s succeeded:\n%s", script, output)
	}
	r.want(output, phrases...)
}

func (r *rig) want(text string, phrases ...string) {
	r.t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			r.t.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
}

func (r *rig) wantNot(text string, phrases ...string) {
	r.t.Helper()
	for _, phrase := range phrases {
		if strings.Contains(text, phrase) {
			r.t.Errorf("%q should not be in:\n%s", phrase, text)
		}
	}
}

// submit queues a batch script. Its output goes to JOBID.out, and is kept across restarts.
func (r *rig) submit(options, script string) string {
	r.t.Helper()
	args := append(strings.Fields(options), "--parsable", "--output=%j.out", "--open-mode=append", "--wrap="+script)
	output, err := r.command(r.t.Context(), "sbatch", args...).CombinedOutput()
	if err != nil {
		r.t.Fatalf("sbatch %s: %v\n%s", options, err, output)
	}
	lines := strings.Split(strings.TrimSpace(string(output)), "\n")
	return lines[len(lines)-1]
}

func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	pause := 20 * time.Millisecond
	for deadline := time.Now().Add(patience); !done(); pause = min(2*pause, 300*time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(pause)
	}
}

func (r *rig) read(name string) string {
	text, _ := os.ReadFile(filepath.Join(r.work, name))
	return string(text)
}

func (r *rig) touch(name string) {
	must(r.t, os.WriteFile(filepath.Join(r.work, name), nil, 0o644))
}

func (r *rig) awaitFiles(names ...string) {
	r.t.Helper()
	for _, name := range names {
		r.await("the file "+name, func() bool { _, err := os.Stat(filepath.Join(r.work, name)); return err == nil })
	}
}

// field is one of squeue's, such as State or RestartCnt.
func (r *rig) field(job, name string) string {
	r.t.Helper()
	lines, _ := r.command(r.t.Context(), "squeue", "--noheader", "--states=all", "--jobs="+job, "--Format=JobID:|,"+name+":").Output()
	for line := range strings.Lines(string(lines)) {
		if value, ok := strings.CutPrefix(line, job+"|"); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// finish waits until a job has ended in this state, epilog included, and returns its output.
func (r *rig) finish(job, state string) string {
	r.t.Helper()
	var now string
	r.await("the end of job "+job, func() bool {
		now = r.field(job, "State")
		return now != "" && !strings.Contains("PENDING CONFIGURING RUNNING SUSPENDED COMPLETING REQUEUED", now)
	})
	output := r.read(job + ".out")
	if now != state {
		r.t.Fatalf("job %s is %s, not %s. It printed:\n%s", job, now, state, output)
	}
	return output
}

func (r *rig) awaitEmptyQueue() {
	r.t.Helper()
	r.await("an empty queue", func() bool { return r.sh("squeue --noheader") == "" })
}

// decode runs cotenant with --json.
func (r *rig) decode(into any, args ...string) {
	r.t.Helper()
	cmd := r.command(r.t.Context(), "cotenant", append(args, "--json")...)
	if r.Site { // as on the nodes, which need not wait for accounting
		cmd.Env = append(cmd.Env, "COTENANT_CONFIG="+r.NodeSettings())
	}
	var complaints strings.Builder
	cmd.Stderr = &complaints
	output, err := cmd.Output()
	if err != nil {
		r.t.Fatalf("cotenant %v: %v\n%s", args, err, &complaints)
	}
	must(r.t, json.Unmarshal(output, into))
}

type jobReport struct {
	JobID       uint32             `json:"job_id"`
	Restart     int                `json:"restart"`
	Allocations []share.Allocation `json:"allocations"`
	Usage       share.Usage        `json:"usage"`
}

func (r *rig) report(job string) (report jobReport) {
	r.t.Helper()
	r.decode(&report, "report", job)
	return report
}

func (r *rig) gpus() []share.GPUStatus {
	r.t.Helper()
	var status struct{ GPUs []share.GPUStatus }
	r.decode(&status, "status")
	return status.GPUs
}

// machine is the first node's emulated GPUs.
func (r *rig) machine() *emu.Machine {
	r.t.Helper()
	machine, err := r.Machine(r.NodeNames[0])
	must(r.t, err)
	return machine
}

func (r *rig) restartAgents() {
	r.t.Helper()
	must(r.t, r.KillAgents())
	must(r.t, r.StartAgents(r.t.Context()))
}

// wantNothingLeft waits until the nodes hold no trace of any job.
func (r *rig) wantNothingLeft() {
	r.t.Helper()
	r.awaitEmptyQueue()
	for _, node := range r.NodeNames {
		machine, err := r.Machine(node)
		must(r.t, err)
		for _, pattern := range []string{r.RunDir(node) + "/jobs/*", r.RunDir(node) + "/mps/*", machine.Dir() + "/dev/nvidia-caps/*"} {
			r.await("the removal of "+pattern, func() bool { left, _ := filepath.Glob(pattern); return len(left) == 0 })
		}
		r.await("the removal of every MIG instance", func() bool {
			instances, err := machine.Instances()
			return err == nil && len(instances) == 0
		})
	}
	for _, gpu := range r.gpus() {
		if len(gpu.Jobs) > 0 {
			r.t.Errorf("%s still has jobs: %+v", gpu.UUID, gpu.Jobs)
		}
	}
}
