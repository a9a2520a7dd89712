package summary

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"cotenant/agent/advice"
	"cotenant/agent/share"
	"cotenant/db/dbtest"
)

var safeText = regexp.MustCompile(`^[a-z0-9 ()=,./:%^+~_-]*$`)

func decodeOne(t *testing.T, comment string) share.Run {
	t.Helper()
	runs, err := Decode(comment)
	if err != nil || len(runs) != 1 {
		t.Fatalf("%d runs and error %v from %s", len(runs), err, comment)
	}
	return runs[0]
}

func onNodes(count, gpus int) []share.Run {
	var nodes []string
	for i := range count {
		nodes = append(nodes, fmt.Sprintf("gpu-%04d", i))
	}
	var runs []share.Run
	for _, node := range nodes {
		run := dbtest.Run(10)
		run.Node, run.Nodes = node, nodes
		held := run.Allocations[0]
		held.Mode, held.GRES, held.Count, held.CountPerGPU, held.Share, held.Node = share.Whole, "gpu", 1, 1, 1, node
		held.Cap, held.ComputeLimit, held.MemoryLimit, held.ThreadPercent = share.Uncapped, 1, nil, nil
		run.Allocations = nil
		for gpu := range gpus {
			held.GPUUUID = fmt.Sprintf("%s%d", held.GPUUUID[:39], gpu)
			run.Allocations = append(run.Allocations, held)
		}
		runs = append(runs, run)
	}
	return runs
}

func TestRunComesBack(t *testing.T) {
	closely := cmp.Options{
		cmpopts.EquateApprox(0.005, 0), cmpopts.IgnoreTypes(share.Timeline{}), cmpopts.IgnoreFields(share.Note{}, "Text"),
	}
	for id := range uint32(200) {
		run := dbtest.Run(id + 1)
		run.Restart, run.Request = int(id%3), share.Request{Mode: share.MIG, Limit: 0.6, Grow: id%2 == 0}
		run.Usage.Kernels.MemoryPeak = 9000 * share.MiB
		text := Encode(run)
		if len(text) > 700 || !safeText.MatchString(text) {
			t.Fatalf("%d bytes: %s", len(text), text)
		}
		run.Job = share.Job{Key: share.Key{JobID: run.JobID, Restart: run.Restart, Start: run.Start}, Batch: true, Nodes: run.Nodes}
		if diff := cmp.Diff(run, decodeOne(t, text), closely); diff != "" {
			t.Fatalf("%s\n%s", text, diff)
		}
	}
}

func TestThePeakForPeopleIsTheReports(t *testing.T) {
	run := dbtest.Run(1)
	run.Usage.GPUMemory.Peak, run.Usage.Kernels.MemoryPeak = float64(5*share.GiB), 4*share.GiB
	if text := Encode(run); !strings.Contains(text, " peak=4.0gib ") {
		t.Errorf("the interposer's count should leave CUDA's context out: %s", text)
	}
	for rich := range withEverything + 1 {
		text := formatPart(run, rich)
		reported := *advice.MemoryPeak(decodeOne(t, text).Usage) / float64(share.GiB)
		if !strings.Contains(text, fmt.Sprintf(" peak=%.1fgib ", reported)) {
			t.Errorf("a report says %.1f GiB of %s", reported, text)
		}
	}
}

// Slurm's accounting keeps this text for years.
func TestVersionOneStaysReadable(t *testing.T) {
	run := decodeOne(t, "cotenant1(node=n1 mode=mps share=25% busy=43% peak=12.0gib run=41,1,1767225600,1767229200,1 "+
		"use=3600,43.1/98,10.8/24.5,11000/12288/1800,,,2e+05,30,interposer,later line=1800,12288,zhz--- notes=far_cpus "+
		"gpu=1,mps,shard,2,8,2,19968,81920,fixed,25,25,,a100,^nvidia+a100 id=^gpu-^ab12 later=1)")
	held, usage := run.Allocations[0], run.Usage
	got := fmt.Sprintln(run.JobID, run.Restart, run.End.Sub(run.Start), run.Nodes, held.Share, *held.MemoryLimit/share.MiB,
		held.GPUName, held.GPUUUID, *usage.GPUBusy, usage.GPUMemory.Seconds, usage.CPUCores, *usage.EnergyJoules,
		usage.Timeline.Points[0].GPUBusy.Mean, usage.Timeline.Points[1], run.Notes)
	const want = "41 1 1h0m0s [n1] 0.25 19968 NVIDIA A100 GPU-ab12 {0.431 0.98 3600} 1800 <nil> 200000 1 {<nil> <nil>} [{far_cpus }]\n"
	if got != want {
		t.Errorf("read %swant %s", got, want)
	}
}

