package timeslice

// Jobs with short gaps fill each other's gaps if switches are cheap. If they are dear, every gap costs
// two, and the jobs together get less done than either would alone. No figure for the GPU settles which
// it is, since that depends on the jobs too. So they run side by side, and if that does not pay they take
// turns for a while, as dense jobs do.
const (
	turnsPay  = 1.06 // what taking turns gets done, as a part of the time: the longer gaps are still filled
	mostWaste = 0.05 // seconds of progress lost against that, before they take turns
	mostGain  = 0.2  // a good phase makes up for so much of a bad one
	turnsLast = 5.0
)

type crowding struct {
	waste     float64
	turnsLeft float64
}

func (c *crowding) judge(dt float64, tenants []*tenant) {
	busy, progress := 0, 0.0
	for _, t := range tenants {
		if t.wanted > busyAbove {
			busy, progress = busy+1, progress+t.fairProgress(dt)
		}
	}
	if c.turnsLeft -= dt; c.turnsLeft > 0 || busy < 2 {
		c.waste = 0
	} else if c.waste = max(c.waste+turnsPay*dt-progress, -mostGain); c.waste > mostWaste {
		c.turnsLeft = turnsLast
	}
	for _, t := range tenants {
		t.crowded = c.turnsLeft > 0 && t.wanted > busyAbove
	}
}
