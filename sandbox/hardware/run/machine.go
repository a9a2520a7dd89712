package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// containerDriver is where NVIDIA's containers have the driver's programs.
const containerDriver = "/usr/local/nvidia/bin"

// describeMachine is what it takes to explain a failure from afar.
const describeMachine = `set -x; uname -a; cat /etc/os-release; id; ulimit -a; echo "$PATH" "$LD_LIBRARY_PATH"
grep -e cgroup -e ' /tmp ' -e ' /dev/shm ' /proc/mounts; cat /proc/self/cgroup /sys/fs/cgroup/cgroup.controllers /sys/fs/cgroup/cgroup.subtree_control
ls -l /dev/nvidia* /sys/devices/system/cpu/cpu0/topology; cat /proc/driver/nvidia/version
command -v nvidia-cuda-mps-control nvidia-cuda-mps-server; nvidia-smi -q`

func (s *session) prepareMachine(ctx context.Context) {
	_ = os.Setenv("PATH", os.Getenv("PATH")+":"+containerDriver) // cannot fail
	if !hasLoopback() {
		if err := privateLoopback(); err != nil {
			fmt.Fprintln(os.Stderr, "cotenant-hardware: Slurm needs 127.0.0.1: bring the interface lo up, or run as root:", err)
		}
	}
	_ = s.execute(ctx, "machine", cleanUpTime, "sh", "-c", describeMachine) // no machine has all of it
}

// warmFrameworks reads their gigabytes from disk while the first checks run.
func (s *session) warmFrameworks(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for _, module := range []string{"torch, torch._dynamo", "jax"} {
			// The checks say what is missing. PyTorch makes a cache folder in TMPDIR.
			_ = s.execute(ctx, "import", 2*time.Minute, "env", "TMPDIR="+s.logs, "nice", s.python, "-c", "import "+module)
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

func hasLoopback() bool {
	lo, err := net.InterfaceByName("lo")
	return err != nil || lo.Flags&net.FlagUp != 0
}

// privateLoopback gives the programs that this goroutine starts a network of their own, and leaves the machine's alone.
func privateLoopback() error {
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return err
	}
	socket, socketErr := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	request, err := unix.NewIfreq("lo")
	if err := errors.Join(socketErr, err); err != nil {
		return err
	}
	defer unix.Close(socket)
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
