package advice

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
)

const gib = float64(share.GiB)

// steady is an hour on shards of a GPU with 80 GiB and 8 of them, with one CPU for each shard.
func steady(shards int, busy, memoryGiB float64, changes ...func(*share.Run)) share.Run {
	stat := func(value float64) *share.Stat { return &share.Stat{Mean: value, Peak: value, Seconds: 3600} }
	run := share.Run{
		Job: share.Job{Key: share.Key{JobID: 41}, DisplayID: "41"}, Node: "n1", End: new(time.Time{}.Add(time.Hour)),
		Allocations: []share.Allocation{{
			GPUName: "A100", Mode: share.Timeslice, Cap: share.Elastic, GRES: "shard", Count: shards, CountPerGPU: 8, Share: float64(shards) / 8,
			GPUMemory: 80 * share.GiB, MemoryLimit: new(limitOf(shards)), CPUs: shards,
		}},
		Usage: share.Usage{Seconds: 3600, GPUBusy: stat(busy), GPUUsed: stat(busy), GPUMemory: stat(memoryGiB * gib), CPUCores: stat(0.6)},
	}
	for _, change := range changes {
		change(&run)
	}
	return run
}

func limitOf(shards int) uint64 { return uint64(shards)*9900*share.MiB - 512*share.MiB }

func whole(r *share.Run) {
	r.Allocations[0] = share.Allocation{Mode: share.Whole, GRES: "gpu", Count: 1, CountPerGPU: 1, Share: 1, GPUMemory: 80 * share.GiB, CPUs: 1}
}

func capped(r *share.Run) {
	r.Allocations[0].Mode, r.Allocations[0].Cap = share.MPS, share.Fixed
	r.Usage.GPUUsed.Mean *= r.Allocations[0].Share
}

func refused(gibs uint64) func(*share.Run) {
	return func(r *share.Run) { r.Usage.Kernels = &share.Kernels{Refusals: 1, LargestRefused: gibs * share.GiB} }
}

func waited(seconds float64) func(*share.Run) {
	return func(r *share.Run) { r.Usage.Kernels = &share.Kernels{WaitedSeconds: &seconds, Launches: 1e6} }
}

func by(sizer share.Sizer) func(*share.Run) { return func(r *share.Run) { r.Sizing.By = sizer } }

func withoutTime(advice Advice) string {
	line, _, _ := strings.Cut(strings.TrimPrefix(advice.Line, "#SBATCH "), " --time=")
	return line
}

