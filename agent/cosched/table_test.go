package cosched

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/filter"
	"cotenant/agent/pack/outlook"
	"cotenant/agent/pack/speed"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// submitScript runs the real filter as slurmctld would, and prints the job that results.
const submitScript = `
slurm = { SUCCESS = 0, ERROR = -1, ESLURM_INVALID_GRES = 2072, NO_VAL = 4294967294, NO_VAL16 = 65534 }
function slurm.log_user(format, ...) print(format:format(...)) end
function slurm.log_error(format, ...) print("FAULT " .. format:format(...)) end
local job = { user_id = 7, name = "train", script = "#!/bin/sh", partition = "gpu", %s }
dofile("../../etc/cotenant_filter.lua").around(nil, %q, %q)(job, {}, 7)
print(job.tres_per_node, "cpus=" .. (job.cpus_per_task or 1), "mem=" .. (job.min_mem_per_node or 0), job.begin_time and "delayed" or "prompt")
print(job.admin_comment)
`

const asksAuto = `spank_job_env = { [0] = "_SLURM_SPANK_OPTION_cotenant_gpu_share=Auto" }, `

// submit gives a job to the filter on a node of 16 cores and 64,000 MiB, with one plain GPU and one in MIG mode.
func submit(t *testing.T, catalog *Catalog, o conditions, heartbeat, fields string) string {
	t.Helper()
	return submitUnder(t, filter.Rules{}, catalog, o, heartbeat, fields)
}

func submitUnder(t *testing.T, rules filter.Rules, catalog *Catalog, o conditions, heartbeat, fields string) string {
	t.Helper()
	if _, err := exec.LookPath("lua"); err != nil {
		t.Skip("lua is not installed")
	}
	plain := share.GPUOffer{Type: "a", Mode: share.Auto, Shards: 8, Memory: share.Memory{Free: 80 * share.GiB}}
	mig := plain
	mig.Type, mig.MIGSizes = "m", []share.MIGSize{{Shards: 1, Bytes: 9 * share.GiB}, {Shards: 4, Bytes: 39 * share.GiB}, {Shards: 8, Bytes: 79 * share.GiB}}
	node := slurm.Node{Partitions: []string{"gpu"}, CPUs: 16, Threads: 1, MemoryMiB: 64000, Offer: &share.Offer{GPUs: []share.GPUOffer{plain, mig}}}
	settings := map[string]string{"SelectTypeParameters": "CR_Core_Memory", "AccountingStorageEnforce": "associations,limits"}
	gpus := rules.Build([]slurm.Node{node}, settings, slurm.Version{24, 11})
	dir := t.TempDir()
	for name, text := range map[string]string{
		"gpus.lua": gpus.Text, "users/7": defaultPolicy().table(catalog.Of(7), o), versionFile: "1\n", heartbeatFile: heartbeat,
	} {
		_ = os.Mkdir(filepath.Join(dir, usersDir), 0o700)
		if err := replaceFile(filepath.Join(dir, name), text); err != nil {
			t.Fatal(err)
		}
	}
	script := strings.NewReplacer("%s", fields, "%q, %q", filter.Quote(dir+"/gpus.lua")+", "+filter.Quote(dir)).Replace(submitScript)
	output, err := exec.Command("lua", "-e", script).CombinedOutput()
	if err != nil || strings.Contains(string(output), "FAULT") {
		t.Fatalf("%v: %s", err, output)
	}
	return strings.ReplaceAll(string(output), "\t", " ")
}

