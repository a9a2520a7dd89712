package totals

import (
	"bytes"
	"encoding/csv"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/fleet/fleettest"
	"cotenant/cmd/text"
)

func rowsOf(runs ...share.Run) string {
	dump := fleettest.Header + "\n"
	for _, run := range runs {
		dump += fleettest.Row(run) + "\n"
	}
	return dump
}

func runOf(id uint32, s spec, changes ...func(*share.Run)) share.Run {
	if s.ID = id; s.Length == 0 {
		s.Length = time.Hour
	}
	run := fleettest.Run(s)
	for _, change := range changes {
		change(&run)
	}
	return run
}

func noted(kind share.NoteKind) func(*share.Run) {
	return func(run *share.Run) { run.AddNote(kind, "") }
}

func sumAll(t *testing.T, dump string, prepare ...func(*Builder)) Summary {
	t.Helper()
	builder := NewBuilder(time.Time{}, time.Time{}, 5)
	for _, step := range prepare {
		step(builder)
	}
	if err := (&fleet.Source{Dump: strings.NewReader(dump)}).Each(t.Context(), fleet.Filter{}, builder.Add); err != nil {
		t.Fatal(err)
	}
	return builder.Summary()
}

func near(t *testing.T, what string, got *float64, want float64) {
	t.Helper()
	if got == nil || math.Abs(*got-want) > 0.01*math.Abs(want)+1e-9 {
		t.Errorf("%s: got %s, want %v", what, unknownOr(func(v float64) string { return fmt.Sprint(v) })(got), want)
	}
}

// says checks that the terminal's summary has each text, spaces aside, and returns it.
func says(t *testing.T, s Summary, want ...string) string {
	t.Helper()
	var screen text.Screen
	s.Draw(&screen, 10)
	drawn := strings.Join(strings.Fields(screen.String()), " ")
	for _, words := range want {
		if !strings.Contains(drawn, words) {
			t.Errorf("no %q in\n%s", words, &screen)
		}
	}
	return drawn
}

func TestHarm(t *testing.T) {
	quarter := spec{Shards: 2, Busy: 0.1, MemoryGiB: 4}
	kernels := func(k share.Kernels) func(*share.Run) { return func(run *share.Run) { run.Usage.Kernels = &k } }
	dump := rowsOf(
		runOf(1, quarter, kernels(share.Kernels{WaitedSeconds: new(900.0)})),
		runOf(2, spec{Shards: 4, Mode: share.MPS, Busy: 0.1}),
		runOf(3, quarter, kernels(share.Kernels{Refusals: 3})), // It gets over that.
		runOf(4, quarter, noted(share.NoteWatchdog), noted(share.NoteResized)),
		runOf(5, quarter, noted(share.NoteNeighbourFault), func(run *share.Run) { run.Usage.Shortfall = &share.Shortfall{Cause: share.CauseNotHeld, Seconds: 1800} }),
		runOf(6, spec{GPU: 1, Busy: 0.5}, func(run *share.Run) { run.Usage.Hosting = &share.Hosting{LostSeconds: 30, MemoryWaitSeconds: 6} }),
	) + strings.Replace(fleettest.Row(runOf(7, quarter, noted(share.NoteOutOfMemory))), "COMPLETED", "FAILED", 1)
	s := sumAll(t, dump)
	got := *s.Total.Harm
	near(t, "time lost", &got.LostHours, 0.25+0.05)
	got.LostHours = 0
	want := Harm{
		Runs: 7, SlowedRuns: 2, MuchSlowedRuns: 1, ShortfallRuns: 1, ShortfallHours: 0.5, RefusedMemoryRuns: 2, OutOfMemoryRuns: 2, FaultedRuns: 1,
		RestartedRuns: 1, RestartedHours: 1, HostRuns: 1, HostHours: 0.01,
	}
	if got != want {
		t.Errorf("got %+v", got)
	}
	near(t, "the saving, without the run that was thrown away", s.Total.Saved, 6-0.3-1-1)
	says(t, s, "Ran slower in a share 2 18 min lost in all (estimate); 1 run lost a tenth", "Restarted with a larger share 1 60 min", "Ran out of GPU memory 2",
		"4 runs in a share had no measure of the time lost")
	if slices.ContainsFunc(s.Wasters, func(w Waster) bool { return w.DisplayID == "4" || w.DisplayID == "7" }) {
		t.Errorf("a job that ran out of memory is called wasteful: %+v", s.Wasters)
	}
	says(t, sumAll(t, rowsOf(runOf(1, quarter))), "Harm done Runs Time None seen 1")
	if s := sumAll(t, "JobID|Elapsed|AllocTRES\n1|02:00:00|gres/shard=4\n"); s.Total.Harm != nil {
		t.Errorf("with no record, harm is %+v", s.Total.Harm)
	}
}

