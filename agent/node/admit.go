package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/utils/cpuset"

	"cotenant/agent/api"
	"cotenant/agent/cpu"
	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/mig"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// refusal is a reason for which a job cannot run here. Trying again would not help.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// isForTheStep tells whether an error is left for the job's next step, where the user can be told.
func isForTheStep(err error) bool {
	return errors.Is(err, mig.ErrNoRoom) || errors.As(err, new(refusal))
}

func (n *Node) prolog(ctx context.Context, request api.Request) error {
	defer n.roster.Lock(request.JobID)()
	if j := n.roster.Job(request.JobID); j != nil && n.isEarlierRun(ctx, j, request) {
		n.endRun(ctx, j, lastSeen(j))
		removeFolder(j)
	}
	j, err := n.admit(ctx, request.JobID, request.Options)
	if j != nil {
		err = n.establish(ctx, j)
	}
	if j != nil && err != nil && !j.HoldsShare() && j.Mode() == share.MIG && !j.Resumed {
		// Nothing else makes the plugin ask about a whole-GPU job.
		err = j.Dir.WriteGrant(share.Grant{Refusal: "the job's GPU is in MIG mode, and it has no instance: " + err.Error() + "."})
	}
	if isForTheStep(err) {
		return nil
	}
	return err
}

// isEarlierRun tells a run whose epilog was lost, of this job or of one that had its id, from a
// prolog that came twice.
func (n *Node) isEarlierRun(ctx context.Context, j *roster.Job, request api.Request) bool {
	job, err := n.controller.Job(ctx, j.JobID, n.Name)
	if err != nil {
		return request.Restart > j.Restart || !hasLiveStep(j)
	}
	return job.Restart != j.Restart || !job.Start.Equal(j.Start) || job.UID != j.UID
}

func hasLiveStep(j *roster.Job) bool { return slices.ContainsFunc(j.Dir.Steps(), jobdir.Step.Alive) }

// admit returns the job from the roster, and puts it there if it is new. It returns nil for a job
// with no GPU here. The caller holds the job's lock.
func (n *Node) admit(ctx context.Context, id uint32, options share.Options) (*roster.Job, error) {
	n.hearMissedEpilog(ctx, id)
	if j := n.roster.Job(id); j != nil {
		return j, nil
	}
	facts, err := n.slurmFacts(ctx)
	if err != nil {
		return nil, err
	}
	job, err := n.runningJob(ctx, id)
	if err == nil {
		err = n.seatGuest(&job, options)
	}
	if err != nil || len(job.GPUs) == 0 {
		return nil, err
	}
	job.Cluster = facts.cluster
	padded := n.waiting.Arrived(ctx, &job)
	run, err := n.describe(job, facts)
	if errors.Is(err, errUnopened) {
		n.drainForUnopened(ctx, id)
	}
	if err != nil || len(run.Allocations) == 0 {
		return nil, err
	}
	j, err := n.roster.NewJob(run)
	if err != nil {
		return nil, err
	}
	j.Deadline, j.Priority, j.Padded = job.Deadline, job.Priority, padded
	j.Gather = slurm.Client{BinDir: j.Settings.SlurmBinDir}.GatherCommand(job)
	j.SlurmCPUs = cpuset.New(job.CPUs...).String()
	if padded > 0 {
		j.Note(share.NoteMode, "Slurm shows %d shards for the job, which asked for %d. "+
			"Its first GPU had no room for a MIG instance, and the larger count made Slurm choose another.", padded, job.GPUs[0].Count)
	}

	// The folder holds what an agent with no record of the job needs to pick it up as it was.
	options = cmp.Or(j.Dir.ReadOptions(), options)
	if job.Marks.Options != nil {
		options = *job.Marks.Options
	}
	if err := errors.Join(j.Dir.Create(), j.Dir.WriteOptions(options)); err != nil {
		return nil, err
	}
	if job.MayRestartLarger() {
		if err := j.Dir.MarkRestartable(); err != nil {
			return nil, err
		}
	}
	earlier, _ := j.Dir.ReadGrant()
	j.Resumed = earlier.Mode != ""
	for _, c := range j.Cards {
		c.RefreshMIGMode()
	}
	n.enrol(j, arrival{options: options, marks: job.Marks, earlier: earlier.Mode, rival: n.confirmRival(ctx, j)})
	n.publisher.Admitted(job.Marks)
	return j, nil
}

