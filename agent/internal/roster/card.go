package roster

import (
	"strconv"
	"sync/atomic"

	"cotenant/agent/gpu"
	"cotenant/agent/mig"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// Card is one physical GPU that Slurm hands out.
type Card struct {
	*gpu.Device
	GRES     slurm.Device
	Position int // in Slurm's list of the node's GPUs
	// MayBeDoubleBooked says that this Slurm routinely gives the card out whole and as shares at once, so that
	// whole-GPU jobs must wait for the agent. With a Type= that is rare, and a hung agent should not hold them all up.
	MayBeDoubleBooked bool

	// Each of these has one writer, who replaces the whole value, so that readers never wait for the driver.
	Lost   atomic.Bool            // The card has fallen off the bus. The sampler writes it.
	Load   atomic.Pointer[Load]   // is nil before the first reading. The sampler writes it.
	Layout atomic.Pointer[Layout] // is nil unless the card is in MIG mode. The MIG enforcer writes it.
	// GuestOffer is nil unless the card takes guests. Their enforcer writes it.
	GuestOffer atomic.Pointer[share.GuestOffer]

	// These count from the agent's start. The guarantee's watcher writes them.
	Shortfalls atomic.Int64 // the jobs that got less than they were promised
	TimeShort  atomic.Int64 // and for how many nanoseconds in all

	Harm Tally // A job on several cards counts on its first.
}

// Shards is how many shards Slurm counts for the card.
func (c *Card) Shards() int { return c.GRES.Counts["shard"] }

// Memory says how the card's memory is divided if each job's context takes contextReserve bytes.
func (c *Card) Memory(contextReserve uint64) share.Memory {
	return share.Memory{Free: c.MemoryBytes - c.ReservedBytes, ContextReserve: contextReserve}
}

// Load is a card's use as of its latest reading. Nil is unknown.
type Load struct {
	MemoryUsed, Busy, Watts *float64
	Processes               map[int]uint64 // the memory that each holds
	Joules, IdleJoules      *float64       // since the agent started
}

// Layout is how a card in MIG mode is divided. It is empty while the card's instances cannot be read.
type Layout struct {
	Slices    int // of memory
	Sizes     []mig.Size
	Instances []mig.Instance
	Geometry  *mig.Geometry // is nil while no instance can be made
}

// SlicesFor converts a job's count to memory slices, which are the same where a card has as many
// shards as slices.
func (l *Layout) SlicesFor(count, perGPU int) int { return (count*l.Slices + perGPU - 1) / perGPU }

// ShardsFor is the fewest shards that get a job this many slices.
func (l *Layout) ShardsFor(slices, perGPU int) int { return (slices*perGPU + l.Slices - 1) / l.Slices }

// ShardCounts gives the most shards that each size serves, which is 0 for a size smaller than a shard.
func (l *Layout) ShardCounts(sizes []mig.Size, perGPU int) []int {
	counts := make([]int, len(sizes))
	for i, size := range sizes {
		counts[i] = size.Slices * perGPU / l.Slices
	}
	return counts
}

// UsableBytes is what a job can allocate in a MIG instance.
func UsableBytes(instanceBytes, contextReserve uint64) uint64 {
	return instanceBytes - min(instanceBytes, contextReserve)
}

// Owner is a job's name in the MIG journal and in the time-slice scheduler.
func Owner(jobID uint32) string { return strconv.FormatUint(uint64(jobID), 10) }

// JobOf returns the id of the job that owns an instance, or nil.
func JobOf(instance mig.Instance) *uint32 {
	id, err := strconv.ParseUint(instance.Owner, 10, 32)
	if err != nil {
		return nil
	}
	return new(uint32(id))
}

// DescribeInstance is an instance as reports show it.
func DescribeInstance(instance mig.Instance) share.MIGInstance {
	state := string(instance.State)
	if instance.State == mig.Active || instance.State == mig.Creating {
		state = "in use"
	}
	return share.MIGInstance{
		Profile: instance.Profile, UUID: instance.UUID, Start: instance.Start, Slices: instance.Slices,
		State: state, JobID: JobOf(instance),
	}
}