func TestUnknownIsNotZero(t *testing.T) {
	run := dbtest.Run(1)
	run.Usage = share.Usage{}
	if text := Encode(run); !strings.Contains(text, "busy=unknown peak=unknown") || !cmp.Equal(decodeOne(t, text).Usage, run.Usage) {
		t.Errorf("no samples became %s", text)
	}

	run.Usage = share.Usage{Seconds: 60, GPUBusy: &share.Stat{Seconds: 6}, EnergyJoules: new(0.0), Kernels: &share.Kernels{}}
	if text := Encode(run); !strings.Contains(text, "busy=0% peak=unknown") || !cmp.Equal(decodeOne(t, text).Usage, run.Usage) {
		t.Errorf("true zeros became %s", text)
	}
}

func TestSketchKeepsTheShape(t *testing.T) {
	run := dbtest.Run(1)
	run.Usage = share.Usage{}
	for second := range 64 {
		sample := share.Sample{Time: run.Start.Add(time.Duration(second+1) * time.Second), Seconds: 1}
		if phase := second / 16; phase > 0 {
			sample.GPUBusy, sample.GPUMemory = new([]float64{0, 0, 0.01, 0.8}[phase]), new(float64(phase)*float64(share.GiB))
		}
		run.Usage.Add(run.Start, sample)
	}
	line := decodeOne(t, Encode(run)).Usage.Timeline
	if len(line.Points) != 16 || line.StepSeconds != 4 {
		t.Fatalf("%d points of %v s", len(line.Points), line.StepSeconds)
	}
	unknown, idle, light, busy := line.Points[3], line.Points[4], line.Points[8], line.Points[15]
	if unknown != (share.Point{}) || idle.GPUBusy.Mean != 0 || light.GPUBusy.Mean == 0 ||
		math.Abs(busy.GPUBusy.Mean-0.8) > 0.015 || busy.GPUMemory.Peak != float64(3*share.GiB) {
		t.Errorf("the sketch is %s", Encode(run))
	}
}

func TestMergeTouchesOnlyItsOwnPart(t *testing.T) {
	runs := onNodes(3, 1)
	const before, between = `JS1:H4s{"a":1} cotenant (x)`, " site=7"
	comment := Merge(Merge(before, runs[0])+between, runs[2])
	if Merge(comment, runs[0]) != comment || Merge(comment, runs[2]) != comment {
		t.Error("merging a part again changed the comment")
	}
	runs[0].Usage.IdleSeconds = 77
	requeued := runs[0]
	requeued.Restart, requeued.Nodes = 1, []string{requeued.Node}
	comment = Merge(Merge(comment, runs[0]), requeued)

	got, err := Decode(comment)
	if err != nil || len(got) != 3 || got[0].Usage.IdleSeconds != 77 || got[2].Restart != 1 {
		t.Fatalf("%v from %s", err, comment)
	}
	if !slices.Equal(got[1].Nodes, runs[0].Nodes) || len(got[2].Nodes) != 1 || strings.Count(comment, "nodes=") != 1 {
		t.Errorf("the nodes are %v and %v in %s", got[1].Nodes, got[2].Nodes, comment)
	}
	if !strings.HasPrefix(comment, before+" ") || Foreign(comment) != before+" "+between {
		t.Errorf("the other text became %q", Foreign(comment))
	}
}

func TestPartsStandBeforeOurMarks(t *testing.T) {
	const mark = "[cotenant-steer: to=n1]"
	runs := onNodes(2, 1)
	if comment := Merge(Merge(mark, runs[0]), runs[1]); !strings.HasPrefix(comment, Encode(runs[0])+" cotenant1(") || !strings.HasSuffix(comment, ") "+mark) {
		t.Errorf("the comment is %s", comment)
	}
}

func TestLargeJobsFit(t *testing.T) {
	for _, nodes := range []int{16, 100, 256} {
		comment := ""
		runs := onNodes(nodes, 8)
		for _, run := range runs {
			comment = Merge(comment, run)
		}
		got, err := Decode(comment)
		if err != nil || len(got) != nodes {
			t.Fatalf("%d nodes: %d parts in %d bytes: %v", nodes, len(got), len(comment), err)
		}
		last := got[nodes-1]
		if len(last.Nodes) != nodes || len(last.Allocations) != 8 || last.Usage.GPUBusy == nil {
			t.Errorf("%d nodes: the last part is %+v", nodes, last)
		}
		if nodes == 16 && !cmp.Equal(last.Allocations, runs[nodes-1].Allocations) {
			t.Error(cmp.Diff(runs[nodes-1].Allocations, last.Allocations))
		}
	}
}

