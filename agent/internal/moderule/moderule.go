// Package moderule chooses a share job's mode and its ceiling on compute. The node's agent acts on
// the choice, and the co-scheduler and the simulators predict it by the same code. It does no I/O.
package moderule

import (
	"cmp"
	"errors"
	"fmt"

	"cotenant/agent/share"
)

// Inputs is all that the choice depends on.
type Inputs struct {
	Job
	Site

	// Current is the mode that the GPU's jobs have set: see GPUMode. It is MIG on a GPU in MIG
	// mode, and empty on any other idle GPU.
	Current share.Mode
}

// Job is what a job brings to the choice.
type Job struct {
	Asked share.Mode // Auto or empty if the job leaves it to the site
	Limit float64    // its --gpu-limit, or 0
	GRES  string     // "shard" or "mps"
	Share float64

	// NoInterposer says that the job would not have the interposer under time slices.
	NoInterposer bool
	// Advice is nil for a job with no history.
	Advice *Advice
	// Earlier is the mode of the job's running steps, if the job is picked up again.
	Earlier share.Mode
}

// Advice is what the speed model makes of a job's earlier runs, supposing that MPS is allowed.
type Advice struct {
	Mode   share.Mode // MPS or time slices
	Cap    float64    // the ceiling on its threads, wherever it runs under MPS
	Reason string
	Bursty bool
}

// Site is what the admin has set for one GPU.
type Site struct {
	Configured share.Mode // Auto or empty if the site leaves it to the rule
	// MPSIsSafe says that the admin accepts shared faults, and that users need not take turns.
	MPSIsSafe bool
}

// Choice is how a job runs.
type Choice struct {
	Mode   share.Mode
	Reason string
	// Notice is for the job's owner, if the job does not get what was asked for.
	Notice string

	// Cap and ComputeLimit are zero under MIG, where the instance brings its own.
	Cap          share.Cap
	ComputeLimit float64
}

var errNotMIG = errors.New("--gpu-mode=mig was asked for, but Slurm gave the job a GPU that is not in MIG mode. " +
	"Name a MIG GPU's type, as in --gres=shard:TYPE:N (sinfo -o %G lists them), or drop --gpu-mode")

// Choose returns an error, written for the job's owner, if the job cannot run on this GPU.
func Choose(in Inputs) (Choice, error) {
	choice, advised, err := chooseMode(in)
	if err != nil {
		return Choice{}, err
	}
	choice.Cap, choice.ComputeLimit = limitUnder(choice.Mode, in)
	if choice.Mode == share.MPS && in.followsAdvisedCap() && !advised {
		choice.Reason += fmt.Sprintf("; by its earlier runs, it may use %.0f%% of the GPU's compute", 100*choice.ComputeLimit)
	}
	return choice, nil
}

// Predict is Choose without the words, for those who try a job on many GPUs.
func Predict(in Inputs) (mode share.Mode, computeLimit float64, admitted bool) {
	choice, _, err := chooseMode(in)
	_, computeLimit = limitUnder(choice.Mode, in)
	return choice.Mode, computeLimit, err == nil
}

// GPUMode is the mode of a GPU that was in mode current, or idle, once a job runs on it in mode job.
// A job that runs apart from an MPS server does not change the GPU's mode.
func GPUMode(current, job share.Mode) share.Mode {
	switch {
	case current == share.MIG || current == share.MPS:
		return current
	case current == "" || job == share.MPS || job == share.Timeslice:
		return job
	default:
		return current
	}
}

func isAuto(mode share.Mode) bool { return mode == share.Auto || mode == "" }

func isPlain(mode share.Mode) bool { return mode == share.MPS || mode == share.Timeslice }

