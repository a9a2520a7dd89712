package e2e

import (
	"fmt"
	"strings"
	"testing"

	"cotenant/sandbox/cluster"
)

func (r *rig) reportText(job string) string {
	return strings.Join(strings.Fields(r.sh("cotenant report %s", job)), " ")
}

func TestVariablesGiveTheShareAndStayInTheJob(t *testing.T) {
	r := start(t)
	const show = "echo [$COTENANT_MODE $COTENANT_SHARE $COTENANT_COMPUTE_LIMIT $COTENANT_MEMORY_LIMIT_BYTES $ASAN_OPTIONS]"
	job := r.submit("--gres=shard:2 --gpu-limit=60%", show+"\nsbatch --wait -o inner --wrap '"+show+"'")
	output := r.finish(job, "COMPLETED")
	r.want(output, fmt.Sprintf("[timeslice 0.25 0.6 %d verify_asan_link_order=0]", *r.report(job).Allocations[0].MemoryLimit))
	r.want(r.read("inner"), "[ ]")
	r.want(r.sh("ASAN_OPTIONS=own srun --gres=shard:1 printenv ASAN_OPTIONS"), "own")
}

func TestADefaultThatAScriptChangedReachesItsStepsAndJobs(t *testing.T) {
	r := start(t)
	const show = "printenv ASAN_OPTIONS APPTAINER_MOUNT"
	job := r.submit("--gres=shard:2", "export ASAN_OPTIONS=$ASAN_OPTIONS:own=1 APPTAINER_MOUNT=mine\n"+
		"srun "+show+"\nsbatch --wait -o inner --wrap '"+show+"; env | grep ^COTENANT_DEFAULT || echo clean'")
	const want = "verify_asan_link_order=0:own=1\nmine"
	r.want(r.finish(job, "COMPLETED"), want)
	r.want(r.read("inner"), want+"\nclean")
}

func TestAJobWithLargeContextsMeetsItsLimitAndCarriesOn(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.Emulate = []string{"context=1200M"} })
	job := r.submit("--gres=shard:1 -n3", "srun sh -c 'gpuload touch=up$SLURM_PROCID wait=go fill=256M idle=4s busy=10ms'")
	r.awaitFiles("up0", "up1", "up2")
	r.touch("go")
	r.wantNot(r.finish(job, "COMPLETED"), "was killed")
	report := r.reportText(job)
	r.want(report, "An allocation was refused", "and carried on")
	r.wantNot(report, "ran out")
}

func TestAReportSaysThatTheAgentWasDownWhileJobsCompeted(t *testing.T) {
	r := start(t, func(o *cluster.Options) { o.GPUs = 1 })
	const work = "gpuload --kernel=5ms --burst=100ms busy=1s touch=%s busy-until=stop"
	victim := r.submit("--gres=shard:6", fmt.Sprintf(work, "victim"))
	r.submit("--gres=shard:2", fmt.Sprintf(work, "neighbour"))
	r.awaitFiles("victim", "neighbour")
	r.sh("cotenant-sandbox agent kill; sleep 11; cotenant-sandbox agent start") // A shorter time is not judged.
	r.await("the job to be told", func() bool { return strings.Contains(r.reportText(victim), "the agent on the node was down") })
	r.touch("stop")
	r.want(r.finish(victim, "COMPLETED"), "guarantee of 75% of the GPU was not in force", "by an unknown amount")
	r.wantNot(r.reportText(victim), "it is guaranteed")
}
