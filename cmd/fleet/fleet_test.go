package fleet

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet/fleettest"
)

func quarter(id uint32, node string, busy float64, nodes ...string) share.Run {
	run := fleettest.Run(fleettest.Spec{ID: id, Node: node, Shards: 2, Length: time.Hour, Busy: busy, MemoryGiB: 4})
	if len(nodes) > 0 {
		run.Nodes = nodes
	}
	return run
}

func withoutSummary(row string) string { return row[:strings.LastIndexByte(row, '|')+1] }

func list(t *testing.T, source *Source, filter Filter) []Job {
	t.Helper()
	var jobs []Job
	if err := source.Each(t.Context(), filter, func(job Job) { jobs = append(jobs, job) }); err != nil {
		t.Fatal(err)
	}
	slices.SortFunc(jobs, Compare)
	return jobs
}

func dumpOf(rows ...string) *Source {
	return &Source{Dump: strings.NewReader(fleettest.Header + "\n" + strings.Join(rows, "\n"))}
}

func TestEachRunComesOnceFromAllSources(t *testing.T) {
	inBoth, unsent, onlyHere, elsewhere := quarter(1, "n1", 0.1), quarter(2, "n1", 0.2), quarter(3, "n1", 0.3), quarter(4, "n9", 0.4)
	inBoth.AddNote(share.NoteFarCPUs, "only the agent has this text")
	untracked := strings.Replace(withoutSummary(fleettest.Row(unsent)), "gres/shard=2,", "", 1)
	cpuOnly := strings.Replace(untracked, "2|2|", "5|5|", 1)
	host := fleettest.NewHost(t)
	host.Node("n1", inBoth, unsent, onlyHere)
	host.Sacct(fleettest.Row(inBoth), untracked, fleettest.Row(elsewhere), cpuOnly)
	for _, detail := range []bool{false, true} {
		jobs := list(t, &Source{Site: host.Settings}, Filter{Detail: detail})
		var got []string
		for _, job := range jobs {
			got = append(got, fmt.Sprintf("%d %s %v %.1f", *job.JobID, job.State, *job.GPUs, *job.Figures().Busy))
		}
		if want := []string{"1 COMPLETED 0.25 0.1", "2 COMPLETED 0.25 0.2", "3 ENDED 0.25 0.3", "4 COMPLETED 0.25 0.4"}; !slices.Equal(got, want) {
			t.Fatalf("detail %v: got %q", detail, got)
		}
		if detail && jobs[0].Runs[0].Notes[0].Text == "" {
			t.Error("the summary was preferred to the agent's record")
		}
	}
}

func TestAJobOnTwoNodesIsCompleteOrNamesTheMissingOne(t *testing.T) {
	first, second := quarter(1, "n1", 0.2, "n1", "n2"), quarter(1, "n2", 0.6, "n1", "n2")
	host := fleettest.NewHost(t)
	host.Sacct(fleettest.Row(first))
	job := list(t, &Source{Site: host.Settings}, Filter{})[0]
	if !slices.Equal(job.MissingNodes, []string{"n2"}) || *job.Figures().Coverage != 0.5 || *job.GPUs != 0.5 {
		t.Errorf("on a login node: %+v", job)
	}
	host.Node("n2", second)
	job = list(t, &Source{Site: host.Settings}, Filter{})[0]
	if figures := job.Figures(); !job.Complete() || fmt.Sprintf("%.2f", *figures.Busy) != "0.40" || *figures.MemoryPeak != float64(8*share.GiB) {
		t.Errorf("with the second node's agent: %+v", job)
	}
}

func TestRequeuedRunsStayApart(t *testing.T) {
	first := quarter(1, "n1", 0.2)
	second := fleettest.Run(fleettest.Spec{ID: 1, Shards: 2, Offset: time.Hour, Length: time.Hour, Busy: 0.7})
	second.Restart, second.Submit = 1, second.Start
	for _, rows := range [][]string{nil, {fleettest.Row(first)}, {fleettest.Row(first), fleettest.Row(second, first)}} {
		host := fleettest.NewHost(t)
		host.Node("n1", first, second)
		host.Sacct(rows...)
		ids, _ := ParseIDs("1")
		runs, err := (&Source{Site: host.Settings, Now: time.Now()}).Find(t.Context(), ids[0])
		if err != nil || len(runs) != 2 || len(runs[1].Runs) != 1 || runs[0].Runs[0].Restart != 0 || runs[1].Runs[0].Restart != 1 {
			t.Errorf("with %d records in sacct: %+v, %v", len(rows), runs, err)
		}
	}
}

