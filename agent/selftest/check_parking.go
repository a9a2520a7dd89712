package selftest

import (
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/procfs"

	"cotenant/agent/meter"
)

var parkingChecks = []check{
	{"faults.park", faultsAllowed | soleUse | twoContexts, checkParking,
		"Nothing yet. The checkpoint calls move a process's memory off the GPU and back with its data, also under the interposer."},
	{"faults.park-no-room", faultsAllowed | soleUse | twoContexts, checkRestoreWithoutRoom,
		"Nothing yet. A restore that finds no room may lose the process, even when there is room later."},
	{"faults.park-exit", faultsAllowed | soleUse | twoContexts, checkParkedExit,
		"Nothing yet. A parked process may not be able to end by itself."},
}

// parking is a process of our own that holds data on the GPU, and the one that makes the driver's calls on it.
type parking struct {
	*trial
	caller, holder *process
	bytes          uint64
}

func (t *trial) startParking(env environment) (*parking, error) {
	caller, _, err := t.startUntil("ready", nil, t.probe("park"))
	if caller != nil && caller.said("no checkpoint interface") {
		return nil, skipped("the driver has no checkpoint interface, which came with driver 570")
	} else if err != nil {
		return nil, err
	}
	holder, ready, err := t.startUntil("ready", env, t.probe("hold"))
	return &parking{t, caller, holder, ready.Bytes}, err
}

// call makes the calls in order, and gives the time that they took.
func (p *parking) call(verbs ...string) (milliseconds float64, err error) {
	const notSupported = 801
	for _, verb := range verbs {
		_, _ = fmt.Fprintln(p.caller.input, verb, p.holder.pid()) // await tells if it has died
		reply, err := p.caller.await(verb)
		switch {
		case err != nil:
			return 0, err
		case reply.Result == notSupported && verb == "Lock":
			return 0, skipped("the driver has the checkpoint interface, but does not support it here")
		case reply.Result != 0:
			return 0, fmt.Errorf("cuCheckpointProcess%s gave CUDA error %d, and left state %d", verb, reply.Result, reply.State)
		}
		milliseconds += reply.Ns / 1e6
	}
	return milliseconds, nil
}

func (p *parking) hostBytes() int {
	process, err := procfs.NewProc(p.holder.pid())
	if err != nil {
		return 0
	}
	stat, _ := process.Stat()
	return stat.ResidentMemory()
}

func checkParking(t *trial) error {
	_, env, err := t.newJob(meter.Settings{MemoryLimit: capBytes})
	if err != nil {
		return err
	}
	return errors.Join(t.parkAndRestore("bare", nil), t.parkAndRestore("interposed", env))
}

func (t *trial) parkAndRestore(name string, env environment) error {
	p, err := t.startParking(env)
	if err != nil {
		return err
	}
	before := p.hostBytes()
	took, err := p.call("Lock", "Checkpoint")
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	t.figure(name+": parking", took, "ms")
	t.size(name+": host memory added", uint64(max(p.hostBytes()-before, 0)))
	_, _ = fmt.Fprintln(p.holder.input)
	time.Sleep(t.window() / 8)
	t.see("%s: a launch and a copy wait while it is parked: %t", name, len(p.holder.lines) == 0 && !p.holder.hasEnded())
	var kept error
	if used := t.gpu.Read().MemoryUsed; used == nil || *used >= float64(p.bytes) {
		kept = fmt.Errorf("%s: NVML still shows the parked process's memory", name)
	}
	if took, err = p.call("Restore", "Unlock"); err == nil {
		t.figure(name+": restoring", took, "ms")
		_, err = p.holder.await("sound")
	}
	if err == nil {
		t.see("%s: its data is whole", name)
		err = errors.Join(p.holder.stop(), p.caller.stop())
	}
	return errors.Join(kept, err)
}

func (t *trial) startParked() (*parking, error) {
	p, err := t.startParking(nil)
	if err == nil {
		_, err = p.call("Lock", "Checkpoint")
	}
	return p, err
}

func checkRestoreWithoutRoom(t *trial) error {
	p, err := t.startParked()
	if err != nil {
		return err
	}
	filler, _, err := t.startUntil("fill", nil, t.gpuload("fill", "wait="+untilStopped))
	if err != nil {
		return err
	}
	_, refused := p.call("Restore")
	t.see("with no room, the restore gave: %v", refused)
	if err := filler.stop(); err != nil {
		return err
	}
	verbs := []string{"Unlock"}
	if refused != nil {
		verbs = []string{"Restore", "Unlock"}
	}
	if _, err = p.call(verbs...); err == nil {
		_, _ = fmt.Fprintln(p.holder.input)
		_, err = p.holder.await("sound")
	}
	t.observe(fmt.Sprintf("the process survived: %t", err == nil))
	if err != nil {
		t.see("with room: %v", err)
	}
	return nil
}

func checkParkedExit(t *trial) error {
	p, err := t.startParked()
	if err != nil {
		return err
	}
	err = p.holder.stop()
	t.observe(fmt.Sprintf("it ended by itself: %t", err == nil))
	if !p.holder.hasEnded() {
		return errors.New("a parked process does not end, even after SIGKILL")
	}
	return t.run(nil, t.gpuload("alloc=256M", "busy=1ms"))
}
