package guarantee

import (
	"cmp"
	"slices"

	"cotenant/agent/internal/watch"
	"cotenant/agent/share"
)

// quiet is the part of the time under which a neighbour's use is no suspect.
const quiet = 0.01

// measure estimates how fast a job went between two observations. A job that did not want the GPU is owed nothing.
func measure(before, o *watch.Observation, promised float64) (s step, worked bool) {
	if before.Meter == nil || o.Meter == nil {
		return s, false
	}
	s.seconds = o.Sample.Time.Sub(before.Sample.Time).Seconds()
	busy := min((o.Meter.Busy-before.Meter.Busy).Seconds()/s.seconds, 1)
	lost := lostBetween(before, o)
	if s.seconds <= 0 || busy+lost < quiet {
		return s, false
	}
	if o.Claim.MPS {
		s.speed, s.suspect = underMPS(o, busy, promised)
	} else {
		s.speed, s.suspect = underSlices(o, busy, lost, promised)
		s.overrun = overrun(before, o, busy, promised)
	}
	return s, true
}

// lostBetween is the part of the time between two observations of a job that its scheduler saw it lose.
func lostBetween(before, o *watch.Observation) float64 {
	return min(max(o.Meter.Lost-before.Meter.Lost, 0).Seconds()/o.Sample.Time.Sub(before.Sample.Time).Seconds(), 1)
}

// overrun is the part of the time that a job took and must give back: what it had past its limit, or
// past its promise while a neighbour went short. Long kernels do that, since they cannot be held.
func overrun(before, o *watch.Observation, busy, promised float64) float64 {
	for _, n := range neighbours(o) {
		at := slices.IndexFunc(before.Round, func(earlier *watch.Observation) bool { return earlier.Job == n.Job })
		if at >= 0 && n.Meter != nil && before.Round[at].Meter != nil && 1-lostBetween(before.Round[at], n) < promiseTo(n.Job) {
			return max(busy-promised, 0)
		}
	}
	return max(busy-o.Job.Allocation().ComputeLimit, 0)
}

// underSlices adds what the scheduler cannot see to the loss that it has counted. To the interposer, time
// behind an outsider is busy time, and NVML's figure for the job's processes tells the two apart.
func underSlices(o *watch.Observation, busy, lost, promised float64) (*float64, suspect) {
	taken, outsider := takenByOutsiders(o, min(busy+lost, 1))
	if outsider.cause == "" && len(neighbours(o)) == 0 {
		return new(max(1-lost, promised)), suspect{} // Only its own limit or debt can have held it.
	}
	if outsider.cause == "" {
		return new(1 - lost), greediest(o)
	}
	if ran := utilisation(o, o.Uses[0].Processes); ran != nil {
		hidden := max(busy-*ran, 0)
		if taken != nil {
			hidden = min(hidden, *taken)
		}
		return new(max(1-lost-hidden, 0)), outsider
	}
	if atWorst := 1 - lost - busy; atWorst >= promised {
		return &atWorst, outsider
	}
	return nil, outsider
}

// underMPS takes the clients' threads to be divided in proportion where they ask for more than the card has.
func underMPS(o *watch.Observation, busy, promised float64) (*float64, suspect) {
	taken, blamed := takenByOutsiders(o, busy)
	if taken == nil {
		return nil, blamed
	}
	limit := o.Job.Allocation().ComputeLimit
	asked, mostOver := limit, 0.0
	for _, n := range neighbours(o) {
		if !shareAServer(o, n) {
			continue
		}
		held, use := n.Job.Allocation(), *cmp.Or(n.Uses[0].Busy, new(1.0))
		threads := use * held.ComputeLimit * float64(n.UncappedClients()-len(outsideMPS(n)))
		asked += max(threads, 0)
		if over := threads - use*held.Share; over > max(mostOver, *taken, quiet) {
			mostOver, blamed = over, suspect{share.CauseOverCap, n.Job.JobID}
		}
	}
	if blamed.cause == "" {
		return &promised, blamed
	}
	return new(1 - busy + busy*limit/max(asked, 1)*(1-*taken)), blamed
}

func shareAServer(a, b *watch.Observation) bool {
	one, other := a.Job.MPS.Load(), b.Job.MPS.Load()
	return one != nil && other != nil && one.Server == other.Server
}

// outsideMPS gives the processes of a job under MPS that are no clients of its server.
func outsideMPS(o *watch.Observation) map[int]uint64 {
	outside := map[int]uint64{}
	for _, pid := range o.Job.MPS.Load().Outside {
		if bytes, live := o.Uses[0].Processes[pid]; live {
			outside[pid] = bytes
		}
	}
	return outside
}

