package node

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	logtest "github.com/sirupsen/logrus/hooks/test"
	"k8s.io/utils/cpuset"

	"cotenant/agent/api"
	"cotenant/agent/config"
	"cotenant/agent/cpu"
	"cotenant/agent/gpu"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
	"cotenant/db"
	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

// The rig's cards, by their place in Slurm's list.
const (
	plainCard = iota
	migCard
	otherMIGCard
)

// rig is a node in this process, with emulated GPUs, a real database and a scripted Slurm. One
// process can use one emulated machine at a time, so these tests do not run in parallel.
type rig struct {
	*Node
	t       *testing.T
	machine *emu.Machine
	slurm   *scriptedSlurm
	logged  *logtest.Hook

	// These take effect at the next start.
	cfg      config.Config
	topology cpu.Topology
	onceOpen func() // is called between the driver's start and the node's

	stopLoops func()
	lastJob   uint32
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRig(t *testing.T, spec emu.Spec) *rig {
	restoreWait = time.Minute // The machine may be busy.
	spec.GPUs, spec.MIGGPUs = 3, 2
	r := &rig{t: t, machine: emutest.New(t, spec), cfg: config.Defaults(), onceOpen: func() {}}
	r.slurm = &scriptedSlurm{jobs: map[uint32]slurm.Job{}, failures: map[string]error{}}
	for _, g := range r.machine.GPUs() {
		r.slurm.devices = append(r.slurm.devices, slurm.Device{File: g.DeviceFile, Type: "any", Counts: map[string]int{"gpu": 1, "shard": 8}})
	}
	r.slurm.devices[plainCard].Guest, r.slurm.devices[plainCard].Counts[share.GuestGRES] = guestSlot, 1
	r.topology = cpu.Topology{{Threads: cpuset.New(0)}}
	r.cfg.RunDir, r.cfg.StateDir, r.cfg.DriverRoot = emutest.TempDir(t), t.TempDir(), r.machine.Dir()
	r.cfg.MPS.Control = filepath.Join(r.machine.BinDir(), "nvidia-cuda-mps-control")
	r.cfg.Interposer.Library = emutest.Product(t, "libcotenant_interposer.so")
	r.cfg.Accounting.Delivery = config.DeliveryNone
	r.cfg.SampleInterval, r.cfg.Memory.WatchdogGrace = 20*time.Millisecond, 0
	r.cfg.MIG.SrunWait, r.cfg.MIG.BatchWait = 0, 0
	r.start()
	t.Cleanup(func() {
		must(t, r.machine.Hang(""))
		for _, j := range r.roster.Jobs() {
			r.end(j.JobID) // This stops their MPS daemons.
		}
		r.stop()
	})
	return r
}

func (r *rig) start() {
	log, logged := logtest.NewNullLogger()
	if testing.Verbose() {
		log.SetOutput(r.t.Output())
	}
	driver, err := gpu.Open(r.machine.NVMLPath())
	must(r.t, err)
	r.onceOpen()
	store, err := db.Open(filepath.Join(r.cfg.StateDir, "cotenant.db"))
	must(r.t, err)
	parts := Parts{Name: "test", Driver: driver, Store: store, Topology: r.topology, Log: log}
	// The empty folder keeps the node away from this machine's cgroups.
	r.Node, err = newNode(context.Background(), r.cfg, parts, r.slurm, r.t.TempDir())
	must(r.t, err)
	r.logged, r.stopLoops = logged, func() {}
}

// run starts the periodic work, which most tests do by hand.
func (r *rig) run() {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		r.Run(ctx)
	}()
	r.stopLoops = func() {
		cancel()
		<-done
	}
}

func (r *rig) stop() {
	r.stopLoops()
	r.roster.Tasks.Wait()
	must(r.t, r.Store.Close())
	must(r.t, r.Driver.Close())
}

// restart does something while the agent is down.
func (r *rig) restart(meanwhile func()) {
	r.stop()
	meanwhile()
	r.start()
}

func (r *rig) loseDatabase() { r.cfg.StateDir = r.t.TempDir() }

// loseRecords leaves only what jobs' folders held under the first release.
func (r *rig) loseRecords() {
	r.loseDatabase()
	r.loseKeptTerms()
}

func (r *rig) loseKeptTerms() {
	for _, id := range jobdir.List(r.cfg.RunDir) {
		must(r.t, r.dir(id).ForgetRun())
	}
}

func (r *rig) reconcileNow() { r.reconcile(context.Background(), &reconciled{}) }

func shards(card, count int) slurm.Holding {
	return slurm.Holding{GRES: "shard", Index: card, Count: count}
}
func whole(card int) slurm.Holding { return slurm.Holding{GRES: "gpu", Index: card, Count: 1} }

// The plain card takes guests, and allocate gives that slot in place of this holding.
var guestSlot, asGuest = slurm.GuestSlot{GRES: share.GuestGRES}, slurm.Holding{GRES: share.GuestGRES}

