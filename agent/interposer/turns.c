// A job's processes take turns at queueing work, so that it is the job that has a share, not each of them.
// Each holds a part of the job's turn while it has work queued, and the parts add up to one at most.
// The functions need streams_lock. Between processes there is no lock, and a stale one is ignored.
#include "interposer.h"

#define TURN_LENGTH (20 * MILLISECOND) // a hand-over leaves the GPU idle for about 0.2 ms

static uint64_t began_at;

static struct annex *longest_waiting(uint64_t now)
{
	struct annex *longest = NULL;
	uint64_t earliest = UINT64_MAX;
	for (int i = 0; i < slots_used(page); i++) {
		uint64_t since = page->annexes[i].waiting_since;
		if (since && since < earliest && slot_is_fresh(i, now)) {
			earliest = since;
			longest = &page->annexes[i];
		}
	}
	return longest;
}

static uint64_t held_by_others(uint64_t now)
{
	uint64_t held = 0;
	for (int i = 0; i < slots_used(page); i++)
		if (&page->annexes[i] != annex && slot_is_fresh(i, now))
			held += MIN(page->annexes[i].turn, WHOLE_TURN);
	return held;
}

// turn_take tells whether the process may queue more work. If not, it has a place among those that wait.
bool turn_take(uint64_t part, uint64_t now)
{
	struct annex *next = longest_waiting(now);
	bool is_next = !next || next == annex;
	if (is_next || (!annex->waiting_since && now - began_at < TURN_LENGTH)) {
		// Announcing before looking means that two processes cannot both miss each other.
		uint64_t before = atomic_exchange(&annex->turn, CLAMP(part, 1, WHOLE_TURN));
		if (annex->turn + held_by_others(now) <= WHOLE_TURN) {
			began_at = is_next ? now : began_at;
			turn_stop_waiting();
			return true;
		}
		annex->turn = before;
	}
	if (!annex->waiting_since)
		annex->waiting_since = now;
	return false;
}

void turn_release(uint64_t now)
{
	if (!PEEK(annex->turn))
		return;
	annex->turn = 0;
	struct annex *next = longest_waiting(now);
	if (next)
		futex_wake(&next->wake);
}

void turn_stop_waiting(void) { POKE(annex->waiting_since, 0); }
