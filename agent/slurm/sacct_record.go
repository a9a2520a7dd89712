package slurm

import (
	"cmp"
	"math"
	"strconv"
	"strings"
	"time"
)

// Record is one run of a job in Slurm's accounting. What the source did not give is zero, or nil.
// Its strings share memory with its row: clone one that is kept for many records.
type Record struct {
	Cluster   string
	JobID     uint32 // raw; 0 for an array task or a heterogeneous part in a dump without JobIDRaw
	DisplayID string // 41, 41_3 or 41+1
	Name      string
	User      string
	Account   string
	Partition string
	QOS       string
	State     string
	NodeList  string

	Submit, Start, End time.Time
	ElapsedSeconds     *float64
	Alloc              TRES
	MixedAlloc         string // the list that Alloc was read from, if it may have several types of GPU

	// Comment is the field that holds cotenant's summary.
	Comment string
	// AdminComment may hold another tool's record, whichever field the summary is in.
	AdminComment string
	// GPUBusy is Slurm's own gres/gpuutil for a job with whole GPUs, as the mean over them, 0 to 1.
	// It is an upper bound: Slurm keeps each step's highest sample.
	GPUBusy *float64
	// GPUMemoryPeak is Slurm's own gres/gpumem, in bytes: that of the largest step, over all its GPUs.
	GPUMemoryPeak *float64
	// GPUMemoryHeld is the size of the job's GPUs, and UseSource names the tool that measured GPUBusy.
	// Slurm gives neither.
	GPUMemoryHeld *float64
	UseSource     string
}

// row is one line of a dump: a job, or one of its steps.
type row struct {
	Record
	step           bool
	tasks          int
	total, average TRES // the step's use: its total, and the mean over its tasks
	largest        TRES // and that of its largest task
	cpus, nodes    int
	uid            string
	oldGRES        TRES
}

// column is what the reader knows of one of sacct's fields.
type column struct {
	set func(r *row, value string) error // nil if the value is not needed
	// text columns are the user's own, and may hold the delimiter or a line break.
	text bool
	// list columns hold commas, which matters when that is the delimiter.
	list bool
}

func word(field func(*row) *string) column {
	return column{set: func(r *row, value string) error {
		*field(r) = value
		return nil
	}}
}

func parsed[T any](field func(*row) *T, parse func(string) (T, error)) column {
	return column{set: func(r *row, value string) (err error) {
		if !isBlank(value) {
			*field(r), err = parse(value)
		}
		return err
	}}
}

func tresList(field func(*row) *TRES) column {
	return column{set: parsed(field, ParseTRES).set, list: true}
}

// allocationColumn remembers the lists that it has read, since most jobs repeat a few requests.
func allocationColumn() column {
	const maxRemembered = 4096
	remembered := map[string]TRES{}
	return column{list: true, set: func(r *row, list string) (err error) {
		var found bool
		r.Alloc, found = remembered[list]
		if found || isBlank(list) {
			r.keepIfMixed(list)
			return nil
		}
		list = strings.Clone(list)
		if r.Alloc, err = ParseTRES(list); err == nil && len(remembered) < maxRemembered {
			remembered[list] = r.Alloc
		}
		r.keepIfMixed(list)
		return err
	}}
}

var (
	textColumn    = column{text: true}
	cpusColumn    = parsed(func(r *row) *int { return &r.cpus }, parseCount)
	nodesColumn   = parsed(func(r *row) *int { return &r.nodes }, parseCount)
	elapsedColumn = parsed(func(r *row) **float64 { return &r.ElapsedSeconds }, func(text string) (*float64, error) {
		seconds, err := parseElapsed(text)
		return &seconds, err
	})
	commentColumn = column{set: word(func(r *row) *string { return &r.Comment }).set, text: true}

	bothCommentsColumn = column{text: true, set: func(r *row, value string) error {
		r.Comment, r.AdminComment = value, value
		return nil
	}}
)

// columns are by lower-case name, apart from AllocTRES, which each dump has its own of. Any other is read past.
var columns = map[string]column{
	"jobid":     {set: (*row).setID},
	"jobidraw":  {set: (*row).setRawID},
	"jobname":   {set: word(func(r *row) *string { return &r.Name }).set, text: true},
	"cluster":   word(func(r *row) *string { return &r.Cluster }),
	"user":      word(func(r *row) *string { return &r.User }),
	"uid":       word(func(r *row) *string { return &r.uid }),
	"account":   word(func(r *row) *string { return &r.Account }),
	"partition": word(func(r *row) *string { return &r.Partition }),
	"qos":       word(func(r *row) *string { return &r.QOS }),
	"nodelist":  {set: parsed(func(r *row) *string { return &r.NodeList }, parseNodeList).set, list: true},
	"state":     parsed(func(r *row) *string { return &r.State }, parseState),
	"submit":    parsed(func(r *row) *time.Time { return &r.Submit }, ParseTime),
	"start":     parsed(func(r *row) *time.Time { return &r.Start }, ParseTime),
	"end":       parsed(func(r *row) *time.Time { return &r.End }, ParseTime),
	"ntasks":    parsed(func(r *row) *int { return &r.tasks }, parseCount),

	"elapsed": elapsedColumn, "elapsedraw": elapsedColumn,
	"alloccpus": cpusColumn, "ncpus": cpusColumn,
	"allocnodes": nodesColumn, "nnodes": nodesColumn,

	"allocgres":      tresList(func(r *row) *TRES { return &r.oldGRES }),
	"tresusageintot": tresList(func(r *row) *TRES { return &r.total }),
	"tresusageinave": tresList(func(r *row) *TRES { return &r.average }),
	"tresusageinmax": tresList(func(r *row) *TRES { return &r.largest }),
	"reqtres":        {list: true},

	"admincomment": {set: word(func(r *row) *string { return &r.AdminComment }).set, text: true},

	"comment": textColumn, "systemcomment": textColumn, "extra": textColumn,
	"submitline": textColumn, "workdir": textColumn, "constraints": textColumn, "container": textColumn,
	"stdin": textColumn, "stdout": textColumn, "stderr": textColumn,
}

