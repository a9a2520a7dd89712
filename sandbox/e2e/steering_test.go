package e2e

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"cotenant/agent/pack/place"
	"cotenant/agent/slurm"
	"cotenant/sandbox/cluster"
)

func twoSockets(o *cluster.Options) { o.Sockets, o.Threads = 2, 2 }

// placedJob is what real Slurm gave a job.
type placedJob struct {
	id          string
	shards, gpu int
	cores       place.Cores
}

var allocationLine = regexp.MustCompile(`CPU_IDs=(\S+) Mem=\d+ GRES=(\S*)`)

// allocate mostly uses salloc, which does not wait for Slurm's next pass.
func (r *rig) allocate(shape place.Shape, options string, batch bool) placedJob {
	job := placedJob{shards: shape.Shards, gpu: place.NoGPU}
	if batch {
		job.id = r.submit(options, "sleep 3600")
	} else {
		job.id = r.sh("salloc --no-shell %s 2>&1 | sed -n 's/.*Granted job allocation //p'", options)
	}
	var match []string
	r.await("job "+job.id+" to start", func() bool {
		match = allocationLine.FindStringSubmatch(r.sh("scontrol -d show job %s", job.id))
		return match != nil
	})
	for _, id := range slurm.ParseCPUs(match[1]) {
		if id%r.Threads == 0 {
			job.cores[id*r.Sockets/r.CPUs]++
		}
	}
	if _, index, old := strings.Cut(match[2], "IDX:"); old {
		job.gpu, _ = strconv.Atoi(strings.TrimSuffix(index, ")"))
	} else if _, counts, ok := strings.Cut(match[2], "("); ok {
		job.gpu = slices.IndexFunc(strings.Split(counts, ","), func(taken string) bool { return !strings.HasPrefix(taken, "0/") })
	}
	return job
}

// COTENANT_PICKS asks for more states than the suite has time for.
func TestSlurmsChoiceOfGPUIsPredicted(t *testing.T) {
	const cpus, gpus = 48, 4
	r := start(t, twoSockets, func(o *cluster.Options) { o.Stock, o.CPUs, o.GPUs = true, cpus, gpus })
	picks, _ := strconv.Atoi(cmp.Or(os.Getenv("COTENANT_PICKS"), "20"))
	random := rand.New(rand.NewPCG(3, 3))
	var running []placedJob
	firstFitRight := 0
	for tried := 0; tried < picks; {
		node := place.Node{MilliCPUs: 1000 * cpus, Sockets: place.Sockets{Count: 2, CPUsPerCore: 2, Free: place.Cores{cpus / 4, cpus / 4}}}
		for i := range gpus {
			node.GPUs = append(node.GPUs, place.GPU{Shards: 8, Free: 8, Socket: 1 + 2*i/gpus})
		}
		for _, job := range running {
			node.Sockets.Remove(job.cores)
			if node.MilliCPUs -= 2000 * int(job.cores[0]+job.cores[1]); job.gpu != place.NoGPU {
				node.GPUs[job.gpu].Free -= job.shards
			}
		}
		shape := place.Shape{Shards: []int{0, 1, 1, 2, 3, 4, 6}[random.IntN(7)], MilliCPUs: 1000 * (1 + random.IntN(8))}
		want, fits := place.FirstFit.Pick(&node, shape)
		if !fits {
			at := random.IntN(len(running))
			r.sh("scancel %s", running[at].id)
			r.finish(running[at].id, "CANCELLED")
			running = slices.Delete(running, at, at+1)
			continue
		}
		options := fmt.Sprintf("--mem=10 -c %d %s", shape.MilliCPUs/1000, []string{"", "-n1"}[random.IntN(2)])
		if shape.Shards > 0 {
			options += fmt.Sprint(" --gres=shard:", shape.Shards)
			tried++
		}
		job := r.allocate(shape, options, random.IntN(10) == 0)
		if running = append(running, job); job.gpu != want {
			t.Errorf("%s went to GPU %d with cores %v, not to %d, where these were free: cores %v, shards %d %d %d %d", options, job.gpu, job.cores[:2],
				want, node.Sockets.Free[:2], node.GPUs[0].Free, node.GPUs[1].Free, node.GPUs[2].Free, node.GPUs[3].Free)
		}
		node.Sockets = place.Sockets{}
		if plain, _ := place.FirstFit.Pick(&node, shape); plain == job.gpu && shape.Shards > 0 {
			firstFitRight++
		}
	}
	t.Logf("the first GPU with room was Slurm's choice in %d of %d states", firstFitRight, picks)
}

