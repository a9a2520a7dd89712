package node

import (
	"cmp"
	"errors"
	"slices"

	"cotenant/agent/internal/roster"
	"cotenant/agent/jobdir"
	"cotenant/agent/share"
	"cotenant/agent/slurm"
)

// seatGuest gives a job that holds guests' slots the one card that it is to use.
func (n *Node) seatGuest(job *slurm.Job, options share.Options) error {
	cards := slices.DeleteFunc(slices.Clone(n.roster.Cards), func(c *roster.Card) bool { return !slices.Contains(job.GuestSlots, c.GRES.Guest) })
	// Slurm gives a job that takes a whole node every GRES of it. The slots of its own cards open no other to it.
	isOthers := func(c *roster.Card) bool {
		return !slices.ContainsFunc(job.GPUs, func(held slurm.Holding) bool { return held.GRES == "gpu" && held.Index == c.Position })
	}
	if !slices.ContainsFunc(cards, isOthers) {
		return nil
	}
	if len(job.GPUs) > 0 {
		return refusal{errors.New("the job is a guest, and also holds a GPU or a share: ask for one or the other")}
	}
	dir := jobdir.For(n.roster.RunDir, job.JobID)
	request, _ := cmp.Or(*cmp.Or(job.Marks.Options, &share.Options{}), dir.ReadOptions(), options).Parse()
	seat := n.guests.Seat(cards, request.Guest)
	if earlier, _ := dir.ReadGrant(); earlier.Device != "" { // It runs, and only its record is lost.
		seat = cmp.Or(n.roster.FindCard(func(c *roster.Card) bool { return c.UUID == earlier.Device }), seat)
	}
	job.GPUs, job.Nodes = []slurm.Holding{{GRES: share.GuestGRES, Index: seat.Position, Count: 1}}, []string{n.Name}
	return nil
}

// limitGuest sets a guest's terms. Its enforcer decides whether it may begin.
func limitGuest(j *roster.Job, badOption error) error {
	j.Update(func(run *share.Run) {
		a := &run.Allocations[0]
		a.Mode, a.Reason = share.Guest, "the job asked for idle time on others' GPUs"
		a.Count, a.Share, a.Cap, a.MemoryLimit = 0, 0, share.Elastic, new(j.Request.Guest)
	})
	if badOption == nil && j.Request.Guest == 0 {
		return errors.New("the job holds a guest's GRES, but does not say how much GPU memory it needs. Ask with --gpu-guest=10G in place of --gres")
	}
	return badOption
}
