package cosched

import (
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"cotenant/agent/pack/profile"
	"cotenant/agent/share"
)

// hostMargin is over the peak of host memory, which is only sampled.
const hostMargin = 1.25

// Known is what to expect of a job's next run, on its GPU and on its host.
type Known struct {
	profile.Profile
	CPUs       int    // how many keep its GPU fed; 0 if that was not measured
	HostMemory uint64 // 0 if unknown
}

// Catalog holds every user's profiles. It is safe for concurrent use, and the zero value is ready.
type Catalog struct {
	mu    sync.Mutex
	users map[int]*userProfiles
	watts map[string]float64
}

// SetPowerLimits gives watts by type of GPU, by which the power of runs added from now on is judged.
func (c *Catalog) SetPowerLimits(watts map[string]float64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watts = watts
}

// userProfiles are kept apart by user, so that a new run costs no more than that user's profiles.
type userProfiles struct {
	book  profile.Book
	hosts map[profile.Key]hostNeeds
	known map[profile.Key]Known // nil when it has to be worked out again; never changed
}

// hostNeeds is what the runs under one key needed beside the GPU.
type hostNeeds struct {
	last, cpusFrom time.Time
	cpus           int
	memory         float64
}

func (h hostNeeds) with(run share.Run) hostNeeds {
	if run.End.After(h.last) {
		h.last = *run.End
	}
	if need := run.Usage.CPUNeed; need != nil && !run.End.Before(h.cpusFrom) {
		h.cpus, h.cpusFrom = need.CPUs(), *run.End
	}
	if rss := run.Usage.RSS; rss != nil {
		h.memory = max(h.memory, rss.Peak)
	}
	return h
}

// Add learns from a run that has ended. Adding one twice changes nothing.
func (c *Catalog) Add(run share.Run) {
	if run.End == nil || len(run.Allocations) == 0 || run.HasNote(share.NoteRefused) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.users == nil {
		c.users = map[int]*userProfiles{}
	}
	s := c.users[run.UID]
	if s == nil {
		s = &userProfiles{hosts: map[profile.Key]hostNeeds{}}
		c.users[run.UID] = s
	}
	s.book.PowerLimits = c.watts
	s.book.Add(run)
	for _, key := range profile.IdentityOf(run.Job).FiledUnder() {
		s.hosts[key] = s.hosts[key].with(run)
	}
	s.known = nil
}

// Forget drops the runs that ended before a time.
func (c *Catalog) Forget(before time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for uid, s := range c.users {
		maps.DeleteFunc(s.hosts, func(_ profile.Key, h hostNeeds) bool { return h.last.Before(before) })
		if len(s.hosts) == 0 {
			delete(c.users, uid)
		} else if s.book.Expire(before) {
			s.known = nil
		}
	}
}

// Users lists those who have profiles.
func (c *Catalog) Users() []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.users))
}

// maxProfiles bounds the file that the submit filter reads for a user. The latest are kept.
const maxProfiles = 2000

// Of gives a user's profiles. The caller must not change them.
func (c *Catalog) Of(uid int) map[profile.Key]Known {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.users[uid]
	if s == nil {
		return nil
	}
	if s.known == nil {
		all := s.book.All()
		latest := slices.SortedFunc(maps.Keys(all), func(a, b profile.Key) int { return s.hosts[b].last.Compare(s.hosts[a].last) })
		s.known = map[profile.Key]Known{}
		for _, key := range latest[:min(len(latest), maxProfiles)] {
			known := Known{Profile: all[key], HostMemory: uint64(math.Ceil(s.hosts[key].memory * hostMargin))}
			if key.Level().IsSameJob() { // another program's need says nothing of this one's
				known.CPUs = s.hosts[key].cpus
			}
			s.known[key] = known
		}
	}
	return s.known
}

// Lookup gives the closest profile that there is.
func (c *Catalog) Lookup(id profile.Identity) Known {
	if profiles := c.Of(id.UID); len(profiles) > 0 {
		for _, key := range id.Keys() {
			if known, ok := profiles[key]; ok {
				return known
			}
		}
	}
	return Known{Profile: profile.Profile{Level: profile.None}}
}
