package selftest

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"cotenant/agent/meter"
	"cotenant/agent/mps"
)

var faultChecks = []check{
	{"faults.timeslice", faultsAllowed | soleUse | twoContexts, checkOwnFault,
		"Outside MPS, a fatal GPU error in one process leaves its neighbour running."},
	{"faults.mps-terminate", faultsAllowed | soleUse | mpsControl, checkTerminate,
		"On SIGTERM a busy MPS client waits for terminate_client, which answers 0, and its neighbour runs on."},
	{"faults.mps-fault", faultsAllowed | soleUse | mpsControl, checkSharedFault,
		"The server's log names a client that made a fatal GPU error, and the agent can have a sound server after it."},
	{"faults.mps-kill", faultsAllowed | soleUse | mpsControl, checkKill,
		"SIGKILL to a busy MPS client can harm its neighbours."},
}

// fault gives the pid of a process that has made a fatal GPU error.
func (t *trial) fault(env environment) (int, error) {
	culprit, _, err := t.startUntil("fault", env, t.gpuload("fault"))
	if err != nil {
		return 0, err
	}
	if culprit.wait() == nil {
		return 0, errors.New("a write to address 0 made no error")
	}
	return culprit.pid(), nil
}

// survives lets a neighbour work on for a while, and then says how it ended.
func (t *trial) survives(neighbour *process) error {
	time.Sleep(t.window() / 8)
	return neighbour.stop()
}

func checkOwnFault(t *trial) error {
	neighbour, err := t.startBusy(nil)
	if err != nil {
		return err
	}
	if _, err := t.fault(nil); err != nil {
		return err
	}
	return t.survives(neighbour)
}

func checkTerminate(t *trial) error {
	daemon, env, err := t.serve()
	if err != nil {
		return err
	}
	neighbour, _, err := t.startClient(daemon, env)
	if err != nil {
		return err
	}
	page, jobEnv, err := t.newJob(meter.Settings{TerminateOnSignal: true})
	if err != nil {
		return err
	}
	maps.Copy(jobEnv, env)
	victim, _, err := t.startClient(daemon, jobEnv)
	if err != nil {
		return err
	}
	if err := victim.command.Process.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	if !t.eventually(func() bool { return slices.Contains(page.Dying(), victim.pid()) }) {
		return errors.New("the client did not wait to be taken off the server")
	}
	began := time.Now()
	if err := daemon.Terminate(t.ctx, []int{victim.pid()}); err != nil {
		return err
	}
	t.figure("taking the client off", time.Since(began).Seconds()*1000, "ms")
	page.Acknowledge(victim.pid())
	t.see("the client: %v", victim.wait())
	return t.survives(neighbour)
}

func checkSharedFault(t *trial) error {
	daemon, env, err := t.serve()
	if err != nil {
		return err
	}
	neighbour, server, err := t.startClient(daemon, env)
	if err != nil {
		return err
	}
	culprit, err := t.fault(env)
	if err != nil {
		return err
	}
	var logged, named bool
	t.eventually(func() bool {
		var fault mps.Fault
		fault, logged = daemon.NewFault()
		named = slices.Contains(fault.Clients, culprit)
		return logged
	})
	t.keepLog(filepath.Join(daemon.Dir, "log", "server.log"))
	_, _ = t.tell(daemon, "get_server_status %d", server) // for the record
	t.see("the neighbour was harmed: %t", t.survives(neighbour) != nil)
	if !named {
		return fmt.Errorf("the server's log tells of the fault: %t, but does not name the client as the agent expects", logged)
	}
	if err := daemon.ReplaceFaulted(t.ctx, true); err != nil {
		return err
	}
	_, _, err = t.startClient(daemon, env)
	return err
}

func checkKill(t *trial) error {
	tries, harmed := 0, 0
	for deadline, _ := t.ctx.Deadline(); tries < t.repeats(20) && (tries == 0 || time.Until(deadline) > t.CheckLimit/3); tries++ {
		daemon, env, err := t.serve()
		if err != nil {
			return err
		}
		// With one long burst, its queue is never empty.
		victim, _, err := t.startUntil("info", env, t.gpuload("--burst=1m", "info", "busy=1ms"))
		if err != nil {
			return err
		}
		neighbour, _, err := t.startClient(daemon, env)
		if err != nil {
			return err
		}
		if err := victim.command.Process.Kill(); err != nil {
			return err
		}
		_ = victim.wait() // it reports the kill
		if err := t.survives(neighbour); err != nil {
			harmed++
			t.see("try %d: %v", tries+1, err)
		}
		t.cleanUp() // each try has a fresh server
	}
	t.figure("neighbours harmed", float64(harmed), fmt.Sprint("of ", tries))
	t.observe("errors and hangs are counted; wrong results would go unseen")
	return nil
}
