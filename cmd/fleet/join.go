package fleet

import (
	"math"
	"slices"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// span is when a run in Slurm's accounting can have begun on a node, in seconds since 1970.
// Slurm moves a job's start when its nodes are slow to get ready, and a requeue gives it a new submit time.
type span struct{ submit, start, end int64 }

func spanOf(record *slurm.Record) span {
	s := span{submit: record.Submit.Unix(), start: record.Start.Unix(), end: record.End.Unix()}
	if record.Submit.IsZero() {
		s.submit = s.start - 1
	}
	if record.End.IsZero() {
		s.end = math.MaxInt64
	}
	return s
}

func (s span) holds(start time.Time) bool {
	return start.Unix() == s.start || start.Unix() >= s.submit && start.Unix() < s.end
}

// pending is a run that waits for an agent's record.
type pending struct {
	record *slurm.Record // nil if sacct has none
	runs   []share.Run
}

// joiner takes all of sacct's records, then the agents' runs, and emits each run of a job once.
type joiner struct {
	local   map[string]bool // nodes whose agents answer
	detail  bool
	emit    recordUser
	emitted map[uint32][]span
	waiting map[uint32][]*pending
}

func newJoiner(agents []agent, detail bool, emit recordUser) *joiner {
	j := &joiner{local: map[string]bool{}, detail: detail, emit: emit, emitted: map[uint32][]span{}, waiting: map[uint32][]*pending{}}
	for _, agent := range agents {
		j.local[agent.status.Node] = true
	}
	return j
}

func (j *joiner) isLocal(nodeList string) bool {
	if len(j.local) == 0 {
		return false
	}
	nodes, _ := slurm.ExpandHosts(nodeList)
	return slices.ContainsFunc(nodes, func(node string) bool { return j.local[node] })
}

func (j *joiner) addRecord(record *slurm.Record, runs []share.Run) {
	finished := len(runs) > 0 && len(runs) >= len(runs[0].Nodes) && !slices.ContainsFunc(runs, func(run share.Run) bool { return run.End == nil })
	switch {
	case record.Start.IsZero():
	case !j.isLocal(record.NodeList):
		if len(runs) > 0 || heldGPU(record) {
			j.emit(record, runs)
		}
	case finished && !j.detail:
		j.emitted[record.JobID] = append(j.emitted[record.JobID], spanOf(record))
		j.emit(record, runs)
	default: // also with no GPU in AllocTRES, which lists shards only where the site tracks them
		j.waiting[record.JobID] = append(j.waiting[record.JobID], &pending{record: new(*record), runs: runs})
	}
}

func (j *joiner) addRun(run share.Run) {
	if slices.ContainsFunc(j.emitted[run.JobID], func(s span) bool { return s.holds(run.Start) }) {
		return
	}
	candidates := j.waiting[run.JobID]
	index := slices.IndexFunc(candidates, func(p *pending) bool { return p.takes(run) })
	if index < 0 {
		index, candidates = len(candidates), append(candidates, &pending{})
	}
	into := candidates[index]
	into.runs = append(slices.DeleteFunc(into.runs, func(other share.Run) bool { return other.Node == run.Node }), run)
	if into.record == nil && len(into.runs) >= len(run.Nodes) {
		j.emit(nil, into.runs)
		candidates = slices.Delete(candidates, index, index+1)
	}
	j.waiting[run.JobID] = candidates
	if len(candidates) == 0 {
		delete(j.waiting, run.JobID)
	}
}

func (p *pending) takes(run share.Run) bool {
	if len(p.runs) > 0 && p.runs[0].Restart != run.Restart {
		return false
	}
	if p.record != nil {
		return spanOf(p.record).holds(run.Start)
	}
	return p.runs[0].Submit.Equal(run.Submit) || p.runs[0].Start.Equal(run.Start)
}

func (j *joiner) flush() {
	for _, candidates := range j.waiting {
		for _, p := range candidates {
			j.emit(p.record, p.runs)
		}
	}
}