// chooseMode also tells whether the job's history decided.
func chooseMode(in Inputs) (choice Choice, advised bool, err error) {
	switch {
	case isPlain(in.Earlier):
		return Choice{Mode: in.Earlier, Reason: "its running steps are already in this mode"}, false, nil
	case in.Current == share.MIG:
		choice = Choice{Mode: share.MIG, Reason: "the GPU is in MIG mode"}
		if isPlain(in.Asked) {
			choice.Notice = "the job asked for " + string(in.Asked) + ", but Slurm gave it a GPU in MIG mode, so it has a MIG instance."
		}
		return choice, false, nil
	case in.Asked == share.MIG:
		return Choice{}, false, errNotMIG
	}
	choice, advised = preferredMode(in)
	switch {
	case choice.Mode == share.MPS && in.Current == share.Timeslice:
		choice = Choice{Mode: share.Timeslice, Reason: "the jobs that were on the GPU first run in time slices"}
		choice.Notice = "the GPU was already shared in time slices, so the job joined them instead of MPS."
	case choice.Mode == share.Timeslice && in.Current == share.MPS:
		choice.Notice = "the GPU was already shared through MPS. The job runs apart from that server, with its memory limit, " +
			"but its share of time is not guaranteed against the jobs there."
	case isAuto(in.Asked) && in.Configured == share.MIG:
		choice.Notice = "this site prefers MIG, but Slurm gave the job a GPU that is not in MIG mode, so it runs under " +
			string(choice.Mode) + "."
	case in.Current == share.MPS && isAuto(in.Asked) && isAuto(in.Configured) && !in.MPSIsSafe && in.GRES != "mps":
		// Neither its owner nor the site has chosen MPS.
		choice.Notice = "the GPU was already shared through MPS, so the job runs under MPS too. It cannot use idle time beyond its share, " +
			"and a fault in a job on the same MPS server can end it. To stay apart, ask for --gpu-mode=timeslice."
	}
	return choice, advised, nil
}

func preferredMode(in Inputs) (choice Choice, advised bool) {
	switch {
	case !isAuto(in.Asked):
		return Choice{Mode: in.Asked, Reason: "the job asked for it"}, false
	case isPlain(in.Configured):
		return Choice{Mode: in.Configured, Reason: "the site's setting"}, false
	case isPlain(in.Current):
		return Choice{Mode: in.Current, Reason: "the jobs that were on the GPU first run in this mode"}, false
	case in.GRES == "mps":
		return Choice{Mode: share.MPS, Reason: "the job asked for --gres=mps"}, false
	case in.NoInterposer:
		return Choice{Mode: share.MPS, Reason: "time slices need the interposer, which is off for this job"}, false
	case in.followsAdvisedMode():
		return Choice{Mode: in.Advice.Mode, Reason: "by its earlier runs, " + in.Advice.Reason}, true
	case in.MPSIsSafe:
		return Choice{Mode: share.MPS, Reason: "kernels can overlap, and the site accepts shared faults"}, false
	default:
		return Choice{Mode: share.Timeslice, Reason: "time slices keep neighbours' faults apart and lend idle time"}, false
	}
}

// followsAdvisedMode tells whether the advice holds here. Where MPS is not safe, only advice that
// does not rest on a comparison with MPS does: time slices for a bursty job.
func (in *Inputs) followsAdvisedMode() bool {
	return in.Advice != nil && (in.MPSIsSafe || in.Advice.Mode != share.MPS && in.Advice.Bursty)
}

// followsAdvisedCap tells whether both the site and the job have left the thread cap to the model.
func (in *Inputs) followsAdvisedCap() bool {
	return in.Advice != nil && in.Limit == 0 && isAuto(in.Asked) && isAuto(in.Configured) && in.MPSIsSafe && in.GRES == "shard"
}

func limitUnder(mode share.Mode, in Inputs) (share.Cap, float64) {
	switch {
	case mode == share.Timeslice:
		return share.Elastic, cmp.Or(in.Limit, 1)
	case mode == share.MPS && in.followsAdvisedCap():
		return share.Fixed, max(in.Advice.Cap, in.Share)
	case mode == share.MPS:
		return share.Fixed, cmp.Or(in.Limit, in.Share)
	default:
		return "", 0
	}
}
