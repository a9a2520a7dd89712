package meter

import (
	"sync/atomic"
	"time"
)

// Buckets is the length of a histogram. Bucket i counts lengths in [2^i, 2^(i+1)) µs;
// the first also takes anything shorter and the last anything longer.
const Buckets = 24

// Slots is how many processes of one job can use the GPU at once. One more is refused its context.
const Slots = 4096

// MaxProcesses is how many CUDA processes a page of the first release has room for.
//
// Deprecated: use Slots.
const MaxProcesses = firstReleaseSlots

// The rest of this file mirrors agent/interposer/page.h, which explains the fields.
const (
	pageMagic = 0x0001544e45544f43
	hintBytes = 256
	uuidBytes = 96
	staleTime = 100 * time.Millisecond

	firstReleaseSlots = 64

	gateHold = 1
	gatePace = 2
	gateRing = 4
	gateCall = 8

	dying        = 1
	acknowledged = 2

	canLend = 1 << 62
)

type slot struct {
	sampledAt  atomic.Uint64
	bytes      atomic.Uint64
	hasContext atomic.Uint64
	dying      atomic.Uint64
}

type annex struct {
	inUse        atomic.Uint64
	mostBytes    atomic.Uint64
	changes      atomic.Uint64
	excess       atomic.Uint64
	turn         atomic.Uint64
	waitingSince atomic.Uint64
	stuckAt      atomic.Uint64
	wake         atomic.Uint32
	unmeasured   atomic.Uint32
}

type masks struct {
	pending atomic.Uint64
	wanting atomic.Uint64
}

type card struct {
	uuid        [16]byte
	toldAt      atomic.Uint64
	sharedUntil atomic.Uint64
	guestJob    atomic.Uint64
	guestBytes  atomic.Uint64
	guestRuns   atomic.Uint64

	usedAt   atomic.Uint64
	cameAt   atomic.Uint64
	wantedAt atomic.Uint64
}

type layout struct {
	magic             atomic.Uint64
	memoryLimit       atomic.Uint64
	contextBytes      atomic.Uint64
	terminateOnSignal atomic.Uint64
	gate              atomic.Uint32
	_                 uint32
	leaseUntil        atomic.Uint64
	quotaNs           atomic.Uint64
	behindPermille    atomic.Uint64
	behindNs          atomic.Uint64
	heldNs            atomic.Uint64
	hint              [hintBytes]byte

	attached         atomic.Uint64
	sampledAt        atomic.Uint64
	masks            masks
	pendingNs        atomic.Uint64
	contextNs        atomic.Uint64
	launches         atomic.Uint64
	burstsEnded      atomic.Uint64
	mergedNs         atomic.Uint64
	memoryGeneration atomic.Uint64
	memoryPeak       atomic.Uint64
	refusals         atomic.Uint64
	largestRefused   atomic.Uint64
	bursts           [Buckets]atomic.Uint64
	gaps             [Buckets]atomic.Uint64
	slots            [Slots]slot

	measuresOnRequest atomic.Uint64
	overdraft         atomic.Uint64
	overdrawn         atomic.Uint64
	threadPermille    atomic.Uint64
	restNs            atomic.Uint64
	lostNs            atomic.Uint64
	gpuUUID           [uuidBytes]byte

	slotsUsed        atomic.Uint64
	coupledUntil     atomic.Uint64
	admittedFreelyAt atomic.Uint64
	peerAdmittedAt   atomic.Uint64
	suspectedAt      atomic.Uint64
	longestNs        atomic.Uint64
	restUntil        atomic.Uint64
	moreMasks        [Slots/64 - 1]masks
	annexes          [Slots]annex

	isGuest   atomic.Uint64
	headroom  atomic.Uint64
	cardCount atomic.Uint64
	cards     [Cards]card

	reclaimNs        atomic.Uint64
	reclaimCountedAt atomic.Uint64
	leftMeter        atomic.Uint64
	idleCards        [Slots]atomic.Uint64
	stoppedProcesses atomic.Uint64
}

// slotsInUse bounds a search of the slots. Processes of the first release do not count themselves.
func (l *layout) slotsInUse() int {
	return int(min(max(l.slotsUsed.Load(), firstReleaseSlots), Slots))
}