func TestAGuestHoldsNothingAndItsWorkIsAGain(t *testing.T) {
	away := fleettest.Guest(spec{ID: 3, Length: time.Hour, Busy: 0.25})
	away.Usage.Visit.SentAway = share.MemoryTaken
	s := sumAll(t, rowsOf(runOf(1, spec{Length: 4 * time.Hour, Busy: 0.25}), fleettest.Guest(spec{ID: 2, Length: 2 * time.Hour, Busy: 0.5}), away))
	if got := brief(s.Total); got != "held 4.00 used 1.00 saved 0.00" || len(s.Wasters) != 1 || s.Sharing.Runs+s.Sharing.UnplacedRuns > 0 {
		t.Errorf("%s, wasters %+v, sharing %+v", got, s.Wasters, s.Sharing)
	}
	says(t, s, "Gained by guests 1.2 GPU-hours", "lost at most 45 s", "Guests sent back to the queue 1 15 min", "As a guest 2")
}

func TestIdleTimeAndPolicies(t *testing.T) {
	dump := rowsOf(
		runOf(1, spec{Shards: 4, Length: 4 * time.Hour, MemoryGiB: 8}, func(run *share.Run) {
			run.Usage.IdleAction, run.Sizing = share.IdleCancelled, share.Sizing{By: share.ByPolicy, AddedSeconds: 600}
		}),
		runOf(2, spec{Length: 2 * time.Hour, Busy: 0.5, MemoryGiB: 30}, func(run *share.Run) {
			run.Usage.IdleAction, run.Sizing = share.IdleWouldWarn, share.Sizing{By: share.ByTrial, TrialShare: 0.25, TrialMemory: 19 * share.GiB}
		}),
	)
	says(t, sumAll(t, dump), "Idle, holding memory 2 GPU-hours 50% of those held", "Cancelled an idle job 1", "Would only have warned an idle job 1",
		"Gave a share for one GPU 1 2 fewer GPU-hours", "by 10 min in all", "1.5 fewer GPU-hours held; too small for 1")
}

func TestWaitsAreByKindOfRequest(t *testing.T) {
	dump := "JobID|Submit|Start|ElapsedRaw|AllocTRES\n"
	for i := range 10 {
		dump += fmt.Sprintf("%d|1800000000|%d|60|gres/shard=1\n", i+1, 1_800_000_001+i)
	}
	s := sumAll(t, dump+"11|1800000000|1800000600|60|gres/gpu=1\n12|1800000000|1800007200|60|gres/gpu=4\n13|Unknown|1800000000|60|gres/gpu=1\n")
	if got := fmt.Sprint(s.Waits); got != "[{share 10 5.5 5 9} {one_gpu 1 600 600 600} {several_gpus 1 7200 7200 7200}]" {
		t.Error(got)
	}
	near(t, "for a share", s.Total.MeanWaitShare, 5.5)
	near(t, "for one GPU", s.Total.MeanWaitOne, 600)
}

