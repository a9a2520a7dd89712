package e2e

import (
	"strings"
	"testing"
)

const oneGPUAuto = "policies=[{partition: gpu, one_gpu: auto}]"

// lightJob depends on files, which are no part of what a job is known by.
const lightJob = "if [ -e body.$SLURM_JOB_ID ]; then . ./body.$SLURM_JOB_ID; else gpuload --gap=150ms alloc=$(cat memory) busy=2s >/dev/null; fi"

func (r *rig) wantShards(job string, shards, restart int) {
	r.t.Helper()
	if report := r.report(job); report.Allocations[0].Share != float64(shards)/8 || report.Restart != restart {
		r.t.Errorf("job %s had %v of a GPU at start %d:\n%s", job, report.Allocations[0].Share, report.Restart+1, r.read(job+".out"))
	}
}

// learnLight runs the light job as often as it takes to be firm evidence.
func (r *rig) learnLight() {
	r.sh("echo 4G >memory")
	var jobs []string
	for range 3 {
		jobs = append(jobs, r.submit("--requeue --gres=gpu:1", lightJob))
	}
	for _, job := range jobs {
		r.finish(job, "COMPLETED")
		r.wantShards(job, 8, 0)
	}
	r.awaitProfile("work", "firm=1")
}

func TestASweepLearnsFromItselfAndLosesNoTask(t *testing.T) {
	r := start(t, set(oneGPUAuto))
	array := r.submit("--requeue --gres=gpu:1 --array=1-6 --hold",
		`gpuload --gap=150ms alloc=$((SLURM_ARRAY_TASK_ID == 4 ? 30 : 4))G busy=2s >/dev/null`)
	// Naming task 3 gives it a record of its own, as backfill and steering do. The last two must be left alone.
	r.sh(`for change in "3 Comment=apart" "5 Requeue=0" "6 Gres=shard:3"; do scontrol update JobId=%s_$change || exit; done`, array)
	r.sh("scontrol release %s_[1-2]", array)
	r.await("smaller tasks", func() bool {
		return strings.Count(r.sh("squeue --array --noheader --states=PENDING --Format=tres-per-node"), "1") == 2
	})
	r.sh("scontrol release %s_[3-6]", array)
	r.awaitEmptyQueue()
	for task, want := range map[string][2]int{"_1": {8, 0}, "_3": {1, 0}, "_4": {8, 1}, "_5": {8, 0}, "_6": {3, 0}} {
		r.wantShards(array+task, want[0], want[1])
	}
	if states := r.sh("squeue --noheader --states=all --format=%%T --jobs=%s | sort -u", array); states != "COMPLETED" {
		t.Errorf("the tasks are %s", states)
	}
	r.want(r.sh("cat *.out"), "starts again with 100% of a GPU")
	r.wantNothingLeft()
}

func TestAShrunkJobThatOutgrowsItsShareIsNotShrunkAgain(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, set(oneGPUAuto))
	r.learnLight()
	for _, c := range []struct {
		options, memory string
		shards, restart int
	}{{"--requeue", "4G", 1, 0}, {"--no-requeue", "4G", 8, 0}, {"--requeue", "30G", 8, 1}} {
		r.sh("echo %s >memory", c.memory)
		job := r.submit(c.options+" --gres=gpu:1", lightJob)
		r.finish(job, "COMPLETED")
		r.wantShards(job, c.shards, c.restart)
	}
	r.awaitProfile("work", "outgrew")
	job := r.submit("--requeue --gres=gpu:1", lightJob)
	r.finish(job, "COMPLETED")
	r.wantShards(job, 8, 0)
}

func TestNoJobIsLostToItsShare(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, set(oneGPUAuto), slurmConf("DefCpuPerGPU=8"))
	r.learnLight()
	urgent := r.submit("--requeue --gres=gpu:1 --time=5 --deadline=now+1hour", lightJob)
	r.finish(urgent, "COMPLETED")
	r.wantShards(urgent, 8, 0)

	cases := []struct {
		options, body   string
		shards, restart int
		job             string
	}{
		{body: "gpuload alloc=20G; gpuload alloc=1G busy=100ms", shards: 8, restart: 1},
		{body: "gpuload alloc=1G touch=up wait=gone busy=100ms & gpuload wait=up alloc=20G; touch gone; wait", shards: 8, restart: 1},
		{body: "gpuload fill busy=100ms", shards: 1},
		{options: "--time=1", body: "gpuload alloc=20G || sleep 200", shards: 8, restart: 1},
		{options: "--time=1", body: "srun --cpus-per-task=4 true", shards: 8, restart: 1},
		{options: "-n2", body: "srun --gpu-bind=closest gpuload info && srun --gpu-bind=map_gpu:0 gpuload info", shards: 1},
		{options: "-n2 --gpu-bind=single:1", body: "srun gpuload info", shards: 1},
	}
	for i, c := range cases { // All are sized before any has changed the history.
		cases[i].job = r.submit("--hold --requeue --gres=gpu:1 "+c.options, lightJob)
		r.write("body."+cases[i].job, c.body)
	}
	r.refused("scontrol update Requeue=0 JobId=" + cases[0].job)
	for _, c := range cases {
		r.sh("scontrol release %s", c.job)
	}
	for _, c := range cases {
		r.finish(c.job, "COMPLETED")
		r.wantShards(c.job, c.shards, c.restart)
	}
}

