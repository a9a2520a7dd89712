// Package overview answers a login node's questions about the whole cluster: where there is room, why
// a job waits, and what runs where. It asks only Slurm, in a fixed number of calls, and so shows no
// more than PrivateData allows.
package overview

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"cotenant/agent/config"
	"cotenant/agent/slurm"
)

// Overview is the cluster at one moment, as one user may see it.
type Overview struct {
	Now          time.Time
	Site         config.Config
	Settings     map[string]string // slurmctld's
	Nodes        []slurm.Node
	Jobs         []slurm.Listed
	Partitions   []slurm.Partition
	Reservations []slurm.Reservation
	// SeesAllJobs is false where PrivateData may have left some out.
	SeesAllJobs bool

	hidesReservations bool
}

// Scope is how much Fetch reads.
type Scope int

// The scopes.
const (
	Running        Scope = iota // nodes and jobs
	OpenPartitions              // also reservations, and the partitions that the caller may use
	AllPartitions               // also the hidden ones
)

// Fetch makes its calls side by side: three for Running, and otherwise five.
func Fetch(ctx context.Context, site config.Config, scope Scope) (*Overview, error) {
	client, o := slurm.Client{BinDir: site.SlurmBinDir}, &Overview{Site: site}
	var calls sync.WaitGroup
	var errs [5]error
	calls.Go(func() { o.Settings, errs[0] = client.Settings(ctx) })
	calls.Go(func() { o.Nodes, errs[1] = client.Nodes(ctx) })
	calls.Go(func() { o.Jobs, errs[2] = client.List(ctx) })
	if scope != Running {
		calls.Go(func() { o.Partitions, errs[3] = client.Partitions(ctx, scope == AllPartitions) })
		calls.Go(func() { o.Reservations, errs[4] = client.Reservations(ctx) })
	}
	calls.Wait()
	isRoot := os.Geteuid() == 0
	if !isRoot && o.setting("PrivateData", "nodes") {
		return nil, errors.New("this site's PrivateData=nodes hides its nodes from you, and with them their GPUs")
	}
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, fmt.Errorf("cannot ask Slurm: %w", err)
	}
	o.Now, o.SeesAllJobs = time.Now(), isRoot || !o.setting("PrivateData", "jobs")
	o.hidesReservations = !isRoot && o.setting("PrivateData", "reservations")
	return o, nil
}

// setting tells whether one of slurmctld's settings has a word in it.
func (o *Overview) setting(name, word string) bool {
	return strings.Contains(strings.ToLower(o.Settings[name]), word)
}

// hostsOf expands a list that Slurm has written, which is always well formed.
func hostsOf(list string) []string {
	if list != "" && !strings.ContainsAny(list, "[,") {
		return []string{list}
	}
	hosts, _ := slurm.ExpandHosts(list)
	return hosts
}

// Narrow keeps only the named nodes, and only those in the partitions. An empty list keeps all.
func (o *Overview) Narrow(names, partitions []string) error {
	wanted, known := map[string]bool{}, map[string]bool{}
	for _, node := range o.Nodes {
		known[node.Name] = true
	}
	for _, name := range names {
		if wanted[name] = true; !known[name] {
			return fmt.Errorf("there is no node %.40q: `sinfo -N` lists them", name)
		}
	}
	for _, name := range partitions {
		if !slices.ContainsFunc(o.Nodes, func(node slurm.Node) bool { return slices.Contains(node.Partitions, name) }) {
			return fmt.Errorf("there is no partition %.40q with nodes: `sinfo -s` lists them", name)
		}
	}
	o.Nodes = slices.DeleteFunc(o.Nodes, func(node slurm.Node) bool {
		inPartition := slices.ContainsFunc(node.Partitions, func(name string) bool { return slices.Contains(partitions, name) })
		return len(names) > 0 && !wanted[node.Name] || len(partitions) > 0 && !inPartition
	})
	return nil
}
