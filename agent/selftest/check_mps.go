package selftest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"cotenant/agent/mps"
	"cotenant/agent/share"
)

const (
	nobody  = 65534
	smGroup = 8 // a thread limit is rounded to at most this many SMs
)

var mpsChecks = []check{
	{"mps.replies", mpsControl | soleUse, checkReplies,
		"The daemon lists servers and clients as bare pids, reads limits back, and exits 0 when it rejects a command."},
	{"mps.limits", mpsControl | soleUse, checkMPSLimits,
		"A client gets its part of the SMs and its memory, and without its variables no more than the server's ceiling."},
	{"mps.nvml", mpsControl | soleUse, checkMPSInNVML,
		"One of NVML's two lists gives an MPS client's memory. Its busy time may go to the server."},
	{"mps.overlap", mpsControl | soleUse, checkOverlap,
		"Two clients with half the threads each run side by side, at 85% of their speed alone or better."},
	{"mps.multi-user", mpsControl | soleUse, checkMultiUser,
		"Where the driver has a multi-user server, another user can be its client but cannot change its limits."},
	{"mps.private-shm", mpsControl | soleUse, checkPrivateShm,
		"Nothing. A client with a /dev/shm of its own, as job_container/tmpfs gives it, may not reach the server."},
	{"mps.partitions", mpsControl | soleUse, checkPartitions,
		"Nothing yet. Static SM partitions would be of use if one can be added while clients run."},
	{"mps.namespaces", mpsControl | soleUse, checkNamespaces,
		"An MPS v3 namespace holds a client to its memory limit. It would cap a whole job if its clients share that limit."},
}

// halfLimits are for a job with half a GPU's threads and 1 GiB, set as the agent sets them.
func (t *trial) halfLimits() mps.Limits {
	return mps.Limits{ThreadPercent: 50, MemoryBytes: capBytes + t.reserve()}
}

// startDaemon fills in and starts a daemon in a private folder, which no other process can find.
func (t *trial) startDaemon(daemon mps.Daemon) (*mps.Daemon, error) {
	dir, err := t.tempDir()
	if err != nil {
		return nil, err
	}
	daemon.Control, daemon.Dir, daemon.GPU = t.settings().MPS.Control, dir, t.gpu.UUID
	daemon.UID, daemon.GID = os.Geteuid(), os.Getegid()
	t.atEnd(func() {
		t.keepLog(filepath.Join(dir, "log", "server.log"))
		_ = daemon.Stop(context.WithoutCancel(t.ctx)) // its folder goes with ours in any case
	})
	return &daemon, daemon.Start(t.ctx)
}

// keepLog quotes the end of a log: the only word on why a server failed.
func (t *trial) keepLog(path string) {
	log, _ := os.ReadFile(path)
	lines := slices.Collect(strings.Lines(string(log)))
	for _, line := range lines[max(len(lines)-15, 0):] {
		t.raw("%s: %s", filepath.Base(path), line)
	}
}

// serve gives a daemon, and the variables of a client with halfLimits.
func (t *trial) serve() (*mps.Daemon, environment, error) {
	daemon, err := t.startDaemon(mps.Daemon{})
	if err != nil {
		return nil, nil, err
	}
	return daemon, daemon.ClientEnv(t.halfLimits()), daemon.SetLimits(t.ctx, t.halfLimits())
}

// tell sends a command and keeps its exact reply.
func (t *trial) tell(daemon *mps.Daemon, format string, args ...any) (string, error) {
	command := fmt.Sprintf(format, args...)
	reply, err := daemon.Ask(t.ctx, command)
	if err != nil {
		t.raw("%v", err)
	} else {
		t.raw("%s -> %q", command, reply)
	}
	return reply, err
}

// startClient gives a busy process and its server's pid. A client that finds no daemon runs on without one.
func (t *trial) startClient(daemon *mps.Daemon, env environment) (*process, int, error) {
	client, err := t.startBusy(env)
	if err != nil {
		return nil, 0, err
	}
	servers, err := t.tell(daemon, "get_server_list")
	server, _ := strconv.Atoi(servers)
	if err != nil || server == 0 {
		return nil, 0, errors.Join(fmt.Errorf("with a client running, get_server_list gives %q and not one pid", servers), err)
	}
	clients, err := t.tell(daemon, "get_client_list %d", server)
	if strings.Trim(clients, "0123456789 \t\r\n") != "" || !slices.Contains(strings.Fields(clients), strconv.Itoa(client.pid())) {
		return nil, 0, errors.Join(fmt.Errorf("get_client_list gives %q and not bare pids with %d", clients, client.pid()), err)
	}
	return client, server, nil
}

