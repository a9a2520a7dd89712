package monitor

import "cotenant/agent/share"

// EnergyMeter divides one GPU's energy among its jobs. The GPU has a single counter, so each
// part is an estimate; the parts and the idle remainder always sum to the counter's growth.
type EnergyMeter struct {
	Total, Idle *float64 // joules since the meter began

	counter   *float64
	idleWatts float64 // the least drawn while no job computed; 0 until that has been seen
}

// Divide takes the GPU's counter, or its power where it has none, and each job's use of the GPU in
// the interval. It returns each job's mean watts, or nil if the interval's energy is unknown.
func (m *EnergyMeter) Divide(counter, watts *float64, seconds float64, used []float64) []float64 {
	previous := m.counter
	m.counter = counter
	if counter != nil && previous != nil && *counter >= *previous && seconds > 0 {
		watts = new((*counter - *previous) / seconds)
	}
	if watts == nil {
		return nil
	}
	allUsed := 0.0
	for _, part := range used {
		allUsed += part
	}
	parts := make([]float64, len(used))
	idle := *watts
	if allUsed > 0 {
		idle = min(m.idleWatts, *watts)
		for i, part := range used {
			parts[i] = (*watts - idle) * part / allUsed
		}
	} else if *watts > 0 && (m.idleWatts == 0 || *watts < m.idleWatts) {
		m.idleWatts = *watts
	}
	m.Total, m.Idle = share.Plus(m.Total, *watts*seconds), share.Plus(m.Idle, idle*seconds)
	return parts
}
