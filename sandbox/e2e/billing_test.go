package e2e

import (
	"strings"
	"testing"
)

func TestBillsAndLimitsAfterTheCures(t *testing.T) {
	r := start(t, withAccounting, slurmConf("AccountingStorageEnforce=limits",
		"PartitionName=billed Nodes=ALL TRESBillingWeights=CPU=0,GRES/gpu=4",
		"PartitionName=all Nodes=ALL TRESBillingWeights=CPU=1,Mem=1G,GRES/gpu=4 DefCpuPerGPU=8 DefMemPerGPU=4096",
		"AccountingStorageTRES=gres/gpu,gres/shard,gres/gpu:a100-80gb", "PartitionName=typed Nodes=ALL TRESBillingWeights=GRES/gpu:a100-80gb=8"))
	r.sh("sacctmgr -i modify qos normal set MaxTRESPerUser=gres/gpu=1 && sacctmgr -i add account lab && sacctmgr -i add user proxy account=lab")
	r.want(r.failures()["billing"], "CPU=0,GRES/gpu=8,GRES/shard=1 for billed", "CPU=2 for gpu")
	r.sh("cotenant init >cotenant.patch && " + applyPatch)
	r.restartSlurm()
	r.await("slurmdbd to know the licence", func() bool { return strings.Contains(r.sh("sacctmgr -nP show tres"), "milligpu") })
	r.sh("%s", strings.ReplaceAll(r.wantFailure("limits"), "sacctmgr", "sacctmgr -i"))
	r.wantNot(r.sh("cotenant doctor"), "warn limits", "warn filter-table")
	r.want(r.sh("cotenant init"), "have all that cotenant needs")
	user := r.as(alice)
	r.await("the filter to count", func() bool { return r.field(user.submit("-H --gres=gpu:1", "true"), "Licenses") == "milligpu:1000" })

	t.Run("half a GPU costs half", func(t *testing.T) {
		r, user := r.in(t), user.in(t)
		for options, bill := range map[string]string{
			"-p billed --gres=gpu:1": "8", "-p billed --gpu-share=50%": "4", "-p billed --gres=shard:1": "1",
			"-p all --gres=gpu:1": "32", "-p all --gpu-share=50%": "16", "-p typed --gres=gpu:1": "16", "-p typed --gpu-share=50%": "8",
		} {
			job := user.sh("srun -Q %s printenv SLURM_JOB_ID", options)
			var recorded string
			r.await("the record of job "+job, func() bool { recorded = r.sh("sacct -XnP -o AllocTRES -j %s", job); return recorded != "" })
			if !strings.HasPrefix(recorded, "billing="+bill+",") {
				t.Errorf("%s: want a bill of %s, got %s", options, bill, recorded)
			}
		}
	})

	t.Run("one limit counts GPUs and shares", func(t *testing.T) {
		r, user := r.in(t), user.in(t)
		runs := func(options string) string {
			job := user.submit(options, "sleep 600")
			r.await("job "+job+" to run", func() bool { return r.field(job, "State") == "RUNNING" })
			return job
		}
		waits := func(options string) string {
			job := user.submit(options, "sleep 600")
			r.await("job "+job+" to meet the limit", func() bool { return strings.HasPrefix(r.field(job, "Reason"), "QOSMax") })
			return job
		}
		whole := runs("--gres=gpu:1")
		share := waits("--gpu-share=100% --licenses=milligpu:0")
		user.sh("scontrol update JobId=%s Licenses= ; scontrol update JobId=%[1]s Gres=shard:4", share)
		r.want(r.field(share, "Licenses"), "milligpu:500")
		r.sh("scancel %s", whole)
		runs("--gpu-share=50%")
		r.await("the first half to run", func() bool { return r.field(share, "State") == "RUNNING" })
		waits("--gres=gpu:1")
		r.sh("scancel --user=proxy")
	})
}