func TestAutoSizes(t *testing.T) {
	const odd = "my run\t\"é\" 12\n"
	outOfMemory := func(run *share.Run) {
		run.Allocations[0].MemoryLimit = new(70 * share.GiB)
		run.AddNote(share.NoteOutOfMemory, "")
	}
	for name, c := range map[string]struct {
		runs   []share.Run
		o      conditions
		fields string
		want   []string
	}{
		"no history":     {nil, conditions{}, "", []string{"shard:a:8 cpus=8 mem=32000", "no earlier run"}},
		"another user's": {[]share.Run{ranAs("train", 0.1, func(run *share.Run) { run.UID = 8 })}, conditions{}, "", []string{"shard:a:8 "}},
		"by memory":      {[]share.Run{ranAs("train", 0.1)}, conditions{}, "", []string{"shard:a:2 cpus=2 mem=8000", "peaked at 10"}},
		"by compute":     {[]share.Run{ranAs("train", 1)}, conditions{}, "", []string{"shard:a:8 "}},
		"under pressure": {[]share.Run{ranAs("train", 1)}, conditions{Outlook: outlook.Outlook{Pressure: 1}}, "", []string{"shard:a:2 ", "100% of the GPUs are forecast"}},
		"a similar name": {[]share.Run{ranAs(odd, 0.1)}, conditions{}, "name = " + filter.Quote(strings.Replace(odd, "12", "3", 1)), []string{"shard:a:8 ", "no earlier run"}},
		"an odd name":    {[]share.Run{ranAs(odd, 0.1)}, conditions{}, "name = " + filter.Quote(odd), []string{"shard:a:2 "}},
		"by command": {
			[]share.Run{ranAs("train", 0.1, func(run *share.Run) { run.Command = "/x/a.sh 1" }), ranAs("train", 1), ranAs("train", 1)},
			conditions{}, `argv = { [0] = "./a.sh" }`, []string{"shard:a:2 "},
		},
		"the user's others":    {[]share.Run{ranAs("a", 0.1), ranAs("b", 0.1), ranAs("c", 0.1)}, conditions{}, "", []string{"shard:a:8 ", "no earlier run"}},
		"more than a GPU has":  {[]share.Run{ranAs("train", 0.1, outOfMemory)}, conditions{}, "", []string{"shard:a:8 ", "ran out of GPU memory"}},
		"a MIG size holds it":  {[]share.Run{ranAs("train", 0.1)}, conditions{}, `tres_per_node = "gres/shard:m"`, []string{"shard:m:4 "}},
		"hungry for CPUs":      {[]share.Run{ranAs("train", 0.1, needs(6))}, conditions{}, "", []string{"shard:a:2 cpus=6", "GPU busy is 6"}},
		"frugal with CPUs":     {[]share.Run{ranAs("train", 1, needs(1))}, conditions{}, "", []string{"shard:a:8 cpus=1"}},
		"more CPUs than exist": {[]share.Run{ranAs("train", 0.1, needs(40))}, conditions{}, "", []string{"cpus=15"}},
		"the owner's CPUs":     {[]share.Run{ranAs("train", 0.1, needs(6))}, conditions{}, "cpus_per_task = 3", []string{"cpus=3"}},
		"host memory": {
			[]share.Run{ranAs("train", 0.1, func(run *share.Run) { run.Usage.RSS = &share.Stat{Peak: 16000 << 20} })}, conditions{}, "", []string{"mem=20000"},
		},
	} {
		got := submit(t, catalogOf(c.runs...), c.o, "", asksAuto+c.fields)
		for _, want := range c.want {
			if !strings.Contains(got, want) {
				t.Errorf("%s: no %q in:\n%s", name, want, got)
			}
		}
		if comment := strings.Split(got, "\n")[2]; slurm.ParseMarks(comment).Size == "" || !slurm.SurvivesSacctmgr(comment) {
			t.Errorf("%s: marked %q", name, comment)
		}
	}
}

func TestMIGOnlyInACrowdAndWithRoom(t *testing.T) {
	catalog, room := catalogOf(ranAs("train", 0.6)), []part{{4, 8}}
	crowd := outlook.Outlook{JobsPerGPU: 2, TypicalBusy: 1}
	for want, outlooks := range map[string][]conditions{
		"shard:m:4 ": {{Outlook: crowd, migRoom: room}},
		"shard:a:4 ": {{migRoom: room}, {Outlook: crowd, migRoom: []part{{1, 8}}}},
	} {
		for _, o := range outlooks {
			got := submit(t, catalog, o, "", `tres_per_node = "gres/shard:4"`)
			if !strings.Contains(got, want) || (slurm.ParseMarks(got).MIG != "") != (want == "shard:m:4 ") {
				t.Errorf("%+v:\n%s", o, got)
			}
		}
	}
}

func TestAdviceOnTheModeTravelsWithTheJob(t *testing.T) {
	catalog := catalogOf(ranAs("train", 0.3))
	got := submit(t, catalog, conditions{Outlook: outlook.Outlook{JobsPerGPU: 3, TypicalBusy: 0.3}}, "", `tres_per_node = "gres/shard:a:1"`)
	if advice := slurm.ParseMarks(got).Advice; advice == nil || advice.Mode != share.MPS || !strings.Contains(advice.Reason, "one of 4 jobs") {
		t.Errorf("got:\n%s", got)
	}
}

