package monitor

// Device is what a GPU, or one MIG instance, reported for an interval. Nil is unknown.
type Device struct {
	Busy        *float64
	Memory      map[int]uint64  // by pid
	ProcessBusy map[int]float64 // by pid; blind to MPS clients
	Source      string          // where Busy and ProcessBusy come from
}

// Claim is what is known of a job apart from the GPU's report.
type Claim struct {
	Host
	Alone bool // nobody else can use the device
	MPS   bool

	Metered          *float64 // its busy fraction, by the interposer
	MeteredProcesses int
}

// Use is a job's part of a device.
type Use struct {
	Busy      *float64
	Source    string
	Memory    *float64
	Processes map[int]uint64 // those of the job that hold GPU memory
	// Worked is set if a process ran kernels on a device that is the job's alone. The driver's busy
	// figure is of its last fraction of a second, and can miss what this has seen.
	Worked bool
}

// Attribute works out one job's use from the best source that can see it.
func Attribute(device Device, claim Claim) Use {
	use := Use{Processes: device.Memory, Worked: claim.Alone && sum(device.ProcessBusy) > 0}
	if !claim.Alone {
		use.Processes = pick(device.Memory, claim)
	}
	// A driver that lists none of the processes that the interposer counts is blind to them.
	if len(use.Processes) == 0 && claim.MeteredProcesses > 0 {
		use.Processes = nil
	}
	if use.Processes != nil {
		use.Memory = new(float64(sum(use.Processes)))
	}
	metersAll := claim.Metered != nil && claim.MeteredProcesses >= len(use.Processes)
	switch {
	case claim.Alone && device.Busy != nil:
		use.Busy, use.Source = device.Busy, device.Source
	case metersAll:
		use.Busy, use.Source = claim.Metered, "interposer"
	case use.Processes != nil && len(use.Processes) == 0:
		use.Busy = new(0.0) // with no context there are no kernels
	case !claim.MPS && claim.Known && device.ProcessBusy != nil:
		use.Busy, use.Source = new(min(sum(pick(device.ProcessBusy, claim)), 1)), device.Source
	}
	return use
}

// pick keeps the entries of the job's own processes. It is nil if either side is unknown.
func pick[T any](byPID map[int]T, claim Claim) map[int]T {
	if byPID == nil || !claim.Known {
		return nil
	}
	own := map[int]T{}
	for _, pid := range claim.PIDs {
		if value, ok := byPID[pid]; ok {
			own[pid] = value
		}
	}
	return own
}

func sum[T uint64 | float64](byPID map[int]T) T {
	var total T
	for _, value := range byPID {
		total += value
	}
	return total
}
