package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"cotenant/sandbox/cluster"
)

// holds is a program that prints what its task has: "cpu", "gpu", or a share and its ceiling, as in "0.25/1".
const holds = `#!/bin/sh
if [ -n "$COTENANT_METER" ]; then echo $COTENANT_SHARE/$COTENANT_COMPUTE_LIMIT; elif [ -n "$SLURM_STEP_GPUS" ]; then echo gpu; else echo cpu; fi
`

func (r *rig) write(name, text string) {
	must(r.t, os.WriteFile(filepath.Join(r.work, name), []byte(text), 0o755))
}

var slurmsChatter = regexp.MustCompile(`(?m)^(srun: job \d+ (queued|has been)|srun: (Job \d+ step creation|Step created|cluster configuration lacks support)|Submitted batch).*$`)

func (r *rig) wantOutput(script, want string) {
	r.t.Helper()
	if got, _ := r.try("%s", script); strings.Join(strings.Fields(slurmsChatter.ReplaceAllString(got, "")), " ") != want {
		r.t.Errorf("%s\n got %s\nwant %s", script, got, want)
	}
}

func withAccounting(o *cluster.Options) { o.Accounting = true }

// waysToAsk has the ways in which job scripts ask for one GPU, and how many tasks each has.
var waysToAsk = map[string]int{
	"--gres=gpu:1": 1, "--gres=gpu:a100-80gb:1 -c2 --mem=1G": 1, "--gpus=1 --mem-per-cpu=100M": 1, "-G1 --hint=nomultithread": 1,
	"--gpus-per-node=1 -N1 --ntasks-per-node=2": 2, "--gpus-per-task=1 -n1": 1, "--gres=gpu --cpus-per-gpu=2 --mem-per-gpu=1G": 1,
	"-G1 --ntasks-per-gpu=2 --gpu-bind=closest": 2,
}

// Each request runs outside the policy, under it, and beside --gpu-share, through each command.
func TestEveryWayToAskForOneGPU(t *testing.T) {
	r := start(t, set("policies=[{partition: class, one_gpu: 25%}]"), slurmConf("PartitionName=class Nodes=ALL"),
		func(o *cluster.Options) { o.CPUs, o.Threads, o.GPUs = 56, 2, 7 }) // Without root there can be no more GPUs.
	r.write("holds", holds)
	for place, want := range map[string]string{"": "gpu", "-p class": "0.25/1", "--gpu-share=50%": "0.5/1"} {
		jobs := map[string]string{}
		for options := range waysToAsk {
			jobs[options] = r.submit(place+" "+options, "srun ./holds && srun "+options+" ./holds")
		}
		for options, tasks := range waysToAsk {
			all := strings.TrimSpace(strings.Repeat(want+" ", tasks))
			r.finish(jobs[options], "COMPLETED")
			r.wantOutput("cat "+jobs[options]+".out", all+" "+all)
			r.wantOutput(fmt.Sprintf("srun -Q %s %s ./holds", place, options), all)
			if place == "-p class" {
				r.wantOutput(fmt.Sprintf("salloc -Q %s %s srun %[2]s ./holds", place, options), all)
			}
		}
	}
	r.wantOutput("srun -p class -G1 true", "srun: cotenant: one GPU means a share here: this job gets 25% of a GPU "+
		"(--gres=shard:2, with 19.2 GiB of GPU memory). For a whole GPU, add --gpu-share=100%.")
	r.wantOutput("srun -p class -G1 --gpu-share=100% ./holds", "1/1")
	r.wantOutput("srun -p class --gres=gpu:2 printenv SLURM_GPUS_ON_NODE", "2")
	r.wantOutput("salloc -Q -p class --gres=gpu:2 srun --gres=gpu:1 printenv SLURM_GPUS_ON_NODE", "1")
	r.wantOutput("salloc -Q -p class -G1 srun --gres=none --gpus=0 ./holds | grep -c gpu", "0")

	t.Run("options that count per GPU count once", func(t *testing.T) {
		r.in(t).wantOutput(`salloc -Q --gres=shard:1 --ntasks-per-gpu=2 --cpus-per-gpu=6 --mem-per-gpu=2G sh -c `+
			`'squeue -h -j $SLURM_JOB_ID -o "%C %m"; srun ./holds'`, "6 2G 0.125/1 0.125/1")
	})
	t.Run("variables rank above the script and below the command line", func(t *testing.T) {
		r := r.in(t)
		r.write("job", "#!/bin/sh\n#SBATCH --gpu-share=75% -H -o /dev/null\n")
		r.wantOutput(`export SBATCH_GPU_SHARE=50%; sbatch job; sbatch --gpu-share=25% job; squeue -h -S i -t pending -o %b | grep -o '.$'`, "4 2")
		r.wantOutput(`SALLOC_GPU_SHARE=50% SALLOC_GPU_LIMIT=60% salloc -Q srun ./holds; SLURM_GPU_SHARE=25% srun ./holds; SBATCH_GPU_SHARE=25% srun ./holds`,
			"0.5/0.6 0.25/1 cpu")
	})
	t.Run("srun is not left without a GPU in silence", func(t *testing.T) {
		r := r.in(t)
		r.sh(`sed -i /dofile/d ../etc/job_submit.lua && touch -d '1 minute' ../etc/job_submit.lua`)
		r.refused("srun --gres=gpu:1 true", "asked for a GPU, but got none", "cotenant doctor")
	})
}

