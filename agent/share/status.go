package share

import "time"

// Status is one node's live state.
type Status struct {
	Node   string      `json:"node"`
	Time   time.Time   `json:"time"`
	Driver string      `json:"driver"`
	GPUs   []GPUStatus `json:"gpus"`
}

// GPUStatus is one GPU and its tenants.
type GPUStatus struct {
	Node   string `json:"node"`
	UUID   string `json:"uuid"`
	Name   string `json:"name"`
	Type   string `json:"type"`   // Slurm's Type=
	Device string `json:"device"` // its device file
	Mode   string `json:"mode"`   // a Mode; "idle"; or "shared" where its jobs' mode is not known here
	Shards int    `json:"shards"`
	// Held is the part of it that jobs hold, also those that the reader may not see.
	Held *float64 `json:"held"`
	// AgeSeconds is how old the oldest of its figures is. The reader works it out.
	AgeSeconds *float64 `json:"age_seconds"`

	MemoryBytes uint64   `json:"memory_bytes"`
	MemoryUsed  *float64 `json:"memory_used_bytes"`
	Busy        *float64 `json:"busy"`
	Watts       *float64 `json:"watts"`
	// Energy is the device's since the agent started, and IdleEnergy the part of it charged to no job.
	EnergyJoules     *float64 `json:"energy_joules"`
	IdleEnergyJoules *float64 `json:"estimated_idle_energy_joules"`
	// Shortfalls counts the jobs whose guarantee was not in force since the agent started, and ShortfallSeconds for how long.
	Shortfalls       int64   `json:"shortfalls"`
	ShortfallSeconds float64 `json:"shortfall_seconds"`
	// Harm is nil where it is not known, as it is away from the node.
	Harm *Harm `json:"harm"`
	// Guests is nil for a GPU that Slurm does not offer to guests. Its present guest is among Jobs.
	Guests *GuestCounts `json:"guests"`

	Jobs         []JobStatus   `json:"jobs"`
	MIGInstances []MIGInstance `json:"mig_instances"`
	MIGFits      []string      `json:"mig_fits"` // the profiles for which there is room now
}

// JobStatus is one running job on one GPU.
type JobStatus struct {
	JobID     uint32    `json:"job_id"`
	DisplayID string    `json:"display_id"`
	UID       int       `json:"uid"`
	User      string    `json:"user"`
	Account   string    `json:"account"`
	Partition string    `json:"partition"`
	Name      string    `json:"name"`
	Start     time.Time `json:"start"`
	Allocation
	Now         *Sample  `json:"now"`
	IdleSeconds float64  `json:"idle_seconds"`
	Kernels     *Kernels `json:"-"` // for the metrics of the agent itself
	// Visit is nil unless it is a guest, and Hosting unless it has had one.
	Visit   *Visit   `json:"guest"`
	Hosting *Hosting `json:"hosted_guests"`
	// AgeSeconds is how old Now and IdleSeconds are. The reader works it out.
	AgeSeconds *float64 `json:"age_seconds"`
	// Paused is "suspended" or "waits for MIG" for a job that holds its share and cannot run. It comes from Slurm.
	Paused string `json:"paused,omitempty"`
}

// MIGInstance is one GPU instance.
type MIGInstance struct {
	Profile string  `json:"profile"`
	UUID    string  `json:"uuid"`
	Start   int     `json:"start"` // its first memory slice
	Slices  int     `json:"slices"`
	State   string  `json:"state"` // "in use", "idle", "stuck" or "foreign"
	JobID   *uint32 `json:"job_id"`
}