func checkReplies(t *trial) error {
	daemon, env, err := t.serve()
	if err != nil {
		return err
	}
	_, server, err := t.startClient(daemon, env)
	if err != nil {
		return err
	}
	problems := []error{daemon.SetLimits(t.ctx, mps.Limits{ThreadPercent: 37.5, MemoryBytes: 2560 * share.MiB})}
	for _, command := range []string{
		"get_server_status SERVER", "ps", "get_device_client_list",
		"get_default_active_thread_percentage", "get_active_thread_percentage SERVER",
		"get_default_device_pinned_mem_limit 0", "get_device_pinned_mem_limit SERVER 0", "get_default_client_priority",
		"set_active_thread_percentage SERVER 150", "get_client_list 1", "bogus",
	} {
		reply, err := t.tell(daemon, "%s", strings.Replace(command, "SERVER", strconv.Itoa(server), 1))
		problems = append(problems, err)
		if strings.HasPrefix(command, "get_server_status") && strings.Contains(reply, "FAULT") {
			problems = append(problems, fmt.Errorf("a sound server's status is %q, which the agent takes for a fault", reply))
		}
	}
	t.see("the limits were set to 37.5%% and 2560M with a client running, and read back")
	return errors.Join(problems...)
}

func checkMPSLimits(t *trial) error {
	whole, err := t.ask("info", nil, t.gpuload("info"))
	if err != nil {
		return err
	}
	daemon, _, err := t.serve()
	if err != nil {
		return err
	}
	own := mps.Limits{ThreadPercent: 25, MemoryBytes: capBytes/2 + t.reserve()}
	env := daemon.ClientEnv(own)
	unset := environment{"CUDA_MPS_PIPE_DIRECTORY": env["CUDA_MPS_PIPE_DIRECTORY"]}
	return errors.Join(t.judgeClient("own", env, own, whole.SMs), t.judgeClient("unset", unset, t.halfLimits(), whole.SMs))
}

func (t *trial) judgeClient(name string, env environment, limits mps.Limits, allSMs int) error {
	const step = 16 * share.MiB
	p, info, err := t.startUntil("info", env, t.gpuload("info", "fill=16M"))
	if err != nil {
		return err
	}
	filled, err := p.await("fill")
	if err = errors.Join(err, p.wait()); err != nil {
		return err
	}
	t.figure(name+" limits: SMs", float64(info.SMs), fmt.Sprint("of ", allSMs))
	t.size(name+" limits: allocated", filled.Bytes)
	switch wanted := int(float64(allSMs) * limits.ThreadPercent / 100); {
	case info.SMs > wanted+smGroup || info.SMs < wanted-smGroup:
		return fmt.Errorf("with %s limits, %.0f%% of the threads gives %d of %d SMs", name, limits.ThreadPercent, info.SMs, allSMs)
	case filled.Bytes > limits.MemoryBytes:
		return fmt.Errorf("with %s limits, a client allocated %d MiB past its limit", name, (filled.Bytes-limits.MemoryBytes)/share.MiB)
	case filled.Bytes+step < limits.MemoryBytes-t.reserve():
		return fmt.Errorf("with %s limits, a client gets only %d of its %d MiB: raise memory.context_reserve",
			name, filled.Bytes/share.MiB, (limits.MemoryBytes-t.reserve())/share.MiB)
	}
	return nil
}

func checkMPSInNVML(t *trial) error {
	daemon, env, err := t.serve()
	if err != nil {
		return err
	}
	client, server, err := t.startClient(daemon, env)
	if err != nil {
		return err
	}
	var busy map[int]float64
	t.eventually(func() bool {
		busy = t.gpu.Read().ProcessBusy
		return busy[server]+busy[client.pid()] > 0
	})
	compute, underMPS := t.gpu.ProcessLists()
	for _, pid := range []int{client.pid(), server} {
		t.see("%s: in the compute list: %t; in the MPS list: %t; given busy time: %t",
			map[bool]string{false: "client", true: "server"}[pid == server],
			slices.Contains(compute, pid), slices.Contains(underMPS, pid), busy[pid] > 0)
	}
	memory := t.gpu.ProcessMemory()
	if memory[client.pid()] < busyBytes {
		return errors.New("neither list gives the client's memory under its pid, so the watchdog is blind under MPS")
	}
	t.size("client's context", memory[client.pid()]-busyBytes)
	if bytes, listed := memory[server]; listed {
		t.size("server", bytes)
	}
	return nil
}

func checkOverlap(t *trial) error {
	_, env, err := t.serve()
	if err != nil {
		return err
	}
	return t.overlap(runner{env, t.saturating()})
}

func (t *trial) overlap(client runner) error {
	alone, err := t.speedAlone(client)
	if err != nil {
		return err
	}
	results, err := t.race(client, client)
	if err != nil {
		return err
	}
	return t.expect("slower client's speed", min(results[0].Speed, results[1].Speed)/alone, 0.85, 1.15)
}

