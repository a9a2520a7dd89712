package fleet

import (
	"slices"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// pairer gives each record its own runs. A requeued job has a record for each time that it ran, but
// all its summaries are in the last, since sacctmgr can write to no other.
type pairer struct {
	use     recordUser
	anyZone bool // the records' times may be another zone's
	jobs    map[jobKey]*unpaired
}

type jobKey struct{ cluster, displayID string }

// unpaired is what of one job has not been paired yet.
type unpaired struct {
	records []*slurm.Record
	runs    []share.Run
}

func newPairer(use recordUser, anyZone bool) *pairer {
	return &pairer{use: use, anyZone: anyZone, jobs: map[jobKey]*unpaired{}}
}

// add takes a record and the runs in its comment. Records may come in any order.
func (s *pairer) add(record *slurm.Record, runs []share.Run) {
	own, others := s.splitOwnRuns(record, runs)
	waits := len(own) == 0 && heldGPU(record) && !record.Start.IsZero() && mayRunAgain(record.State)
	if !waits {
		s.use(record, own)
	}
	if !waits && len(others) == 0 {
		return
	}
	key := jobKey{record.Cluster, record.DisplayID}
	if s.jobs[key] == nil {
		s.jobs[key] = &unpaired{}
	}
	job := s.jobs[key]
	job.runs = append(job.runs, others...)
	if waits {
		job.records = append(job.records, new(*record)) // a copy, so that its batch can go
	}
	s.pair(job)
	if len(job.records)+len(job.runs) == 0 {
		delete(s.jobs, key)
	}
}

func mayRunAgain(state string) bool {
	return state == "REQUEUED" || state == "PREEMPTED" || state == "NODE_FAIL"
}

// pair passes on the records whose runs have come. It takes the newest first, as divide does.
func (s *pairer) pair(job *unpaired) {
	if len(job.runs) == 0 {
		return
	}
	slices.SortStableFunc(job.records, func(a, b *slurm.Record) int { return b.Start.Compare(a.Start) })
	job.records = slices.DeleteFunc(job.records, func(record *slurm.Record) bool {
		var own []share.Run
		own, job.runs = s.splitOwnRuns(record, job.runs)
		if len(own) > 0 {
			s.use(record, own)
		}
		return len(own) > 0
	})
}

// flush passes on the records for which no summary came.
func (s *pairer) flush() {
	for _, job := range s.jobs {
		for _, record := range job.records {
			s.use(record, nil)
		}
	}
}

// splitOwnRuns parts a record's own runs from the others.
func (s *pairer) splitOwnRuns(record *slurm.Record, runs []share.Run) (own, others []share.Run) {
	fits := func(run *share.Run) bool {
		inTime := record.Start.IsZero() || spanOf(record).holds(run.Start) || s.anyZone && zonesApart(run.Start, record.Start)
		return inTime && (record.JobID == 0 || run.JobID == record.JobID)
	}
	if len(runs) == 1 && fits(&runs[0]) { // nearly every job
		return runs, nil
	}
	// A run that was requeued in the second of its start falls within the next record's time too.
	last := 0
	for i := range runs {
		if fits(&runs[i]) {
			last = max(last, runs[i].Restart)
		}
	}
	for i := range runs {
		if fits(&runs[i]) && runs[i].Restart == last {
			own = append(own, runs[i])
		} else {
			others = append(others, runs[i])
		}
	}
	return own, others
}

// zonesApart tells whether two times are the same but for a time zone, which a dump does not name.
func zonesApart(a, b time.Time) bool {
	gap := a.Sub(b).Abs()
	return gap <= 26*time.Hour && gap > time.Minute && (gap-gap.Round(15*time.Minute)).Abs() <= 2*time.Second
}