func TestTheTimeIsSafeAtTheGuaranteedShare(t *testing.T) {
	limit := func(minutes float64) func(*share.Run) {
		return func(r *share.Run) { r.Sizing.AskedSeconds = 60 * minutes }
	}
	for name, test := range map[string]struct {
		run  share.Run
		want string
	}{
		"alone, with no word of its bursts": {steady(2, 0.2, 3), "--gres=shard:2 --time=5:00:00"},
		"it never used its GPU":             {steady(1, 0, 3), "--gres=shard:1 --time=1:15:00"},
		"it has waited already":             {steady(2, 0.25, 3, waited(2700)), "--gres=shard:8 --time=0:19:00"},
		"mostly without its GPU":            {steady(1, 0.05, 3, func(r *share.Run) { r.Usage.Kernels = &share.Kernels{BusySeconds: 180, Launches: 100} }), "--gres=shard:1 --time=1:42:00"},
		"under a cap":                       {steady(2, 0.8, 3, capped, func(r *share.Run) { r.Allocations[0].ComputeLimit = 0.25 }), "--gres=shard:2 --time=1:15:00"},
		"auto may cut it":                   {steady(4, 0.4, 3, by(share.ByAuto)), "--gpu-share=auto --time=10:00:00"},
		"cut short":                         {steady(1, 0.05, 9, refused(20), limit(2000)), "--gres=shard:3 --time=1-09:20:00"},
	} {
		if got := Next(test.run); got.Line != "#SBATCH "+test.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
	if !Next(steady(2, 0.2, 3, limit(70))).Changed || Next(steady(2, 0.2, 3, limit(300))).Changed {
		t.Error("only a time limit that is too short is a reason to change")
	}
}

func TestAJobThatRanOutOfMemoryIsNotCalledIdle(t *testing.T) {
	if got := Next(steady(1, 0, 0.4, refused(20))); strings.Contains(strings.Join(got.Reasons, " "), "never seen") || !got.Changed {
		t.Errorf("got %+v", got)
	}
}

func TestNext(t *testing.T) {
	for name, test := range map[string]struct {
		run          share.Run
		line, reason string
	}{
		"light":             {steady(4, 0.05, 3), "--gres=shard:1", "peaked at 3.0 GiB"},
		"memory decides":    {steady(4, 0.05, 12), "--gres=shard:2", "10% more"},
		"compute decides":   {steady(4, 0.25, 3), "--gres=shard:3", "used 25%"},
		"fills its memory":  {steady(1, 0.05, 9), "--gres=shard:1", "nothing was refused"},
		"borrows":           {steady(1, 0.7, 3), "--gres=shard:7", "borrowing idle time"},
		"at a fixed cap":    {steady(1, 0.99, 3, capped), "--gres=shard:2", "should run faster"},
		"refused":           {steady(1, 0.05, 9, refused(20)), "--gres=shard:3", "at least 20.0 GiB"},
		"too large for any": {steady(1, 0.05, 9, refused(200)), "--gres=shard:8", "larger one"},
		"whole and light":   {steady(1, 0.1, 5, whole), "--gpu-share=12.5%", "in place of"},
		"whole and busy":    {steady(1, 0.9, 5, whole), "--gres=gpu:1", "used 90%"},
		"held back": {steady(4, 0.15, 3, func(r *share.Run) { r.Usage.Kernels = &share.Kernels{WaitedSeconds: new(2400.0)} }),
			"--gres=shard:5", "waited for its turn 67%"},
		"starved":                    {steady(2, 0.25, 3, waited(2700)), "--gres=shard:8", "Alone it would use 100%"},
		"starved at max_share":       {steady(2, 0.25, 3, waited(2700), func(r *share.Run) { r.Sizing.Most = 4 }), "--gres=shard:4", "allows 50%"},
		"survived a refusal":         {steady(1, 0.05, 9, refused(20), func(r *share.Run) { r.Outcome = share.Completed }), "--gres=shard:1", "carried on"},
		"as a percentage":            {steady(4, 0.05, 12, by(share.ByPercent)), "--gpu-share=25%", ""},
		"as memory":                  {steady(4, 0.05, 12, by(share.ByMemory)), "--gpu-share=14G", ""},
		"as memory, for compute":     {steady(4, 0.25, 3, by(share.ByMemory)), "--gpu-share=28G", ""},
		"as auto":                    {steady(4, 0.05, 12, by(share.ByAuto)), "--gpu-share=auto", "gives it 25%"},
		"a policy's share that fits": {steady(2, 0.05, 12, by(share.ByPolicy)), "--gres=gpu:1", ""},
		"one that does not":          {steady(1, 0.05, 9, refused(20), by(share.ByPolicy)), "--gpu-share=37.5%", ""},
		"sized by the site":          {steady(1, 0.1, 5, whole, by(share.ByHistory)), "--gres=gpu:1", "nothing to change"},
		"a spare CPU":                {steady(2, 0.2, 3), "--gres=shard:2", "used 20%"},
		"short of CPUs":              {steady(1, 0.05, 3, func(r *share.Run) { r.Usage.CPUCores.Mean = 1 }), "--gres=shard:1 --cpus-per-task=2", "waiting"},
		"neighbour's fault": {steady(1, 0.05, 3, func(r *share.Run) { r.AddNote(share.NoteNeighbourFault, "") }),
			"--gres=shard:1 --gpu-mode=timeslice", "fault"},
		"own options": {steady(1, 0.05, 3, func(r *share.Run) { r.Request = share.Request{Mode: share.MIG, Limit: 0.07} }),
			"--gres=shard:1 --gpu-mode=mig --gpu-limit=7%", ""},
		"no GPU time":   {steady(4, 0, 3, func(r *share.Run) { r.Usage.GPUUsed, r.Usage.CPUCores = nil, nil }), "--gres=shard:4", "unknown"},
		"few samples":   {steady(4, 0, 3, func(r *share.Run) { r.Usage.GPUMemory.Seconds, r.Usage.CPUCores = 600, nil }), "--gres=shard:4", "unknown"},
		"no CPU use":    {steady(4, 0.05, 3, func(r *share.Run) { r.Usage.CPUCores = nil }), "--gres=shard:1 --cpus-per-task=4", "unknown"},
		"a false zero":  {steady(4, 0.05, 0, func(r *share.Run) { r.Usage.CPUCores = nil }), "--gres=shard:4", "memory is unknown"},
		"host memory":   {steady(4, 0.05, 3, func(r *share.Run) { r.Usage.RSS = &share.Stat{Peak: 20 * gib} }), "--gres=shard:1", "--mem=25G"},
		"no samples":    {steady(4, 0, 0, func(r *share.Run) { r.Usage = share.Usage{} }), "", "Too little"},
		"a node absent": {steady(4, 0, 3, func(r *share.Run) { r.Nodes = []string{"n1", "n2"} }), "", "all the job's nodes"},
	} {
		got := Next(test.run)
		if withoutTime(got) != test.line || !strings.Contains(strings.Join(got.Reasons, " "), test.reason) {
			t.Errorf("%s: got %+v, want %q because of %q", name, got, test.line, test.reason)
		}
	}
}

func TestTheMostDemandingNodeDecides(t *testing.T) {
	if got := Next(steady(4, 0.05, 3), steady(4, 0.05, 12)); withoutTime(got) != "--gres=shard:2" {
		t.Errorf("got %+v", got)
	}
}

func TestAdvisedSharesHoldThePeakAndNeedNoRaise(t *testing.T) {
	advised := func(shards int, busy, memory float64) (count int) {
		if _, err := fmt.Sscanf(Next(steady(shards, busy, memory)).Line, "#SBATCH --gres=shard:%d", &count); err != nil {
			t.Fatal(err)
		}
		return count
	}
	for shards := 1; shards <= 8; shards++ {
		for memory := 0.5; memory*gib < float64(limitOf(shards)); memory += 0.7 {
			for busy := 0.0; busy <= 1; busy += 0.11 {
				next := advised(shards, busy, memory)
				if next > 8 || float64(limitOf(next)) < memory*gib || advised(next, busy, memory) > next {
					t.Fatalf("shard:%d, busy %.2f, %.1f GiB: advised %d, then %d", shards, busy, memory, next, advised(next, busy, memory))
				}
			}
		}
	}
}

func TestLines(t *testing.T) {
	want := "job 41 held 50% of one A100 on n1 (timeslice, with more while its neighbours idle)\n" +
		"busy 5% of the time, GPU memory peak 3.0 GiB of 38.2 GiB, 0.6 of 4 CPUs\n" +
		"next time: #SBATCH --gres=shard:1 --time=10:00:00   (why: cotenant report 41)"
	if got := strings.Join(Lines(steady(4, 0.05, 3, func(r *share.Run) { r.End, r.Outcome = nil, share.Completed })), "\n"); got != want {
		t.Errorf("got\n%s", got)
	}
	got := Lines(steady(4, 0, 0, func(r *share.Run) { r.Usage = share.Usage{} }))
	if strings.Count(got[1], "unknown") != 3 || strings.Contains(got[2], "SBATCH") {
		t.Errorf("with no samples: %q", got)
	}
}

func TestARunThatHasNotEndedGivesNoTime(t *testing.T) {
	running := steady(2, 0.2, 3, func(r *share.Run) { r.End, r.Sizing.AskedSeconds = nil, 7200 })
	for _, runs := range [][]share.Run{{running}, {steady(2, 0.2, 3), running}} {
		if got := NextAfterSuccess(runs...); got.Line == "" || strings.Contains(got.Line, "--time") {
			t.Errorf("got %+v", got)
		}
	}
}
