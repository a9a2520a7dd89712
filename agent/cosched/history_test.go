package cosched

import (
	"strings"
	"testing"

	"cotenant/agent/config"
	"cotenant/agent/filter"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

const asksOneGPU = `tres_per_node = "gres/gpu:1", `

// rulesOf has one policy, and a QOS "two" that allows a job two shards.
func rulesOf(t *testing.T, terms string) filter.Rules {
	t.Helper()
	settings, err := config.Parse([]byte("policies: [{partition: gpu, " + terms + "}]"))
	if err != nil {
		t.Fatal(err)
	}
	two := slurm.HostLimit{Shards: slurm.Count{Most: 2, IsSet: true}}
	return filter.Rules{Policies: settings.Policies, Limits: slurm.HostLimits{QOS: map[string]slurm.HostLimit{"two": two}}}
}

func workOf(t *testing.T, fields string) string {
	t.Helper()
	id := slurm.ParseMarks(submit(t, catalogOf(), conditions{}, "", asksAuto+fields)).Work.ID
	if id == "" {
		t.Fatalf("%s got no digest", fields)
	}
	return id
}

func completedAs(work string, gib float64) share.Run {
	return ranAs("train", 0.05, func(run *share.Run) {
		run.Work, run.Outcome, run.Usage.GPUMemory.Peak = work, share.Completed, gib*float64(share.GiB)
		run.Usage.GPUUsed = run.Usage.GPUBusy
	})
}

func TestTheFilterSizesFromHistory(t *testing.T) {
	work := workOf(t, "")
	three := []float64{10, 10, 10}
	for name, c := range map[string]struct {
		terms, fields string
		gibs          []float64
		gres, says    string
	}{
		"three agree":          {"one_gpu: auto", asksOneGPU, three, "shard:a:2", "in place of a whole one"},
		"two runs":             {"one_gpu: auto", asksOneGPU, three[:2], "gpu:a:1", "2 of the 3"},
		"they disagree":        {"one_gpu: auto", asksOneGPU, []float64{10, 10, 30}, "gpu:a:1", "different amounts"},
		"another script":       {"one_gpu: auto", asksOneGPU + `script = "#!/bin/sh\nother"`, three, "gpu:a:1", "not been measured"},
		"--no-requeue":         {"one_gpu: auto", asksOneGPU + "requeue = 0", three, "gpu:a:1", "may not be requeued"},
		"a deadline":           {"one_gpu: auto", asksOneGPU + `spank_job_env = { [0] = "COTENANT_CLIENT_DEADLINE=yes" }`, three, "gpu:a:1", "--deadline"},
		"srun":                 {"one_gpu: auto", asksOneGPU + `script = ""`, three, "gpu:a:1", ""},
		"two GPUs":             {"one_gpu: auto", `tres_per_node = "gres/gpu:2"`, three, "gpu:2", ""},
		"no way back in a QOS": {"one_gpu: auto", asksOneGPU + `qos = "two"`, three, "gpu:a:1", "would not let it have all"},
		"above max_share":      {"one_gpu: auto, max_share: 10%", asksOneGPU, three, "gpu:a:1", ""},
		"a low extend_time":    {"one_gpu: auto, extend_time: 2", asksOneGPU, three, "shard:a:4", ""},
		"a new array":          {"one_gpu: auto", asksOneGPU + `array_inx = "1-9"`, nil, "shard:a:8", "Once two have completed"},
		"a dry run":            {"one_gpu: dry_run", asksOneGPU, three, "gpu:a:1", "trial=2"},

		"a first run":            {"first_run: 25%", asksAuto, nil, "shard:a:2", "no earlier run"},
		"one that cannot repeat": {"first_run: 25%", asksAuto + "requeue = 0", nil, "shard:a:8", "may not be requeued"},
		"a second run":           {"first_run: 25%", asksAuto, []float64{30}, "shard:a:4", "peaked at 30"},
		"auto within a QOS":      {"first_run: whole", asksAuto + `qos = "two"`, nil, "shard:a:2", "the most that"},
	} {
		var runs []share.Run
		for _, gib := range c.gibs {
			runs = append(runs, completedAs(work, gib))
		}
		got := submitUnder(t, rulesOf(t, c.terms), catalogOf(runs...), conditions{}, "", c.fields)
		if !strings.Contains(got, "gres/"+c.gres+" ") || !strings.Contains(got, c.says) {
			t.Errorf("%s: want %s and %q in:\n%s", name, c.gres, c.says, got)
		}
	}
}

func TestAJobIsKnownByWhatItRuns(t *testing.T) {
	script := func(text string) string { return "script = " + filter.Quote("#!/bin/sh\n"+text) + ", " }
	snakemake := func(uuid, rule, file string) string {
		return `name = "` + uuid + `-7c1d-4f0e-9a55-0123456789ab", ` + script("snakemake --snakefile /w/Snakefile --target-jobs "+file+" --allowed-rules "+rule)
	}
	for _, c := range []struct {
		one, other string
		same       bool
	}{
		{script("#SBATCH -t 5\ntrain"), script("#SBATCH -t 9\ntrain"), true},
		{script("train --seed 1"), script("train --seed 22"), true},
		{snakemake("0b9e2c1a", "fit", "a"), snakemake("ffff2c1a", "fit", "b"), true},
		{script("echo $UNUSED_X"), script("echo $UNUSED_X") + `environment = { OTHER = "1" }`, true},
		{snakemake("0b9e2c1a", "fit", "a"), snakemake("0b9e2c1a", "plot", "a"), false},
		{`name = "wrap", ` + script("python a.py"), `name = "wrap", ` + script("python b.py"), false},
		{script("train --batch 8"), script("train --batch 64"), false},
		{script("train $1") + `argv = { [0] = "a.sh", "7b" }`, script("train $1") + `argv = { [0] = "a.sh", "70b" }`, false},
		{script("train $MODEL") + `environment = { MODEL = "small" }`, script("train $MODEL") + `environment = { MODEL = "large" }`, false},
		{`work_dir = "/a"`, `work_dir = "/b"`, false},
	} {
		if same := workOf(t, c.one) == workOf(t, c.other); same != c.same {
			t.Errorf("%s and %s: the same is %v", c.one, c.other, same)
		}
	}
}

func TestASweepKeepsWithinItsBounds(t *testing.T) {
	needs := sweepNeeds{share: 0.1, memory: 25 * share.GiB}
	for work, want := range map[slurm.MarkedWork]int{
		{By: share.ByHistory}: 3, {By: share.ByHistory, Least: 0.5}: 4, {By: share.ByHistory, Most: 2}: 8, {By: share.ByAuto, Most: 2}: 2,
	} {
		work.PerGPU = 8
		if got := countFor(work, share.Memory{Free: 80 * share.GiB}, needs); got != want {
			t.Errorf("%+v: got %d, want %d", work, got, want)
		}
	}
}
