package slurm

import (
	"context"
	"strings"
	"time"
)

// Partition is what decides whether a job starts in a partition, and what it gets there unasked.
type Partition struct {
	Name            string
	IsDefault, IsUp bool
	WholeNodes      bool // OverSubscribe=EXCLUSIVE
	QOS             string
	DefaultTime     time.Duration // 0 for no limit
	PerGPU          PerGPU
	MaxCPUsPerNode  int // 0 for no limit
	Memory          MemoryRules

	IsHidden, RootOnly, NeedsReservation bool
	OneUser                              bool // ExclusiveUser=YES
	MinNodes                             int
	MaxTime                              time.Duration // 0 for no limit
	Groups                               []string      // AllowGroups; nil for all

	rules fields
}

// MemoryRules are the default and the most host memory of a job, in MiB. 0 is not set.
type MemoryRules struct{ PerCPU, PerNode, MostPerCPU, MostPerNode int }

// MemoryRulesOf reads the cluster's settings, or a partition's.
func MemoryRulesOf(settings map[string]string) MemoryRules {
	f := fields(settings)
	return MemoryRules{f.number("DefMemPerCPU"), f.number("DefMemPerNode"), f.number("MaxMemPerCPU"), f.number("MaxMemPerNode")}
}

// Admits tells whether a job of this account and QOS may run in the partition. An empty name is not known, and passes.
func (p Partition) Admits(account, qos string) bool {
	passes := func(name, kind string) bool {
		allowed, denied := p.rules["Allow"+kind], p.rules["Deny"+kind]
		return name == "" || (allowed == "" || allowed == "ALL" || HasFold(strings.Split(allowed, ","), name)) && !HasFold(strings.Split(denied, ","), name)
	}
	return passes(account, "Accounts") && passes(qos, "Qos")
}

// Partitions lists those that the caller may use, or with all the hidden ones too.
func (c Client) Partitions(ctx context.Context, all bool) ([]Partition, error) {
	args := []string{"--local", "--oneliner", "show", "partition"}
	if all {
		args = append([]string{"--all"}, args...)
	}
	text, err := c.run(ctx, "scontrol", args...)
	var partitions []Partition
	for _, f := range oneLiners(text, "PartitionName") {
		p := Partition{
			Name: f["PartitionName"], IsDefault: f["Default"] == "YES", IsUp: f["State"] == "UP",
			WholeNodes: f["OverSubscribe"] == "EXCLUSIVE" || f["Exclusive"] == "NODE", QOS: strings.TrimPrefix(f["QoS"], "N/A"),
			DefaultTime: parseLimit(f["DefaultTime"]), PerGPU: ParsePerGPU(f["JobDefaults"]),
			MaxCPUsPerNode: f.number("MaxCPUsPerNode"), Memory: MemoryRulesOf(f), rules: f,
			IsHidden: f["Hidden"] == "YES", RootOnly: f["RootOnly"] == "YES", NeedsReservation: f["ReqResv"] == "YES",
			OneUser: f["ExclusiveUser"] == "YES" || f["Exclusive"] == "USER", MinNodes: f.number("MinNodes"), MaxTime: parseLimit(f["MaxTime"]),
		}
		if groups := f["AllowGroups"]; groups != "" && groups != "ALL" {
			p.Groups = strings.Split(groups, ",")
		}
		if f["DefaultTime"] == "NONE" {
			p.DefaultTime = p.MaxTime
		}
		partitions = append(partitions, p)
	}
	return partitions, err
}

// Reservation keeps nodes from other jobs for a time.
type Reservation struct {
	Name       string
	Nodes      string
	Start, End time.Time
}

// Reservations lists those that the caller may see.
func (c Client) Reservations(ctx context.Context) ([]Reservation, error) {
	text, err := c.run(ctx, "scontrol", "--local", "--oneliner", "show", "reservation")
	var reservations []Reservation
	for _, f := range oneLiners(text, "ReservationName") {
		reservations = append(reservations, Reservation{Name: f["ReservationName"], Nodes: f["Nodes"], Start: f.time("StartTime"), End: f.time("EndTime")})
	}
	return reservations, err
}

// oneLiners reads the lines of `scontrol --oneliner` that start with a key.
func oneLiners(text, first string) (records []fields) {
	for line := range strings.Lines(text) {
		if strings.HasPrefix(line, first+"=") {
			records = append(records, wordsOf(line))
		}
	}
	return records
}

// wordsOf reads KEY=VALUE words. The first of a key counts, since free text comes last.
func wordsOf(text string) fields {
	f := make(fields, 48)
	for word := range strings.FieldsSeq(text) {
		key, value, _ := strings.Cut(word, "=")
		if _, seen := f[key]; !seen {
			f[key] = strings.TrimPrefix(value, "(null)")
		}
	}
	return f
}
