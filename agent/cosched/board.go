package cosched

import (
	"cmp"
	"math"
	"slices"
	"time"

	"cotenant/agent/internal/moderule"
	"cotenant/agent/pack/place"
	"cotenant/agent/pack/profile"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// snapshot is the cluster as slurmctld gave it.
type snapshot struct {
	now         time.Time
	rule        place.Rule
	countMemory bool // Slurm allocates host memory
	nodes       []slurm.Node
	jobs        []slurm.Queued
	usualSizes  []wholeSize
	avoided     map[string]time.Time // until when each node gets no steered job
}

// board is the cluster during one pass. Jobs are booked on it as they are steered. It does no I/O.
type board struct {
	policy
	snapshot
	catalog *Catalog
	cluster *place.Cluster
	free    []place.Node // shared with cluster
	index   map[string]int
	barred  []bool // by node: it may have room, but jobs are not steered there

	kept      []reserve
	idleNodes int
}

func identity(job slurm.Queued) profile.Identity {
	return profile.IdentityOf(share.Job{UID: job.UID, Name: job.Name, Command: job.Command, Work: job.Marks.Work.ID, DisplayID: job.DisplayID})
}

func newBoard(p policy, catalog *Catalog, s snapshot) *board {
	b := &board{policy: p, snapshot: s, catalog: catalog, index: map[string]int{}}
	running, demand := map[string][]*slurm.Queued{}, place.Demand{}
	for i := range s.jobs {
		job := &s.jobs[i]
		demand[shapeOf(*job)]++
		if !job.Pending() {
			nodes, _ := slurm.ExpandHosts(job.NodeList)
			for _, node := range nodes {
				running[node] = append(running[node], job)
			}
		}
	}
	for _, node := range s.nodes {
		if len(usableGPUs(node)) > 0 {
			b.addNode(node, running[node.Name])
		}
	}
	b.cluster = place.NewCluster(b.free, s.rule, p.model, demand)
	b.kept = b.reserves()
	for i := range b.free {
		b.count(&b.free[i], 1)
	}
	return b
}

func shapeOf(job slurm.Queued) place.Shape {
	return place.Shape{Shards: job.Shards, WholeGPUs: job.GPUs, MilliCPUs: 1000 * job.CPUs / job.NodeCount, Types: job.GPUType}
}

// addNode puts each running job on its GPU. The node says which that is, but some seconds late:
// for newer jobs, Slurm's rule is applied again.
func (b *board) addNode(node slurm.Node, running []*slurm.Queued) {
	free := place.Node{Name: node.Name, MilliCPUs: math.MaxInt32, Partitions: node.Partitions}
	for _, offer := range node.Offer.GPUs {
		gpu := place.GPU{Type: offer.Type, Shards: max(offer.Shards, 1), Free: offer.Shards, Site: b.siteOf(offer), Socket: socketOf(node, offer)}
		if len(offer.MIGSizes) > 0 {
			gpu.Mode = share.MIG
		}
		free.GPUs = append(free.GPUs, gpu)
	}
	var unplaced []place.Job
	slices.SortStableFunc(running, func(x, y *slurm.Queued) int { return cmp.Or(x.Start.Compare(y.Start), y.Priority-x.Priority) })
	for _, job := range running {
		if c := b.describe(*job); !placeAsOffered(&free, node.Offer.GPUs, job.JobID, c) {
			unplaced = append(unplaced, c)
		}
	}
	free.Sockets = freeSockets(node, running)
	for _, c := range unplaced {
		if gpu, ok := b.rule.Pick(&free, c.Shape); ok {
			free.Take(c, gpu)
		}
	}
	for i, offer := range node.Offer.GPUs {
		free.GPUs[i].MIGFits = offer.MIGFits
	}
	free.MilliCPUs, free.Memory = 1000*node.FreeCPUs, uint64(max(node.FreeMemoryMiB, 0))*share.MiB
	b.index[node.Name] = len(b.free)
	b.free, b.barred = append(b.free, free), append(b.barred, node.SetAside || b.avoided[node.Name].After(b.now))
}

// siteOf takes the mode from the node, since the admin may have set one for that GPU alone.
func (b *board) siteOf(offer share.GPUOffer) moderule.Site {
	site := moderule.Site{Configured: cmp.Or(offer.Mode, b.Mode), MPSIsSafe: b.MPS.IsSafe()}
	if offer.Mode == share.Observed { // with no limits, jobs take turns
		site.Configured = share.Timeslice
	}
	return site
}

func placeAsOffered(node *place.Node, offers []share.GPUOffer, id uint32, job place.Job) (found bool) {
	for gpu, offer := range offers {
		for _, placed := range offer.Jobs {
			if placed.JobID != id {
				continue
			}
			found = true
			job.Shards, job.WholeGPUs = min(int(math.Round(placed.Share*float64(offer.Shards))), node.GPUs[gpu].Free), 0
			job.Started, job.Mode, job.Cap = true, placed.Mode, placed.Limit
			node.Take(job, gpu)
		}
	}
	return found
}

func (b *board) describe(job slurm.Queued) place.Job {
	known := b.catalog.Lookup(identity(job))
	c := place.Job{Shape: shapeOf(job), Partitions: job.Partitions, Mode: share.Auto, Load: known.Load(b.model), Measured: known.Use != nil}
	c.Seconds = known.Remaining(0)
	if !job.Pending() {
		c.Seconds = known.Remaining(b.now.Sub(job.Start).Seconds())
	}
	if b.countMemory {
		c.Memory = job.Memory / uint64(job.NodeCount)
	}
	if b.CPU.Lend && job.Shards > 0 { // without loans, a neighbour's idle cores are no help
		c.CPUNeed = known.CPUs
	}
	if asked, err := share.ParseMode(job.Marks.Mode); err == nil {
		c.Mode = asked
	}
	if advice := job.Marks.Advice; advice != nil {
		c.Advice = &moderule.Advice{Mode: advice.Mode, Cap: advice.Cap, Bursty: job.Marks.Use != nil && job.Marks.Use.Bursty}
	}
	c.NoInterposer = !b.Interposer.Enabled || slices.Contains(b.Interposer.OffPartitions, job.Partitions)
	return c
}

// steerable tells whether the board knows all that decides where the job can run.
func steerable(job slurm.Queued) bool {
	return job.Pending() && job.Shards > 0 && job.GPUs == 0 && job.NodeCount == 1 && !job.Particular && slurm.IsExactJobID(job.DisplayID)
}

// heldForSteering tells whether the job waits only for us. A start time that anybody else has set is theirs.
func heldForSteering(job slurm.Queued, now time.Time) bool {
	until := job.Marks.HeldUntil
	return job.Pending() && job.Priority > 0 && until.After(now) && job.Eligible.Equal(until)
}

// allowedBy keeps a job off the nodes that its owner has excluded.
func (b *board) allowedBy(ownExclusions string) func(node int) bool {
	if ownExclusions == "" {
		return func(int) bool { return true }
	}
	excluded, err := slurm.ExpandHosts(ownExclusions)
	slices.Sort(excluded)
	return func(node int) bool {
		_, found := slices.BinarySearch(excluded, b.free[node].Name)
		return err == nil && !found
	}
}

// targets narrows the nodes that a job may use to those to which it may be steered.
func (b *board) targets(allowed func(node int) bool) func(node int) bool {
	return func(node int) bool { return !b.barred[node] && allowed(node) }
}

// openTo lists the nodes on which Slurm could start the job now. Full nodes are never excluded, so
// that a steered job can take any room that comes free.
func (b *board) openTo(job place.Job, allowed func(node int) bool) (names []string) {
	for i := range b.free {
		node := &b.free[i]
		if _, fits := b.rule.Pick(node, job.Shape); fits && job.Memory <= node.Memory && node.In(job.Partitions) && allowed(i) {
			names = append(names, node.Name)
		}
	}
	return names
}

// book takes a job's room, if the node has it.
func (b *board) book(job place.Job, name string) {
	index, known := b.index[name]
	if !known {
		return
	}
	if gpu, fits := b.rule.Pick(&b.free[index], job.Shape); fits && gpu != place.NoGPU && job.Memory <= b.free[index].Memory {
		b.count(&b.free[index], -1)
		b.cluster.Take(job, place.Choice{Node: index, GPU: gpu})
		b.count(&b.free[index], 1)
	}
}
