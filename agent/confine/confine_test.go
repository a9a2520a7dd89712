package confine

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

var (
	first  = Grant{JobID: 1, GPUMinor: 0, GPUInstance: 1}
	second = Grant{JobID: 12, GPUMinor: 0, GPUInstance: 2}
)

func TestEachJobOpensOnlyItsOwnInstance(t *testing.T) {
	eachVersion(t, func(t *testing.T, n *node) {
		beforeAgent := n.startStep(100, 0)
		n.startAgent()
		beforeInstance := n.startStep(101, 0)
		beforeAgent.wantOnly()
		beforeInstance.wantOnly()

		must(t, n.Sync([]Grant{first, second}))
		a, b := n.startStep(1, 0).attach(), n.startStep(12, 0).attach()
		a.wantOnly(first)
		b.wantOnly(second)
		for _, noGPU := range []*task{beforeAgent, beforeInstance, n.startStep(102, 0)} {
			noGPU.wantOnly()
		}
	})
}

func TestTheAdminCanDenyTheMonitorCapability(t *testing.T) {
	eachVersion(t, func(_ *testing.T, n *node) {
		n.config.DenyMonitor = true
		n.startAgent(first)
		n.startStep(1, 0).attach().wantOnly(first)
	})
}

// The verifier refuses the stand-in just as one before Linux 6.1 refuses the real helper.
func TestAnOldKernelKeepsUsersApart(t *testing.T) {
	n := newNode(t, false)
	n.startAgent()
	if n.ByUser() {
		t.Skip("this kernel is an old one itself")
	}
	defer func(helper asm.BuiltinFunc) { ancestorCgroupID = helper }(ancestorCgroupID)
	ancestorCgroupID = asm.FnSkbLoadBytes
	grants := []Grant{first, second}
	grants[0].UID, grants[1].UID = 1001, 1002
	n.startAgent(grants...)
	if !n.ByUser() {
		t.Error("the weaker confinement is not made known")
	}
	start := func(uid, job uint32) *task { n.uid = uid; return n.startStep(job, 0) }
	a, b := start(1001, 1).attach(), start(1002, 12).attach()
	a.wantOnly(first)
	b.wantOnly(second)
	start(1003, 100).wantOnly()

	var err error
	n.Confiner, err = New(n.config)
	must(t, errors.Join(err, n.SyncKeeping(nil, []uint32{first.JobID})))
	a.wantOnly(first)
	b.wantOnly()
}

func TestRulesOutliveTheAgent(t *testing.T) {
	eachVersion(t, func(t *testing.T, n *node) {
		n.startAgent(first, second)
		a, b := n.startStep(1, 0).attach(), n.startStep(12, 0).attach()
		n.Confiner = nil
		runtime.GC() // closes any descriptor that was holding a program in place
		n.startStep(1, 1).wantOnly(first)
		n.startStep(100, 0).wantOnly()

		n.startAgent(first)
		a.wantOnly(first)
		b.wantOnly()
		if !n.v1 {
			scope, err := os.Open(n.slurm)
			must(t, err)
			defer scope.Close()
			if programs, err := ourPrograms(int(scope.Fd())); len(programs) != 1 {
				t.Errorf("%d programs on the scope: %v", len(programs), err)
			}
		}
	})
}

func TestReusedInstanceIdChangesHands(t *testing.T) {
	eachVersion(t, func(t *testing.T, n *node) {
		n.startAgent(first)
		old := n.startStep(1, 0).attach()
		next := Grant{JobID: 2, GPUMinor: first.GPUMinor, GPUInstance: first.GPUInstance}
		must(t, n.Sync([]Grant{next}))
		old.wantOnly()
		n.startStep(2, 0).attach().wantOnly(next)
	})
}

func TestAKeptJobRetainsItsInstanceUntilAnotherGetsIt(t *testing.T) {
	eachVersion(t, func(t *testing.T, n *node) {
		n.startAgent(first, second)
		a, b := n.startStep(1, 0).attach(), n.startStep(12, 0).attach()
		must(t, n.SyncKeeping(nil, []uint32{first.JobID}))
		a.wantOnly(first)
		b.wantOnly()
		wantFiles(t, filepath.Dir(n.nodePath(0)), "nvidia-cap12", "nvidia-cap13")
		must(t, n.SyncKeeping([]Grant{{JobID: 2, GPUInstance: first.GPUInstance}}, []uint32{first.JobID}))
		a.wantOnly()
	})
}

func TestGrantAfterTheFirstStepOnTwoGPUs(t *testing.T) {
	eachVersion(t, func(t *testing.T, n *node) {
		n.startAgent()
		extern := n.startStep(1, 0)
		grants := []Grant{first, {JobID: 1, GPUMinor: 2, GPUInstance: 1, ComputeInstance: 1}}
		must(t, n.Sync(grants))
		n.startStep(1, 1).attach().wantOnly(grants...)
		extern.wantOnly(grants...)
	})
}

func TestJobOutsideSlurmsCgroupsIsReported(t *testing.T) {
	eachVersion(t, func(t *testing.T, n *node) {
		n.startAgent(first)
		membership := filepath.Join(t.TempDir(), "cgroup")
		must(t, os.WriteFile(membership, []byte("5:devices:/slurm/uid_0/job_12\n0::/system.slice/slurmd.service\n"), 0o644))
		if err := n.Attach(1, membership); !errors.Is(err, ErrNotInForce) {
			t.Errorf("got %v", err)
		}
		if n.v1 {
			output, err := exec.Command(n.step, n.config.RulesDir, "1", fmt.Sprint(n.startStep(12, 0).pid)).CombinedOutput()
			if err == nil || !strings.Contains(string(output), "ConstrainDevices=yes") {
				t.Errorf("the step hook said %q, %v", output, err)
			}
		}
	})
}

