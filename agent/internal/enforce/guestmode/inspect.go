package guestmode

import (
	"context"
	"maps"
	"slices"
	"syscall"
	"time"

	"cotenant/agent/internal/guestrule"
	"cotenant/agent/internal/roster"
	"cotenant/agent/monitor"
	"cotenant/agent/proc"
	"cotenant/agent/share"
)

const (
	// inspectInterval bounds how long a process without the interposer goes unseen.
	inspectInterval = 250 * time.Millisecond
	// secondLook follows a suspicion, and spaces the looks at a guest that is leaving.
	secondLook = 50 * time.Millisecond
	// timeToBeTold lets the step of an srun that is turned away say why, and end the job by itself.
	timeToBeTold = 5 * time.Second
)

// inspectLoop renews a guest's lease only after the driver has shown that it may stay.
func (e *Enforcer) inspectLoop(ctx context.Context, h *host) {
	for pause := time.Duration(0); h.inspect.Wait(ctx, pause); {
		h.mu.Lock()
		v := h.visit
		h.mu.Unlock()
		if v == nil {
			pause = time.Hour
			continue
		}
		footprint := v.page.Footprint()
		processes := h.card.ProcessMemory()
		pause = h.judge(v, processes, footprint)
		e.creditTime(ctx, h, v)
		e.revoke(ctx, h, v)
	}
}

// revoke ends a guest from salloc that has been sent away. It has no script whose end would free its slot.
func (e *Enforcer) revoke(ctx context.Context, h *host, v *visit) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if v.job.Batch || v.revoked || h.visit != v || !v.standing.Gone || time.Since(v.killAt) < time.Second {
		return
	}
	v.revoked = true
	e.node.Tasks.Go(func() { e.cancel(ctx, v.job) })
}

func (e *Enforcer) cancel(ctx context.Context, j *roster.Job) {
	if j.Stage() == roster.Ending {
		return
	}
	job, err := e.slurm.Job(ctx, j.JobID, e.node.Name)
	if err == nil && job.State == "RUNNING" {
		_ = e.slurm.Notify(ctx, job, "cotenant: "+farewell(j, j.Dir.Departure())) // It may have no step that could have told it.
		err = e.slurm.Cancel(ctx, job)
	}
	if err != nil {
		j.Log.WithError(err).Warn("the guest keeps its slot until its owner ends the job")
	}
}

// judge acts on a list of the card's processes, and returns when the next is due. footprint is the guest's from just before.
func (h *host) judge(v *visit, processes map[int]uint64, footprint uint64) (pause time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.visit != v {
		return 0
	}
	account, settings := h.relay.Account(), v.job.Settings.Guests
	h.book(account)
	v.credit.held += account.Held
	if processes == nil {
		v.standing.Barred = true
		h.relay.Set(v.standing)
		return inspectInterval
	}

	s := h.survey(processes)
	if footprint == v.page.Footprint() { // Otherwise the two counts are of different moments.
		v.standing.Extra = int64(s.guestBytes) - int64(footprint)
	}
	// A process may have ended since the driver listed it, so it takes two looks to be sure of one.
	unknown := slices.DeleteFunc(s.unknown, func(pid int) bool { return !isAlive(pid) })
	confirmed := slices.DeleteFunc(slices.Clone(unknown), func(pid int) bool { return !slices.Contains(v.suspects, pid) })
	v.suspects = unknown
	switch why := v.job.Dir.Departure(); {
	case len(confirmed) > 0:
		h.sendAway(h.blame(confirmed), 0)
	case h.straysFromCard():
		h.sendAway(share.Escaped, 0)
	case why != "":
		h.sendAway(why, settings.Grace)
	case !h.ownersCanHost():
		h.sendAway(share.Unwelcome, settings.Grace)
	case h.relay.MemoryIsWanted(), len(h.owners) > 0 && s.guestBytes > 0 && guestrule.Crowds(s.free):
		h.sendAway(share.MemoryTaken, settings.Grace)
	case account.Overstayed:
		h.sendAway(share.Overstayed, settings.Grace)
	case v.hunger.Add(account.Elapsed, account.Held, settings.StarvedAfter):
		h.sendAway(share.Starved, settings.Grace)
	}

	v.standing.Barred = len(unknown) > 0 || h.awaitsAnOwner()
	if v.leaving != "" {
		h.seeOff(processes)
	} else if err := v.job.Dir.RenewLease(); err != nil {
		v.standing.Barred = true
	}
	h.relay.Set(v.standing)
	if len(unknown) > 0 || v.leaving != "" && !v.standing.Gone {
		return secondLook
	}
	return inspectInterval
}

// awaitsAnOwner tells whether the card has a job that may be running, and that this agent has not taken up yet.
func (h *host) awaitsAnOwner() bool {
	return slices.ContainsFunc(h.node.JobsOn(h.card), func(j *roster.Job) bool { return j.Resumed && j.Stage() == roster.Admitted })
}

// blame says why the guest goes, given processes that use the card without the interposer. An owner that has one hosts no more guests.
func (h *host) blame(pids []int) share.Departure {
	has := func(j *roster.Job) bool {
		return slices.ContainsFunc(membersOf(j), func(pid int) bool { return slices.Contains(pids, pid) })
	}
	for j, o := range h.owners {
		if o.canHost && has(j) {
			h.book(h.relay.Account())
			h.relay.RemoveOwner(j.Page())
			o.canHost = false
			if err := j.Dir.MarkUnmetered(); err != nil {
				j.Log.Warn(err)
			}
		}
	}
	if has(h.visit.job) {
		return share.Escaped
	}
	return share.Unwelcome
}

// straysFromCard tells whether the guest uses another card, as one that holds several slots could.
func (h *host) straysFromCard() bool {
	var members []int
	for _, c := range h.node.Cards {
		load := c.Load.Load()
		if c == h.card || load == nil || len(load.Processes) == 0 {
			continue
		}
		if members == nil {
			members = append([]int{}, membersOf(h.visit.job)...)
		}
		if slices.ContainsFunc(members, func(pid int) bool { return load.Processes[pid] > 0 }) {
			return true
		}
	}
	return false
}

// seeOff notes when a guest that is leaving has given its memory back. Its steps end it, but they do not
// reach every process, and they never shorten its grace.
func (h *host) seeOff(processes map[int]uint64) {
	v := h.visit
	members := membersOf(v.job)
	holders := slices.DeleteFunc(slices.Collect(maps.Keys(processes)), func(pid int) bool {
		return !h.metered[pid] && !slices.Contains(members, pid)
	})
	overdue := time.Now().After(v.killAt)
	// Within its grace, a process that has no context yet could still make one.
	v.standing.Gone = len(holders) == 0 && (overdue || len(members) == 0)
	for _, pid := range holders {
		if overdue && slices.Contains(members, pid) {
			_ = syscall.Kill(pid, syscall.SIGKILL) // It may have ended.
		}
	}
}

func membersOf(j *roster.Job) (pids []int) {
	var census monitor.Census
	for _, step := range j.Dir.Steps() {
		pids = append(pids, census.Members(step)...)
	}
	return pids
}

func isAlive(pid int) bool {
	stat, exists := proc.ReadStat(pid)
	return exists && !stat.Zombie
}
