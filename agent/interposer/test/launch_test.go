package test

import (
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"cotenant/agent/meter"
)

func sum(histogram []uint64) (total uint64) {
	for _, count := range histogram {
		total += count
	}
	return total
}

func (j *job) awaitLaunches(count uint64) {
	j.t.Helper()
	eventually(j.t, "the launches are counted", func() bool { return j.read().Launches >= count })
	if got := j.read().Launches; got != count {
		j.t.Fatalf("%d launches, want %d", got, count)
	}
}

func (j *job) activity() meter.Activity {
	activity, err := j.page.Activity()
	if err != nil {
		j.t.Fatal(err)
	}
	return activity
}

func (c *client) captureGraph() {
	c.t.Helper()
	c.ok("cuStreamCreate &6 1", "cuStreamBeginCapture_v2 $6 0", launch("$6"), "cuStreamEndCapture $6 &7", "cuGraphInstantiateWithFlags &7 $7 0")
}

var launchForms = []string{
	launch("0"),
	"=" + launch("$6"),
	"cuLaunchKernel%11080/0 $3 1 1 1 1 1 1 0 0 &4 0",
	"cuLaunchKernel@13000/2 $3 1 1 1 1 1 1 0 0 &4 0",
	"cuLaunchKernelEx &10 $3 &4 0",
	"cuLaunchKernelEx_ptsz &10 $3 &4 0",
	"cuLaunchCooperativeKernel $3 1 1 1 1 1 1 0 0 &4",
	"cuGraphLaunch $7 $6",
	"cuGraphLaunch@12000/2 $7 0",
}

// A hold that is not renewed stands for a dead agent.
func TestEveryLaunchWaitsForAHoldButNotBeyondItsLease(t *testing.T) {
	for _, form := range launchForms {
		t.Run(strings.Fields(form)[0], func(t *testing.T) {
			t.Parallel()
			j := newJob(t, meter.Settings{})
			c := j.process()
			c.setKernel(time.Microsecond)
			c.captureGraph()
			c.ok("set 10 0x100000001 0x100000001 0x100000001 0 0 0 0", form)
			began := time.Now()
			if err := j.page.Command(meter.Order{Hold: true}, meter.Waits{}); err != nil {
				t.Fatal(err)
			}
			c.ok(form)
			if waited := time.Since(began); waited < meter.Lease-time.Millisecond {
				t.Errorf("the launch went through after %v", waited)
			}
			j.awaitLaunches(2)
		})
	}
}

func TestEverySyncEndsABurst(t *testing.T) {
	j := newJob(t, meter.Settings{})
	c := j.process()
	c.setKernel(5 * time.Millisecond)
	c.ok("cuEventCreate &6 0", "cuMemAlloc_v2 &7 64")
	syncs := []string{
		"cuCtxSynchronize", "cuCtxSynchronize@13000/0 $2", "cuStreamSynchronize 0", "cuStreamSynchronize@12000/2 1",
		"cuEventSynchronize $6", "cuMemcpyDtoH_v2 &20 $7 8", "cuMemcpyDtoHAsync_v2 &20 $7 8 0",
	}
	for i, line := range syncs {
		c.ok(launch("0"), "cuEventRecord $6 0", line)
		eventually(t, line+" ends the burst", func() bool { return j.activity().Bursts == uint64(i+1) })
	}
	r := j.read()
	// A burst looks shorter if its process was kept from a core just after the launch.
	if int(sum(r.Bursts[:])) != len(syncs) || int(sum(r.Bursts[11:])) < len(syncs)/2 || int(sum(r.Gaps[:])) != len(syncs)-1 {
		t.Errorf("bursts %v, gaps %v", r.Bursts, r.Gaps)
	}
}

func TestAJobThatNeverSyncsIsMeteredOnAnyStream(t *testing.T) {
	for name, form := range map[string]string{
		"legacy": launch("0"), "non-blocking": launch("$6"), "per-thread": launch("2"), "of an ended thread": "",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const length = 600 * time.Millisecond
			j := newJob(t, meter.Settings{})
			c := j.process()
			c.ok("cuStreamCreate &6 1")
			c.setKernel(length)
			if form != "" {
				c.ok(form)
			} else {
				c.want(1, "threads 1 "+launch("$6"))
			}
			eventually(t, "the burst ends", func() bool { return j.activity().Bursts > 0 && !j.activity().Wanting })
			if r := j.read(); r.Busy < length*2/3 || r.Busy > length*4/3 || r.Waited != 0 {
				t.Errorf("busy for %v, waited %v", r.Busy, r.Waited)
			}
		})
	}
}

func TestBusyIsTheUnionOverProcesses(t *testing.T) {
	j := newJob(t, meter.Settings{})
	first, second := j.process(), j.process()
	began := time.Now()
	for _, c := range []*client{first, second} {
		c.setKernel(300 * time.Millisecond)
		c.ok(launch("0"))
	}
	first.ok("cuCtxSynchronize")
	second.ok("cuCtxSynchronize")
	if busy, wall := j.read().Busy, time.Since(began); busy > wall || busy < 400*time.Millisecond {
		t.Errorf("busy for %v of %v", busy, wall)
	}
}

func TestThreadsLoseNoLaunches(t *testing.T) {
	j := newJob(t, meter.Settings{})
	c := j.process()
	c.setKernel(time.Microsecond)
	for range 10 {
		c.want(16, "threads 16 "+launch("0"))
	}
	j.awaitLaunches(160)
}

