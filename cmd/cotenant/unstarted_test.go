package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

func lacks(t *testing.T, out string, unwanted ...string) {
	t.Helper()
	for _, text := range unwanted {
		if strings.Contains(strings.Join(strings.Fields(out), " "), text) {
			t.Errorf("%q in:\n%s", text, out)
		}
	}
}

func TestARefusedJobsReasonComesThroughSlurm(t *testing.T) {
	const why = "the GPU is already in use by job 46 (of `ada`), so use --gpu-share=100%."
	run := quarterRun(1, share.Whole, 0)
	run.Nodes = []string{"n1", "n2"}
	run.AddNote(share.NoteRefused, why)
	fleettest.NewHost(t).Sacct(fleettest.Row(run))
	for _, command := range []string{"report 1", "explain 1"} {
		lacks(t, printed(t, command, "not allowed to start on n1. The"+why[3:]), "Mode", "in time")
	}
}

func TestARequeuedJobsReportSaysSo(t *testing.T) {
	dump := fleettest.NewHost(t).Write("dump", "JobID|State|ElapsedRaw|AllocTRES\n1|REQUEUED|0|gres/shard=7\n")
	lacks(t, printed(t, "report 1 --from "+dump, "went back to the queue"), "no summary")
}

func TestAJobThatCannotRunIsNotShownRunning(t *testing.T) {
	c := twoOfThree()
	c.Jobs[0]["State"], c.Jobs[2]["Comment"] = "SUSPENDED", "[cotenant: waiting for room for a MIG instance on n1]"
	fleettest.NewHost(t).Slurm(c)
	lacks(t, printed(t, "report 3", "it is waiting for room for a MIG instance on n1"), "no figures yet", "unknown")
	lacks(t, printed(t, "status", "1 train ada 25% none suspended", "3 train bob 25% - waits for MIG", "A + under Jobs"), "20%")
	printed(t, "top", "suspended", "waits for MIG")
}

func TestAReportAdvisesFromTheSitesFigures(t *testing.T) {
	row := "%d|COMPLETED|3600|cpu=4,gres/gpu=1,%s|gres/gpuutil=20,gres/gpumem=12G\n"
	dump := fleettest.NewHost(t).Write("dump", "JobID|State|ElapsedRaw|AllocTRES|TRESUsageInAve\n"+fmt.Sprintf(row, 1, "gres/gpu:a100-80gb=1")+fmt.Sprintf(row, 2, "node=1"))
	lacks(t, printed(t, "report 1 --from "+dump, "1 whole GPU of type a100-80gb", "held, at most", "#SBATCH --gpu-share="), "on -", "no record", "no summary")
	printed(t, "report 2 --from "+dump, "size of its GPU is unknown")
}

func TestAReportOnTwoNodesSaysWhichIsWhich(t *testing.T) {
	first := quarterRun(1, share.Timeslice, 0.2)
	second := fleettest.Run(fleettest.Spec{ID: 1, Node: "n2", Shards: 2, Mode: share.MPS, Length: time.Hour, Busy: 0.2, MemoryGiB: 2})
	first.Nodes, second.Nodes, second.Start = some("n1", "n2"), some("n1", "n2"), first.Start
	host := fleettest.NewHost(t)
	host.Node("n1", first)
	host.Node("n2", second)
	lacks(t, printed(t, "report 1", "On n1, timeslice", "On n2, mps", "summed over 2 nodes"), "to them")
}

func TestOnlyAnArrayHasOutliersAndOnlyFarOnes(t *testing.T) {
	rows := some(fleettest.Row(quarterRun(2, share.Whole, 0.2)))
	for array, peaks := range map[uint32][]float64{10: {2, 4, 6, 8}, 20: {2, 2, 3, 8}} {
		for task, gib := range peaks {
			run := fleettest.Run(fleettest.Spec{ID: array + uint32(task), Shards: 4, Length: time.Hour, Busy: 0.05, MemoryGiB: gib})
			run.DisplayID = fmt.Sprint(array, "_", task)
			rows = append(rows, fleettest.Row(run))
		}
	}
	fleettest.NewHost(t).Sacct(rows...)
	printed(t, "report --array 10", "Outliers none")
	printed(t, "report --array 20", "Outliers 20_3 peaked at 8.0 GiB of GPU memory Next")
	if _, _, err := invoke(t, "report", "--array", "2"); err == nil || !strings.Contains(err.Error(), "no array") {
		t.Error(err)
	}
}

func TestABarelyMeasuredJobIsNotIdle(t *testing.T) {
	run := fleettest.Run(fleettest.Spec{ID: 1, Shards: 2, Length: 2 * time.Second})
	run.Usage.GPUBusy.Seconds = 0.5
	fleettest.NewHost(t).Node("n1", run)
	printed(t, "report 1 --json", `"idle": null`)
}
