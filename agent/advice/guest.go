package advice

import (
	"math"

	"cotenant/agent/share"
)

// forGuest sizes only memory, since a guest holds no compute and its cores are the site's choice.
func (p *plan) forGuest() Advice {
	need, limit := p.memoryNeed(), p.memoryLimit()
	switch {
	case need == nil:
		return Advice{Reasons: []string{"Too little of this guest's GPU memory was measured."}}
	case p.outOfMemory:
		p.because("It ran out of GPU memory at its limit of %s.", share.FormatSize(uint64(limit)))
	default:
		p.because("GPU memory peaked at %s. The less a guest asks for, the more GPUs have room for it.", share.FormatSize(uint64(*p.memory)))
	}
	inGiB := func(bytes float64) float64 { return max(math.Ceil(bytes/float64(share.GiB)), 1) }
	p.ask("--gpu-guest=%.0fG", inGiB(*need))
	p.Line, p.Changed = "#SBATCH "+p.options[0], inGiB(*need) != inGiB(limit)
	return p.Advice
}