// offlineConfig has no cgroups, so it suits any user.
func offlineConfig(t *testing.T) Config {
	return Config{DriverRoot: driverRoot(t), RulesDir: t.TempDir(), CgroupRoot: t.TempDir(), GPUMinors: []int{0}}
}

func wantFiles(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if !slices.Equal(got, want) {
		t.Errorf("%s holds %v, want %v", dir, got, want)
	}
}

func TestNodesFollowTheGrants(t *testing.T) {
	config := offlineConfig(t)
	nodes := filepath.Join(config.DriverRoot, "dev/nvidia-caps")
	restartWith := func(grants ...Grant) {
		c, err := New(config)
		must(t, err)
		if err := c.Sync(grants); !errors.Is(err, ErrNotInForce) {
			must(t, err)
		}
	}
	restartWith(first, second)
	must(t, os.WriteFile(nodes+"/nvidia-cap30", nil, 0o444)) // an admin's
	wantFiles(t, nodes, "nvidia-cap12", "nvidia-cap13", "nvidia-cap21", "nvidia-cap22", "nvidia-cap30")
	var made unix.Stat_t
	must(t, unix.Stat(nodes+"/nvidia-cap13", &made))
	if made.Mode&0o777 != 0o444 || made.Mode&unix.S_IFMT == unix.S_IFCHR && made.Rdev != unix.Mkdev(testMajor, 13) {
		t.Errorf("the node has mode %o and device %x", made.Mode, made.Rdev)
	}
	restartWith(second)
	wantFiles(t, nodes, "nvidia-cap21", "nvidia-cap22", "nvidia-cap30")
	restartWith()
	wantFiles(t, nodes, "nvidia-cap30")
	wantFiles(t, config.RulesDir)
}

func TestUnprivilegedAgentSaysSo(t *testing.T) {
	c, err := New(offlineConfig(t))
	must(t, err)
	runtime.LockOSThread() // never unlocked, so the thread that loses its rights ends with the test
	must(t, unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]))
	if err := c.Sync([]Grant{first}); !errors.Is(err, ErrNotInForce) {
		t.Errorf("got %v", err)
	}
	if info, err := os.Stat(c.nodePath(12)); err != nil || !info.Mode().IsRegular() {
		t.Errorf("want a plain file: %v", err)
	}
}

func TestBadGrantsAreRefused(t *testing.T) {
	c, err := New(offlineConfig(t))
	must(t, err)
	for _, grants := range [][]Grant{
		{{JobID: 1, GPUMinor: 1}},
		{{JobID: 1, GPUInstance: 15}},
		{{GPUInstance: 1}},
		{first, {JobID: 2, GPUInstance: first.GPUInstance, ComputeInstance: 1}},
	} {
		if err := c.Sync(grants); err == nil || errors.Is(err, ErrNotInForce) {
			t.Errorf("%+v: got %v", grants, err)
		}
	}
}

func TestNodeWithoutMIGDoesNothing(t *testing.T) {
	rules := t.TempDir()
	must(t, os.WriteFile(filepath.Join(rules, stepRulesFile), []byte("stale\n"), 0o600))
	c, err := New(Config{DriverRoot: t.TempDir(), RulesDir: rules})
	must(t, err)
	must(t, c.Sync(nil))
	wantFiles(t, rules)
	must(t, exec.Command(buildStep(t), rules, "1", "0").Run())
}

func FuzzParseCapabilities(f *testing.F) {
	f.Add("508 nvidia-caps\r\n", "config 1\r\n\ngpu0/gi0/access 3")
	f.Add("-1 nvidia-caps\n", "gpu0/gi0/access -3\n")
	f.Fuzz(func(t *testing.T, devices, minors string) {
		caps, err := parseCapabilities(devices, minors)
		if err != nil {
			return
		}
		for _, minor := range caps.minors {
			if device := unix.Mkdev(uint32(caps.major), uint32(minor)); int(unix.Minor(device)) != minor || caps.major < 1 {
				t.Errorf("accepted device %d:%d", caps.major, minor)
			}
		}
	})
}

func FuzzCgroupPath(f *testing.F) {
	f.Add("5:cpu,devices:/slurm/../../uid_0/job_1\n0::/\n")
	f.Fuzz(func(t *testing.T, membership string) {
		if parts := cgroupPath(membership, "devices"); slices.Contains(parts, "..") {
			t.Errorf("%q leaves the mount", parts)
		}
	})
}

// BenchmarkStepHook includes starting a process, which the case with no GPU shows alone.
func BenchmarkStepHook(b *testing.B) {
	for _, gpus := range []int{0, 2, 8} {
		n := newNode(b, true)
		n.config.GPUMinors = []int{0, 1, 2, 3, 4, 5, 6, 7}[:gpus]
		n.startAgent()
		var step *task
		job := uint32(0)
		b.Run(fmt.Sprintf("%d GPUs, first step", gpus), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				job++
				step = n.forkTask(job, 0)
				b.StartTimer()
				step.runHook()
			}
		})
		b.Run(fmt.Sprintf("%d GPUs, later steps", gpus), func(b *testing.B) {
			for b.Loop() {
				step.runHook()
			}
		})
	}
}
