package emu_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"cotenant/sandbox/emu"
	"cotenant/sandbox/emu/emutest"
)

// daemon is a control program with a pipe directory of its own, which its rig's programs use.
type daemon struct {
	rig
	program, dir string
}

func newDaemon(r rig, program string) daemon {
	dir := emutest.TempDir(r.t)
	d := daemon{r.with("CUDA_MPS_PIPE_DIRECTORY="+dir, "CUDA_MPS_LOG_DIRECTORY="+dir), program, dir}
	r.t.Cleanup(func() {
		quit := exec.Command(program)
		quit.Env, quit.Stdin = d.env, strings.NewReader("quit -t 0\n")
		_ = quit.Run() // it may have quit already
	})
	return d
}

func standIn(r rig) daemon { return newDaemon(r, filepath.Join(r.BinDir(), "nvidia-cuda-mps-control")) }

func startDaemon(r rig, options ...string) daemon {
	d := standIn(r)
	equal(r.t, d.run("", append(options, "-d")...), reply{})
	return d
}

type reply struct {
	Text, Complaint string
	Status          int
}

func (d daemon) run(input string, options ...string) reply {
	command := d.command(d.program, options...)
	// Files, since NVIDIA's daemon keeps its parent's pipes open.
	stdout, stderr := must(os.CreateTemp(d.dir, "out")), must(os.CreateTemp(d.dir, "err"))
	defer stdout.Close()
	defer stderr.Close()
	command.Stdin, command.Stdout, command.Stderr = strings.NewReader(input), stdout, stderr
	_ = command.Run()
	return reply{string(must(os.ReadFile(stdout.Name()))), string(must(os.ReadFile(stderr.Name()))), command.ProcessState.ExitCode()}
}

func (d daemon) ask(words ...any) string {
	return strings.TrimSpace(d.run(fmt.Sprintln(words...)).Text)
}

func TestTheStandInAnswersAsNVIDIAsDaemonDoes(t *testing.T) {
	program := filepath.Join(emutest.NVIDIA(t, "driver"), "usr/bin/nvidia-cuda-mps-control")
	version := "535"
	if strings.Contains(string(must(os.ReadFile(program))), "get_server_status") {
		version = "550"
	}
	r := newRig(t, emu.Spec{Driver: version})
	theirs, ours := newDaemon(r, program), standIn(r)
	compare := func(input string, options ...string) {
		t.Helper()
		if want, got := theirs.run(input, options...), ours.run(input, options...); got != want {
			t.Errorf("%q %v: got %+v, want %+v", input, options, got, want)
		}
	}
	compare("ps\n")
	compare("", "-multiuser-server")
	compare("", "-d", "-multiuser-server")
	compare("", "-d")
	compare("", "-d")
	for line := range strings.Lines(string(must(os.ReadFile("testdata/mps-commands.txt")))) {
		compare(line)
	}
	compare("get_default_client_priority\nbogus\n")
	for _, d := range []daemon{theirs, ours} {
		_, err := os.Stat(filepath.Join(d.dir, "nvidia-cuda-mps-control.pid"))
		equal(t, err == nil, version != "535")
		d.ask("quit")
		eventually(t, "the daemon is gone", func() bool { return strings.HasPrefix(d.run("ps\n").Complaint, "Cannot find") })
	}
}

func TestMPSClientsOverlapAtTheirPercentage(t *testing.T) {
	r := newRig(t, emu.Spec{})
	d := startDaemon(r)
	a, b := d.with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25").hog(), d.with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50").hog()
	r.wantShares(map[*load]float64{a: 0.25, b: 0.5})
	c := d.with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50").hog()
	r.wantShares(map[*load]float64{a: 0.2, b: 0.4, c: 0.4})
	half := 2000 / (2000 + float64(r.SwitchCost().Microseconds())) / 2
	r.wantShares(map[*load]float64{r.hog(): half, b: 0.4 * half})
}

