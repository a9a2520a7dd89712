package main

import (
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
