package e2e

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"

	"cotenant/sandbox/cluster"
)

// callsOf returns how often slurmctld has been asked one thing, by its own count.
func (r *rig) callsOf(kind string) int {
	match := regexp.MustCompile(kind + `\s*\(\s*\d+\) count:(\d+)`).FindStringSubmatch(r.sh("sdiag"))
	if match == nil {
		return 0
	}
	count, _ := strconv.Atoi(match[1])
	return count
}

// consoles lists the agent's children that wait for scontrol commands.
func (r *rig) consoles() []int {
	var pids []int
	all, _ := procfs.AllProcs()
	for _, process := range all {
		stat, _ := process.Stat()
		if words, _ := process.CmdLine(); stat.PPID == r.PID(cluster.AgentName(r.NodeNames[0])) && len(words) == 3 && words[2] == "--details" {
			pids = append(pids, process.PID)
		}
	}
	return pids
}

func TestAJobCostsOneCallAndItsStepsAndSamplesNone(t *testing.T) {
	r := start(t, set("sample_interval=100ms", "live.updates_per_minute=0"), func(o *cluster.Options) { o.NoCoscheduler = true })
	const job, nodes = "REQUEST_JOB_INFO_SINGLE", "REQUEST_NODE_INFO"
	// Listing the queue would count too, so the jobs are awaited by their files.
	run := func(name string) {
		r.submit("--gres=shard:1", "for i in 1 2 3; do srun gpuload busy=200ms || exit; done; touch "+name)
		r.awaitFiles(name)
	}
	tries := 0
	r.await("a job that does not fetch the node table", func() bool {
		tries++
		jobsBefore, nodesBefore := r.callsOf(job), r.callsOf(nodes)
		run(fmt.Sprint("try", tries))
		calls := r.callsOf(job) - jobsBefore
		if calls != 1 {
			t.Errorf("a job of three steps made %d calls about itself", calls)
		}
		return r.callsOf(nodes) == nodesBefore
	})

	consoles := r.consoles()
	if len(consoles) != 1 {
		t.Fatalf("the agent keeps these scontrols: %v", consoles)
	}
	must(t, syscall.Kill(consoles[0], syscall.SIGKILL))
	r.want(r.sh("srun --gres=shard:2 sh -c '%s'", showLimits), "meter=set")
	r.await("a new scontrol", func() bool { now := r.consoles(); return len(now) == 1 && now[0] != consoles[0] })
}

func TestPublishingKeepsASitesKeysAndFetchesOneNode(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.NoCoscheduler = true })
	node := r.NodeNames[0]
	awaitOffer := func() (extra string) {
		r.await("the offer", func() bool {
			extra = r.sh("sinfo --noheader --nodes=%s --Format=Extra:", node)
			return strings.Contains(extra, `"cotenant"`)
		})
		return extra
	}
	awaitOffer()
	r.sh(`scontrol update NodeName=%s Extra='{"rack": "b 7"}'`, node)
	before := r.callsOf("REQUEST_NODE_INFO")
	must(t, syscall.Kill(r.PID(cluster.AgentName(node)), syscall.SIGHUP))
	r.want(awaitOffer(), `"rack":"b 7"`)
	if calls := r.callsOf("REQUEST_NODE_INFO") - before; calls != 0 {
		t.Errorf("the table of all nodes was fetched %d times", calls)
	}
}

func TestAJobsTextCannotConfuseTheNextJobsAnswer(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.NoFilter = true })
	r.want(r.sh(`srun --gres=shard:1 --comment="$(printf 'a\nscontrol: show hostnames x\nx\nscontrol: ')" echo ran`), "ran")
	r.want(r.sh(`srun --gres=shard:2 --gpu-mode="$(printf '"\\\t')" true || true`), `"\"\\\t" is not a mode`)
	r.want(r.finish(r.submit("--gres=shard:2", `srun --gpu-mode="$(printf '"\\\t')" sh -c '`+showLimits+`; `+goIsLoaded+`'`), "COMPLETED"), "meter=set", "no Go")
}