func TestEarlierRunsTakeTheirUseFromTheLastRecord(t *testing.T) {
	var runs []share.Run
	var rows []string
	for restart, busy := range []float64{0.1, 0.2, 0.3, 0.4} {
		run := fleettest.Run(fleettest.Spec{ID: 1, Shards: 2, Offset: time.Duration(restart) * time.Hour, Length: time.Hour, Busy: busy})
		run.Restart, run.Submit = restart, run.Start
		runs = append(runs, run)
		rows = append(rows, strings.Replace(withoutSummary(fleettest.Row(run)), "COMPLETED", "REQUEUED", 1))
	}
	rows[3] = fleettest.Row(runs[3], runs[1], runs[2]) // the first run's summary never arrived
	check := func(name string, source *Source) {
		var got []string
		for _, job := range list(t, source, Filter{}) {
			got = append(got, fmt.Sprintf("%s %.1f", job.State, orZero(job.Figures().Busy)))
		}
		if want := []string{"REQUEUED 0.0", "REQUEUED 0.2", "REQUEUED 0.3", "COMPLETED 0.4"}; !slices.Equal(got, want) {
			t.Errorf("%s: got %q", name, got)
		}
	}
	host := fleettest.NewHost(t)
	host.Sacct(rows...)
	check("sacct", &Source{Site: host.Settings})
	check("a dump", dumpOf(rows...))
	slices.Reverse(rows)
	check("a dump with the newest first", dumpOf(rows...))
}

func TestFindWaitsForAJobThatHasJustEnded(t *testing.T) {
	var calls atomic.Int32
	host := fleettest.NewHost(t)
	host.Write("squeue", "#!/bin/sh\necho 1 1 FAILED")
	host.Agent(share.Status{Node: "n1"}, func() []share.Run {
		run := quarter(1, "n1", 0.2)
		if run.End = nil; calls.Add(1) > 1 {
			run.End = new(time.Now())
		}
		return []share.Run{run}
	})
	ids, _ := ParseIDs("1")
	runs, err := (&Source{Site: host.Settings, Now: time.Now()}).Find(t.Context(), ids[0])
	if err != nil || runs[0].End == nil || runs[0].State != "FAILED" {
		t.Errorf("got %+v, %v", runs, err)
	}
}

func TestAFailingSourceIsNamed(t *testing.T) {
	host := fleettest.NewHost(t)
	host.Write("sacct", "#!/bin/sh\necho sacct: Connection refused >&2; exit 1")
	var warnings string
	source := &Source{Site: host.Settings, Warn: func(message string) { warnings += message }}
	message := fmt.Sprint(source.Each(t.Context(), Filter{}, nil))
	for _, want := range []string{"agent.sock", "Connection refused", "--from"} {
		if !strings.Contains(message, want) {
			t.Errorf("%q lacks %q", message, want)
		}
	}
	host.Node("n1", quarter(1, "n1", 0.2))
	if jobs := list(t, source, Filter{}); len(jobs) != 1 || !strings.Contains(warnings, "Connection refused") {
		t.Errorf("with an agent: %d jobs, warnings %q", len(jobs), warnings)
	}
}

func TestOnlyMeasuredZerosAreIdle(t *testing.T) {
	noSamples, briefly := quarter(1, "n1", 0), quarter(4, "n1", 0)
	noSamples.Usage, briefly.Usage.GPUBusy.Seconds = share.Usage{}, 60
	jobs := list(t, dumpOf(fleettest.Row(noSamples), fleettest.Row(quarter(2, "n1", -1)), fleettest.Row(quarter(3, "n1", 0)), fleettest.Row(briefly)), Filter{})
	for i, job := range jobs {
		if idle := job.Figures().Idle; (idle != nil) != (i == 2) || i == 2 && !*idle {
			t.Errorf("job %d: idle is %v", *job.JobID, idle)
		}
	}
}

