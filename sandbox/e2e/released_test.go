package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"cotenant/sandbox/cluster"
	"cotenant/sandbox/emu/emutest"
	"cotenant/sandbox/internal/released"
)

const releasedDir = "../internal/released"

// The script that recorded each release runs again, and whatever it printed then must still be there.
func TestOutputsKeepTheirReleasedForm(t *testing.T) {
	metrics := fmt.Sprint("127.0.0.1:", cluster.FreePort())
	r := start(t, mixedNode, set("metrics.listen="+metrics, "mig.batch_wait=1s"), func(o *cluster.Options) {
		o.Accounting, o.CPUs, o.GPUs = true, 48, 3
	})
	r.needCgroups()
	script, err := filepath.Abs(releasedDir + "/record")
	must(t, err)
	if output, err := r.command(t.Context(), script, r.work, metrics).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	outputs, _ := filepath.Glob(releasedDir + "/testdata/*/output/*.json")
	lists, _ := filepath.Glob(releasedDir + "/testdata/*/[fm]*.txt") // the flags and the metrics
	if len(outputs) == 0 || len(lists) == 0 {
		t.Fatal("no release is pinned")
	}
	for _, fixture := range outputs {
		then, err := os.ReadFile(fixture)
		must(t, err)
		lost, err := released.LostFields(then, []byte(r.read("output/"+filepath.Base(fixture))))
		if err != nil || len(lost) > 0 {
			t.Errorf("%s: %q, %v", fixture, lost, err)
		}
	}
	for _, fixture := range lists {
		then, err := os.ReadFile(fixture)
		must(t, err)
		now := slices.Collect(strings.Lines(r.read(filepath.Base(fixture))))
		for line := range strings.Lines(string(then)) {
			if !slices.Contains(now, line) {
				t.Errorf("%s: this is gone: %s", fixture, line)
			}
		}
	}
}

// packaged are the files that a package replaces. The emulated GPU stands for hardware, and stays today's.
var packaged = []string{
	"cotenant", "cotenantd", "cotenant-hook", "cotenant-prolog", "cotenant-epilog", "spank_cotenant.so",
	"libcotenant_step.so", "libcotenant_interposer.so", "cotenant_filter.lua", "cotenant_auto.lua",
}

// startReleased starts a cluster on the programs of the release that `make test-upgrade` has built.
func startReleased(t *testing.T, changes ...func(*cluster.Options)) *rig {
	old, products := os.Getenv("COTENANT_RELEASED"), t.TempDir()
	if old == "" {
		t.Skip("make test-upgrade runs this")
	}
	today := filepath.Dir(emutest.Product(t, "cotenantd"))
	entries, err := os.ReadDir(today)
	must(t, err)
	for _, entry := range entries {
		from := today
		if slices.Contains(packaged, entry.Name()) {
			from = old
		}
		must(t, os.Symlink(filepath.Join(from, entry.Name()), filepath.Join(products, entry.Name())))
	}
	return start(t, append(changes, func(o *cluster.Options) { o.Products = products })...)
}

// install puts today's files in place as dpkg does, so that running programs keep the old ones.
func (r *rig) install(names ...string) {
	r.t.Helper()
	for _, name := range names {
		r.sh("cp %s %s.new && mv %[2]s.new %[2]s", emutest.Product(r.t, name), r.Path("bin", name))
	}
}

// The job holds a quarter of a GPU, which is 19 GiB, and may use 30% of it. One process lives from before
// the upgrade to after it. New steps join it while the old agent still runs, and again under the new one.
const acrossAnUpgrade = `
step() {
	echo "== $1"
	srun gpuload info alloc=4G $2 || exit
	! srun gpuload alloc=12G || exit
	touch "$1-$SLURM_JOB_ID"
}
gpuload info alloc=12G busy=50ms touch=up-$SLURM_JOB_ID wait=restarted busy=4s touch=measured-$SLURM_JOB_ID wait=done alloc=4G alloc=8G >old-$SLURM_JOB_ID 2>&1 &
gpuload wait=installed && step installed busy=50ms
gpuload wait=measured-$SLURM_JOB_ID && step restarted busy=4s
! wait $!`