func TestMPSLimitsOnlyGoDownAndHoldForEachProcess(t *testing.T) {
	r := newRig(t, emu.Spec{GPUs: 2})
	uuid := r.GPUs()[0].UUID
	d := standIn(r)
	limited := d.with("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=1G")
	equal(t, limited.outcome("alloc=2G"), "success") // no daemon, so no limit

	confined := d
	confined.rig = d.with("CUDA_VISIBLE_DEVICES=" + uuid)
	equal(t, confined.run("", "-d"), reply{})
	d.ask("set_default_device_pinned_mem_limit 0 4G")
	d.ask("set_default_active_thread_percentage 50")
	d.holder("3G")
	equal(t, d.with("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=9G", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=90").first("info"),
		result{Devices: 1, SMs: 54, MPS: 1, UUID: uuid, FreeBytes: 4096*mib - contextBytes})
	equal(t, limited.outcome("alloc=1G"), "CUDA_ERROR_OUT_OF_MEMORY")
	equal(t, d.with("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="+uuid+"=1536MB").first("fill=2M").Bytes, 1536*mib-contextBytes)
	equal(t, d.with("CUDA_VISIBLE_DEVICES=1").outcome("info"), "CUDA_ERROR_NO_DEVICE")

	server := d.ask("get_server_list")
	d.ask("set_device_pinned_mem_limit", server, "0 8G")
	equal(t, d.ask("set_active_thread_percentage", server, 25), "25.0")
	got := d.first("info")
	equal(t, []uint64{uint64(got.SMs), got.FreeBytes}, []uint64{26, 8192*mib - contextBytes})
}

func TestAServerTakesOnlySoManyClients(t *testing.T) {
	crowd := compile(t, "crowd", "-L", emutest.Product(t, "emu"), "-lcuda")
	for driver, limit := range map[string]int{"580": 48, "595": 60} {
		d := startDaemon(newRig(t, emu.Spec{Driver: driver}))
		command := d.command(crowd, "61")
		input := must(command.StdinPipe())
		equal(t, d.start(command).next().Processes, limit)
		equal(t, d.outcome("info"), "CUDA_ERROR_MPS_MAX_CLIENTS_REACHED")
		check(t, input.Close())
		eventually(t, "there is room again", func() bool { return d.outcome("info") == "success" })
	}
}

func TestAClientNeedsItsServersSharedMemory(t *testing.T) {
	d := startDaemon(newRig(t, emu.Spec{}))
	private := func(program ...string) *exec.Cmd {
		return d.command("unshare", append([]string{"-cm", "--keep-caps", "sh", "-c", `mount -t tmpfs none /dev/shm && exec "$@"`, "-"}, program...)...)
	}
	if output, err := private("true").CombinedOutput(); err != nil {
		t.Skipf("cannot mount a private /dev/shm: %v: %s", err, output)
	}
	equal(t, d.start(private(emutest.Product(t, "gpuload"), "info")).end(), "CUDA_ERROR_MPS_CONNECTION_FAILED")
}

func TestNVMLChargesMPSWorkToTheServer(t *testing.T) {
	r := newRig(t, emu.Spec{})
	d := startDaemon(r)
	client := d.hog()
	server := uint32(must(strconv.Atoi(d.ask("get_server_list"))))
	equal(t, d.ask("get_client_list", server), strconv.Itoa(client.Process.Pid))
	equal(t, strings.Fields(d.ask("ps"))[6], strconv.Itoa(client.Process.Pid))
	_, gpu := r.nvml(0)
	equal(t, pids(ok(gpu.GetComputeRunningProcesses())), []int{int(server)})
	equal(t, pids(ok(gpu.GetMPSComputeRunningProcesses())), []int{client.Process.Pid})
	eventually(t, "there is a sample", func() bool {
		samples, _ := gpu.GetProcessUtilization(0)
		return len(samples) == 1 && samples[0].Pid == server
	})
}

func TestAFaultReachesEveryClientOfTheServer(t *testing.T) {
	d := startDaemon(newRig(t, emu.Spec{}))
	neighbour, sleeper := d.hog(), d.holder("1M")
	server := d.ask("get_server_list")
	culprit := d.start(d.gpuload("fault"))
	equal(t, culprit.end(), "CUDA_ERROR_ILLEGAL_ADDRESS")
	equal(t, neighbour.end(), "CUDA_ERROR_ILLEGAL_ADDRESS")
	equal(t, d.ask("get_server_status", server), "FAULT")
	log := string(must(os.ReadFile(filepath.Join(d.dir, "server.log"))))
	equal(t, strings.Count(log, fmt.Sprintf("Client {PID: %d, Context: 1} encountered a fatal GPU error.", culprit.Process.Pid)), 1)
	equal(t, d.outcome("info"), "CUDA_ERROR_MPS_SERVER_NOT_READY")
	sleeper.kill()
	equal(t, d.ask("get_server_status", server), "ACTIVE")
	equal(t, d.outcome("busy=0"), "success")
}

func TestKillingABusyClientIsSafeOnlyAfterTerminateClient(t *testing.T) {
	d := startDaemon(newRig(t, emu.Spec{}))
	neighbour := d.hog()
	server := d.ask("get_server_list")
	d.hog().kill()
	equal(t, d.ask("get_server_status", server), "ACTIVE")

	check(t, d.SetUnsafeKill(true))
	terminated := d.hog()
	equal(t, d.ask("terminate_client", server, terminated.Process.Pid), "0")
	equal(t, terminated.end(), "CUDA_ERROR_MPS_CLIENT_TERMINATED")
	d.holder("1M").kill()
	equal(t, d.ask("get_server_status", server), "ACTIVE")
	d.hog().kill()
	equal(t, neighbour.end(), "CUDA_ERROR_ILLEGAL_ADDRESS")
}

func TestQuitWaitsForClientsUntilItsTimeout(t *testing.T) {
	d := startDaemon(newRig(t, emu.Spec{}))
	client := d.hog()
	server := must(strconv.Atoi(d.ask("get_server_list")))
	equal(t, d.ask("shutdown_server", server), "")
	equal(t, d.ask("get_server_list"), strconv.Itoa(server))
	equal(t, d.run("quit -t 1\n"), reply{})
	equal(t, client.end(), "CUDA_ERROR_MPS_RPC_FAILURE")
	equal(t, syscall.Kill(server, 0), error(syscall.ESRCH))
	equal(t, d.run("", "-d"), reply{})
}

func TestAServerServesOneUserUnlessItIsMultiuser(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("acting as a second user needs root")
	}
	r := newRig(t, emu.Spec{})
	gpuload := filepath.Join(r.BinDir(), "gpuload")
	check(t, exec.Command("install", emutest.Product(t, "gpuload"), gpuload).Run())
	asNobody := func(d daemon) *load {
		command := d.command(gpuload, "--json", "info")
		command.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		return d.start(command)
	}

	shared := startDaemon(r, "-multiuser-server")
	shared.holder("1M")
	equal(t, asNobody(shared).next().MPS, 1)

	d := startDaemon(r)
	first, second := d.holder("1M"), asNobody(d)
	eventually(t, "the second user waits", func() bool {
		return strings.Contains(string(must(os.ReadFile(filepath.Join(d.dir, "control.log")))), "from user 65534: Server is not ready")
	})
	equal(t, d.ask("get_client_list", d.ask("get_server_list")), strconv.Itoa(first.Process.Pid))
	first.kill()
	equal(t, second.next().MPS, 1)
}
