package confine

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"cotenant/sandbox/emu/emutest"
)

// testMajor is reserved for local use, so no driver answers: an open that the cgroup lets through
// fails with ENXIO, and one that it denies with EPERM.
const testMajor = 120

// otherGPU is the minor of a device that only Slurm's rules deny.
const otherGPU = 9999

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func giMinor(gpu, gi int) int { return 3 + 135*gpu + 9*gi }

func driverRoot(t testing.TB) string {
	root, minors := emutest.TempDir(t), "config 1\nmonitor 2\n"
	for gpu := range 8 {
		for gi := range 15 {
			minors += fmt.Sprintf("gpu%d/gi%d/access %d\n", gpu, gi, giMinor(gpu, gi))
			for ci := range 8 {
				minors += fmt.Sprintf("gpu%d/gi%d/ci%d/access %d\n", gpu, gi, ci, giMinor(gpu, gi)+1+ci)
			}
		}
	}
	must(t, os.MkdirAll(root+"/proc/driver/nvidia-caps", 0o755))
	must(t, os.WriteFile(root+"/proc/driver/nvidia-caps/mig-minors", []byte(minors), 0o644))
	must(t, os.WriteFile(root+"/proc/devices", fmt.Appendf(nil, "Character devices:\n  1 mem\n%d nvidia-caps\n121 nvidia-caps-imex-channels\n", testMajor), 0o644))
	return root
}

// node has cgroups laid out as Slurm's are, under a name of its own. It touches no others.
type node struct {
	*Confiner
	t      testing.TB
	config Config
	v1     bool
	slurm  string // the cgroup above all jobs
	uid    uint32 // of the tasks that start next
	step   string // the program built around step/confine.c
}

func eachVersion(t *testing.T, test func(*testing.T, *node)) {
	t.Run("v1", func(t *testing.T) { test(t, newNode(t, true)) })
	t.Run("v2", func(t *testing.T) { test(t, newNode(t, false)) })
}

func newNode(t testing.TB, v1 bool) *node {
	name := "test" + rand.Text()
	n := &node{t: t, v1: v1, step: buildStep(t)}
	n.config = Config{DriverRoot: driverRoot(t), RulesDir: t.TempDir(), NodeName: name, GPUMinors: []int{0, 2}, CgroupRoot: "/sys/fs/cgroup"}
	top, magic := "/sys/fs/cgroup/devices/slurm_"+name, int64(unix.CGROUP_SUPER_MAGIC)
	n.slurm = top
	if !v1 {
		if _, err := os.Stat("/sys/fs/cgroup/unified"); err == nil {
			n.config.CgroupRoot = "/sys/fs/cgroup/unified"
		}
		top, magic = filepath.Join(n.config.CgroupRoot, name+".slice"), unix.CGROUP2_SUPER_MAGIC
		n.slurm = filepath.Join(top, name+"_slurmstepd.scope")
	}
	var mount unix.Statfs_t
	if unix.Statfs(filepath.Dir(top), &mount) != nil || mount.Type != magic || os.Geteuid() != 0 || os.Mkdir(top, 0o755) != nil {
		t.Skipf("this needs root and a writable cgroup mount at %s", filepath.Dir(top))
	}
	t.Cleanup(func() { removeCgroups(t, top) })
	must(t, os.MkdirAll(n.slurm, 0o755))
	if _, err := os.Open(n.probeNode(1)); !strings.Contains(fmt.Sprint(err), unix.ENXIO.Error()) {
		t.Skipf("device nodes cannot be tested in the temporary folder: %v", err)
	}
	return n
}

func buildStep(t testing.TB) string {
	step := filepath.Join(t.TempDir(), "step")
	output, err := exec.Command("cc", "-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-o", step, "testdata/step.c", "step/confine.c").CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return step
}

func removeCgroups(t testing.TB, dir string) {
	entries, err := os.ReadDir(dir)
	must(t, err)
	for _, entry := range entries {
		if entry.IsDir() {
			removeCgroups(t, filepath.Join(dir, entry.Name()))
		}
	}
	must(t, os.Remove(dir))
}

func (n *node) startAgent(grants ...Grant) {
	var err error
	n.Confiner, err = New(n.config)
	must(n.t, err)
	must(n.t, n.Sync(grants))
}

// probeNode makes a node that anyone may read, as nvidia-modprobe does on any user's request.
func (n *node) probeNode(minor int) string {
	path := filepath.Join(n.config.DriverRoot, "probe"+strconv.Itoa(minor))
	if err := unix.Mknod(path, unix.S_IFCHR|0o444, int(unix.Mkdev(testMajor, uint32(minor)))); err != nil && !os.IsExist(err) {
		n.t.Skipf("device nodes cannot be created: %v", err)
	}
	return path
}