// takenByOutsiders returns the part of the time that went to processes that the job's mode does not hold
// back, or nil if that is unknown, and the one that took the most. Unknown use counts as the most.
// wanted is the part of the time in which the job had work.
func takenByOutsiders(o *watch.Observation, wanted float64) (taken *float64, most suspect) {
	var sum, largest float64
	known := true
	add := func(who suspect, use *float64) {
		if use == nil {
			use, known = new(1.0), false
		}
		if sum += *use; *use > max(largest, quiet) {
			most, largest = who, *use
		}
	}
	others := neighbours(o)
	for _, n := range others {
		use := n.Uses[slices.Index(n.Job.Cards, o.Job.Card())]
		switch {
		case shareAServer(o, n):
			if outside := outsideMPS(n); len(outside) > 0 {
				add(suspect{share.CauseOtherMode, n.Job.JobID}, utilisation(o, outside))
			}
		case n.Claim.MPS && o.Claim.MPS:
			// Two busy servers get even turns, and neither's meter can tell its wait from its work.
			add(suspect{share.CauseOtherMode, n.Job.JobID}, half(use.Busy))
		case n.Claim.MPS:
			add(suspect{share.CauseOtherMode, n.Job.JobID}, use.Busy)
		case o.Claim.MPS:
			add(suspect{share.CauseOtherMode, n.Job.JobID}, cmp.Or(utilisation(o, use.Processes), use.Busy))
		case n.Job.Page() == nil || len(use.Processes) > n.Claim.MeteredProcesses:
			add(suspect{share.CauseNoInterposer, n.Job.JobID}, use.Busy)
		}
	}
	if use := utilisation(o, strangers(o, others)); use != nil {
		add(suspect{cause: share.CauseStranger}, use)
	}
	if !known {
		return nil, most
	}
	// Where the job had work and nobody ran, the GPU was switching. The bound allows for an NVML that reads low.
	if ran := utilisation(o, o.Device.Memory); ran != nil {
		sum += min(max(wanted-*ran, 0), sum)
	}
	return new(min(sum, 1)), most
}

func half(part *float64) *float64 {
	if part == nil {
		return nil
	}
	return new(*part / 2)
}

func neighbours(o *watch.Observation) (others []*watch.Observation) {
	for _, n := range o.Round {
		if n.Job != o.Job && slices.Contains(n.Job.Cards, o.Job.Card()) {
			others = append(others, n)
		}
	}
	return others
}

// strangers are the processes at work on the card that belong to none of its jobs. An MPS server is not
// one of them: NVML charges it with its clients' work.
func strangers(o *watch.Observation, others []*watch.Observation) (unowned map[int]uint64) {
	for pid, bytes := range o.Device.Memory {
		mayOwn := func(n *watch.Observation) bool { return !n.Claim.Known || slices.Contains(n.Claim.PIDs, pid) }
		if o.Device.ProcessBusy[pid] == 0 || mayOwn(o) || slices.ContainsFunc(others, mayOwn) || watch.IsMPSServer(pid) {
			continue
		}
		if unowned == nil {
			unowned = map[int]uint64{}
		}
		unowned[pid] = bytes
	}
	return unowned
}

// utilisation is the part of the time in which NVML saw these processes run, or nil if it does not say.
func utilisation(o *watch.Observation, processes map[int]uint64) *float64 {
	if len(processes) == 0 || len(o.Device.ProcessBusy) == 0 {
		return nil
	}
	var sum float64
	for pid := range processes {
		sum += o.Device.ProcessBusy[pid]
	}
	return new(min(sum, 1))
}

// greediest is the neighbour that is furthest over its share.
func greediest(o *watch.Observation) suspect {
	who, most := suspect{cause: share.CauseNotHeld}, 0.0
	for _, n := range neighbours(o) {
		if n.Claim.Metered == nil {
			continue
		}
		if over := *n.Claim.Metered - n.Job.Allocation().Share; over > most {
			who.job, most = n.Job.JobID, over
		}
	}
	return who
}

// duringOutage judges the time before this agent's start, in which nobody was held back and nothing was sampled.
func duringOutage(o *watch.Observation, promised float64) *share.Shortfall {
	away := o.Outage
	competed := func(n *watch.Observation) bool { return n.Outage.Busy > tolerance*away.Seconds }
	if away.Seconds < window || 1-away.Busy/away.Seconds >= promised-tolerance || !slices.ContainsFunc(neighbours(o), competed) {
		return nil
	}
	return &share.Shortfall{Seconds: away.Seconds, Promised: promised, Cause: share.CauseAgentDown}
}