func TestSteeringWhereGPUsHaveCores(t *testing.T) {
	r := start(t, twoNodes, twoSockets, set("pack.hold=30s", "pack.steer_for=5m"), slurmConf("MaxArraySize=100001", "MaxJobCount=400000"))
	r.sh("sbatch -Q --hold --array=1-100000 --wrap=true")
	first := r.submitHeld("--gres=shard:1 -c 2", "gpuload touch=up$SLURM_JOB_ID wait=done")
	r.awaitFiles("up" + first)
	parked := r.submit("--gres=shard:1 -c 2 --hold", "true")
	r.want(r.sh("cotenantd coschedule --dry-run"), "job "+parked+" would go to "+r.field(first, "NodeList"), "Slurm would pick GPU 1")

	// The second small job leaves the idle node to one that needs it whole.
	r.awaitFiles("up" + r.submitHeld("--gres=shard:1 -c 2", "gpuload touch=up$SLURM_JOB_ID wait=done"))
	r.finish(r.submit("--gres=gpu:2", "true"), "COMPLETED")

	// Nothing shows that this job is too long for the node that it is steered to.
	r.sh("scontrol create reservation Users=bin StartTime=now+1hour Duration=60 Flags=IGNORE_JOBS Nodes=%s", r.field(first, "NodeList"))
	long := r.submitHeld("--gres=shard:1 -c 2 --time=120", "true")
	r.finish(long, "COMPLETED")
	if r.steeredTo(long) != r.field(first, "NodeList") {
		t.Errorf("it was steered to %q", r.steeredTo(long))
	}
	next := r.submitHeld("--gres=shard:1 -c 2 --time=120", "true")
	if r.finish(next, "COMPLETED"); r.steeredTo(next) != r.field(next, "NodeList") {
		t.Errorf("the next was steered to %q as well", r.steeredTo(next))
	}
	r.touch("done")
}

// With these intervals, only a change to a job or a node makes Slurm look at a job whose hold has passed.
func TestASiteThatRefusesChanges(t *testing.T) {
	r := start(t, oneGPU, twoNodes, set("mode=mig", "mig.batch_wait=0"), func(o *cluster.Options) { o.RefuseChanges = cluster.RefuseAll },
		slurmConf("SchedulerType=sched/builtin", "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=3600,bf_interval=3600"))
	r.finish(r.submitHeld("--gres=shard:1", "true"), "COMPLETED")
	r.await("the end of holding", func() bool { return strings.Contains(r.read("../log/coscheduler.log"), "Slurm refused to change one") })

	held := r.hold(7, "--gres=shard:1 -w "+r.NodeNames[0])
	job := r.submit("--gres=shard:1 --time=5 -w "+r.NodeNames[0], "true")
	r.awaitWaiting(job)
	r.touch("end" + held[0])
	r.want(r.finish(job, "COMPLETED"), "counts against its time limit")
	r.touch("done")
}

func TestASiteThatNoLongerRefusesChanges(t *testing.T) {
	r := start(t)
	r.sh("echo denied >../pack/refused")
	r.submit("--gpu-share=auto --requeue --hold", "true")
	r.await("the co-scheduler to find that out", func() bool { _, err := r.try("test ! -e ../pack/refused"); return err == nil })
}

func TestALongPeriodIsAskedForInParts(t *testing.T) {
	r := start(t, noCoscheduler, func(o *cluster.Options) { o.Accounting = true })
	user := r.as(alice)
	user.sh("srun --gres=shard:1 true")
	r.await("the summary", func() bool { return strings.HasPrefix(r.sh("sacct -nPX -j 1 -o AdminComment"), "cotenant1(") })
	must(t, r.KillAgents())
	must(t, r.Kill("slurmdbd"))
	r.sh("echo MaxQueryTimeRange=7-0 >> ../etc/slurmdbd.conf")
	must(t, r.StartSlurmdbd(t.Context()))
	r.want(user.sh("sacct -S now-30days 2>&1; true"), "Too wide")
	var jobs []struct{ Name string }
	if user.decode(&jobs, "jobs", "-S", "now-30days"); len(jobs) != 1 {
		t.Errorf("%+v", jobs)
	}
}

func TestTheAgentStartsOnADynamicNode(t *testing.T) {
	r := start(t, noCoscheduler, func(o *cluster.Options) { o.NoCgroups = true },
		slurmConf("MaxNodeCount=8", "TreeWidth=65533", fmt.Sprint("SlurmdPort=", cluster.FreePort())))
	static := r.NodeNames[0]
	r.sh(`sed -i 's/^NodeName=%s //' ../etc/gres.conf`, static)
	must(t, r.Spawn("slurmd-dynamic", nil, "slurmd", "-D", "-Z", "-N", "dynamic", "--conf", "Gres=gpu:a100-80gb:2,shard:a100-80gb:16"))
	must(t, r.Await(t.Context(), "slurmd-dynamic", func() bool { _, err := r.try("scontrol show node dynamic"); return err == nil }))
	r.sh("sed 's|^driver_root:.*|driver_root: %s|' %s > dynamic.yaml", r.machine().Dir(), r.NodeSettings())
	must(t, r.Spawn("cotenantd-dynamic", []string{"LD_LIBRARY_PATH=" + r.machine().LibDir()},
		r.Path("bin", "cotenantd"), "--node=dynamic", "--config="+r.Path("work", "dynamic.yaml")))
	must(t, r.Await(t.Context(), "cotenantd-dynamic", func() bool { return strings.Contains(r.sh("scontrol show node dynamic"), `"shards":8`) }))
}