func TestWhoIsHeld(t *testing.T) {
	beat := func(lasts time.Duration) string {
		return fmt.Sprintf("until=%d hold=3\n", time.Now().Add(lasts).Unix())
	}
	const shards = `tres_per_node = "gres/shard:4", `
	got := submit(t, &Catalog{}, conditions{}, beat(time.Hour), shards+`admin_comment = "ticket=7"`)
	if !strings.Contains(got, "delayed\nticket=7 [") || slurm.ParseMarks(got).HeldUntil.IsZero() {
		t.Errorf("not held:\n%s", got)
	}
	for _, heartbeat := range []string{"", "nonsense", beat(-time.Second)} {
		if got := submit(t, &Catalog{}, conditions{}, heartbeat, shards); !strings.Contains(got, "prompt\n") || strings.Contains(got, "hold") {
			t.Errorf("heartbeat %q:\n%s", heartbeat, got)
		}
	}
	for _, fields := range []string{
		"immediate = 1", "script = false", "priority = 0", "begin_time = 99", `req_nodes = "n1"`, "min_nodes = 2", `features = "a"`,
		`dependency = "afterok:1"`, "het_job_offset = 0", `tres_per_node = "gres/gpu:a:1"`, "tres_per_node = false",
	} {
		if got := submit(t, &Catalog{}, conditions{}, beat(time.Hour), shards+fields); strings.Contains(got, "hold") || strings.Contains(got, "delayed") != strings.HasPrefix(fields, "begin_time") {
			t.Errorf("%s:\n%s", fields, got)
		}
	}
}

func TestOldRunsAreForgotten(t *testing.T) {
	catalog := catalogOf(ranAs("train", 0.1))
	if catalog.Forget(epoch); len(catalog.Of(7)) == 0 {
		t.Error("forgotten too soon")
	}
	if catalog.Forget(epoch.Add(time.Second)); catalog.Of(7) != nil {
		t.Error("not forgotten")
	}
}

func TestDemandCountsOnlyJobsThatCouldRun(t *testing.T) {
	jobs := []slurm.Queued{queued(1, "a", "n"), queued(2, "a", ""), queued(3, "a", ""), queued(4, "a", "")}
	jobs[3].Reason = "Dependency"
	var d demand
	if o := d.sample([]slurm.Node{nodeOf("n", 1)}, jobs, &Catalog{}, speed.Fitted()); o.Pressure != 1.5 || o.JobsPerGPU != 3 {
		t.Errorf("%+v", o)
	}
}

func TestAdviseMIG(t *testing.T) {
	const day = 24 * time.Hour
	var runs []share.Run
	for ago := range 20 { // each day, six half GPUs at once: four ask for MIG, and two light ones were only put there
		for i := range 6 {
			runs = append(runs, ranAs("a", 0.02, func(run *share.Run) {
				run.End = new(epoch.Add(-time.Duration(ago)*day - time.Hour))
				run.Start = run.End.Add(-100 * time.Second)
				run.Allocations[0] = share.Allocation{GPUName: "A100", GPUUUID: fmt.Sprint(i / 2), GRES: "shard", Share: 0.5, Mode: share.MIG}
				if i < 4 {
					run.Request.Mode = share.MIG
				}
			}))
		}
	}
	want := MIGAdvice{Model: "A100", GPUs: 3, InMIG: 3, Keep: 2, Forecast: 2, Periods: 20, Asked: 80}
	if got := AdviseMIG(runs, config.Defaults(), speed.Fitted(), day, epoch); len(got) != 1 || got[0] != want {
		t.Errorf("%+v", got)
	}
	if got := AdviseMIG(runs, config.Defaults(), speed.Fitted(), day, epoch.Add(200*day)); got[0].Forecast > 0.01 || got[0].Keep >= want.Keep {
		t.Errorf("long after the last job: %+v", got)
	}
}

func TestOnlyACrowdedRunGainsOnASlice(t *testing.T) {
	for apart, want := range map[time.Duration]bool{time.Second: true, 100 * time.Second: false} {
		var runs []share.Run
		for i := range 4 {
			runs = append(runs, ranAs("a", 0.56, func(run *share.Run) {
				run.Start, run.End = run.Start.Add(time.Duration(i)*apart), new(run.End.Add(time.Duration(i)*apart))
				run.Allocations[0].GPUUUID, run.Allocations[0].Share = "0", 0.25
			}))
		}
		if got := AdviseMIG(runs, config.Defaults(), speed.Fitted(), time.Hour, epoch.Add(time.Hour/2)); (got[0].Gain > 0) != want {
			t.Errorf("runs %v apart: %+v", apart, got)
		}
	}
}
