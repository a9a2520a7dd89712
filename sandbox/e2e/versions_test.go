package e2e

import (
	"debug/elf"
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

// These tests are of what differs between Slurm's releases and cgroup versions. `make matrix` runs them on each.

// slurmRelease is as in "24.11". Unlike scontrol, slurmd tells it with no slurm.conf.
func slurmRelease(t *testing.T) string {
	text, err := exec.Command("sh", "-c", `PATH=$PATH:/usr/sbin slurmd -V | grep -oE '[0-9]+\.[0-9]+'`).Output()
	must(t, err)
	return strings.TrimSpace(string(text))
}

func needRelease(t *testing.T, first string) {
	if slurmRelease(t) < first {
		t.Skip("this needs Slurm", first)
	}
}

// Monitors that build cgroup paths from job ids lost their jobs when Slurm 26.05 renamed the folders.
func TestADetachedProcessIsFoundByItsCgroup(t *testing.T) {
	r := start(t, set("mode=timeslice"))
	r.needCgroups()
	// With no parent, environment or interposer, only its cgroup ties it to the job.
	const detach = `grep step_ /proc/self/cgroup; setsid -f env -i LD_LIBRARY_PATH=$LD_LIBRARY_PATH $(which gpuload) alloc=%dG wait=done; gpuload wait=done`
	jobs := map[string]uint64{
		r.submit("--gres=shard:2", fmt.Sprintf(detach, 3)):                     3,
		r.submit("--gres=shard:2", "srun sh -c '"+fmt.Sprintf(detach, 11)+"'"): 11,
	}
	for job, gib := range jobs {
		r.await(fmt.Sprintf("%d GiB in a sample of job %s", gib, job), func() bool {
			now := r.now(job)
			return now.GPUMemory != nil && uint64(*now.GPUMemory)/share.GiB == gib && now.RSS != nil && *now.RSS > 0
		})
	}
	r.touch("done")
	for job := range jobs {
		output := r.finish(job, "COMPLETED")
		r.wantNot(output, "cotenant:")
		t.Log(strings.SplitN(output, "\n", 2)[0])
	}
}

func TestTheDriverLimitsAJobsCgroup(t *testing.T) {
	r := start(t, set("mode=timeslice", "memory.watchdog=warn"), func(o *cluster.Options) { o.Driver = "615" })
	if r.Cgroups != "v2" {
		t.Skip("the driver's limit needs cgroup v2")
	}
	// The limit is set in the round that first samples a step, so it is there by the next.
	awaitLimit := func(job string, gib uint64) {
		seen := map[int64]bool{}
		r.await("two samples of job "+job, func() bool {
			if now := r.now(job); now.GPUMemory != nil && uint64(*now.GPUMemory)/share.GiB == gib {
				seen[now.Time.UnixNano()] = true
			}
			return len(seen) >= 2
		})
	}
	const step = `srun env -u LD_PRELOAD gpuload alloc=%[1]dG wait=go%[1]d alloc=%[2]dG alloc=10G; `
	salloc := r.command(t.Context(), "salloc", "--gres=shard:2", "sh", "-c", "exec >steps.out 2>&1; echo $SLURM_JOB_ID >id; touch allocated; "+
		fmt.Sprintf(step, 1, 14)+"touch between; until [ -e again ]; do sleep 0.2; done; "+fmt.Sprintf(step, 3, 12)+"true")
	must(t, salloc.Start())
	r.awaitFiles("allocated")
	job := strings.TrimSpace(r.read("id"))
	awaitLimit(job, 1)
	r.touch("go1")

	// Slurm removes the job's cgroup with its last step, and makes a new one for the next. The
	// emulated driver forgets the old one's limit when it is given the neighbour's.
	r.awaitFiles("between")
	neighbour := r.submit("--gres=shard:4", "gpuload alloc=35G wait=done")
	awaitLimit(neighbour, 35)
	r.touch("again")
	awaitLimit(job, 3)
	r.touch("go3")
	must(t, salloc.Wait())
	output := r.read("steps.out")
	if strings.Count(output, fmt.Sprint("held_bytes=", 15*share.GiB)) != 2 || strings.Count(output, "cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY") != 2 {
		t.Errorf("each step should get 15 GiB of its quarter, and not 25:\n%s", output)
	}
	r.touch("done")
	r.finish(neighbour, "COMPLETED")
}

// With contain_spank, Slurm runs two of the plugin's callbacks in children of slurmstepd that end at once.
func TestCallbacksInsideTheJobsContainer(t *testing.T) {
	needRelease(t, "24.05")
	r := start(t, oneGPU, set("mode=mps"), slurmConf("SlurmdParameters=config_overrides,contain_spank"))
	must(t, r.machine().SetUnsafeKill(true))
	neighbour := r.submit("--gres=shard:2", "gpuload --gap=20ms busy-until=done")
	r.awaitBusy(neighbour)
	r.refused("cotenant doctor --before-removal", "jobs that hold a share still run")

	// Slurm kills what a step leaves behind, which harms the neighbour unless the agent knows the step.
	r.sh(`srun --gres=shard:2 sh -c 'gpuload --kernel=100ms --burst=1s touch=left busy-until=never >/dev/null 2>&1 &
		until [ -e left ]; do sleep 0.1; done; gpuload busy=1ms'`)
	r.touch("done")
	r.finish(neighbour, "COMPLETED")
	r.wantNothingLeft()
}

// The extern step then starts before the prolog, and hands out the job's steps in slurmctld's place.
func TestThePrologAndStepManagerInTheExternStep(t *testing.T) {
	needRelease(t, "24.05")
	r := start(t, mixedNode, slurmConf("PrologFlags=Contain,RunInJob", "SlurmctldParameters=enable_stepmgr"))
	r.across(func() {})
	must(t, os.Remove(r.work+"/done"))
	r.wantAnAdoptedLoginLimited()
}

func TestLendingIsRefusedOnCgroupV2(t *testing.T) {
	r := start(t, set("cpu.lend=true"))
	if r.Cgroups != "v2" {
		t.Skip("this needs cgroup v2")
	}
	r.want(r.sh("srun --gres=shard:2 sh -c '%s'", showLimits), "meter=set")
	r.await("the reason in the agent's log", func() bool { return strings.Contains(r.agentLog(), "the node uses cgroup v2") })
}

// On cgroup v2, a device filter in the wrong place replaces Slurm's.
func TestMIGRulesLeaveSlurmsInForce(t *testing.T) {
	r := start(t, set("mode=mig"))
	r.needCgroups()
	gpus := r.machine().GPUs()
	output := r.sh(`srun --gres=shard:1 sh -c 'gpuload busy=1ms && for gpu in %s %s; do test -r $gpu && echo open || echo closed; done'`,
		gpus[0].DeviceFile, gpus[1].DeviceFile)
	r.want(output, "open\nclosed")
	r.wantNot(output, "cotenant:")
}

// After an upgrade of Slurm, a plugin that was not rebuilt stops no job.
func TestThePluginOfAnEarlierRelease(t *testing.T) {
	r := start(t, set("policies=[{partition: class, one_gpu: 25%}]"), slurmConf("PartitionName=class Nodes=ALL"))
	stale, release := os.Getenv("COTENANT_STALE_PLUGIN"), os.Getenv("COTENANT_STALE_RELEASE")
	if stale == "" || release == slurmRelease(t) { // only `make matrix` has one that was built with another release's headers
		stale, release = r.relabelPlugin(0x150808), "21.08"
	}
	r.write("holds", holds)
	queued := r.submit("--hold -p class --gpus=1", "srun --gres=gpu:1 ./holds")
	r.sh("cp ../bin/spank_cotenant.so rebuilt.so && cp %s stale.so && mv stale.so ../bin/spank_cotenant.so", stale)
	r.sh("scontrol release " + queued)
	r.want(r.finish(r.submit("", "srun ./holds"), "COMPLETED"), "cpu")
	r.want(r.finish(queued, "COMPLETED"), "0.25/1")
	r.wantOutput("srun -G1 ./holds; srun --gres=shard:2 --gpu-limit=30% ./holds; salloc -Q -G1 --gpu-share=50% srun ./holds", "gpu 0.25/0.3 0.5/1")
	r.refused("srun --gres=shard:1 gpuload alloc=20G", "out of GPU memory")
	r.want(r.sh("srun -p class -G1 ./holds"), "keeps a whole one", "cotenant doctor", "\ngpu")
	r.refused("cotenant doctor", "built for Slurm "+release, "make ")

	r.sh("mv rebuilt.so ../bin/spank_cotenant.so")
	r.wantNot(r.sh("cotenant doctor || true"), "built for Slurm "+release)
	r.want(r.sh("srun --gres=shard:2 sh -c '%s'", showLimits), "meter=set")
}

// relabelPlugin copies the plugin, as if it had been built for another version of Slurm.
func (r *rig) relabelPlugin(version uint32) string {
	content, err := os.ReadFile(r.Path("bin", "spank_cotenant.so"))
	must(r.t, err)
	file, err := elf.NewFile(strings.NewReader(string(content)))
	must(r.t, err)
	symbols, err := file.DynamicSymbols()
	must(r.t, err)
	symbol := symbols[slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == "plugin_version" })]
	section := file.Sections[symbol.Section]
	binary.NativeEndian.PutUint32(content[section.Offset+symbol.Value-section.Addr:], version)
	r.write("relabelled.so", string(content))
	return "relabelled.so"
}