func TestPoliciesByQOSAndAccount(t *testing.T) {
	r := start(t, withAccounting, slurmConf("AccountingStorageEnforce=limits", "PartitionName=lean Nodes=ALL DefCpuPerGPU=4 DefMemPerGPU=1000"),
		set("policies=[{account: course, one_gpu: 10G, max_share: 50%}, {qos: exam, limit: 30%, mode: mps}]"))
	r.write("holds", holds)
	r.want(r.wantFailure("policies"), "Correct the name")
	r.sh(`sacctmgr -i add qos exam MaxTRES=cpu=2,mem=700 && sacctmgr -i add account course,lab QOS=normal,exam &&
		sacctmgr -i add user proxy account=course,lab DefaultAccount=course && cotenant filter-table -o ../etc/gpus.lua`)
	user := r.as(alice)
	r.await("the new table and user", func() bool {
		said, _ := user.try("sbatch --test-only -q exam --gres=shard:4 --wrap true")
		return strings.Contains(said, "using 2 proc")
	})
	user.wantOutput("srun -Q -G1 ./holds; srun -Q -A lab -G1 ./holds", "0.25/1 gpu")
	user.wantOutput("srun -Q -q exam --gres=shard:4 --gpu-limit=90% sh -c './holds; echo $COTENANT_MODE'", "0.5/0.3 mps")
	user.wantOutput("srun -Q -q exam --gres=shard:4 --gpu-limit=20% --gpu-mode=timeslice sh -c './holds; echo $COTENANT_MODE'", "0.5/0.2 timeslice")
	user.wantOutput(`srun -p lean --gpu-share=50% sh -c 'squeue -h -j $SLURM_JOB_ID -o "%C %m"'`, "2 500M")
	user.refused("srun --gpu-share=75% true", "--gpu-share=50% or less")
	held := user.submit("-H -A lab --gres=shard:8", "true")
	user.refused("scontrol update JobId="+held+" Account=course", "violates accounting/QOS policy")

	t.Run("a wrong policy leaves the last good one", func(t *testing.T) {
		r := r.in(t)
		r.sh("sed -i s/10G/ten/ ../etc/cotenant.yaml")
		for _, command := range []string{"cotenantd --check", "cotenant filter-table -o ../etc/gpus.lua", "cotenant doctor", "cotenant init"} {
			r.refused(command, "policies[0].one_gpu", "percentage")
		}
		r.as(alice).wantOutput("srun -Q -G1 ./holds", "0.25/1")
	})
}

func TestAPolicyStrandsNoJobThatGetsAWholeNode(t *testing.T) {
	r := start(t, set("policies=[{partition: gpu, one_gpu: 25%}]"),
		slurmConf("PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE PriorityTier=9"))
	for _, options := range []string{"--gres=gpu:1 -p whole,gpu", "--exclusive --gpu-alone"} {
		r.finish(r.submit(options, "gpuload alloc=78G"), "COMPLETED")
	}
	r.finish(r.submit("--gres=gpu:2,shard:0", "true"), "COMPLETED")
	r.finish(r.submit("--gpu-interposer=off", "true"), "COMPLETED")
	if os.Geteuid() == 0 { // An admin's changes are not checked.
		user := r.as(alice)
		user.refused("scontrol update Partition=whole JobId=" + user.submit("--hold --gres=gpu:1", "true"))
	}
}

