package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
	"cotenant/sandbox/cluster"
)

func nodesOfOneGPU(count int) func(*cluster.Options) {
	return func(o *cluster.Options) { o.Nodes, o.GPUs = count, 1 }
}

// awaitProfile waits until the filter's file for the test's own user has a row of this level that matches.
func (r *rig) awaitProfile(level, pattern string) {
	r.t.Helper()
	r.await("a profile with "+pattern, func() bool {
		_, err := r.try("grep '^%s/.*%s' %s/*", level, pattern, r.Path("pack", "users"))
		return err == nil
	})
}

// submitHeld does not depend on the heartbeat being on time on a loaded machine: a job that was not
// held is cancelled, and submitted again.
func (r *rig) submitHeld(options, script string) (job string) {
	r.t.Helper()
	r.await("a job to be held", func() bool {
		job = r.submit(options, script)
		if strings.Contains(r.field(job, "admin_comment"), "[cotenant-hold") || r.steeredTo(job) != "" {
			return true
		}
		r.sh("scancel %s", job)
		r.await("its end", func() bool {
			return slices.Contains([]string{"CANCELLED", "COMPLETED", "FAILED"}, r.field(job, "State"))
		})
		return false
	})
	return job
}

func (r *rig) steeredTo(job string) string {
	_, rest, _ := strings.Cut(r.field(job, "admin_comment"), "[cotenant-steer: to=")
	node, _, _ := strings.Cut(rest, " ")
	return node
}

func (r *rig) excluded(job string) []string {
	return strings.Fields(r.sh(`list=$(squeue -h -j %s -o %%x); [ -z "$list" ] || scontrol show hostnames "$list"`, job))
}

func TestAutoShareLearns(t *testing.T) {
	r := start(t, set("mps.accept_shared_faults=true", "mps.one_user_per_node=true"))
	const run = "echo %s >phases; srun -J train --gpu-share=auto sh -c 'gpuload --gap=150ms $(cat phases)'"
	r.want(r.sh(run, "alloc=6G busy=2s"), "cotenant: --gpu-share=auto chose --gres=shard:8", "no earlier run")
	r.awaitProfile("work", "peaked at 6")

	r.refused(fmt.Sprintf(run, "alloc=12G"), "chose --gres=shard:1 ", "peaked at 6")
	r.awaitProfile("work", "ran out")
	r.want(r.sh(run, "alloc=12G"), "chose --gres=shard:2 ", "ran out of GPU memory")

	first, third := r.report("1").Allocations[0], r.report("3").Allocations[0]
	if first.Mode != share.MPS || third.Mode != share.Timeslice {
		t.Errorf("a bursty job ran under %s, and once known under %s", first.Mode, third.Mode)
	}
	r.want(strings.Join(strings.Fields(r.sh("cotenant explain 3")), " "), "ran out of GPU memory", "it works in bursts", "left to Slurm")
	r.refused("cotenant explain 99", "99")
	r.refused("cotenantd coschedule", "another co-scheduler")
	var advice []struct {
		GPUs int `json:"gpus_seen"`
	}
	if r.decode(&advice, "mig-advice"); len(advice) != 1 || advice[0].GPUs == 0 {
		t.Errorf("MIG advice: %+v", advice)
	}
	if _, err := os.Stat(r.Path("pack", "heartbeat")); err == nil {
		t.Error("jobs are held for steering on a cluster of one node")
	}
}

// By this site's model, narrow kernels delay each other so much that half of the threads is better than all.
func TestAdvisedCapReachesTheJob(t *testing.T) {
	model := speed.Fitted()
	model.BaseWidth, model.BusyWidth, model.Contention, model.Spill, model.CapRelief = 0.15, 0, 3, 0, 0.5
	text, err := json.Marshal(model)
	path := filepath.Join(t.TempDir(), "model.json")
	must(t, errors.Join(err, os.WriteFile(path, text, 0o644)))
	r := start(t, set("mps.accept_shared_faults=true", "mps.one_user_per_node=true", "pack.speed_model="+path))
	threads := func(options, work string) string {
		return strings.TrimSpace(r.sh("srun -J train %s sh -c '%s; echo $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE' 2>/dev/null", options, work))
	}
	if got := threads("--gres=shard:2", "gpuload alloc=1G busy=3s >/dev/null"); got != "25" {
		t.Errorf("with no history: %q%% of threads", got)
	}
	r.awaitProfile("pattern", "mode=mps cap=0.500")
	for _, c := range [][2]string{{"--gres=shard:2", "50"}, {"--gres=shard:6", "75"}, {"--gres=shard:2 --gpu-limit=30%", "30"}, {"--gres=shard:2 --gpu-mode=mps", "25"}} {
		if got := threads(c[0], "gpuload alloc=1G busy=1s >/dev/null"); got != c[1] {
			t.Errorf("%s: %q%% of threads, want %s", c[0], got, c[1])
		}
	}
	r.want(strings.Join(strings.Fields(r.sh("cotenant explain 2")), " "), "a limit of 50% of its compute", "with a cap of 50%")
}