func TestAnArrayIsOneRowWithAdviceForItsLargestTask(t *testing.T) {
	runs := []share.Run{runOf(99, spec{Length: 3 * time.Hour, MemoryGiB: 1})}
	for i, gibs := range []float64{2, 2, 30, 2, 2, 2, 2} {
		runs = append(runs, runOf(uint32(10+i), spec{GPU: i, MemoryGiB: gibs}, func(run *share.Run) { run.DisplayID = fmt.Sprint("10_", i) }))
	}
	runs = append(runs, runOf(50, spec{MemoryGiB: 1}, func(run *share.Run) { run.DisplayID = "50_4" }))
	s := sumAll(t, rowsOf(runs...))
	largest := sumAll(t, rowsOf(runs[3])).Wasters[0].Advice
	if len(s.Wasters) != 3 || s.Wasters[0].Advice != largest || largest == s.Wasters[1].Advice || s.Wasters[2].DisplayID != "50_4" {
		t.Errorf("got %+v", s.Wasters)
	}
	says(t, s, "10_* (7 tasks) train ada 7 0% 37.5%")
}

func TestTheWorstArrayOutlastsCountlessOthers(t *testing.T) {
	w := waste{keep: 2}
	task := func(id string, hours float64) { w.add(&fleet.Job{DisplayID: id}, nil, amounts{measured: hours}) }
	task("1_0", 5)
	for id := range maxArrays + 10 {
		task(fmt.Sprint(id+2, "_0"), 1)
	}
	task("1_1", 5)
	if held := len(w.arrays); held > maxArrays {
		t.Errorf("%d arrays are kept", held)
	}
	if got := w.ranked(); len(got) != 2 || got[0].DisplayID != "1_*" || got[0].Unused != 10 {
		t.Errorf("got %+v", got)
	}
}

func TestASiteWithoutCotenantLearnsWhatSharesWouldFree(t *testing.T) {
	dump := "JobID|ElapsedRaw|AllocTRES|TRESUsageInTot\n" +
		"1|36000|gres/gpu=1|gres/gpumem=12G,gres/gpuutil=10\n" + // two shards of eight
		"2|36000|gres/gpu=1|gres/gpumem=70G,gres/gpuutil=10\n" +
		"3|36000|gres/gpu=1|gres/gpumem=1G,gres/gpuutil=90\n" +
		"4|36000|gres/gpu=2|gres/gpumem=1G,gres/gpuutil=1\n" +
		"5|36000|gres/gpu:a100_1g.10gb=1|gres/gpumem=1G,gres/gpuutil=1\n" +
		"6|36000|gres/gpu=1|\n" +
		"7|36000|gres/gpu:a100-40gb=1|gres/gpumem=12G,gres/gpuutil=10\n" // three
	s := sumAll(t, dump)
	near(t, "where only one type names its size", s.Total.Freeable, 6.25)
	says(t, s, "3 runs had a GPU of unknown size", "--gpu-memory")
	s = sumAll(t, dump, func(b *Builder) {
		b.GPUMemory = ByType{"": float64(80 * share.GiB), "a100-40gb": float64(40 * share.GiB)}
	})
	near(t, "with the sizes", s.Total.Freeable, 7.5+6.25)
	says(t, s, "Sharing could free 14 GPU-hours if packed well: of 4 runs measured on one whole GPU, 2 would", "10% 15% --gpu-share=20%", "only the 80% of the hours", "simulate replay")
	says(t, sumAll(t, "JobID|ElapsedRaw|AllocTRES\n1|60|gres/gpu=1\n"), "Sharing could free unknown", "--steps", "observe_only")
}

func TestSlurmsOwnUseIsCalledAnUpperBound(t *testing.T) {
	const dump = "JobID|ElapsedRaw|AllocTRES|TRESUsageInTot\n1|36000|gres/gpu=1|gres/gpumem=12G,gres/gpuutil=40\n"
	says(t, sumAll(t, dump), "4 GPU-hours at most 40% of those held", "For 100% of the hours measured", "busiest moment")
	if !strings.Contains(pageOf(t, dump), "at most <b>40%") {
		t.Error("the page takes a peak for a mean")
	}
	if drawn := says(t, sumAll(t, rowsOf(runOf(1, spec{Busy: 0.4})))); strings.Contains(drawn, "at most") || strings.Contains(drawn, "busiest") {
		t.Error(drawn)
	}
}

