package test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"cotenant/agent/meter"
	"cotenant/sandbox/emu"
)

// finished is how many kernels the GPU has completed.
func (j *job) finished() (kernels int) {
	j.t.Helper()
	contexts, err := j.machine.Usage()
	if err != nil {
		j.t.Fatal(err)
	}
	for _, context := range contexts {
		kernels += context.Kernels
	}
	return kernels
}

// However a job spreads its long kernels, the last can be launched only when all but one or two are done.
func TestTheBoundOnQueuedWorkIsTheJobs(t *testing.T) {
	const kernels = 6
	for name, launchAll := range map[string]func(clients []*client){
		"threads": func(clients []*client) { clients[0].want(kernels, fmt.Sprintf("threads %d %s", kernels, launch("2"))) },
		"streams": func(clients []*client) {
			for range kernels {
				clients[0].ok("cuStreamCreate &6 1", launch("$6"))
			}
		},
		"destroyed streams": func(clients []*client) {
			for range kernels {
				clients[0].ok("cuStreamCreate &6 1", launch("$6"), "cuStreamDestroy_v2 $6")
			}
		},
		"beside an open capture": func(clients []*client) {
			clients[0].ok("cuStreamCreate &7 1", "cuStreamCreate &6 1", "cuStreamBeginCapture_v2 $7 0")
			clients[0].ok(slices.Repeat([]string{launch("$6")}, kernels)...)
			clients[0].ok("cuStreamEndCapture $7 &8")
		},
		"processes": func(clients []*client) {
			for _, c := range clients {
				c.send(launch("0"))
			}
			for _, c := range clients {
				c.answer()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := newJob(t, meter.Settings{})
			j.order(meter.Order{Quota: 20 * time.Millisecond})
			var clients []*client
			for i := range kernels {
				clients = append(clients, j.process())
				clients[i].setKernel(150 * time.Millisecond)
			}
			launchAll(clients)
			if done := j.finished(); done < kernels-2 {
				t.Errorf("%d kernels were queued at once", kernels-done)
			}
		})
	}
}

func TestThreadsCannotRefillAHeldJobsQueue(t *testing.T) {
	j := newJob(t, meter.Settings{})
	c := j.process()
	c.setKernel(500 * time.Millisecond)
	c.ok(launch("0"))
	j.order(meter.Order{Hold: true, Quota: 20 * time.Millisecond})
	c.send("threads 16 " + launch("2"))
	eventually(t, "the first kernel is done", func() bool { return j.finished() == 1 && j.activity().Bursts > 0 })
	if launches := j.read().Launches; launches != 1 {
		t.Errorf("%d launches passed the hold", launches-1)
	}
}

func TestUnderMPSAFirstProcessCannotQueueWorkForEver(t *testing.T) {
	const kernels = 4
	j := newJob(t, meter.Settings{ThreadCap: 0.5})
	c := j.process()
	c.setKernel(300 * time.Millisecond)
	c.ok(slices.Repeat([]string{launch("0")}, kernels)...)
	if done := j.finished(); done < kernels-2 {
		t.Errorf("%d kernels were queued at once", kernels-done)
	}
}

func TestStreamsThatJoinLateNeedNotWaitForTheFirstOnesBatches(t *testing.T) {
	j := newJob(t, meter.Settings{})
	j.order(meter.Order{Quota: time.Second})
	c := j.process()
	c.setKernel(10 * time.Microsecond)
	for range 400 { // to open the window
		c.ok(launch("0"))
	}
	c.ok("cuCtxSynchronize")
	before := j.finished()
	c.setKernel(500 * time.Millisecond)
	for range 8 {
		c.ok("cuStreamCreate &6 1", launch("$6"))
	}
	if done := j.finished() - before; done > 0 {
		t.Errorf("a stream waited until %d kernels of other streams were done", done)
	}
}

func TestUnderMPSAJobsProcessesShareItsCap(t *testing.T) {
	for percent, wantTurns := range map[string]bool{"50": true, "25": false} {
		j := newJob(t, meter.Settings{ThreadCap: 0.5})
		first, second := j.process("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="+percent), j.process("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="+percent)
		second.setKernel(map[bool]time.Duration{true: 300 * time.Millisecond, false: time.Hour}[wantTurns])
		first.setKernel(time.Microsecond)
		second.ok(launch("0"))
		// The first process learns of the second at its next sample.
		eventually(t, "the job is sampled", func() bool { return j.activity().Pending > 50*time.Millisecond })
		first.ok(launch("0"), "cuCtxSynchronize")
		if tookTurns := j.finished() == 2; tookTurns != wantTurns || j.activity().Pending > 1500*time.Millisecond {
			t.Errorf("at %s%% of threads each: they took turns is %v, after %v", percent, tookTurns, j.activity().Pending)
		}
	}
}