func (n *Node) runningJob(ctx context.Context, id uint32) (slurm.Job, error) {
	job, err := n.controller.Job(ctx, id, n.Name)
	if errors.Is(err, slurm.ErrAmbiguous) {
		return job, refusal{err}
	}
	if err == nil && !job.HoldsNodes() {
		return job, refusal{fmt.Errorf("the job is %s, so it gets no share", job.State)}
	}
	return job, err
}

// describe records what Slurm gave the job.
func (n *Node) describe(job slurm.Job, facts *slurmFacts) (share.Run, error) {
	run := share.Run{Job: job.Job, Node: n.Name, Notes: []share.Note{}, Sizing: job.Sizing()}
	needsLimits := job.HoldsShare() && !n.roster.Settings().ObserveOnly
	if needsLimits && len(job.GPUs) > 1 {
		return run, refusal{errors.New("the job holds parts of several GPUs on one node: " +
			"ask for a share that fits one GPU, or for whole GPUs")}
	}
	for _, holding := range job.GPUs {
		c := n.roster.FindCard(func(c *roster.Card) bool { return c.Position == holding.Index })
		if c == nil || c.GRES.Counts[holding.GRES] == 0 {
			if needsLimits {
				return run, refusal{n.whyUnknown(holding)}
			}
			continue
		}
		a := share.Allocation{
			Node: n.Name, GPUUUID: c.UUID, GPUName: c.Name, GPUType: c.GRES.Type, GPUMemory: c.MemoryBytes,
			GRES: holding.GRES, Count: holding.Count, CountPerGPU: c.GRES.Counts[holding.GRES],
			Mode: share.Whole, Reason: "the job holds the whole GPU", Cap: share.Uncapped, ComputeLimit: 1,
		}
		a.Share = float64(a.Count) / float64(a.CountPerGPU)
		binding := n.chooseCores(job, c, a.Share, facts)
		a.CPUs, a.CPUList = binding.Count, binding.CPUs.String()
		if binding.Far && job.HoldsShare() {
			run.AddNote(share.NoteFarCPUs, fmt.Sprintf("Slurm gave the job cores %s, on another socket than its GPU, which slows copies. "+
				"--gres-flags=enforce-binding waits for near ones.", binding.CPUs))
		}
		run.Allocations = append(run.Allocations, a)
	}
	return run, nil
}

// chooseCores picks, from the cores that Slurm gave a job, those that go with its part of a card.
func (n *Node) chooseCores(job slurm.Job, c *roster.Card, part float64, facts *slurmFacts) cpu.Binding {
	if len(n.Topology) == 0 && facts.coresAreCPUs {
		return cpu.Binding{Count: len(job.CPUs) / facts.threads}
	}
	if len(n.Topology) == 0 {
		return cpu.Binding{Count: len(job.CPUs)}
	}
	want := cpu.Want{Allocated: job.CPUs, SlurmThreads: facts.threads, CoresAreCPUs: facts.coresAreCPUs, Cores: len(job.CPUs), Near: c.NearCPUs}
	if cfg := n.roster.SettingsFor(c); job.HoldsShare() && cfg.CPU.Bind && !cfg.ObserveOnly {
		want.Cores = share.ProportionalCores(facts.cores, len(n.roster.Cards), part)
		want.AskedCPUs = job.AskedCPUs
	}
	return n.Topology.Choose(want)
}

// confirmRival returns a job that Slurm has running on the same card, where one of the two holds it
// whole. Slurm did that before 23.11.5. A record that merely outlived its job is no rival.
func (n *Node) confirmRival(ctx context.Context, j *roster.Job) (id uint32) {
	var rivals []uint32
	for _, c := range j.Cards {
		for _, other := range n.roster.JobsOn(c) {
			if roster.IsWhole(j.AllocationOn(c)) || roster.IsWhole(other.AllocationOn(c)) {
				rivals = append(rivals, other.JobID)
			}
		}
	}
	if len(rivals) == 0 || j.IsGuest() || j.Resumed || len(j.Dir.Steps()) > 0 {
		return 0
	}
	active, _ := n.controller.Active(ctx, n.Name, rivals)
	for _, rival := range rivals {
		if _, running := active[rival]; running {
			return rival
		}
	}
	return 0
}
