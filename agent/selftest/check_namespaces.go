package selftest

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"cotenant/agent/share"
)

// controlV3 runs the control program with the interface of driver 615, whose commands are arguments.
type controlV3 struct {
	*trial
	env environment
}

func (c controlV3) tell(ctx context.Context, command string) (string, error) {
	cmd := exec.CommandContext(ctx, c.settings().MPS.Control, strings.Fields(command)...)
	cmd.Env, cmd.WaitDelay = c.environ(c.env), time.Second
	output, err := cmd.CombinedOutput()
	reply := strings.TrimSpace(string(output))
	c.raw("%s -> %q", command, reply)
	if err != nil {
		return reply, fmt.Errorf("%s: %.200s (%w)", command, reply, err)
	}
	return reply, nil
}

// startNamespace gives the variables of a client of a new namespace, which has half the threads.
func (t *trial) startNamespace(memory uint64) (environment, error) {
	dir, err := t.tempDir()
	if err != nil {
		return nil, err
	}
	control := controlV3{t, environment{"CUDA_MPS_PIPE_DIRECTORY": dir, "CUDA_MPS_LOG_DIRECTORY": dir}}
	if help, _ := control.tell(t.ctx, "-h"); !strings.Contains(help, "--protocol") {
		return nil, skipped("the daemon has no --protocol 3, which came with driver 615")
	}
	if _, err := t.start(control.env, []string{t.settings().MPS.Control, "-f", "-p", "3"}); err != nil {
		return nil, err
	}
	t.atEnd(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.ctx), exitLimit)
		defer cancel()
		_, _ = control.tell(ctx, "-q") // failing that, it is killed
		t.keepLog(filepath.Join(dir, "selftest", "server.log"))
	})
	t.eventually(func() bool { _, err := control.tell(t.ctx, "server list"); return err == nil })
	var reply string
	for _, command := range []string{
		"server create selftest", "namespace create job --server=selftest",
		fmt.Sprintf("namespace set job --server=selftest --active-thread-percentage=50 --pinned-memory-limit=%dM", memory/share.MiB),
		"namespace list --server=selftest", "namespace get job selftest pipe-directory",
	} {
		if reply, err = control.tell(t.ctx, command); err != nil {
			return nil, err
		}
	}
	if !strings.HasPrefix(reply, dir) {
		return nil, fmt.Errorf("the namespace's pipe directory is given as %.200q", reply)
	}
	return environment{"CUDA_MPS_PIPE_DIRECTORY": reply}, nil
}

// checkNamespaces lets one client hold half the limit, and sees how much a second can take.
func checkNamespaces(t *trial) error {
	const limit = 4 * share.GiB
	env, err := t.startNamespace(limit)
	if err != nil {
		return err
	}
	_, _, err = t.startUntil("alloc", env, t.gpuload(fmt.Sprintf("alloc=%dM", limit/2/share.MiB), "wait="+untilStopped))
	if err != nil {
		return err
	}
	second, info, err := t.startUntil("info", env, t.gpuload("info", "fill=64M"))
	if err != nil {
		return err
	}
	filled, err := second.await("fill")
	if err != nil {
		return err
	}
	t.figure("SMs with half the threads", float64(info.SMs), "")
	t.size("second client's allocations", filled.Bytes)
	switch {
	case filled.Bytes > limit:
		return fmt.Errorf("a client allocated %d MiB in a namespace of %d", filled.Bytes/share.MiB, limit/share.MiB)
	case filled.Bytes > limit/2:
		t.see("the memory limit is for each client")
	default:
		t.see("the clients share the memory limit")
	}
	t.observe("cotenant does not use namespaces")
	return nil
}
