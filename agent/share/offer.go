package share

import "math"

// serverReserve is set aside from each share for an MPS server, in case each job needs its own.
const serverReserve = 64 * MiB

// Memory is how one GPU's memory is divided.
type Memory struct {
	Free           uint64 `json:"free_bytes"`    // what is free with no process on the GPU
	ContextReserve uint64 `json:"reserve_bytes"` // kept back for the CUDA context of a job's first process
}

// Limit is what a job with count of perGPU shares can allocate. With their contexts and servers,
// all of a GPU's jobs can reach their limits at once. It is 0 if the share cannot hold a context.
func (m Memory) Limit(count, perGPU int) uint64 {
	part := m.Free / MiB * uint64(count) / uint64(perGPU) * MiB
	return (part - min(part, m.Overhead())) / MiB * MiB
}

// Overhead is the part of a share that its job cannot allocate.
func (m Memory) Overhead() uint64 { return m.ContextReserve + serverReserve }

// CountFor is the fewest of perGPU shares whose Limit holds bytes. It may exceed perGPU.
func (m Memory) CountFor(bytes uint64, perGPU int) int {
	needed := math.Ceil(float64(bytes+m.Overhead()) / float64(MiB))
	return int(math.Ceil(needed * float64(perGPU) / float64(m.Free/MiB)))
}

// ProportionalCores is a job's part of a node's cores: cores x share / GPUs, and at least one.
func ProportionalCores(nodeCores, nodeGPUs int, share float64) int {
	const tolerance = 1e-9
	return max(1, int(float64(nodeCores)*share/float64(nodeGPUs)+tolerance))
}

// Offer is what a node's agent publishes through Slurm, for the submit filter, other nodes and login nodes.
// Anyone can read it, so it says nothing of any job's owner or use.
type Offer struct {
	Version int        `json:"v"`
	Driver  string     `json:"driver,omitempty"`
	GPUs    []GPUOffer `json:"gpus"` // in Slurm's order

	Idle []IdleSpell `json:"idle,omitempty"` // only under a policy for idle jobs
	// GuestRoom is set aside for each GPU that takes guests.
	GuestRoom HostRoom `json:"guest_room,omitzero"`
	// AgentDown is set by the plugin, when it has refused a share for want of the agent.
	AgentDown bool `json:"agent_down,omitempty"`
}

// GPUOffer describes one GPU.
type GPUOffer struct {
	Type   string `json:"type,omitempty"`
	Mode   Mode   `json:"mode"` // the configured one, or "observed"
	Shards int    `json:"shards"`
	MPS    int    `json:"mps,omitempty"`
	Watts  int    `json:"watts,omitempty"` // its limit
	Cores  string `json:"cores,omitempty"` // its Cores= in gres.conf
	Memory

	UUID   string `json:"uuid,omitempty"`
	Name   string `json:"name,omitempty"`
	Device string `json:"device,omitempty"`
	Bytes  uint64 `json:"bytes,omitempty"` // all of its memory
	// Taken is how many of its shards, or of its mps, jobs hold. It is nil where Slurm itself shows that for each GPU.
	Taken *int `json:"taken,omitempty"`

	// For a GPU in MIG mode: its sizes, smallest first, and the shard counts for which there is room now.
	MIGSizes []MIGSize `json:"mig_sizes,omitempty"`
	MIGFits  []int     `json:"mig_fits,omitempty"`
	// MIGRoom names the profiles for which there is room, and MIGInstances is the layout, with no job ids.
	MIGRoom      []string      `json:"mig_room,omitempty"`
	MIGInstances []MIGInstance `json:"mig_instances,omitempty"`

	Guest *GuestOffer `json:"guest,omitempty"` // is nil for a GPU that Slurm does not offer to guests

	// Jobs is published only while a co-scheduler steers jobs here, and may list some that have ended.
	Jobs []Placed `json:"jobs,omitempty"`
}

// Placed is what only its node knows of where a running job is.
type Placed struct {
	JobID uint32  `json:"id"`
	Share float64 `json:"share"`
	Mode  Mode    `json:"mode"`
	Limit float64 `json:"limit"`          // the ceiling on compute, 0 to 1
	CPUs  string  `json:"cpus,omitempty"` // in Slurm's numbers, where the GPU has Cores=
}

// MIGSize is one size of MIG instance.
type MIGSize struct {
	Shards int    `json:"shards"`
	Bytes  uint64 `json:"bytes"` // what a job can allocate in it
}