func TestHeavyJobIsSteeredBesideLight(t *testing.T) {
	r := start(t, nodesOfOneGPU(2), set("pack.hold=30s", "pack.steer_for=1m"))
	const heavy, light = "gpuload alloc=1G ", "gpuload --gap=60ms alloc=1G "
	r.submit("-J heavy --gres=shard:4 -w "+r.NodeNames[0], heavy+"busy=3s")
	r.submit("-J light --gres=shard:4 -w "+r.NodeNames[1], light+"busy=3s")
	r.awaitProfile("pattern", "heavy.*use=")
	r.awaitProfile("pattern", "light.*use=")
	r.awaitEmptyQueue()

	// Slurm by itself would take the first node.
	r.submit("-J heavy --gres=shard:4 -w "+r.NodeNames[0], heavy+"touch=a wait=done")
	r.submit("-J light --gres=shard:4 -w "+r.NodeNames[1], light+"touch=b wait=done")
	r.awaitFiles("a", "b")
	parked := r.submit("-J heavy --gres=shard:4 --hold", "true")
	r.want(r.sh("cotenantd coschedule --dry-run"), "job "+parked+" would go to "+r.NodeNames[1], "Nothing was changed")
	if len(r.excluded(parked)) > 0 || r.field(parked, "Reason") != "JobHeldUser" {
		t.Error("the dry run changed a job")
	}
	job := r.submitHeld("-J heavy --gres=shard:4", "true")
	r.finish(job, "COMPLETED")
	if node := r.field(job, "NodeList"); node != r.NodeNames[1] {
		t.Errorf("the heavy job ran on %s", node)
	}
	r.want(r.sh("cotenant explain %s", job), "steered to "+r.NodeNames[1])
	r.await("the node to publish its jobs", func() bool { return strings.Contains(r.sh("scontrol show node %s", r.NodeNames[1]), `"jobs":[`) })

	// With no room anywhere, a job takes its place in the queue well before its hold would end.
	large := r.submitHeld("--gres=shard:8", "true")
	r.await("the release of a job with no room", func() bool {
		return strings.Contains(r.read("../log/coscheduler.log"), `"let go" job=`+large+"\n")
	})
	if list := r.excluded(large); len(list) > 0 {
		t.Errorf("a job with no room is kept off %v", list)
	}
	r.touch("done")
	r.finish(large, "COMPLETED")
}

// A licence that is in use keeps the steered jobs pending, which the co-scheduler cannot foresee.
func TestSteeringStrandsNoJob(t *testing.T) {
	r := start(t, nodesOfOneGPU(3), set("pack.hold=30s", "pack.steer_for=4s"), slurmConf("Licenses=gate:1"))
	r.submit("-L gate", "touch in; until [ -e done ]; do sleep 0.2; done")
	r.awaitFiles("in")
	own, owner := r.NodeNames[:1], r
	if os.Geteuid() == 0 {
		owner = r.as(alice)
	}
	steer := func() string {
		job := owner.submitHeld("--gres=shard:1 -L gate --nice=5 --comment=mine --exclude="+own[0], "true")
		r.await("the steering", func() bool { return r.steeredTo(job) != "" })
		if list := r.excluded(job); !slices.Contains(list, own[0]) || slices.Contains(list, r.steeredTo(job)) {
			t.Errorf("steered to %s, away from %v", r.steeredTo(job), list)
		}
		return job
	}
	awaitLift := func(job string) {
		r.await("the owner's exclusions", func() bool { return slices.Equal(r.excluded(job), own) })
		r.want(r.sh("scontrol show job %s", job), "Nice=5", "Comment=mine")
		r.want(r.read("../log/slurmctld.log"), "setting exc_nodes to "+own[0]+",")
	}
	lapsing := steer()
	awaitLift(lapsing)

	orphan := steer()
	must(t, r.Signal(cluster.CoschedulerName, syscall.SIGKILL))
	awaitLift(orphan)
	var late string
	r.await("the heartbeat to lapse", func() bool {
		r.sh("[ -z '%s' ] || scancel %[1]s", late)
		late = r.submit("--gres=shard:1", "true")
		return !strings.Contains(r.field(late, "admin_comment"), "cotenant-hold")
	})
	r.touch("done")
	for _, job := range []string{lapsing, orphan, late} {
		r.finish(job, "COMPLETED")
	}
}

func TestCoschedulerLearnsFromAccounting(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.Accounting, o.NoCoscheduler = true, true })
	const train = "srun -J train --gpu-share=auto gpuload --gap=150ms alloc=12G busy=1s"
	r.want(r.sh(train), "co-scheduler", "has not run")
	r.await("the summary", func() bool { return strings.HasPrefix(r.sh("sacct -nPX -j 1 -o AdminComment"), "cotenant1(") })

	// As on a controller that is no GPU node.
	r.sh("printf 'run_dir: %s\npack: {dir: %s}\n' > apart.yaml", r.Path("none"), r.Path("pack"))
	must(t, r.Spawn(cluster.CoschedulerName, nil, r.Path("bin", "cotenantd"), "coschedule", "--config="+r.Path("work", "apart.yaml")))
	r.awaitProfile("work", "peaked at 12")
	r.want(r.sh(train), "chose --gres=shard:2 ")
}