func TestAShareLeaksIntoNoOtherJob(t *testing.T) {
	r := start(t, set("policies=[{partition: class, one_gpu: 25%}]"), slurmConf("PartitionName=class Nodes=ALL"),
		func(o *cluster.Options) { o.Nodes, o.GPUs = 2, 4 })
	r.write("holds", holds)
	const groups = "srun --het-group=0 ./holds; srun --het-group=1 ./holds"
	for _, c := range [][3]string{
		{"--gpu-share=25% --gpu-limit=30%", "", "0.25/0.3 cpu"},
		{"--gpu-share=25% --gpu-limit=30%", "--gpu-share=50%", "0.25/0.3 0.5/1"},
		{"--gpu-share=25%", "--gres=gpu:1", "0.25/1 gpu"},
		{"", "-p class -G1 --mem-per-gpu=1G --gpu-limit=40%", "cpu 0.25/0.4"},
	} {
		r.write("job", fmt.Sprintf("#!/bin/sh\n#SBATCH -n1 %s\n#SBATCH hetjob\n#SBATCH -n1 %s\n%s\n", c[0], c[1], groups))
		job := r.sh("%s", "sbatch --parsable -o %j.out job 2>&1 | tail -n 1")
		r.wantOutput(fmt.Sprintf("salloc -Q -n1 %s : -Q -n1 %s sh -c '%s'", c[0], c[1], groups), c[2])
		r.wantOutput(fmt.Sprintf("srun -Q -l -n1 %s ./holds : -Q -n1 %s ./holds 2>&1 | sort | cut -d: -f2", c[0], c[1]), c[2])
		r.finish(job, "COMPLETED")
		r.wantOutput("cat "+job+".out", c[2])
	}

	r.write("job", "#!/bin/sh\n#SBATCH -n1 -p class -G1\n#SBATCH hetjob\n#SBATCH -n1 -G1\nsrun true : true && ! srun --het-group=1 printenv SLURM_SHARDS_ON_NODE\n")
	across := r.sh("%s", "sbatch --parsable -o %j.out job 2>&1 | tail -n 1")
	r.sh("salloc -n1 -p class -G1 : -n1 srun true : true")
	r.finish(across, "COMPLETED")
	r.sh("srun --gpus-per-task=1 --ntasks-per-node=1 -w %s true", strings.Join(r.NodeNames, ","))
	r.sh("salloc -p class -G1 -n2 --cpus-per-gpu=5 srun -n5 --gpus-per-socket=1 --sockets-per-node=1 true")
	r.finish(r.submit("-p class --gres=gpu:1 -N1 -n2", `meet() { srun --exact -n1 --gres=none sh -c "touch $1; until [ -e $2 ]; do sleep 0.1; done"; }; meet x y & meet y x`), "COMPLETED")

	r.write("child", "#!/bin/sh\n#SBATCH -o /dev/null\nsrun ./holds >$1 2>&1\n")
	r.submit("--gpu-share=25% --gpu-limit=30%", "sbatch child a; sbatch --mem-per-cpu=50M child b; sbatch --gres=gpu:1 child c")
	r.submit("", "sbatch -p class -G1 child d")
	r.sh("%s", "salloc -Q --gpu-share=25% --gpu-limit=30% sbatch child e")
	r.awaitEmptyQueue()
	r.wantOutput("cat a b c d e", "cpu cpu gpu 0.25/1 cpu")

	spanning := r.submit("-N2 --gpu-share=25% --gpu-limit=30% --gpu-mode=mps", "srun ./holds")
	r.finish(spanning, "COMPLETED")
	r.wantOutput("cat "+spanning+".out", "0.25/0.3 0.25/0.3")
}

func TestSharesWhereTheSiteCountsInMPS(t *testing.T) {
	r := start(t, set("policies=[{partition: gpu, one_gpu: 20%}]"), func(o *cluster.Options) { o.MPS = true })
	r.write("holds", holds)
	r.wantOutput("srun --gpu-share=25% ./holds; salloc -Q -G1 srun -G1 ./holds", "0.25/0.25 0.2/0.2")
}
