package mps

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"cotenant/agent/proc"
)

// maxPipeDir leaves room for the daemon's socket names within a Unix socket's 107 bytes.
const maxPipeDir = 85

// Daemon is one control daemon, for one GPU and one user. One goroutine uses it at a time.
type Daemon struct {
	Control   string // the control program
	Dir       string // root's; holds the user's pipe and log folders
	GPU       string // UUID
	UID, GID  int
	MultiUser bool // one root server for all users; Start fails on a driver that has none

	Flags []string // more of the daemon's options

	process   identity
	logOffset int64
}

// identity tells a process from a later one with its pid.
type identity struct {
	pid     int
	started uint64
}

func (d *Daemon) pipeDir() string { return filepath.Join(d.Dir, "pipe") }
func (d *Daemon) logDir() string  { return filepath.Join(d.Dir, "log") }
func (d *Daemon) marker() string  { return "CUDA_MPS_PIPE_DIRECTORY=" + d.pipeDir() }

// Alive tells cheaply whether the daemon that Start found is still there. A client that finds no
// daemon runs outside MPS, with no limits and no error.
func (d *Daemon) Alive() bool {
	stat, found := proc.ReadStat(d.process.pid)
	return found && stat.Started == d.process.started && !stat.Zombie
}

// Start adopts the daemon that answers in Dir, or starts one.
func (d *Daemon) Start(ctx context.Context) error {
	if len(d.pipeDir()) > maxPipeDir {
		return fmt.Errorf("%s is too long for MPS's sockets: choose a shorter run_dir", d.pipeDir())
	}
	// The servers of a daemon that died or hangs are left to their clients until Stop.
	var earlier []identity
	if _, err := d.servers(ctx); err != nil {
		earlier = d.processes()
		if err := d.launch(ctx); err != nil {
			return err
		}
	}
	processes := slices.DeleteFunc(d.processes(), func(process identity) bool { return slices.Contains(earlier, process) })
	if len(processes) == 0 {
		return fmt.Errorf("the MPS daemon in %s answers, but its process cannot be found", d.Dir)
	}
	d.process, d.logOffset = processes[0], 0
	if info, err := os.Lstat(d.serverLog()); err == nil {
		d.logOffset = info.Size()
	}
	return d.ReplaceFaulted(ctx, false)
}

func (d *Daemon) launch(ctx context.Context) error {
	if err := errors.Join(os.RemoveAll(d.Dir), os.MkdirAll(d.Dir, 0o711)); err != nil {
		return err
	}
	// Driver 535 obeys anyone who reaches its socket, so only the folder's mode keeps others out.
	mode, args := os.FileMode(0o700), append([]string{"-d"}, d.Flags...)
	if d.MultiUser {
		mode, args = 0o755, append(args, "-multiuser-server")
	}
	for _, dir := range []string{d.pipeDir(), d.logDir()} {
		if err := errors.Join(os.Mkdir(dir, mode), os.Chown(dir, d.UID, -1)); err != nil {
			return err
		}
	}
	if _, err := d.run(ctx, "", args...); err != nil {
		return fmt.Errorf("start %s (is NVIDIA's MPS package installed?): %w", d.Control, err)
	}
	_, err := d.servers(ctx)
	return err
}

// Stop ends the daemon and its servers, and removes Dir.
func (d *Daemon) Stop(ctx context.Context) error {
	_, _ = d.command(ctx, "quit -t 1") // its exit status says nothing
	for deadline := time.Now().Add(2 * time.Second); d.Alive() && time.Now().Before(deadline); {
		time.Sleep(2 * time.Millisecond)
	}
	d.kill()
	return os.RemoveAll(d.Dir)
}

func (d *Daemon) kill() {
	for _, process := range d.processes() {
		_ = syscall.Kill(process.pid, syscall.SIGKILL)
	}
}

// processes finds the daemon and its servers, oldest first. Driver 535 writes no pid file.
func (d *Daemon) processes() []identity {
	if _, err := os.Stat(d.Dir); err != nil {
		return nil
	}
	all, _ := procfs.AllProcs()
	var found []identity
	for _, process := range all {
		if name, _ := process.Comm(); !strings.HasPrefix(name, "nvidia-cuda-mps") {
			continue
		}
		// Jobs get the pipe directory too, but not the log directory.
		env, _ := process.Environ()
		stat, err := process.Stat()
		if err == nil && slices.Contains(env, d.marker()) && slices.Contains(env, "CUDA_MPS_LOG_DIRECTORY="+d.logDir()) {
			found = append(found, identity{pid: process.PID, started: stat.Starttime})
		}
	}
	slices.SortStableFunc(found, func(a, b identity) int { return int(a.started) - int(b.started) })
	return found
}
