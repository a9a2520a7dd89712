package advice

import "cotenant/agent/share"

// MemoryMargin is what a job is given over its peak of GPU memory.
const MemoryMargin = 1.1

// Need is what the next run of the same work must be given, margins included. The report's advice and
// the sizes that are chosen from history both come from it. Nil is unknown.
type Need struct {
	Memory  *float64 // the bytes that it must be able to allocate
	Compute *float64 // the part of the GPU that it must be sure of
}

// NeedOf judges one run that holds a GPU or a share.
func NeedOf(run share.Run) Need {
	e := observe(run)
	return Need{Memory: e.memoryNeed(), Compute: e.computeNeed()}
}

func (e evidence) memoryLimit() float64 {
	if e.held.MemoryLimit != nil {
		return float64(*e.held.MemoryLimit)
	}
	return e.held.Share * float64(e.held.GPUMemory)
}

// memoryNeed errs high after a shortage, since a refused allocation is seldom the last that a job would make.
func (e evidence) memoryNeed() *float64 {
	switch limit := e.memoryLimit(); {
	case e.outOfMemory && e.refused > 0:
		return new(max(e.refused*demandMargin, 1.5*limit))
	case e.outOfMemory:
		return new(2 * limit)
	case e.memory == nil:
		return nil
	case e.held.MemoryLimit != nil && *e.memory <= limit: // Frameworks fill what they are given, so more would never end.
		return new(min(*e.memory*MemoryMargin, limit))
	default:
		return new(*e.memory * MemoryMargin)
	}
}

func (e evidence) isAtOwnLimit() bool {
	return e.request.Limit > 0 && *e.used >= saturated*e.request.Limit
}

func (e evidence) isAtSiteLimit() bool {
	limit := e.held.ComputeLimit
	return e.held.Mode == share.Timeslice && limit > 0 && limit < 1 && *e.used >= saturated*limit
}

func (e evidence) hasWaited() bool { return e.waited >= 1-saturated }

func (e evidence) isAtFixedCap() bool { return e.held.Cap == share.Fixed && *e.busy >= saturated }

// demand is the part of the GPU that the job would use alone, with the cores that it needs.
func (e evidence) demand() float64 {
	return min(*e.used/max(1-e.waited, *e.used, 0.01)*fedSpeedup(e.starvedNeed), 1)
}

func (e evidence) computeNeed() *float64 {
	switch {
	case e.used == nil || e.busy == nil:
		return nil
	case e.isAtOwnLimit():
		return new(e.held.Share)
	case e.isAtFixedCap(): // A cap hides how much more it would use.
		return new(min(2*e.held.Share, 1))
	case e.isAtSiteLimit():
		return new(max(e.held.Share, e.held.ComputeLimit))
	case e.demand() <= e.held.Share && !e.hasWaited(): // The margin alone is no reason for more.
		return new(min(e.demand()*demandMargin, e.held.Share))
	default:
		return new(min(e.demand()*demandMargin, 1))
	}
}
