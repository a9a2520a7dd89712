package speed

// SwitchCost is how much longer work takes while contexts take turns. Nebuly measured it with 3, 5
// and 7 clients on an A100 (nos, demos/gpu-sharing-comparison).
const SwitchCost = 0.11

// turnSeconds is how long the driver is assumed to leave the GPU to a context that has work.
const turnSeconds = 0.002

// turnUsed is the part of its turn that a job uses before it runs dry.
func (l Load) turnUsed() float64 {
	if l.Burst == 0 {
		return 1
	}
	return fraction(l.Burst/turnSeconds, 0.01)
}

// Timeslice gives each tenant's speed when they take turns. A burst stretches by the turns of the
// neighbours that want the GPU at the same time, and gaps stay. So short bursts go badly with long
// ones: each waits for a whole turn, until the neighbours are held back to make up its share.
func Timeslice(tenants []Tenant) []float64 {
	const rounds = 8 // the chances rise to their limit geometrically
	n := len(tenants)
	scratch := make([]float64, 3*n)
	speeds, wanting, turns := scratch[:n:n], scratch[n:2*n], scratch[2*n:]
	for i := range tenants {
		turns[i] = tenants[i].turnUsed()
	}
	for range rounds {
		var rivals, round float64
		for i, turn := range turns {
			rivals, round = rivals+wanting[i], round+wanting[i]*turn
		}
		for i := range tenants {
			t, contended := &tenants[i], fraction(rivals-wanting[i], minBusy*minBusy)
			ahead := max(round/turns[i]-wanting[i], 0) / contended
			slowed := 1 / (1 - t.Busy + t.Busy*(1+ahead)*(1+SwitchCost*min(ahead, 1)))
			free := 1 - contended*(1-slowed)
			speeds[i] = min(free, t.Cap/t.Busy)
			wanting[i] = speeds[i] * (1/free - 1 + t.Busy)
		}
	}
	for range n - 1 {
		guarantee(tenants, speeds)
	}
	return speeds
}

// timeLent is the part of the time that a job leaves to neighbours that are held back for it. They are
// let go only in gaps that outlast a turn.
func (l Load) timeLent() float64 {
	if l.Burst == 0 {
		return 1 - l.Busy
	}
	gap := l.Burst/l.Busy - l.Burst
	return (1 - l.Busy) * gap / (gap + turnSeconds)
}

// guarantee holds the others back during the bursts of the job that is furthest behind, until its
// speed per share equals the GPU time per share of the job that is furthest ahead.
func guarantee(tenants []Tenant, speeds []float64) {
	behind := 0
	for i := range tenants {
		if speeds[i]/tenants[i].Share < speeds[behind]/tenants[behind].Share {
			behind = i
		}
	}
	t := &tenants[behind]
	var due, othersBusy float64
	for i := range tenants {
		if i != behind {
			due = max(due, speeds[i]*tenants[i].Busy*t.Share/tenants[i].Share)
			othersBusy += speeds[i] * tenants[i].Busy
		}
	}
	if due <= speeds[behind] {
		return
	}
	gain := min(1, t.Cap/t.Busy) - speeds[behind]
	loss := max(1-t.timeLent()/othersBusy, 0)
	if gain <= 0 {
		return
	}
	held := min((due-speeds[behind])/(gain+due*loss), 1)
	for i := range speeds {
		if i == behind {
			speeds[i] += held * gain
		} else {
			speeds[i] *= 1 - held*loss
		}
	}
}
