package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"cotenant/cmd/fleet/fleettest"
)

// days selects a period by its days from the start of the made-up jobs.
func days(from, to int) string {
	day := func(n int) string { return fleettest.Epoch.AddDate(0, 0, n).Format(time.RFC3339) }
	return " -S " + day(from) + " -E " + day(to)
}

// wholeGPU is a job that starts and lasts so many hours.
func wholeGPU(id uint32, offset, length int) string {
	return fleettest.Row(fleettest.Run(fleettest.Spec{ID: id, Offset: time.Duration(offset) * time.Hour, Length: time.Duration(length) * time.Hour, Busy: 0.5, MemoryGiB: 4}))
}

func TestTheSummaryComparesWithWhatIsInstalledAndWithThePeriodBefore(t *testing.T) {
	host := fleettest.NewHost(t)
	host.Sacct(wholeGPU(1, 0, 4), wholeGPU(2, 16, 16), wholeGPU(3, 32, 16))
	host.Write("scontrol", `#!/bin/sh
echo 'NodeName=n1 Gres=gpu:a100:2(S:0),shard:a100:16,guest:2,nic:2 Partitions=gpu,all'
echo 'NodeName=n2 Gres=gpu:v100:2 State=DOWN Partitions=all'
echo 'NodeName=n3 Gres=(null) Partitions=all'`)
	printed(t, "summary"+days(1, 2), "2 jobs", "Installed 96 GPU-hours 4 GPUs for 24 h", "Held by jobs 24 GPU-hours 25% of those installed",
		"Against the 24 h before", "GPU-hours held 12 24 up 100%", "Jobs 2 2 none")
	printed(t, "summary -r gpu --json"+days(1, 2), `"gpus_installed": 2,`, `"gpu_hours_installed": 48`)
	printed(t, "summary --gpus 1 --price 2 --csv"+days(1, 2), ",2,24,24,24,12,", "period_before,")
	for _, command := range []string{"summary --no-compare" + days(1, 2), "summary" + days(0, 1), "summary -j 3" + days(1, 2)} {
		if out := printed(t, command); strings.Contains(out, "Against") {
			t.Errorf("%s:\n%s", command, out)
		}
	}

	host.Write("scontrol", "#!/bin/sh\necho Access/permission denied >&2; exit 1")
	out, complaints, err := invoke(t, strings.Fields("summary --json"+days(1, 2))...)
	if err != nil || !strings.Contains(out, `"gpus_installed": null`) || !strings.Contains(complaints, "--gpus") {
		t.Errorf("with no answer from slurmctld: %v, %q", err, complaints)
	}
}

func TestADumpThatBeginsLateIsNotTakenForAQuietPeriod(t *testing.T) {
	host := fleettest.NewHost(t)
	dump := func(rows ...string) string {
		return "summary --from " + host.Write("dump", fleettest.Header+"\n"+strings.Join(rows, "\n")) + days(1, 2)
	}
	printed(t, dump(wholeGPU(2, 16, 16), wholeGPU(3, 32, 16))+" --json", `"period_before": null`)
	printed(t, dump(wholeGPU(1, 20, 1), wholeGPU(3, 32, 16)), "looks quieter than it was")
}

func TestStepsAreAskedForOnlyOnRequest(t *testing.T) {
	fleettest.NewHost(t).Write("sacct", `#!/bin/sh
for last; do :; done
{ echo 'JobID|Start|ElapsedRaw|AllocTRES|TRESUsageInTot'; echo '1|1772323200|3600|gres/gpu=1|'
case "$*" in *--allocations*) ;; *) echo '1.batch|1772323200|3600|gres/gpu=1|gres/gpumem=4G,gres/gpuutil=5' ;; esac; } | sed "s/|/${last#--delimiter=}/g"`)
	printed(t, "summary --gpus 1"+days(0, 1), "Used by jobs unknown", "--steps")
	printed(t, "summary --gpus 1 --steps --gpu-memory 80G"+days(0, 1), "Used by jobs 0.05 GPU-hours", "Sharing could free 0.88 GPU-hours")
}

func TestJobsAndTheSummaryKnowRunningShares(t *testing.T) {
	host := fleettest.NewHost(t)
	host.Slurm(twoOfThree())
	row := func(id int) string {
		return fmt.Sprintf("%d|%[1]d|train|example|ada|physics|gpu|RUNNING|%d|%[2]d|Unknown|3600|n1|cpu=2,gres/shard=2|", id, time.Now().Unix()-3600)
	}
	host.Sacct(row(1), row(3)) // Job 3 has sent no figures.
	printed(t, "jobs -a -S now-1days -nP -o JobID,GPUs,Mode,Busy", "1|0.25|timeslice|0.2 3|0.25||")
	printed(t, "summary --no-compare", "2 jobs", "Held by jobs 0.5 GPU-hours", "timeslice 1 0.25")
}

func TestEachTypeOfAJobsGPUsHasItsOwnPrice(t *testing.T) {
	first, second := fleettest.Run(fleettest.Spec{ID: 2, Length: time.Hour}), fleettest.Run(fleettest.Spec{ID: 2, Node: "n2", Length: time.Hour})
	first.Nodes, second.Nodes, second.Allocations[0].GPUType = []string{"n1", "n2"}, []string{"n1", "n2"}, "h100"
	for dump, want := range map[string][]string{
		"JobID|ElapsedRaw|AllocTRES\n1|7200|gres/gpu=3,gres/gpu:h100=1,gres/gpu:a100=2": {"1 job", "Cost 40.00 EUR", "a100 1 4 ", "h100 1 2 "},
		fleettest.Header + "\n" + fleettest.Row(first, second):                          {"1 job", "Cost 15.00 EUR", "a100 1 1 ", "h100 1 1 "},
	} {
		printed(t, "summary --price 1EUR --price h100=10 --price a100=5 --from "+fleettest.NewHost(t).Write("dump", dump), want...)
	}
}

func TestTheSummarysWords(t *testing.T) {
	idle := fleettest.Run(fleettest.Spec{ID: 1, Length: time.Hour})
	for dump, want := range map[string][]string{
		"JobID|User|ElapsedRaw|AllocTRES|TRESUsageInTot\n1|ada|3600|gres/gpu=1|gres/gpumem=4G,gres/gpuutil=20": {
			"Held by jobs 1 GPU-hour Used", "at least 1.60 of that went unused", "ada 1 1 <=20%", "0.8 <=20%",
		},
		"JobID|ElapsedRaw|AllocTRES\n1|3|gres/gpu=1":                               {"<0.01 GPU-hours"},
		"JobID|State|Start|End|AllocTRES\n1|RUNNING|1772323200|Unknown|gres/gpu=1": {"the column Elapsed"},
		fleettest.Header + "\n" + fleettest.Row(idle):                              {"no GPU: it ran nothing on one"},
	} {
		printed(t, "summary --price 2 --from "+fleettest.NewHost(t).Write("dump", dump), want...)
	}
	brief := fleettest.Row(fleettest.Run(fleettest.Spec{ID: 2, Length: time.Minute, Busy: 0.5}))
	dump := fleettest.NewHost(t).Write("dump", fleettest.Header+"\n"+brief+"\n"+fleettest.Row(fleettest.Run(fleettest.Spec{ID: 3, Length: time.Hour, Busy: -1})))
	if out := printed(t, "summary --gpus 8 --from "+dump); strings.Contains(out, "at least <") {
		t.Error(out)
	}
}