func (r *row) setID(value string) error {
	ref, err := ParseJobRef(value)
	r.DisplayID, r.step = ref.Display, ref.Step != ""
	if r.JobID == 0 && ref.Plain() {
		r.JobID = ref.Number
	}
	return err
}

// setRawID leaves it to JobID to say what is a step, since a spreadsheet writes 41 as 41.0 or 4.1E+01.
func (r *row) setRawID(value string) error {
	if isBlank(value) {
		return nil
	}
	ref, err := ParseJobRef(value)
	r.JobID = ref.Number
	if strings.Contains(ref.Step, "+") {
		if number, err := strconv.ParseFloat(value, 64); err == nil && number < math.MaxUint32 {
			r.JobID = uint32(number)
		}
	}
	return err
}

func (r *Record) keepIfMixed(list string) {
	if r.Alloc.GPUs > 0 && strings.Contains(r.Alloc.GPUType, "+") {
		r.MixedAlloc = strings.Clone(list)
	}
}

// GPUsByType counts the job's whole GPUs of each type. It is nil unless there are several types.
func (r *Record) GPUsByType() map[string]int {
	if r.MixedAlloc == "" {
		return nil
	}
	counts := map[string]int{}
	for item := range strings.SplitSeq(r.MixedAlloc, ",") {
		if one, _ := ParseTRES(item); one.GPUs > 0 && one.GPUType != "" { // The whole list has been read without error.
			counts[one.GPUType] += one.GPUs
		}
	}
	if len(counts) < 2 { // The + is a part of a MIG profile's name.
		return nil
	}
	return counts
}

// complete fills each field that the dump left out from those that imply it.
func (r *row) complete() {
	r.User = cmp.Or(r.User, r.uid)
	r.Alloc.CPUs, r.Alloc.Nodes = cmp.Or(r.Alloc.CPUs, r.cpus), cmp.Or(r.Alloc.Nodes, r.nodes)
	if old := r.oldGRES; !r.Alloc.HasGPU() { // before 20.11, when GPUs were often no TRES
		r.Alloc.GPUs, r.Alloc.Shards, r.Alloc.MPS, r.Alloc.GPUType = old.GPUs, old.Shards, old.MPS, old.GPUType
	}
	known := !r.Start.IsZero() && !r.End.IsZero()
	switch {
	case r.ElapsedSeconds == nil && known && !r.End.Before(r.Start):
		r.ElapsedSeconds = new(r.End.Sub(r.Start).Seconds())
	case r.ElapsedSeconds != nil && r.Start.IsZero() && !r.End.IsZero() && *r.ElapsedSeconds > 0:
		r.Start = r.End.Add(-time.Duration(*r.ElapsedSeconds * float64(time.Second)))
	}
}

// addUsage takes in what Slurm measured for one of the job's steps, or for its own row.
func (r *Record) addUsage(step *row) {
	if r.State == "RUNNING" || r.State == "SUSPENDED" { // Its steps have figures only once they end.
		return
	}
	usage, tasks := step.total, 1
	if usage.GPUUtil == nil && usage.GPUMemory == nil {
		usage, tasks = step.average, max(step.tasks, 1)
	}
	if usage.GPUUtil == nil && usage.GPUMemory == nil && step.tasks == 1 {
		usage = step.largest
	}
	// Slurm measures memory by process, so the figure is a share's own too. It writes 0 where it cannot measure.
	if usage.GPUMemory != nil {
		if peak := *usage.GPUMemory * float64(tasks); peak > 0 && (r.GPUMemoryPeak == nil || peak > *r.GPUMemoryPeak) {
			r.GPUMemoryPeak = &peak
		}
	}
	if usage.GPUUtil == nil || r.Alloc.GPUs == 0 {
		return
	}
	// Slurm also writes 0 where it cannot measure: on MIG, and without NVML.
	if *usage.GPUUtil == 0 && (usage.GPUMemory == nil || *usage.GPUMemory == 0 || r.Alloc.MIGProfile() != "") {
		return
	}
	busy := *usage.GPUUtil * float64(tasks) / 100 / float64(r.Alloc.GPUs)
	if step.ElapsedSeconds != nil && r.ElapsedSeconds != nil && *r.ElapsedSeconds > 0 {
		busy *= min(*step.ElapsedSeconds / *r.ElapsedSeconds, 1)
	}
	if r.GPUBusy != nil {
		busy += *r.GPUBusy
	}
	r.GPUBusy = new(min(busy, 1))
}

// columnKey makes "Job ID", "job_id" and "JobID%20" the same.
func columnKey(name string) string {
	name, _, _ = strings.Cut(name, "%")
	return strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' {
			return r
		}
		return -1
	}, strings.ToLower(name))
}
