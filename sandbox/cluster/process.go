package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"cotenant/agent/cpu"
)

const (
	pollInterval = 10 * time.Millisecond
	stopTimeout  = 20 * time.Second
	logTailBytes = 2000
)

// ownSlurm is a Slurm that came with our programs, as in the hardware bundle. It goes before the machine's.
func (c *Cluster) ownSlurm(parts ...string) string {
	return filepath.Join(c.Products, "slurm", filepath.Join(parts...))
}

func (c *Cluster) findProgram(name string) (string, error) {
	for _, candidate := range []string{c.ownSlurm("bin", name), name, "/usr/sbin/" + name, "/usr/local/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed: `make deps` installs what the sandbox needs", name)
}

// memberMark is in the environment of every process that the sandbox, or a job in it, starts.
// A shell that merely points at the sandbox does not have it.
func (c *Cluster) memberMark() string { return "COTENANT_SANDBOX_MEMBER=" + c.Dir }

// Log is the file that takes a daemon's output.
func (c *Cluster) Log(name string) string { return c.Path("log", name+".log") }

func (c *Cluster) pidFile(name string) string { return c.Path("run", name+".started") }

// Spawn starts a daemon in a session of its own, so that Ctrl-C does not reach it.
func (c *Cluster) Spawn(name string, env []string, program string, args ...string) error {
	path, err := c.findProgram(program)
	if err != nil {
		return err
	}
	log, err := os.OpenFile(c.Log(name), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := c.Command(context.Background(), path, args...)
	cmd.Env = append(cmd.Env, env...)
	if _, err := cpu.ReadTopology("/sys"); err != nil { // as under gVisor, where slurmd would find no CPU and end
		cmd.Env = append(cmd.Env, fmt.Sprintf("HWLOC_SYNTHETIC=package:1 core:%d pu:1", runtime.NumCPU()))
	}
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = c.Dir, log, log, &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start %s: %w", name, err)
	}
	started, _ := startTime(cmd.Process.Pid)
	go func() { _ = cmd.Wait() }()
	return os.WriteFile(c.pidFile(name), fmt.Appendln(nil, cmd.Process.Pid, started), 0o644)
}

// startTime tells a process from a later one with its pid. It is false once the process has exited.
func startTime(pid int) (uint64, bool) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return 0, false
	}
	stat, err := process.Stat()
	return stat.Starttime, err == nil && (stat.State != "Z" || stat.NumThreads > 1)
}

// PID is that of a daemon that Spawn started, or 0 if it has gone.
func (c *Cluster) PID(name string) int {
	var pid int
	var started uint64
	text, _ := os.ReadFile(c.pidFile(name))
	if _, err := fmt.Sscan(string(text), &pid, &started); err != nil {
		return 0
	}
	if now, alive := startTime(pid); !alive || now != started {
		return 0
	}
	return pid
}

// Kill sends SIGKILL to a daemon, and waits until it has gone.
func (c *Cluster) Kill(name string) error { return c.Signal(name, syscall.SIGKILL) }

// Signal sends a signal that ends a daemon, and waits until it has gone.
func (c *Cluster) Signal(name string, signal syscall.Signal) error {
	if pid := c.PID(name); pid != 0 {
		_ = syscall.Kill(pid, signal) // it may have just gone
	}
	if !poll(stopTimeout, func() bool { return c.PID(name) == 0 }) {
		return fmt.Errorf("%s did not stop", name)
	}
	return nil
}

func poll(longest time.Duration, done func() bool) bool {
	for deadline := time.Now().Add(longest); !done(); time.Sleep(pollInterval) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// Await waits until a daemon is ready. If it dies or time runs out, the error holds the end of its log.
func (c *Cluster) Await(ctx context.Context, name string, ready func() bool) error {
	for !ready() {
		if errors.Is(ctx.Err(), context.Canceled) {
			return ctx.Err()
		}
		if c.PID(name) == 0 {
			return c.failure(name, "ended before it was ready")
		}
		if ctx.Err() != nil {
			return c.failure(name, "is running, but was not ready in time")
		}
		time.Sleep(pollInterval)
	}
	return nil
}

func (c *Cluster) failure(name, what string) error {
	log, _ := os.ReadFile(c.Log(name))
	return fmt.Errorf("%s %s. Its log ends:\n%s", name, what, log[max(len(log)-logTailBytes, 0):])
}

// Stop ends every process of the sandbox, and removes its cgroups and its directory.
func (c *Cluster) Stop() error {
	var left []int
	killAll := func() bool {
		left = c.members()
		for _, pid := range left {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
		return len(left) == 0
	}
	gone := poll(stopTimeout, func() bool { return killAll() && c.removeCgroups() })
	kept := c.keepLogs()
	if !gone {
		return fmt.Errorf("%s is kept, since processes %v or cgroups %v of it remain", c.Dir, left, c.cgroupTrees())
	}
	if c.MadeSlice {
		_ = syscall.Rmdir(systemSlice) // it stays if another sandbox is in it
	}
	// A process that was between fork and exec can have been missed, and still write files.
	var removed error
	poll(stopTimeout, func() bool {
		removed = os.RemoveAll(c.Dir)
		return killAll() && removed == nil
	})
	return errors.Join(kept, removed)
}

// keepLogs leaves out the munge key.
func (c *Cluster) keepLogs() error {
	if c.KeepLogs == "" {
		return nil
	}
	var problems []error
	for _, pattern := range []string{"log/*.log", "etc/*.conf", "etc/*.yaml"} {
		paths, _ := filepath.Glob(c.Path(pattern))
		for _, path := range paths {
			content, err := os.ReadFile(path)
			problems = append(problems, err, os.WriteFile(filepath.Join(c.KeepLogs, filepath.Base(path)), content, 0o644))
		}
	}
	return errors.Join(problems...)
}

func (c *Cluster) members() []int {
	pids := c.cgroupMembers()
	records, _ := filepath.Glob(c.pidFile("*"))
	for _, record := range records {
		pids = append(pids, c.PID(strings.TrimSuffix(filepath.Base(record), ".started")))
	}
	all, _ := procfs.AllProcs()
	for _, process := range all {
		// MPS daemons get a clean environment, and slurmstepd writes its title over its own.
		env, _ := process.Environ()
		if slices.ContainsFunc(env, func(entry string) bool {
			return entry == c.memberMark() || strings.HasPrefix(entry, "CUDA_MPS_LOG_DIRECTORY="+c.Dir+"/")
		}) || c.isStepDaemon(process) {
			pids = append(pids, process.PID)
		}
	}
	return slices.DeleteFunc(pids, func(pid int) bool { return pid <= 0 || pid == os.Getpid() })
}

func (c *Cluster) isStepDaemon(process procfs.Proc) bool {
	if name, _ := process.Comm(); name != "slurmstepd" {
		return false
	}
	files, _ := process.FileDescriptorTargets()
	return slices.ContainsFunc(files, func(file string) bool { return strings.HasPrefix(file, c.Path("log")+"/") })
}

func ownedByUs(dir string) bool {
	info, err := os.Lstat(dir)
	return err == nil && info.Mode().Type() == fs.ModeDir && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid()
}
