package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"cotenant/sandbox/cluster"
)

// sitePartitions are ways in which sites set up a partition of GPUs.
var sitePartitions = []string{
	"", "DefCpuPerGPU=4 DefMemPerGPU=2000", "DefCpuPerGPU=3 DefMemPerCPU=500", "MaxCPUsPerNode=4", "MaxMemPerCPU=200 DefMemPerCPU=100",
	"MaxMemPerNode=900 DefMemPerCPU=100", "DefMemPerNode=700", "QOS=small DefMemPerCPU=100", "MaxNodes=1 OverSubscribe=FORCE:2",
}

// jobScripts are the options, beside that for one GPU, of common job scripts.
var jobScripts = []string{
	"", "-c3", "-n2", "-N1 --ntasks-per-node=2 -c2", "--mem=600M", "--mem-per-cpu=3G", "--mem=0", "--hint=nomultithread", "--ntasks-per-core=1 -n2",
	"--cpus-per-gpu=2", "--mem-per-gpu=400M", "--ntasks-per-gpu=2", "--mincpus=4", "--gres-flags=enforce-binding", "-n6 --overcommit", "--exclusive=user",
}

// Slurm says whether each job could start. With COTENANT_RUN_TABLE=1, they are run as well, which takes minutes.
func TestAShareRunsWhereverOneGPUDoes(t *testing.T) {
	r := start(t, withAccounting, slurmConf("AccountingStorageEnforce=limits"), set("policies=[{account: course, one_gpu: 50%}]"),
		func(o *cluster.Options) { o.CPUs, o.Sockets, o.Threads = 32, 2, 2 })
	r.sh("sacctmgr -i add qos small MaxTRES=cpu=4,mem=800 Flags=DenyOnLimit && sacctmgr -i add account course,lab && sacctmgr -i add user proxy account=course,lab")
	for i, settings := range sitePartitions {
		r.sh("echo 'PartitionName=p%d Nodes=ALL %s' >>$SLURM_CONF", i, settings)
	}
	r.sh("scontrol reconfigure")
	r.await("the partitions", func() bool { names, _ := r.try("sinfo -h -o %P"); return strings.Contains(names, "p0") })
	r.sh("cotenant filter-table")
	user := r.as(alice)
	r.await("the new table and user", func() bool {
		said, _ := user.try("sbatch --test-only -A course -p p1 --gres=gpu:1 --wrap true")
		return strings.Contains(said, "using 2 proc")
	})
	attempt := "sbatch --test-only %s --wrap true"
	if os.Getenv("COTENANT_RUN_TABLE") != "" {
		attempt = "salloc --immediate=10 %s srun true"
	}
	possible := 0
	for i, settings := range sitePartitions {
		for _, options := range jobScripts {
			place := fmt.Sprintf("-p p%d %s", i, options)
			if _, err := user.try(attempt, "-A lab --gres=gpu:1 "+place); err != nil {
				continue
			}
			possible++
			for _, request := range []string{"-A course --gres=gpu:1", "-A lab --gpu-share=100%"} {
				if said, err := user.try(attempt, request+" "+place); err != nil || strings.Contains(said, "keeps a whole one") {
					t.Errorf("%s %s, where %s:\n%s", request, options, settings, said)
				}
			}
		}
	}
	if all := len(sitePartitions) * len(jobScripts); possible < all*2/3 {
		t.Errorf("only %d of the %d jobs run with a whole GPU", possible, all)
	}
	t.Logf("%d jobs", possible)
}