func TestAShrunkJobNeedsNoAgent(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, set(oneGPUAuto, "agent_wait=2s"))
	r.learnLight()
	hides := r.submit("--requeue --gres=gpu:1 --hold", lightJob)
	r.sh("echo 'gpuload touch=up wait=down alloc=20G; echo done' >body.%[1]s; scontrol release %[1]s", hides)
	r.awaitFiles("up")
	r.sh("cotenant-sandbox agent kill; touch down")
	late := r.submit("--requeue --gres=gpu:1", lightJob)
	r.want(r.finish(hides, "COMPLETED"), "it starts again with 100% of a GPU")
	r.want(r.finish(late, "COMPLETED"), "goes back to the queue for 100% of a GPU")
}

func TestAShrunkJobThatFailsWhileSlurmctldIsDownStartsAgain(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, set(oneGPUAuto))
	r.learnLight()
	job := r.submit("--requeue --gres=gpu:1 --hold", lightJob)
	r.sh("echo 'trap \"touch ended\" EXIT; gpuload touch=up wait=down alloc=20G' >body.%[1]s; scontrol release %[1]s", job)
	r.awaitFiles("up")
	r.withoutSlurmctld(func() {
		r.touch("down")
		r.awaitFiles("ended")
	})
	r.want(r.finish(job, "COMPLETED"), "starts again with 100% of a GPU")
}

func TestCancellingAShrunkJobWhileTheAgentIsDownDrainsNoNode(t *testing.T) {
	r := start(t, set("policies=[{partition: gpu, first_run: 25%}]", "agent_wait=5m"))
	job := r.submit("--requeue --gpu-share=auto", "gpuload touch=up wait=never")
	r.awaitFiles("up")
	must(t, r.KillAgents())
	r.sh("scancel %s", job)
	r.finish(job, "CANCELLED")
}

func TestADryRunChangesNoJob(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, set("policies=[{partition: gpu, one_gpu: dry_run}]"))
	r.learnLight()
	r.sh("echo 30G >memory")
	job := r.submit("--requeue --gres=gpu:1", lightJob)
	r.finish(job, "COMPLETED")
	r.wantShards(job, 8, 0)
	var sizing struct {
		DryRun struct {
			Jobs, Shrunk int
			TooSmall     int `json:"too_small"`
		} `json:"dry_run"`
	}
	if r.decode(&sizing, "sizing"); sizing.DryRun.Jobs != 4 || sizing.DryRun.Shrunk != 1 || sizing.DryRun.TooSmall != 1 {
		t.Errorf("%+v", sizing)
	}
}

func TestAFirstRunStartsSmallAndGrows(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, set("policies=[{partition: gpu, first_run: 25%}]"))
	for script, want := range map[string]struct{ shards, restart int }{
		"gpuload alloc=4G": {2, 0}, "gpuload alloc=30G": {4, 1}, "gpuload fill free busy=10ms": {2, 0}, "gpuload alloc=30G; echo done": {4, 1},
	} {
		job := r.submit("--requeue --gpu-share=auto", script)
		r.finish(job, "COMPLETED")
		r.wantShards(job, want.shards, want.restart)
	}
}

// The job has 25 s of work, so beside its neighbour it needs 100 s. Slurm ends it within 90 s of a limit of one minute.
func TestNoJobTimesOutBecauseOfANeighbour(t *testing.T) {
	onlyIfThorough(t)
	r := start(t, oneGPU, set("policies=[{partition: gpu, one_gpu: 25%}]"))
	r.sh(`(echo start_us,dur_us,kind; seq 0 5000 24995000 | sed 's/$/,5000,compute/') >work.csv`)
	neighbour := r.submit("--gres=shard:6", "gpuload touch=up busy-until=never")
	r.awaitFiles("up")
	job := r.submit("--gres=gpu:1 --time=1", "gpuload replay=work.csv")
	r.want(r.finish(job, "COMPLETED"), "time limit was raised from 0:01:00")
	r.sh("scancel %s", neighbour)
}