func TestUpgradeUnderRunningJobs(t *testing.T) {
	for _, mode := range everyMode {
		t.Run(mode, func(t *testing.T) {
			r := startReleased(t, mixedNode)
			ended := r.submit("--gres=shard:1 --gpu-mode="+mode, "gpuload alloc=1G busy=100ms")
			r.finish(ended, "COMPLETED")
			before := r.sh("cotenant report %s --json", ended)
			job := r.submit("--gres=shard:2 --gpu-limit=30% --gpu-mode="+mode, acrossAnUpgrade)
			r.awaitFiles("up-" + job)
			held := r.report(job).Allocations[0]

			r.install(packaged...)
			r.touch("installed")
			r.awaitFiles("installed-" + job)
			r.wantLimitsHold()
			r.restartAgents()
			r.touch("restarted")
			r.awaitFiles("restarted-" + job)
			r.wantLimitsHold()
			r.touch("done")

			steps, old := r.finish(job, "COMPLETED"), r.read("old-"+job)
			r.want(old, fmt.Sprint("held_bytes=", 16<<30), "CUDA_ERROR_OUT_OF_MEMORY")
			if refused := strings.Count(steps, "cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY"); refused != 2 {
				t.Errorf("%d of the two steps over the job's total were refused:\n%s", refused, steps)
			}
			r.wantComputeLimited(mode, old)
			r.wantComputeLimited(mode, steps)

			after := r.report(job)
			if a := after.Allocations[0]; a.Mode != held.Mode || a.ComputeLimit != held.ComputeLimit || *a.MemoryLimit != *held.MemoryLimit {
				t.Errorf("the job held %+v, and its record says %+v", held, a)
			}
			if kernels := after.Usage.Kernels; kernels == nil || kernels.MemoryPeak < 16<<30 || kernels.BusySeconds < 1 {
				t.Errorf("the job's meter says %+v", kernels)
			}
			if lost, err := released.LostFields([]byte(before), []byte(r.sh("cotenant report %s --json", ended))); err != nil || len(lost) > 0 {
				t.Errorf("the report of a job from before the upgrade: %q, %v", lost, err)
			}
			r.wantNothingLeft()
		})
	}
}

// wantComputeLimited reads what gpuload printed. An A100 has 108 SMs, and a quarter's instance has 28.
func (r *rig) wantComputeLimited(mode, output string) {
	r.t.Helper()
	figure, most := "sms", 0.3*108+2
	if mode == "timeslice" {
		figure, most = "share", 0.4
	}
	found := regexp.MustCompile(`\b`+figure+`=([0-9.]+)`).FindAllStringSubmatch(output, -1)
	if len(found) == 0 {
		r.t.Fatalf("no %s in:\n%s", figure, output)
	}
	if last, _ := strconv.ParseFloat(found[len(found)-1][1], 64); last <= 0 || last > most {
		r.t.Errorf("%s=%v, and the limit allows %v:\n%s", figure, last, most, output)
	}
}

// A site that built the plugin's C half for its own Slurm may keep it, and upgrade all else.
func TestUpgradeOfAllButThePlugin(t *testing.T) {
	r := startReleased(t, mixedNode)
	r.install(slices.DeleteFunc(slices.Clone(packaged), func(name string) bool { return name == "spank_cotenant.so" })...)
	r.restartAgents()
	r.wantLimitsHold()
	r.wantOptionsCarriedByAStep()
}

func TestUpgradeOfAllButTheAgent(t *testing.T) {
	r := startReleased(t, mixedNode)
	r.install(slices.DeleteFunc(slices.Clone(packaged), func(name string) bool { return name == "cotenantd" })...)
	r.wantLimitsHold()
	r.wantOptionsCarriedByAStep()
}

func TestAStepCarriesTheOptionsOfAJobWithNoProlog(t *testing.T) { start(t).wantOptionsCarriedByAStep() }

// wantOptionsCarriedByAStep leaves the plugin as the only way for options to reach the agent: through
// its C half, and with the agent down at first, through its cgo half.
func (r *rig) wantOptionsCarriedByAStep() {
	r.t.Helper()
	restore := r.loseHooks()
	const options = "--gres=shard:1 --gpu-mode=mps --gpu-limit=30% --gpu-grow"
	direct := r.submit(options, goIsLoaded+"; "+showLimits)
	r.want(r.finish(direct, "COMPLETED"), "threads=30")

	must(r.t, r.KillAgents())
	waiting := r.submit(options, goIsLoaded+"; "+showLimits)
	r.await("the cgo half to wait for job "+waiting, func() bool {
		_, err := r.try("grep -qsF %s /proc/[0-9]*/maps", r.Path("bin", "libcotenant_step.so"))
		return err == nil
	})
	must(r.t, r.StartAgents(r.t.Context()))
	r.want(r.finish(waiting, "COMPLETED"), "with Go", "threads=30")
	restore()
}