func FuzzPrices(f *testing.F) {
	f.Add("$2.50", "h100=2,5")
	f.Add("0,125 EUR", "a=1")
	f.Fuzz(func(t *testing.T, first, second string) {
		prices, currency, _ := ParsePrices([]string{first, second})
		for _, price := range prices {
			if !(price >= 0 && price <= 1e9) || text.Clean(currency) != string(currency) {
				t.Errorf("got %v in %q", prices, currency)
			}
		}
	})
}

func TestPrices(t *testing.T) {
	for items, want := range map[string]string{
		"2": "map[:2] ", "$2.50": "map[:2.5] $", "2,50 €": "map[:2.5] €", "0,125": "map[:0.125] ", "1.5EUR;H100=4": "map[:1.5 h100:4] EUR",
		".50": "quotes", "-1": "not the price", "1e9": "not the price", "NaN": "not the price", "": "not the price", "1,000": "1000 or 1.000",
		"1;2": "once for each", "a=1,b=2": "once for each", "$1;a=2EUR": "one currency",
	} {
		prices, currency, err := ParsePrices(strings.Split(items, ";"))
		if got := fmt.Sprint(prices, " ", currency); err == nil && got != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %s, %v; want %s", items, got, err, want)
		}
	}
}

func TestCostIsByTypeOfGPU(t *testing.T) {
	quarter := spec{Shards: 2, Length: 4 * time.Hour, Busy: 0.125}
	dump := rowsOf(runOf(1, quarter), runOf(2, quarter), runOf(3, spec{GPU: 1, Busy: 1}, func(run *share.Run) { run.Allocations[0].GPUType = "H100" }))
	s := sumAll(t, dump, func(b *Builder) { b.Prices = ByType{"": 2, "h100": 5} })
	s.Currency = "$"
	says(t, s, "Cost $9.00 $2.00 of that went unused; sharing saved about $8.00")
	says(t, sumAll(t, dump, func(b *Builder) { b.Prices = ByType{"h100": 5, "a10": 2} }), "Cost 5.00", "leaves out GPUs of type a100", "No job had a GPU of type a10,")
}

func TestBorrowingIsNeverAPercentageAbove100(t *testing.T) {
	dump := rowsOf(runOf(1, spec{Shards: 1, Busy: 0.784}))
	drawn := says(t, sumAll(t, dump), "more than those held, since jobs borrowed idle time", "6.3x", "2x means twice")
	if count := strings.Count(drawn, "2x means"); count != 1 {
		t.Errorf("the multiple is explained %d times", count)
	}
	if strings.Contains(drawn+pageOf(t, dump), "627%") {
		t.Error(drawn)
	}
}

func TestCSVHasEveryGroupAndKeepsTextAsText(t *testing.T) {
	capped := runOf(1, spec{Shards: 2, Mode: share.MPS, Length: 4 * time.Hour, Busy: 1}, func(run *share.Run) { run.User, run.Account = "=1+1", `a,"b";@c` })
	var out bytes.Buffer
	if err := sumAll(t, rowsOf(capped)).WriteCSV(&out); err != nil {
		t.Fatal(err)
	}
	rows, err := csv.NewReader(&out).ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, row := range rows[1:4] {
		cell := func(name string) string { return row[slices.Index(rows[0], name)] }
		got = append(got, strings.Join([]string{cell("by"), cell("name"), cell("estimated_gpu_hours_saved"), cell("cost_held")}, "|"))
	}
	if want := []string{"total||-3|", `account|a,"b";'@c|-3|`, "user|'=1+1|-3|"}; !slices.Equal(got, want) || len(rows) != 9 {
		t.Errorf("got %q in %d rows", got, len(rows))
	}
}
