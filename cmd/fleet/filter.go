package fleet

import (
	"slices"
	"strings"
	"time"

	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// Filter selects jobs. An empty field selects all; a list selects any of its items.
type Filter struct {
	IDs                         []ID
	Users, Accounts, Partitions []string
	Since, Until                time.Time
	// Detail asks for timelines and notes, and prefers an agent's record to the summary in sacct.
	Detail bool
	// Steps asks sacct for jobs' steps too, which hold Slurm's own figures of GPU use.
	Steps bool
	// Running asks squeue for the figures that running jobs' nodes have published.
	Running bool
	// Figures is like Running, but adds no job that the records lack.
	Figures bool
	Name    string
	// Nodes spares sacct work. Jobs of other nodes may still come.
	Nodes []string
	// EndedBefore spares an agent work. Jobs that ended later may still come.
	EndedBefore time.Time
}

// ID selects one job, or with All every task of an array or part of a heterogeneous job.
type ID struct {
	slurm.JobRef
	All bool
}

func (id ID) matches(job Job) bool {
	if id.All || id.Plain() && job.JobID == nil { // a dump without raw ids knows a task only by its array
		ref, _ := slurm.ParseJobRef(job.DisplayID)
		return ref.Number == id.Number
	}
	if id.Plain() {
		return *job.JobID == id.Number
	}
	return job.DisplayID == id.Display
}

func among(names []string, name Text) bool {
	return len(names) == 0 || slices.ContainsFunc(names, func(wanted string) bool { return strings.EqualFold(wanted, string(name)) })
}

// Matches tells whether the filter selects a job.
func (f Filter) Matches(job Job) bool {
	end := job.End
	if end == nil && job.Start != nil && job.Elapsed != nil && job.State != Running && job.State != "SUSPENDED" { // a dump without End
		end = new(job.Start.Add(time.Duration(*job.Elapsed * float64(time.Second))))
	}
	return among(f.Users, job.User) && among(f.Accounts, job.Account) && among(f.Partitions, job.Partition) &&
		(f.Name == "" || f.Name == string(job.Name)) &&
		(len(f.IDs) == 0 || slices.ContainsFunc(f.IDs, func(id ID) bool { return id.matches(job) })) &&
		(f.Since.IsZero() || end == nil || !end.Before(f.Since)) &&
		(f.Until.IsZero() || job.Start == nil || job.Start.Before(f.Until))
}

func (f Filter) agentQuery() share.Query {
	query := share.Query{Users: f.Users, Accounts: f.Accounts, Since: f.Since, Until: f.Until, EndedBefore: f.EndedBefore, Brief: !f.Detail, Packed: true}
	for _, id := range f.IDs {
		if id.Plain() {
			query.JobIDs = append(query.JobIDs, id.Number)
		} else {
			query.DisplayIDs = append(query.DisplayIDs, id.Display)
		}
		if id.All {
			query.ParentIDs = append(query.ParentIDs, id.Number)
		}
	}
	return query
}

func (f Filter) sacctQuery() slurm.SacctQuery {
	query := slurm.SacctQuery{Users: f.Users, Accounts: f.Accounts, Since: f.Since, Until: f.Until, Steps: f.Steps, Name: f.Name, Nodes: f.Nodes}
	for _, id := range f.IDs {
		query.Jobs = append(query.Jobs, id.Display)
	}
	return query
}