func TestRanksThatWaitForEachOtherAreNotKeptApart(t *testing.T) {
	for name, order := range map[string]meter.Order{
		"alone": {Quota: time.Second}, "beside a neighbour": {Quota: 20 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := newJob(t, meter.Settings{})
			j.order(order)
			ranks := []*client{j.process(), j.process(), j.process()}
			for _, c := range ranks {
				c.ok(fmt.Sprintf("set 4 &5 %d", emu.CollectiveKernel(1, uint8(len(ranks)), 100*time.Microsecond)))
			}
			// At a second for each rescue, these would outlast the client's time limit.
			for _, c := range ranks {
				c.send("times 40 " + launch("0"))
			}
			for _, c := range ranks {
				c.answer()
				c.ok("cuCtxSynchronize")
			}
		})
	}
}

func TestACoupledJobsKernelsCannotRescueEachOtherForEver(t *testing.T) {
	t.Parallel()
	j := newJob(t, meter.Settings{})
	endOrder := j.order(meter.Order{Quota: 20 * time.Millisecond})
	ranks := []*client{j.process(), j.process()}
	for _, c := range ranks {
		c.ok(fmt.Sprintf("set 4 &5 %d", emu.CollectiveKernel(1, 2, 100*time.Microsecond)))
		c.send("times 8 " + launch("0"))
	}
	for _, c := range ranks {
		c.answer()
		c.ok("cuCtxSynchronize")
	}
	if !j.read().Coupled {
		t.Fatal("the ranks were not seen to be coupled")
	}
	before := j.finished()
	for i, c := range ranks {
		c.setKernel(time.Duration(30+17*i) * time.Millisecond)
		c.send("repeat " + launch("0"))
	}
	eventually(t, "both are at work", func() bool { return j.finished() > before+4 })
	endOrder()
	j.order(meter.Order{Hold: true, Quota: 20 * time.Millisecond})
	var pending time.Duration
	eventually(t, "the job stands still", func() bool {
		earlier := pending
		time.Sleep(200 * time.Millisecond)
		pending = j.activity().Pending
		return pending == earlier
	})
}

func TestTheContextsOfOneProcessTakeTurns(t *testing.T) {
	t.Parallel()
	j := newJob(t, meter.Settings{ThreadCap: 0.5})
	c := j.process()
	c.setKernel(100 * time.Microsecond)
	c.ok("times 50 "+launch("0"), "cuCtxSynchronize") // to open the window
	c.setKernel(300 * time.Millisecond)
	c.ok(launch("0"), "cuCtxCreate_v2 &6 0 0", "cuModuleLoadData &3 &63", "cuModuleGetFunction &3 $3 &63", launch("0"))
	if j.finished() <= 50 {
		t.Error("both contexts had work at once")
	}
}

func TestAThreadsDefaultStreamIsMeteredBesideACapture(t *testing.T) {
	j := newJob(t, meter.Settings{})
	c := j.process()
	c.setKernel(time.Hour)
	c.ok("cuStreamCreate &7 1", "cuStreamBeginCapture_v2 $7 2", launch("2"))
	eventually(t, "the kernel is metered", func() bool { return j.activity().Pending > 200*time.Millisecond })
}

func TestWorkOnADestroyedStreamIsMetered(t *testing.T) {
	j := newJob(t, meter.Settings{})
	c := j.process()
	c.setKernel(time.Hour)
	c.ok("cuStreamCreate &6 1", launch("$6"), "cuStreamDestroy_v2 $6")
	eventually(t, "it counts as busy", func() bool { return j.read().Busy > 200*time.Millisecond })
}

func TestTheMeterSurvivesACopyThatBlocksTheDriver(t *testing.T) {
	for _, kernel := range []time.Duration{3 * time.Millisecond, 50 * time.Millisecond, 400 * time.Millisecond} {
		t.Run(kernel.String(), func(t *testing.T) {
			t.Parallel()
			const total = 1200 * time.Millisecond
			j := newJobOn(t, emu.Settings{CopyLock: emu.On}, meter.Settings{})
			c := j.process()
			c.setKernel(kernel)
			c.ok("cuMemAlloc_v2 &7 64")
			for range total / kernel {
				c.send(launch("0") + "\ncuMemcpyDtoH_v2 &20 $7 8")
				c.answer()
				c.answer()
			}
			if busy := j.read().Busy; busy < total*3/4 {
				t.Errorf("busy for %v of %v", busy, total)
			}
		})
	}
}

// NCCL makes a side stream for each collective in a capture, and destroys it at once.
func TestStreamsMayJoinACaptureAndEnd(t *testing.T) {
	for mode := range 3 {
		j := newJob(t, meter.Settings{})
		j.order(meter.Order{Quota: 20 * time.Millisecond})
		c := j.process()
		c.setKernel(20 * time.Millisecond)
		c.ok("cuStreamCreate &6 1", "cuStreamCreate &7 1", "cuStreamCreate &9 1", "cuEventCreate &8 2", launch("$7"), launch("$9"),
			fmt.Sprintf("cuStreamBeginCapture_v2 $6 %d", mode),
			"cuEventRecord $8 $6", "cuStreamWaitEvent $7 $8 0", launch("$7"),
			"cuEventRecord $8 $7", "cuStreamWaitEvent $6 $8 0", "cuStreamDestroy_v2 $7", launch("$6"))
		eventually(t, "the real launches are done", func() bool { return j.read().Launches == 2 && !j.activity().Wanting })
		c.ok("cuStreamEndCapture $6 &10", launch("$6"))
		j.awaitLaunches(3)
	}
}