func checkMultiUser(t *trial) error {
	if os.Geteuid() != 0 {
		return skipped("a multi-user server needs root")
	}
	daemon, err := t.startDaemon(mps.Daemon{MultiUser: true})
	if err != nil {
		t.see("no multi-user server starts: %v", err)
		t.observe("leave mps.multi_user off with this driver")
		return nil
	}
	env := environment(daemon.ClientEnv(t.halfLimits()))
	if err := daemon.SetLimits(t.ctx, t.halfLimits()); err != nil {
		return err
	}
	_, server, err := t.startClient(daemon, env)
	if err != nil {
		return err
	}
	if err := t.runAsStranger(daemon, env); err != nil {
		return err
	}
	t.see("another user ran beside root's client")

	stranger := *daemon
	stranger.UID, stranger.GID = nobody, nobody
	t.raw("as another user:")
	_, _ = t.tell(&stranger, "ps") // a refusal is an answer too
	_, _ = t.tell(&stranger, "set_active_thread_percentage %d 90", server)
	t.raw("as root:")
	reply, err := t.tell(daemon, "get_active_thread_percentage %d", server)
	if percent, _ := strconv.ParseFloat(reply, 64); err == nil && percent != t.halfLimits().ThreadPercent {
		return fmt.Errorf("another user changed the server's thread limit to %q: leave mps.multi_user off", reply)
	}
	return err
}

// runAsStranger uses a copy of gpuload, since the products may be in root's home.
func (t *trial) runAsStranger(daemon *mps.Daemon, env environment) error {
	argv := t.gpuload("busy=1ms", "info")
	program, err := os.ReadFile(argv[0])
	argv[0] = filepath.Join(daemon.Dir, gpuloadFile)
	if err == nil {
		err = errors.Join(os.WriteFile(argv[0], program, 0o755), os.Chmod(argv[0], 0o755), os.Chmod(t.dir, 0o711),
			os.Chmod(daemon.Dir, 0o711), os.Chmod(env["CUDA_MPS_PIPE_DIRECTORY"], 0o755))
	}
	if err != nil {
		return err
	}
	t.atEnd(func() { _ = os.Chmod(t.dir, 0o700) })
	p, err := t.startAs(asStranger, env, argv)
	if err != nil {
		return skipped(fmt.Sprintf("another user cannot run a program in TMPDIR: %v", err))
	}
	info, err := p.await("info")
	if err != nil {
		return fmt.Errorf("another user cannot join the server: %w", err)
	}
	own, err := t.ask("info", env, t.gpuload("info"))
	if err == nil && info.SMs != own.SMs {
		return fmt.Errorf("another user's process has %d SMs and not a client's %d, so it went around the server", info.SMs, own.SMs)
	}
	return errors.Join(err, p.wait())
}

func checkPrivateShm(t *trial) error {
	private := []string{"unshare", "--mount", "sh", "-c", `mount -t tmpfs tmpfs /dev/shm && exec "$@"`, "sh"}
	if err := t.run(nil, append(private, "true")); err != nil {
		return skipped(fmt.Sprintf("no private /dev/shm can be made, which needs root: %v", err))
	}
	_, env, err := t.serve()
	if err != nil {
		return err
	}
	ordinary, err := t.ask("info", env, t.gpuload("info"))
	if err != nil {
		return err
	}
	client, err := t.start(env, append(private, t.gpuload("busy=1ms", "info")...))
	if err != nil {
		return err
	}
	if !t.eventually(client.hasEnded) {
		t.observe("the client hangs")
	} else if info, err := client.await("info"); err != nil {
		t.observe(fmt.Sprintf("the client fails: %v", err))
	} else {
		t.observe(fmt.Sprintf("the client runs, and is under the server's limits: %t", info.SMs == ordinary.SMs))
	}
	return nil
}

// partitionID finds the id in both known forms of the reply to sm_partition add.
var partitionID = regexp.MustCompile(`GPU-[0-9a-f-]+/\S+`)

func checkPartitions(t *trial) error {
	daemon, err := t.startDaemon(mps.Daemon{Flags: []string{"-S"}})
	if err != nil {
		t.raw("%v", err)
		return skipped("the daemon does not start with -S, which came with CUDA 13.1")
	}
	reply, err := t.tell(daemon, "sm_partition add %s 2", t.gpu.UUID)
	id := partitionID.FindString(reply)
	if err != nil || id == "" {
		return skipped("the daemon made no partition; its reply is kept")
	}
	env := environment{"CUDA_MPS_SM_PARTITION": id, "CUDA_MPS_PIPE_DIRECTORY": daemon.ClientEnv(mps.Limits{})["CUDA_MPS_PIPE_DIRECTORY"]}
	t.observe("cotenant does not use partitions")
	if _, err := t.startBusy(env); err != nil {
		t.see("no client ran in the partition: %v", err)
		return nil
	}
	reply, _ = t.tell(daemon, "sm_partition add %s 2", t.gpu.UUID)
	_, _ = t.tell(daemon, "lspart")
	t.see("a partition can be added while a client runs: %t", partitionID.MatchString(reply))
	return nil
}