// allocate makes Slurm start a batch job, of which the node knows nothing yet.
func (r *rig) allocate(gpus ...slurm.Holding) uint32 {
	r.lastJob++
	job := slurm.Job{State: "RUNNING", Priority: 1, CPUs: []int{0}, AskedCPUs: 1, GPUs: gpus, Request: "gres:shard:1"}
	if slices.Contains(gpus, asGuest) {
		job.GPUs, job.GuestSlots, job.Request = nil, []slurm.GuestSlot{guestSlot}, "gres:guest:1"
	}
	job.Job = share.Job{
		Key:       share.Key{JobID: r.lastJob, Start: time.Now().Add(-time.Minute).Truncate(time.Second)},
		DisplayID: fmt.Sprint(r.lastJob), UID: os.Geteuid(), GID: os.Getegid(), Batch: true, Nodes: []string{"test"},
	}
	r.slurm.edit(func(jobs map[uint32]slurm.Job) { jobs[job.JobID] = job })
	return job.JobID
}

// submit allocates a job and runs its prolog.
func (r *rig) submit(options share.Options, gpus ...slurm.Holding) uint32 {
	r.t.Helper()
	id := r.allocate(gpus...)
	r.ask(api.Request{Op: api.Prolog, JobID: id, Options: options})
	return id
}

func (r *rig) ask(request api.Request) api.Reply {
	r.t.Helper()
	reply, err := r.Handle(r.t.Context(), api.Caller{Trusted: true}, request)
	must(r.t, err)
	return reply
}

// grant starts a step, asking again as the plugin does.
func (r *rig) grant(id uint32) (grant share.Grant) {
	r.t.Helper()
	r.await("a grant", func() bool {
		given := r.ask(api.Request{Op: api.StepStart, JobID: id}).Grant
		grant = *cmp.Or(given, &grant)
		return given != nil
	})
	return grant
}

func (r *rig) forgetInSlurm(id uint32) {
	r.slurm.edit(func(jobs map[uint32]slurm.Job) { delete(jobs, id) })
}

func (r *rig) end(id uint32) {
	r.forgetInSlurm(id)
	r.epilog(context.Background(), api.Request{JobID: id})
}

func (r *rig) dir(id uint32) jobdir.Dir { return jobdir.For(r.cfg.RunDir, id) }

// record is the record of a job on the roster.
func (r *rig) record(id uint32) share.Run {
	r.t.Helper()
	j := r.roster.Job(id)
	if j == nil {
		r.t.Fatalf("job %d is not on the roster", id)
	}
	return j.Record()
}

func (r *rig) hasNote(id uint32, part string) bool {
	return slices.ContainsFunc(r.record(id).Notes, func(note share.Note) bool { return strings.Contains(note.Text, part) })
}

func (r *rig) hasLogged(part string) bool {
	return slices.ContainsFunc(r.logged.AllEntries(), func(entry *logrus.Entry) bool {
		return strings.Contains(fmt.Sprint(entry.Message, entry.Data), part)
	})
}

func (r *rig) openRuns() int {
	r.roster.Tasks.Wait()
	runs, err := r.Store.OpenRuns(context.Background())
	must(r.t, err)
	return len(runs)
}

// footprint lists all that jobs hold outside the agent's memory and their own folders.
func (r *rig) footprint() []string {
	instances, err := r.machine.Instances()
	must(r.t, err)
	held, _ := filepath.Glob(filepath.Join(r.cfg.RunDir, "mps", "*"))
	for _, instance := range instances {
		held = append(held, fmt.Sprint(instance))
	}
	return held
}

func (r *rig) wantNothingLeft() {
	r.t.Helper()
	if held, folders := r.footprint(), jobdir.List(r.cfg.RunDir); len(held)+len(folders)+len(r.roster.Jobs())+r.openRuns() > 0 {
		r.t.Errorf("left: %v, folders %v, %d jobs, %d open records", held, folders, len(r.roster.Jobs()), r.openRuns())
	}
}

func (r *rig) await(what string, condition func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (r *rig) awaitSamples(id uint32, count int) {
	r.t.Helper()
	for range count {
		before := r.record(id).Usage.Seconds
		r.await("a sample", func() bool { return r.record(id).Usage.Seconds > before })
	}
}

// launch runs gpuload as a step of the job, with the interposer or around it, and returns once it
// has come through its phases. The channel is closed when it exits.
func (r *rig) launch(id uint32, interposer bool, phases string) <-chan struct{} {
	dir, grant := r.t.TempDir(), r.grant(id)
	stepd := filepath.Join(dir, "slurmstepd")
	must(r.t, os.Symlink("/bin/sh", stepd))
	env := "CUDA_VISIBLE_DEVICES=" + grant.Device
	if interposer {
		env += " LD_PRELOAD=" + grant.Preload + " COTENANT_METER=" + grant.Env["COTENANT_METER"]
	}
	script := fmt.Sprintf("%s %s %s touch=%s/up wait=%[4]s/never; true", env, emutest.Product(r.t, "gpuload"), phases, dir)
	step := exec.Command(stepd, "-c", script)
	step.Env, step.Stderr = []string{"LD_LIBRARY_PATH=" + r.machine.LibDir()}, io.Discard
	step.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	must(r.t, step.Start())
	must(r.t, r.dir(id).NoteStep(jobdir.Step{Daemon: step.Process.Pid}))
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_ = step.Wait()
	}()
	r.t.Cleanup(func() {
		if !isClosed(exited) {
			_ = syscall.Kill(-step.Process.Pid, syscall.SIGKILL)
		}
		<-exited
	})
	r.await("the program to start", func() bool {
		_, err := os.Stat(dir + "/up")
		return err == nil || isClosed(exited)
	})
	return exited
}

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}
