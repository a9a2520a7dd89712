package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"cotenant/agent/api"
	"cotenant/agent/cpu"
	"cotenant/agent/jobdir"
	"cotenant/agent/mig"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// refusal is a reason for which a job cannot run here. Trying again would not help.
type refusal struct{ error }

func (n *Node) prolog(ctx context.Context, request api.Request) error {
	defer n.jobLocks.lock(request.JobID)()
	if t := n.tenant(request.JobID); t != nil && n.isEarlierRun(ctx, t, request) {
		n.finish(ctx, t, n.lastSeen(t))
	}
	t, err := n.admit(ctx, request.JobID, request.Options)
	if t != nil {
		err = n.establish(ctx, t)
	}
	if t != nil && err != nil && n.snapshot(t).Allocations[0].GRES == "gpu" && t.seats[0].card.MIG {
		// Nothing else makes the plugin ask about a whole-GPU job.
		err = t.dir.WriteGrant(share.Grant{Refusal: "the job's GPU is in MIG mode, and it has no instance: " + err.Error() + "."})
	}
	if errors.Is(err, mig.ErrNoRoom) || errors.As(err, new(refusal)) {
		return nil // the first step deals with it, where the user can be told
	}
	return err
}

// isEarlierRun tells a run whose epilog was lost, of this job or of one that had its id, from a
// prolog that came twice.
func (n *Node) isEarlierRun(ctx context.Context, t *tenant, request api.Request) bool {
	run := n.snapshot(t)
	job, err := n.Slurm.Job(ctx, t.id, n.Name)
	if err != nil {
		return request.Restart > run.Restart || !slices.ContainsFunc(t.dir.Steps(), jobdir.Step.Alive)
	}
	return job.Restart != run.Restart || !job.Start.Equal(run.Start) || job.UID != run.UID
}

// admit returns the job's tenant, asking Slurm what it was given if it is new. It returns nil for a
// job with no GPU here. The caller holds the job's lock.
func (n *Node) admit(ctx context.Context, id uint32, options share.Options) (*tenant, error) {
	n.takeEnding(ctx, id)
	if t := n.tenant(id); t != nil {
		return t, nil
	}
	facts, err := n.slurmFacts(ctx)
	if err != nil {
		return nil, err
	}
	job, err := n.Slurm.Job(ctx, id, n.Name)
	if errors.Is(err, slurm.ErrAmbiguous) {
		return nil, refusal{err}
	}
	if err == nil && !slices.Contains([]string{"RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED"}, job.State) {
		return nil, refusal{fmt.Errorf("the job is %s, so it gets no share", job.State)}
	}
	if err != nil || len(job.GPUs) == 0 {
		return nil, err
	}
	job.Cluster = facts.cluster
	waited := n.arrive(ctx, &job)
	run, err := n.describe(job, facts)
	if err != nil || len(run.Allocations) == 0 {
		return nil, err
	}
	t, err := n.newTenant(run)
	if err != nil {
		return nil, err
	}
	t.deadline, t.padded = job.Deadline, waited.Padded
	options = cmp.Or(t.dir.ReadOptions(), options)
	if t.padded > 0 {
		n.note(t, share.NoteMode, "Slurm counts %d shards for the job instead of %d. That moved it off a GPU whose last shards held no MIG instance.", t.padded, waited.Shards)
	}
	earlier, _ := jobdir.For(n.runDir, id).ReadGrant()
	t.resumed = earlier.Mode != ""
	rival := n.confirmRival(ctx, t)
	n.recall(t, job.Marks)

	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.decide(t, options, earlier.Mode, rival); err != nil {
		t.refusal = err.Error() + "."
		t.noteLocked(share.NoteRefused, t.refusal)
	}
	n.register(t)
	n.announce(t)
	return t, nil
}

// describe records what Slurm gave the job.
func (n *Node) describe(job slurm.Job, facts *slurmFacts) (share.Run, error) {
	run := share.Run{Job: job.Job, Node: n.Name, Notes: []share.Note{}}
	if job.HoldsShare() && len(job.GPUs) > 1 && !n.settings().ObserveOnly {
		return run, refusal{errors.New("the job holds parts of several GPUs on one node: ask for a share that fits one GPU, or for whole GPUs")}
	}
	for _, holding := range job.GPUs {
		c := n.cardAt(holding.Index)
		if c == nil || c.gres.Counts[holding.GRES] == 0 {
			if job.HoldsShare() && !n.settings().ObserveOnly {
				return run, refusal{fmt.Errorf("the agent does not know the %s of Slurm's GPU %d. Ask your admin to restart cotenantd after a change to gres.conf", holding.GRES, holding.Index)}
			}
			continue
		}
		allocation := share.Allocation{
			Node: n.Name, GPUUUID: c.UUID, GPUName: c.Name, GPUType: c.gres.Type, GPUMemory: c.MemoryBytes,
			GRES: holding.GRES, Count: holding.Count, CountPerGPU: c.gres.Counts[holding.GRES],
			Mode: share.Whole, Reason: "the job holds the whole GPU", Cap: share.Uncapped, ComputeLimit: 1,
		}
		allocation.Share = float64(allocation.Count) / float64(allocation.CountPerGPU)
		want := cpu.Want{Allocated: job.CPUs, SlurmThreads: facts.threads, Cores: len(job.CPUs), Near: c.NearCPUs}
		if cfg := n.settingsFor(c); job.HoldsShare() && cfg.CPU.Bind && !cfg.ObserveOnly {
			want.Cores, want.AskedCPUs = share.ProportionalCores(facts.cores, len(n.cards), allocation.Share), job.AskedCPUs
		}
		binding := n.Topology.Choose(want)
		allocation.CPUs, allocation.CPUList = binding.Count, binding.CPUs.String()
		if binding.Far && job.HoldsShare() {
			run.AddNote(share.NoteFarCPUs, fmt.Sprintf("Slurm gave the job cores %s, on another socket than its GPU, which slows copies. "+
				"--gres-flags=enforce-binding waits for near ones.", binding.CPUs))
		}
		run.Allocations = append(run.Allocations, allocation)
	}
	return run, nil
}

