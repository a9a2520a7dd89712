// Package totals sums jobs up for an admin, in one pass. Hours that were not measured count as
// held, and never as used or as wasted.
package totals

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"cotenant/cmd/fleet"
)

const (
	hour        = 3600.0
	joulesInKWh = 3.6e6
)

// Totals are those of a group of jobs. docs/summary.md defines them.
type Totals struct {
	Name fleet.Text `json:"name"`
	UUID string     `json:"uuid,omitempty"` // of a GPU
	Jobs int        `json:"jobs"`
	// UnsizedJobs are in no count of hours, since their length or the size of their share is unknown.
	UnsizedJobs int `json:"unsized_jobs"`

	Held     *float64 `json:"gpu_hours_held"`
	Measured float64  `json:"gpu_hours_measured"` // the part of Held for which use is known
	Used     *float64 `json:"gpu_hours_used"`
	Saved    *float64 `json:"estimated_gpu_hours_saved"`
	Energy   *float64 `json:"estimated_energy_kwh"`
	MeanWait *float64 `json:"mean_wait_seconds"`

	waitSum, waits float64
	unplaced       bool // it has a share job whose GPU is unknown
}

// ShareUsed is the hours used over those held and measured.
func (t *Totals) ShareUsed() *float64 {
	if t.Used == nil || t.Measured <= 0 {
		return nil
	}
	return new(*t.Used / t.Measured)
}

// Coverage is the part of the hours held that was measured.
func (t *Totals) Coverage() *float64 {
	if value(t.Held) <= 0 {
		return nil
	}
	return new(t.Measured / *t.Held)
}

func add(sum **float64, amount float64) {
	if *sum == nil {
		*sum = new(float64)
	}
	**sum += amount
}

func value(known *float64) float64 {
	if known == nil {
		return 0
	}
	return *known
}

// Summary is what a Builder found.
type Summary struct {
	Since *time.Time `json:"since"` // the first moment at which a job held a GPU
	Until *time.Time `json:"until"`

	Total       *Totals   `json:"total"`
	ByUser      []*Totals `json:"by_user"`
	ByAccount   []*Totals `json:"by_account"`
	ByPartition []*Totals `json:"by_partition"`
	ByMode      []*Totals `json:"by_mode"`
	ByGPUType   []*Totals `json:"by_gpu_type"`
	ByGPU       []*Totals `json:"by_gpu"`

	Sharing  Sharing    `json:"sharing"`
	Wasters  []Waster   `json:"most_wasteful_jobs"`
	Timeline []Interval `json:"timeline"`
	// HoursByUse divides the measured GPU-hours by how much of its share the job used: 0-10%, and so on.
	HoursByUse [10]float64 `json:"gpu_hours_by_share_used"`

	Cluster        fleet.Text `json:"cluster"`
	IncompleteJobs int        `json:"incomplete_jobs"` // that lack a node's record
	UnreadableRows int        `json:"unreadable_rows"`
	ThisHostOnly   bool       `json:"this_host_only"`
}

type groups map[string]*Totals

func (g groups) of(name fleet.Text) *Totals {
	totals := g[string(name)]
	if totals == nil {
		totals = &Totals{Name: fleet.Text(strings.Clone(string(name)))}
		g[string(totals.Name)] = totals
	}
	return totals
}

func (g groups) ranked() []*Totals {
	ranked := slices.AppendSeq([]*Totals{}, maps.Values(g))
	for _, totals := range ranked {
		totals.finish()
	}
	slices.SortFunc(ranked, func(a, b *Totals) int {
		return cmp.Or(cmp.Compare(value(b.Held), value(a.Held)), cmp.Compare(a.Name, b.Name), cmp.Compare(a.UUID, b.UUID))
	})
	return ranked
}

func (t *Totals) finish() {
	if t.waits > 0 {
		t.MeanWait = new(t.waitSum / t.waits)
	}
	if t.Saved == nil && !t.unplaced { // whole GPUs only
		t.Saved = new(0.0)
	}
	if t.Jobs == 0 {
		t.Held = new(0.0)
	}
}
