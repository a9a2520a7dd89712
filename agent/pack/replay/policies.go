package replay

import "cotenant/agent/share"

// asking is what the owners of one-GPU jobs ask for.
type asking string

const (
	asksWhole   asking = "whole GPUs"
	asksAsGiven asking = "what they ask now"
	asksExactly asking = "their exact peak"
	asksAuto    asking = "--gpu-share=auto"
)

// policy is a way of running the cluster.
type policy struct {
	name string
	asks asking

	// These two are Slurm's and the driver's, so stock Slurm has them as well as cotenant.
	spread bool // CR_LLN and LL_SHARED_GRES
	mps    bool // stock shards have one daemon with no caps, and cotenant may choose MPS

	cotenant   bool    // memory is limited, and the co-scheduler learns
	steering   bool    // it also chooses nodes
	oneGPUAuto bool    // the policy one_gpu: auto
	firstRun   float64 // the policy first_run
	cold       bool    // it starts with no history
	migGPUs    int     // how many are kept in MIG mode

	lends     lending
	knowsPeak bool // a job that is sized from its history gets just what this run needs
	oracle    bool
	anyGPU    bool // the oracle is not held to the GPU that Slurm would pick
}

// The names of the policies that targets speak of. Those that do not name MPS have time slices.
const (
	Whole     = "whole GPUs"
	AsItRan   = "as it ran"
	FirstFit  = "stock shards, first fit"
	Spread    = "stock shards, spread"
	SpreadMPS = "spread, with an MPS daemon"

	Cotenant      = "cotenant"
	CotenantExact = "cotenant, with exact requests"
	CotenantMPS   = "cotenant, with MPS"
	OneGPUAuto    = "cotenant, one_gpu: auto"
	NoHistory     = "cotenant, with no history"
	FirstRun      = "no history, first_run: 25%"
	OneInMIG      = "cotenant, with one GPU in MIG mode"
	Oracle        = "steering that knows speeds and run times"

	// Switching named the one row in which switching had a cost.
	//
	// Deprecated: every row has that cost; use Spread.
	Switching = Spread
)

func stock(name string, asks asking) policy { return policy{name: name, asks: asks, spread: true} }

func ours(name string, asks asking) policy {
	return policy{name: name, asks: asks, spread: true, cotenant: true, steering: true}
}

func (p policy) with(change func(*policy)) policy {
	change(&p)
	return p
}

func spread(p *policy)     { p.spread = true }
func packed(p *policy)     { p.spread = false }
func mpsAllowed(p *policy) { p.mps = true }
func sizesAll(p *policy)   { p.oneGPUAuto = true }

var wholeGPUs = policy{name: Whole, asks: asksWhole}

func (p policy) modes() []share.Mode {
	if p.mps {
		return []share.Mode{share.MPS, share.Timeslice}
	}
	return []share.Mode{share.Timeslice}
}