func TestCaptureIsNeitherHeldNorDisturbed(t *testing.T) {
	j := newJob(t, meter.Settings{})
	c := j.process()
	c.setKernel(time.Second)
	c.ok("cuStreamCreate &6 0", launch("$6"), "cuStreamBeginCapture_v2 $6 0")
	j.order(meter.Order{Hold: true, Quota: time.Millisecond})
	for range 10 {
		c.ok(launch("$6"))
	}
	// The sampler would have asked about the first launch by now, and that invalidates a capture.
	eventually(t, "the sampler has run", func() bool { return j.read().Launches == 1 && !j.activity().Wanting })
	c.ok("cuStreamEndCapture $6 &7")
	j.awaitLaunches(1)
}

func TestStreamsAndContextsMayEndWithWorkPending(t *testing.T) {
	j := newJob(t, meter.Settings{})
	j.order(meter.Order{Quota: 20 * time.Millisecond})
	c := j.process()
	c.setKernel(100 * time.Microsecond)
	for range 100 {
		c.ok("cuStreamCreate &6 1", launch("$6"), launch("$6"), launch("$6"), "cuStreamDestroy_v2 $6")
	}
	c.ok(launch("0"), "cuDevicePrimaryCtxReset_v2 0")
	c.openContext()
	c.ok(launch("0"), "cuCtxSynchronize")
	j.awaitLaunches(302)
}

func TestPacingBoundsQueuedWork(t *testing.T) {
	j := newJob(t, meter.Settings{})
	j.order(meter.Order{Quota: 20 * time.Millisecond})
	c := j.process()
	c.setKernel(50 * time.Millisecond)
	began := time.Now()
	c.ok(slices.Repeat([]string{launch("0")}, 10)...)
	if took := time.Since(began); took < 250*time.Millisecond {
		t.Errorf("500 ms of kernels were queued within %v", took)
	}
}

// The long kernel stands for a rank that spins until its peer launches.
func TestAHeldJobCannotDeadlockOnItself(t *testing.T) {
	j := newJob(t, meter.Settings{})
	spinning, peer := j.process(), j.process()
	spinning.setKernel(time.Hour)
	spinning.ok(launch("0"))
	peer.setKernel(time.Microsecond)
	j.order(meter.Order{Hold: true})
	peer.ok(launch("0"))
}

func TestAStoppedOrKilledProcessFallsIdle(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		j := newJob(t, meter.Settings{})
		c := j.process()
		j.process() // an idle one keeps the page fresh
		c.setKernel(time.Hour)
		c.ok(launch("0"))
		eventually(t, "the job wants the GPU", func() bool { return j.activity().Wanting })
		if err := c.command.Process.Signal(signal); err != nil {
			t.Fatal(err)
		}
		eventually(t, "it no longer does", func() bool { return !j.activity().Wanting })
	}
}

func (c *client) signal(signal syscall.Signal) {
	c.t.Helper()
	if err := c.command.Process.Signal(signal); err != nil {
		c.t.Fatal(err)
	}
}

func (c *client) status() syscall.WaitStatus {
	_ = c.command.Wait() // the status says more
	return c.command.ProcessState.Sys().(syscall.WaitStatus)
}

func TestAFatalSignalWaitsForTheAgent(t *testing.T) {
	for name, acknowledge := range map[string]bool{"acknowledged": true, "agent dead": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := newJob(t, meter.Settings{TerminateOnSignal: true})
			c := j.process()
			pid := c.command.Process.Pid
			var heard atomic.Bool
			bell, err := meter.NewBell(0, func() { heard.Store(heard.Load() || slices.Equal(j.page.Dying(), []int{pid})) })
			if err == nil {
				defer bell.Close()
				_, err = bell.Watch(j.page)
			}
			if err != nil {
				t.Fatal(err)
			}
			c.signal(syscall.SIGTERM)
			eventually(t, "it rings, and is listed", heard.Load)
			if acknowledge {
				j.page.Acknowledge(pid)
				if dying := j.page.Dying(); len(dying) > 0 {
					t.Errorf("still listed: %v", dying)
				}
			}
			if status := c.status(); status.Signal() != syscall.SIGTERM || len(j.page.Dying()) > 0 {
				t.Errorf("status %v, dying %v", status, j.page.Dying())
			}
		})
	}
}

func TestAProcessInAContainerIsKnownByItsOuterPid(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("a pid namespace needs root")
	}
	j := newJob(t, meter.Settings{MemoryLimit: gib, TerminateOnSignal: true})
	command := j.command(build(t, "client"))
	command.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID}
	c := start(t, command)
	c.openContext()
	j.process().ok(alloc(gib))
	c.want(outOfMemory, alloc(mib))
	c.signal(syscall.SIGTERM)
	eventually(t, "it is listed", func() bool { return slices.Equal(j.page.Dying(), []int{command.Process.Pid}) })
	j.page.Acknowledge(command.Process.Pid)
	if status := c.status(); status.ExitStatus() != 128+15 {
		t.Errorf("status %v", status)
	}
}

func TestAProgramsOwnHandlerStays(t *testing.T) {
	c := newJob(t, meter.Settings{TerminateOnSignal: true}).client()
	c.ok("handle 15")
	c.openContext()
	c.signal(syscall.SIGTERM)
	if status := c.status(); status.ExitStatus() != 15 {
		t.Errorf("status %v", status)
	}
}
