package meter

import (
	"encoding/hex"
	"strings"
	"time"
)

// Cards is the most GPUs that a job can have on a node, and still lend them to guests.
const Cards = 16

// Now is the time on the clock that the pages use.
func Now() time.Duration { return monotonic() }

// Company is what a job is told of the other side on one of its GPUs: an owner of its guest, or a guest of
// its owners. The zero value says that there is none.
type Company struct {
	// Lasts is for how long the other side may hold memory there, should the agent never write again.
	Lasts      time.Duration
	GuestJob   uint32
	GuestBytes uint64
	// GuestRuns has the job touch its page's file at its next launch on the GPU.
	GuestRuns bool
}

// CardUse is a job's use of one of its GPUs. It is known only while the job has company there, and is busy
// otherwise. Its times are by Now.
type CardUse struct {
	Busy   bool          // It has unfinished work.
	Used   time.Duration // when it last had or launched any
	Came   time.Duration // its first launch after a guest was last let run
	Wanted time.Duration // when it last waited for memory that the other side holds
}

// Meet tells the job of its company on the GPU at this place in Settings.Cards, and then reads its use of that GPU.
// In that order, a launch is either seen or rings. It makes no system call.
func (p *Page) Meet(place int, company Company) (use CardUse, err error) {
	err = p.access(func(l *layout) {
		c, now := &l.cards[place], monotonic()
		c.guestJob.Store(uint64(company.GuestJob))
		c.guestBytes.Store(company.GuestBytes)
		c.toldAt.Store(uint64(now))
		c.sharedUntil.Store(flag(company.Lasts > 0) * uint64(now+company.Lasts))
		c.guestRuns.Store(flag(company.GuestRuns))
		for i := range l.slotsInUse() {
			live := now-duration(l.slots[i].sampledAt.Load()) <= staleTime
			use.Busy = use.Busy || live && l.idleCards[i].Load()&(1<<place) == 0
		}
		use.Used, use.Came = min(duration(c.usedAt.Load()), monotonic()), min(duration(c.cameAt.Load()), monotonic())
		use.Wanted = duration(c.wantedAt.Load())
	})
	return use, err
}

// Footprint is the memory that a job's processes hold by the interposer's count, with every context.
func (p *Page) Footprint() (bytes uint64) {
	// Read reports a damaged page.
	_ = p.access(func(l *layout) {
		p.eachProcess(l, func(_ int, s *slot, a *annex) {
			bytes += s.bytes.Load() + a.excess.Load() + min(s.hasContext.Load(), 1)*p.settings.ContextBytes
		})
	})
	return bytes
}

// Lenders lists the processes whose interposer can share a GPU with a guest, or as one. The pids come from the kernel.
func (p *Page) Lenders() (pids []int) {
	// Read reports a damaged page.
	_ = p.access(func(l *layout) {
		for i := range l.slotsInUse() {
			if l.idleCards[i].Load()&canLend == 0 {
				continue
			}
			if pid, live := p.owner(i); live {
				pids = append(pids, pid)
			}
		}
	})
	return pids
}

// Reclaiming is for how long the job has waited for memory that a guest held.
func (p *Page) Reclaiming() (waited time.Duration) {
	// Read reports a damaged page.
	_ = p.access(func(l *layout) { waited = duration(l.reclaimNs.Load()) })
	return waited
}

// HasLeft tells whether an owner has started a program without the interposer, which could not make a guest yield.
func (p *Page) HasLeft() (left bool) {
	err := p.access(func(l *layout) { left = l.leftMeter.Load() != 0 })
	return left || err != nil
}

func (s Settings) writeLending(l *layout) {
	var count uint64
	for i, uuid := range s.Cards {
		if uuid == "" {
			break
		}
		count++
		// A UUID that cannot be read matches no device, and the job then counts as using every card.
		raw, _ := hex.DecodeString(strings.ReplaceAll(strings.TrimPrefix(uuid, "GPU-"), "-", ""))
		copy(l.cards[i].uuid[:], raw)
	}
	l.isGuest.Store(flag(s.Guest))
	l.headroom.Store(s.Headroom)
	l.cardCount.Store(count)
}