func TestASummaryIsFoundInADumpFromAnotherTimeZone(t *testing.T) {
	row := fleettest.Row(quarter(1, "n1", 0.2))
	shifted := fleettest.Row(fleettest.Run(fleettest.Spec{ID: 1, Shards: 2, Offset: 330 * time.Minute, Length: time.Hour}))
	if job := list(t, dumpOf(withoutSummary(shifted)+row[len(withoutSummary(row)):]), Filter{})[0]; !job.Complete() {
		t.Errorf("got %+v", job)
	}
}

func TestTheSizeOfAShareIsNotGuessed(t *testing.T) {
	row := withoutSummary(fleettest.Row(quarter(1, "n1", 0.2)))
	if job := list(t, dumpOf(row), Filter{})[0]; job.GPUs != nil || *job.Shards != 2 {
		t.Errorf("got %+v", job)
	}
	source := dumpOf(row)
	source.ShardsPerGPU = 4
	if job := list(t, source, Filter{})[0]; *job.GPUs != 0.5 {
		t.Errorf("with 4 shards a GPU: %v", *job.GPUs)
	}
}

func TestIDs(t *testing.T) {
	const dump = "JobID|JobIDRaw|AllocTRES\n7_1|8|gres/gpu=1\n7_2|9|gres/gpu=1\n7_10|7|gres/gpu=1\n20+0|20|gres/gpu=1\n20+1|21|gres/gpu=1\n"
	for text, want := range map[string]string{
		"7": "7_10", "7_*": "7_1 7_2 7_10", "7_[1,2],21": "7_1 7_2 20+1", "20+1.0": "20+1", "20+*": "20+0 20+1", "out/slurm-7_2.out": "7_2",
	} {
		ids, err := ParseIDs(text)
		var got []string
		for _, job := range list(t, &Source{Dump: strings.NewReader(dump)}, Filter{IDs: ids}) {
			got = append(got, job.DisplayID)
		}
		if err != nil || strings.Join(got, " ") != want {
			t.Errorf("%s: got %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "0", "abc", "-5", "7_", "7_[1-", "7_[1-99999]", "99999999999"} {
		if ids, err := ParseIDs(text); err == nil {
			t.Errorf("%q: got %v", text, ids)
		}
	}
}

func TestParseMoment(t *testing.T) {
	now := time.Date(2026, 6, 10, 15, 0, 0, 0, time.Local)
	for text, want := range map[string]string{
		"now": "06-10 15:00", "now-7days": "06-03 15:00", "NOW-90min": "06-10 13:30", "today": "06-10 00:00", "09:30": "06-10 09:30", "2026-03-01": "03-01 00:00",
	} {
		if got, err := ParseMoment(text, now); err != nil || got.Format("01-02 15:04") != want {
			t.Errorf("%s: got %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"01/02/2026", "now-3months", "none", "2026-13-01"} {
		if got, err := ParseMoment(text, now); err == nil {
			t.Errorf("%s: got %v", text, got)
		}
	}
}

func TestAWindowKeepsTheJobsThatRanInIt(t *testing.T) {
	const dump = "JobID|State|Start|Elapsed|AllocTRES\n1|FAILED|2026-03-01|01:00:00|gres/gpu=1\n2|FAILED|2026-03-01|5-00:00:00|gres/gpu=1\n" +
		"3|RUNNING|2026-03-01|01:00:00|gres/gpu=1\n4|FAILED|2026-03-09|01:00:00|gres/gpu=1\n5|PENDING|Unknown|00:00:00|gres/gpu=1\n"
	since := time.Date(2026, 3, 3, 0, 0, 0, 0, time.Local)
	jobs := list(t, &Source{Dump: strings.NewReader(dump)}, Filter{Since: since, Until: since.AddDate(0, 0, 1)})
	if len(jobs) != 2 || jobs[0].DisplayID != "2" || jobs[1].DisplayID != "3" {
		t.Errorf("got %+v", jobs)
	}
}
