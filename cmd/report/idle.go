package report

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"cotenant/agent/share"
	"cotenant/cmd/fleet"
	"cotenant/cmd/text"
)

// Holder is a running job on one node, and what it holds there.
type Holder struct {
	JobID       uint32   `json:"job_id"`
	DisplayID   string   `json:"display_id"`
	Name        string   `json:"name"`
	User        string   `json:"user"`
	Account     string   `json:"account"`
	Node        string   `json:"node"`
	GPUs        float64  `json:"gpus"`
	MemoryHeld  float64  `json:"gpu_memory_held_bytes"`
	MemoryUsed  *float64 `json:"gpu_memory_used_bytes"`
	CPUs        int      `json:"cpus"`
	IdleSeconds *float64 `json:"idle_seconds"` // as of AgeSeconds ago
	AgeSeconds  *float64 `json:"age_seconds"`

	counted *float64 // the part of MemoryUsed that counts towards MemoryHeld
}

// Idle lists the jobs whose GPUs were measured to do nothing, apart from those that cannot be measured.
type Idle struct {
	ForSeconds float64  `json:"for_seconds"`
	Idle       []Holder `json:"idle"`
	Unknown    []Holder `json:"unknown"`
}

// NewIdle finds the jobs that have been idle for at least this long, longest first.
func NewIdle(status Status, atLeast time.Duration) Idle {
	type place struct {
		job  uint32
		node string
	}
	var holders []Holder
	index := map[place]int{}
	add := func(node string, job share.JobStatus) {
		if job.Mode == share.Guest || len(status.users) > 0 && !slices.Contains(status.users, job.User) {
			return
		}
		at, known := index[place{job.JobID, node}]
		if !known { // a job's sample covers all its GPUs on the node
			at, index[place{job.JobID, node}] = len(holders), len(holders)
			holders = append(holders, Holder{
				JobID: job.JobID, DisplayID: job.DisplayID, Name: job.Name, User: job.User, Account: job.Account,
				Node: node, CPUs: job.CPUs, MemoryUsed: sample(job).GPUMemory, AgeSeconds: job.AgeSeconds, counted: countedMemory(job),
			})
			if sample(job).GPUBusy != nil {
				holders[at].IdleSeconds = new(job.IdleSeconds)
			}
		}
		holders[at].GPUs += job.Share
		holders[at].MemoryHeld += fleet.MemoryHeld(job.Allocation)
	}
	for _, gpu := range status.GPUs {
		for _, job := range gpu.Jobs {
			add(gpu.Node, job)
		}
	}
	for _, job := range status.Unreported {
		add(job.Node, job)
	}
	idle := Idle{ForSeconds: atLeast.Seconds(), Idle: []Holder{}, Unknown: []Holder{}}
	for _, holder := range holders {
		if holder.IdleSeconds == nil {
			idle.Unknown = append(idle.Unknown, holder)
		} else if *holder.IdleSeconds > 0 && *holder.IdleSeconds >= atLeast.Seconds() {
			idle.Idle = append(idle.Idle, holder)
		}
	}
	slices.SortStableFunc(idle.Idle, func(a, b Holder) int { return cmp.Compare(*b.IdleSeconds, *a.IdleSeconds) })
	return idle
}

// Draw lays the list out.
func (i Idle) Draw(s *text.Screen) {
	var rows [][]string
	for _, job := range i.Idle {
		rows = append(rows, []string{
			text.Word(job.DisplayID), text.Cut(text.Word(job.Name), 24), text.Word(job.User), text.Word(job.Node),
			s.Paint(text.Red, text.Clock(*job.IdleSeconds)), exact(job.GPUs), usedOf(job.counted, job.MemoryHeld), fmt.Sprint(job.CPUs),
			text.Or(job.AgeSeconds, age),
		})
	}
	if len(rows) == 0 {
		s.Line("No job that you may see has been idle for %s.", text.Span(i.ForSeconds))
	} else {
		s.Table([]string{"JobID", "JobName", "User", "Node", ">Idle for", ">GPUs", ">Memory", ">CPUs", ">Age"}, rows)
	}
	const most = 10
	for _, job := range i.Unknown[:min(len(i.Unknown), most)] {
		s.Line("Job %s of %s on %s: unknown, since there is no figure for its GPU time.", text.Word(job.DisplayID), text.Word(job.User), text.Word(job.Node))
	}
	if more := len(i.Unknown) - most; more > 0 {
		s.Line("The same goes for %s, which --json lists.", text.Count(more, "more job"))
	}
}