// task is a shell in a step's cgroup, which opens the files that it is told to.
type task struct {
	node    *node
	job     uint32
	pid     int
	paths   io.Writer
	answers *bufio.Scanner
}

func (n *node) startStep(job uint32, step int) *task {
	k := n.forkTask(job, step)
	k.runHook()
	return k
}

func (n *node) forkTask(job uint32, step int) *task {
	// On v2 the name is not the job id, as from Slurm 26.05.
	jobDir := filepath.Join(n.slurm, fmt.Sprintf("s%dx", job))
	if n.v1 {
		jobDir = filepath.Join(n.slurm, "uid_1000", fmt.Sprintf("job_%d", job))
	}
	dir := filepath.Join(jobDir, fmt.Sprintf("step_%d", step), "user", "task_0")
	must(n.t, os.MkdirAll(dir, 0o755))
	n.applySlurmRules(jobDir)

	shell := exec.Command("sh", "-c", `while read -r path; do cat "$path" 2>&1; done`)
	shell.Env = append(os.Environ(), "LC_ALL=C")
	shell.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: n.uid, Gid: n.uid + 1}}
	paths, err := shell.StdinPipe()
	must(n.t, err)
	answers, err := shell.StdoutPipe()
	must(n.t, err)
	must(n.t, shell.Start())
	n.t.Cleanup(func() {
		paths.Close()
		_ = shell.Wait()
	})
	k := &task{n, job, shell.Process.Pid, paths, bufio.NewScanner(answers)}
	must(n.t, os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(k.pid)), 0))
	return k
}

func (k *task) runHook() {
	if output, err := exec.Command(k.node.step, k.node.config.RulesDir, fmt.Sprint(k.job), fmt.Sprint(k.pid)).CombinedOutput(); err != nil {
		k.node.t.Fatalf("%v: %s", err, output)
	}
}

func (n *node) applySlurmRules(jobDir string) {
	if n.v1 {
		must(n.t, os.WriteFile(jobDir+"/devices.deny", fmt.Appendf(nil, "c %d:%d rwm", testMajor, otherGPU), 0))
		return
	}
	program, err := ebpf.NewProgram(filterSpec(testMajor, []int{otherGPU}, nil, false))
	if os.IsPermission(err) {
		n.t.Skipf("device filters cannot be loaded: %v", err)
	}
	must(n.t, err)
	defer program.Close()
	dir, err := os.Open(jobDir)
	must(n.t, err)
	defer dir.Close()
	must(n.t, link.RawAttachProgram(link.RawAttachProgramOptions{Target: int(dir.Fd()), Program: program, Attach: ebpf.AttachCGroupDevice, Flags: unix.BPF_F_ALLOW_OVERRIDE}))
}

func (k *task) attach() *task {
	must(k.node.t, k.node.Attach(k.job, fmt.Sprintf("/proc/%d/cgroup", k.pid)))
	return k
}

func (k *task) canOpen(minor int) bool {
	fmt.Fprintln(k.paths, k.node.probeNode(minor))
	k.answers.Scan()
	answer := k.answers.Text()
	if !strings.Contains(answer, "not permitted") && !strings.Contains(answer, "No such device") {
		k.node.t.Fatalf("opening minor %d: %q", minor, answer)
	}
	return strings.Contains(answer, "No such device")
}

// wantOnly checks that the task opens these grants, a GPU that is not ours, and nothing else.
func (k *task) wantOnly(grants ...Grant) {
	t := k.node.t
	t.Helper()
	notOurs := giMinor(1, 1)
	open := []int{notOurs}
	if !k.node.config.DenyMonitor {
		open = append(open, 2)
	}
	for _, g := range grants {
		open = append(open, giMinor(g.GPUMinor, g.GPUInstance), giMinor(g.GPUMinor, g.GPUInstance)+1+g.ComputeInstance)
	}
	probes := []int{1, 2, otherGPU, notOurs, giMinor(0, 0), giMinor(3, 0) - 1}
	for _, instance := range []int{giMinor(0, 1), giMinor(0, 2), giMinor(2, 1)} {
		probes = append(probes, instance, instance+1, instance+2)
	}
	for _, minor := range probes {
		if got := k.canOpen(minor); got != slices.Contains(open, minor) {
			t.Errorf("job %d can open minor %d: %v", k.job, minor, got)
		}
	}
}
