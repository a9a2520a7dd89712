package replay

import "cotenant/agent/pack/speed"

// policy is a way of running the cluster.
type policy struct {
	name string

	whole bool // every job takes whole GPUs
	// Without sizing, users ask for exactly the shards that their memory needs.
	sizing, modes, steering bool
	spread                  bool // CR_LLN and LL_SHARED_GRES
	mps                     bool // the site runs an MPS daemon with no caps; stock shards otherwise take turns
	cold                    bool // it starts with no history
	timeless                bool // it ignores the run times in its history
	anyGPU                  bool // the oracle is not held to the GPU that Slurm would pick
	oracle                  bool
	migGPUs                 int // how many are kept in MIG mode
	switchCost              float64
}

// The names of the policies that targets speak of.
const (
	Whole     = "whole GPUs"
	FirstFit  = "stock shards, first fit"
	Spread    = "stock shards, spread"
	Switching = "spread, with the cost of switching"
	SpreadMPS = "spread, with an MPS daemon"
	Cotenant  = "cotenant"
	OneInMIG  = "cotenant, with one GPU in MIG mode"
	Oracle    = "steering that knows speeds and run times"
)

// ladder goes from whole GPUs to the whole co-scheduler, a part at a time.
var ladder = []policy{
	{name: Whole, whole: true},
	{name: FirstFit},
	{name: Spread, spread: true},
	{name: "spread + sizing", spread: true, sizing: true},
	{name: "spread + sizing + mode choice", spread: true, sizing: true, modes: true},
	{name: Cotenant, spread: true, sizing: true, modes: true, steering: true},
}

// yardsticks show how far the comparison rests on its assumptions.
var yardsticks = []policy{
	{name: "cotenant, ignoring past run times", spread: true, sizing: true, modes: true, steering: true, timeless: true},
	{name: "cotenant, with no history", spread: true, sizing: true, modes: true, steering: true, cold: true},
	{name: OneInMIG, spread: true, sizing: true, modes: true, steering: true, migGPUs: 1},
	{name: Switching, spread: true, switchCost: speed.SwitchCost},
	{name: SpreadMPS, spread: true, mps: true},
	{name: Oracle, spread: true, mps: true, oracle: true},
	{name: "the same, and it picks the GPU too", mps: true, oracle: true, anyGPU: true},
}