// confirmRival returns a job that Slurm has running on the same GPU, where one of the two holds it
// whole. Slurm did that before 23.11.5. A record that merely outlived its job is no rival.
func (n *Node) confirmRival(ctx context.Context, t *tenant) *tenant {
	var rivals []*tenant
	var ids []uint32
	n.mu.Lock()
	for _, own := range t.seats {
		for _, other := range n.seatsOn(own.card) {
			if own.allocation().GRES == "gpu" || other.allocation().GRES == "gpu" {
				rivals, ids = append(rivals, other.tenant), append(ids, other.tenant.id)
			}
		}
	}
	n.mu.Unlock()
	if len(rivals) == 0 || t.resumed || len(t.dir.Steps()) > 0 {
		return nil
	}
	active, _ := n.Slurm.Active(ctx, n.Name, ids)
	if at := slices.IndexFunc(rivals, func(rival *tenant) bool { _, ok := active[rival.id]; return ok }); at >= 0 {
		return rivals[at]
	}
	return nil
}

// decide sets the job's mode and limits. earlier is the mode that its running steps already have.
// The caller holds n.mu, so that two jobs arriving together agree on their GPU's mode.
func (n *Node) decide(t *tenant, options share.Options, earlier share.Mode, rival *tenant) error {
	c, allocation := t.seats[0].card, t.seats[0].allocation()
	cfg := n.settingsFor(c)
	whole := allocation.GRES == "gpu"
	if rival != nil {
		t.log.Errorf("Slurm gave this job a GPU that job %d is using, and one of them holds it whole", rival.id)
	}
	request, err := options.Parse()
	t.run.Request = request
	switch {
	case cfg.ObserveOnly || earlier == share.Observed:
		if !whole {
			allocation.Mode, allocation.Reason = share.Observed, "observe_only is set: no limits are in force"
		}
		return nil
	case rival != nil:
		return fmt.Errorf("the GPU is already in use by job %d, and Slurm gave it out both whole and as shares. "+
			"Submit again, and ask your admin to give the GPUs a Type= or to upgrade to Slurm 23.11.5", rival.id)
	case whole:
		for _, s := range t.seats {
			if s.card.MIG && !n.settingsFor(s.card).ObserveOnly {
				s.allocation().Mode, s.allocation().Reason = share.MIG, "the GPU is in MIG mode"
			}
		}
		return nil
	case earlier == share.Unenforced:
		allocation.Mode, allocation.Reason = earlier, "the agent was down when the job started"
		t.noteLocked(share.NoteNotEnforced, "the job started while the agent was down, and ran with no GPU limits.")
		t.told = len(t.run.Notes)
		return nil
	case err != nil:
		return err
	case c.lost.Load():
		return fmt.Errorf("the job's GPU, %s, has fallen off the bus. Submit again with --exclude=%s, and tell your admin", c.gres.File, n.Name)
	}

	in := modeInputs{
		asked: request.Mode, configured: cfg.Mode, current: n.modeOf(c), gres: allocation.GRES,
		interposer: wantsInterposer(cfg, t.run, share.Timeslice),
		mpsIsSafe:  cfg.MPS.AcceptSharedFaults && (cfg.MPS.MultiUser || cfg.MPS.OneUserPerNode),
	}
	if earlier != "" && earlier != share.MIG {
		in.asked, in.current = earlier, earlier
	}
	in.advised = n.advise(t, in)
	choice, err := chooseMode(in)
	if err != nil {
		return err
	}
	allocation.Mode, allocation.Reason = choice.mode, choice.reason
	if choice.notice != "" {
		t.noteLocked(share.NoteMode, choice.notice)
	}
	request.Limit = t.adviseLimit(in, request.Limit)
	return setLimits(allocation, request, n.memoryOf(c))
}

// setLimits works out the limits under MPS and time slices. A MIG instance brings its own.
func setLimits(a *share.Allocation, request share.Request, memory share.Memory) error {
	if a.Mode == share.MIG {
		return nil
	}
	limit := memory.Limit(a.Count, a.CountPerGPU)
	if limit == 0 {
		return fmt.Errorf("%d of this GPU's %d shares is too little memory for a CUDA context: ask for at least --gres=%s:%d",
			a.Count, a.CountPerGPU, a.GRES, memory.CountFor(share.MiB, a.CountPerGPU))
	}
	a.MemoryLimit, a.Cap, a.ComputeLimit = &limit, share.Elastic, cmp.Or(request.Limit, 1)
	if a.Mode == share.MPS {
		a.Cap, a.ComputeLimit = share.Fixed, cmp.Or(request.Limit, a.Share)
		a.ThreadPercent = new(a.ComputeLimit * 100)
	}
	return nil
}

// lastSeen is the best guess at the end of a run whose epilog was lost.
func (n *Node) lastSeen(t *tenant) time.Time {
	run := n.snapshot(t)
	return run.Start.Add(time.Duration(run.Usage.Seconds * float64(time.Second)))
}
