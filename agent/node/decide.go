package node

import (
	"cmp"
	"fmt"

	"cotenant/agent/internal/moderule"
	"cotenant/agent/internal/preload"
	"cotenant/agent/internal/roster"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// arrival is what is known of a new job beyond what Slurm gave it.
type arrival struct {
	options share.Options
	// marks come from the job's comment. A user who imitates them gains nothing that --gpu-mode and --gpu-limit do not give.
	marks   slurm.Marks
	earlier share.Mode // the mode that the job's running steps already have
	rival   uint32     // a job to which Slurm has given the same card, or 0
}

// enrol decides how a new job runs, or that it may not, and puts it on the roster.
func (n *Node) enrol(j *roster.Job, in arrival) {
	n.deciding.Lock()
	defer n.deciding.Unlock()
	if err := n.decide(j, in); err != nil {
		j.Refusal = err.Error() + "."
		j.Note(share.NoteRefused, "%s", j.Refusal)
	}
	n.roster.Add(j)
}

// decide sets the job's mode and limits. Its error is for the job's owner.
func (n *Node) decide(j *roster.Job, in arrival) error {
	if in.rival != 0 {
		j.Log.Errorf("Slurm gave this job a GPU that job %d is using, and one of them holds it whole", in.rival)
	}
	request, badOption := in.options.Parse()
	j.Request = request
	j.Update(func(run *share.Run) { run.Request = request })
	switch {
	case j.IsGuest():
		return limitGuest(j, badOption)
	case j.Settings.ObserveOnly || in.earlier == share.Observed:
		if j.HoldsShare() {
			setMode(j, 0, share.Observed, "this site only records jobs, and sets no limits (observe_only)")
		}
		return nil
	case in.rival != 0:
		j.Rival = in.rival
		return fmt.Errorf("the GPU is already in use by job %d, and Slurm gave it out both whole and as shares. "+
			"Slurm does that before 23.11.5, so ask your admin to upgrade it. Until then, use --gpu-share=100%% in place of one whole GPU", in.rival)
	case !j.HoldsShare():
		for i, c := range j.Cards {
			if c.InMIGMode() && !n.roster.SettingsFor(c).ObserveOnly {
				setMode(j, i, share.MIG, "the GPU is in MIG mode")
			}
		}
		return nil
	case in.earlier == share.Unenforced:
		setMode(j, 0, share.Unenforced, "the agent was down when the job started")
		j.Note(share.NoteNotEnforced, "the job started while the agent was down, and ran with no GPU limits.")
		j.TakeUntoldNotes() // The plugin has told it already.
		return nil
	case badOption != nil:
		return badOption
	case j.Card().Lost.Load():
		return fmt.Errorf("the job's GPU, %s, has failed, and the driver no longer finds it. Submit again with --exclude=%s, and tell your admin",
			j.Card().GRES.File, n.Name)
	default:
		return n.limitShare(j, in)
	}
}

func setMode(j *roster.Job, allocation int, mode share.Mode, reason string) {
	j.Update(func(run *share.Run) {
		run.Allocations[allocation].Mode = mode
		run.Allocations[allocation].Reason = reason
	})
}

func (n *Node) limitShare(j *roster.Job, in arrival) error {
	a := j.Allocation()
	terms := in.marks.Policy.For(j.Partition, j.QOS, j.Account).Under(j.Settings.Policies.For(j.Partition, j.QOS, j.Account))
	j.Ceiling = terms.Ceiling(j.Request.Limit)
	choice, err := moderule.Choose(moderule.Inputs{
		Job: moderule.Job{
			Asked: j.Request.Mode, Limit: j.Ceiling, GRES: a.GRES, Share: a.Share,
			NoInterposer: !preload.Wanted(j, share.Timeslice), Advice: adviceIn(in.marks), Earlier: in.earlier,
		},
		Site:    moderule.Site{Configured: cmp.Or(terms.Mode, j.Settings.Mode), MPSIsSafe: j.Settings.MPS.IsSafe()},
		Current: n.modeOf(j.Card()),
	})
	if err != nil {
		return err
	}
	setMode(j, 0, choice.Mode, choice.Reason)
	if choice.Notice != "" {
		j.Note(share.NoteMode, "%s", choice.Notice)
	}
	if choice.Cap == "" {
		return nil // The enforcer's hardware brings its own limits.
	}
	limit, err := memoryLimit(a, j.Card().Memory(j.ContextReserve()))
	if err != nil {
		return err
	}
	if in.marks.Work.By == share.ByHistory && a.Count == a.CountPerGPU { // It asked for the GPU, and has no neighbour.
		limit = j.Card().Memory(0).Free
	}
	j.Update(func(run *share.Run) {
		held := &run.Allocations[0]
		held.MemoryLimit, held.Cap, held.ComputeLimit = &limit, choice.Cap, choice.ComputeLimit
	})
	return nil
}

func adviceIn(marks slurm.Marks) *moderule.Advice {
	if marks.Advice == nil {
		return nil
	}
	return &moderule.Advice{
		Mode: marks.Advice.Mode, Cap: marks.Advice.Cap, Reason: marks.Advice.Reason,
		Bursty: marks.Use != nil && marks.Use.Bursty,
	}
}

func memoryLimit(a share.Allocation, memory share.Memory) (uint64, error) {
	limit := memory.Limit(a.Count, a.CountPerGPU)
	if limit == 0 {
		return 0, fmt.Errorf("--gres=%s:%d is too little memory for a CUDA context: ask for at least --gres=%[1]s:%[3]d",
			a.GRES, a.Count, memory.CountFor(share.MiB, a.CountPerGPU))
	}
	return limit, nil
}