func TestBadPartsAreNamedAndGoodOnesKept(t *testing.T) {
	good := Encode(dbtest.Run(1))
	for bad, want := range map[string]string{
		"cotenant2(node=n2)":                    "upgrade",
		good[:60]:                               "cut short",
		"cotenant1(node=n2 run=1 use=-5)":       "use",
		"cotenant1(node=n2 run=1 use=1,nan)":    "use",
		"cotenant1(node=n2 run=1 gpu=99999999)": "GPUs",
		"cotenant1(busy=3%)":                    "no node",
	} {
		if runs, err := Decode(bad + " " + good); len(runs) != 1 || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %d runs and %v, want %q", bad, len(runs), err, want)
		}
	}
	if runs, err := Decode("the cotenant1 admin (ann) looked at cotenant"); runs != nil || err != nil {
		t.Errorf("other text gave %v, %v", runs, err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(Encode(dbtest.Run(10)))
	f.Add("x " + Merge(Encode(onNodes(2, 2)[0]), onNodes(2, 2)[1]) + " cotenant1(node=")
	ours := dbtest.Run(3)
	f.Fuzz(func(t *testing.T, comment string) {
		runs, _ := Decode(comment)
		for _, run := range runs {
			if text := Encode(run); !safeText.MatchString(text) {
				t.Errorf("unsafe text %q", text)
			}
		}
		if len(comment) > MaxBytes/2 {
			return
		}
		merged := Merge(comment, ours)
		runs, _ = Decode(merged)
		if Merge(merged, ours) != merged || !slices.ContainsFunc(runs, func(run share.Run) bool { return sameRun(&run, &ours) }) {
			t.Errorf("the part is not settled in %q", merged)
		}
	})
}

func FuzzAnyNameSurvives(f *testing.F) {
	f.Add("GPU-01 'a' \"b\" \\ | (c), ^~+ é\n")
	f.Fuzz(func(t *testing.T, name string) {
		if name == "" || len(name) > 1000 {
			return
		}
		run := dbtest.Run(1)
		run.Node, run.Allocations[0].GPUName = name, name
		text := Encode(run)
		if got := decodeOne(t, text); got.Node != name || got.Allocations[0].GPUName != name || !safeText.MatchString(text) {
			t.Errorf("%q became %s", name, text)
		}
	})
}

func TestBriefLeavesOutOnlyDetail(t *testing.T) {
	text := Encode(dbtest.Run(10))
	want := decodeOne(t, text)
	want.Usage.Timeline, want.Allocations[0].Reason = share.Timeline{}, ""
	want.Usage.Kernels.Bursts, want.Usage.Kernels.Gaps = share.Histogram{}, share.Histogram{}
	if got, err := DecodeBrief(text); err != nil || !cmp.Equal(got, []share.Run{want}) {
		t.Errorf("%v: %s", err, cmp.Diff([]share.Run{want}, got))
	}
}

func BenchmarkDecode(b *testing.B) {
	text := Encode(dbtest.Run(10))
	for name, read := range map[string]func(string) ([]share.Run, error){"Whole": Decode, "Brief": DecodeBrief} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if _, err := read(text); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(len(text)), "bytes")
		})
	}
}

func TestCPUNeedComesBack(t *testing.T) {
	for _, need := range []*share.CPUNeed{
		nil,
		{Cores: 1, OwnCores: 3, Threads: 1, Confidence: 0.9},
		{Cores: 12, OwnCores: 3, Threads: 2, Confidence: 0.25, Starved: true, AtLeast: true, BorrowedCores: new(0.0)},
	} {
		run := dbtest.Run(1)
		run.Usage.CPUNeed = need
		if diff := cmp.Diff(need, decodeOne(t, Encode(run)).Usage.CPUNeed); diff != "" {
			t.Error(diff)
		}
	}
}

func TestGuestsAndTheirHostsAreInTheSummary(t *testing.T) {
	run := dbtest.Run(10)
	run.Usage.Visit = &share.Visit{GPUSeconds: 120, GainedSeconds: 100, OwnersLostSeconds: 0.25, SentAway: share.MemoryTaken}
	run.Usage.Hosting = &share.Hosting{Seconds: 300, LostSeconds: 1.5}
	got := decodeOne(t, Encode(run)).Usage
	if diff := cmp.Diff([]any{run.Usage.Visit, run.Usage.Hosting}, []any{got.Visit, got.Hosting}); diff != "" {
		t.Error(diff)
	}
}
