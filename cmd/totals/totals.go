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

	// Installed is known for the total, for partitions and for types of GPU.
	Installed *float64 `json:"gpu_hours_installed"`
	// Freeable is what jobs with one whole GPU would not have held, had each had the share that it needed.
	Freeable      *float64 `json:"estimated_gpu_hours_freeable"`
	MeanWaitShare *float64 `json:"mean_wait_for_a_share_seconds"`
	MeanWaitOne   *float64 `json:"mean_wait_for_one_gpu_seconds"`
	Cost          *Cost    `json:"cost"`   // nil with no price
	Harm          *Harm    `json:"harm"`   // nil if cotenant has a record of none of its runs
	Idle          *Idle    `json:"idle"`   // likewise
	Guests        *Guests  `json:"guests"` // likewise, of no guest

	waits    [kindCount]mean
	peak     float64  // the part of Measured that is known only by its busiest moments
	unplaced bool     // it has a share job whose GPU is unknown
	unjudged bool     // it has a job with one GPU of which too little is known
	price    *float64 // of an hour, for a type of GPU
}

// ShareUsed is the hours used over those held and measured.
func (t *Totals) ShareUsed() *float64 {
	return over(t.Used, &t.Measured)
}

// mostlyPeaks tells whether so many measured hours are known only by their peaks that the true use may be far lower.
func mostlyPeaks(peak, measured float64) bool { return peak > (1-wellCovered)*measured }

// OfInstalled is the hours held over those installed.
func (t *Totals) OfInstalled() *float64 { return over(t.Held, t.Installed) }

func over(part, whole *float64) *float64 {
	if part == nil || value(whole) <= 0 {
		return nil
	}
	return new(*part / *whole)
}

// Coverage is the part of the hours held that was measured.
func (t *Totals) Coverage() *float64 {
	return over(&t.Measured, t.Held)
}

// made returns what a field points to, and makes it first if the field is nil.
func made[T any](field **T) *T {
	if *field == nil {
		*field = new(T)
	}
	return *field
}

func add(sum **float64, amount float64) { *made(sum) += amount }

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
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
	// Period is what was asked for, or Since and Until where that was left open.
	Period        *Period `json:"period"`
	InstalledGPUs *int    `json:"gpus_installed"`
	Before        *Before `json:"period_before"`

	Total       *Totals   `json:"total"`
	ByUser      []*Totals `json:"by_user"`
	ByAccount   []*Totals `json:"by_account"`
	ByPartition []*Totals `json:"by_partition"`
	ByQOS       []*Totals `json:"by_qos"`
	ByMode      []*Totals `json:"by_mode"`
	ByGPUType   []*Totals `json:"by_gpu_type"`
	ByGPU       []*Totals `json:"by_gpu"`

	Sharing  Sharing    `json:"sharing"`
	Waits    []Waits    `json:"waits"`
	Prospect Prospect   `json:"could_share"`
	Policies Policies   `json:"policies"`
	Wasters  []Waster   `json:"most_wasteful_jobs"`
	Timeline []Interval `json:"timeline"`
	// HoursByUse divides the measured GPU-hours by how much of its share the job used: 0-10%, and so on.
	HoursByUse [10]float64 `json:"gpu_hours_by_share_used"`

	// PeakHours are the measured GPU-hours for which only the busiest moment of each step is known.
	PeakHours float64 `json:"gpu_hours_measured_by_peak"`

	Cluster        fleet.Text `json:"cluster"`
	IncompleteJobs int        `json:"incomplete_jobs"` // that lack a node's record
	UnreadableRows int        `json:"unreadable_rows"`
	ThisHostOnly   bool       `json:"this_host_only"`
	// OwnJobsOnly says that the caller asked for all users' jobs, and was shown none but their own.
	OwnJobsOnly bool `json:"own_jobs_only"`

	Currency Currency `json:"currency"`
	// UnpricedTypes had jobs and no price, and UnusedPrices are for types that had no job.
	UnpricedTypes []string `json:"gpu_types_without_price"`
	UnusedPrices  []string `json:"prices_without_jobs"`

	untimedRuns int // of unknown length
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
	var all mean
	for _, waits := range t.waits {
		all.sum, all.count = all.sum+waits.sum, all.count+waits.count
	}
	t.MeanWait, t.MeanWaitShare, t.MeanWaitOne = all.value(), t.waits[aShare].value(), t.waits[oneGPU].value()
	if t.Cost != nil && t.Cost.Unused != nil { // A group that borrows uses more than it holds.
		*t.Cost.Unused = max(*t.Cost.Unused, 0)
	}
	if t.Cost != nil && t.Cost.Saved == nil && !t.unplaced {
		t.Cost.Saved = new(0.0)
	}
	if t.Saved == nil && !t.unplaced { // whole GPUs only
		t.Saved = new(0.0)
	}
	if t.Freeable == nil && !t.unjudged {
		t.Freeable = new(0.0)
	}
	if t.Jobs == 0 {
		t.Held = new(0.0)
	}
}
