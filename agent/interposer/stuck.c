// Work that stands still may be waiting for a launch that we keep back, as the ranks of a collective do.
// From outside it looks just like a long kernel, and rescuing those would let a job queue work for ever.
// So the first rescue comes late, and what follows it tells the two apart:
//   - If the work ends just after a launch on another stream, the job is coupled. For a while its streams
//     do not wait for each other, and rescues come early.
//   - Otherwise it was a long kernel, and later rescues wait for twice its length.
// The functions need streams_lock.
#include "interposer.h"

#define FIRST_PATIENCE SECOND
#define MOST_PATIENCE (20 * SECOND)
#define COUPLED_PATIENCE (10 * MILLISECOND)
#define JUST_AFTER (100 * MILLISECOND)
#define COUPLED_FOR (60 * SECOND)

static struct {
	uint64_t moved_at, waiting_from; // by job_clock: the last progress, and that or the last write-off
	uint64_t moved_at_wall, waiting_from_wall;
	unsigned write_offs; // since the last progress
	bool written_off;    // some of that work is still unfinished
	bool stood_still;
} stuck;

// job_clock runs at the speed of the job's kernels: slower beside a neighbour, and under a cap on threads.
static uint64_t job_clock(void)
{
	uint64_t pending = page->pending_ns, behind = page->behind_ns, own = pending - MIN(behind, pending);
	uint64_t permille = page->thread_permille;
	return permille ? own / 1000 * MIN(permille, 1000) : own;
}

// The clock can step back a little, as the agent's part of it comes after the job's.
static uint64_t since(uint64_t then)
{
	uint64_t now = job_clock();
	return now - MIN(then, now);
}

bool job_is_coupled(uint64_t now) { return now < page->coupled_until; }

// job_is_stuck goes only by what was seen after our own last launch ended, which may have freed the others.
bool job_is_stuck(uint64_t now)
{
	for (int i = 0; i < slots_used(page); i++)
		if (page->annexes[i].stuck_at > stuck.moved_at_wall + MILLISECOND && slot_is_fresh(i, now))
			return true;
	return false;
}

void stuck_note_admission(bool on_empty_lane)
{
	uint64_t now = job_clock();
	POKE(page->admitted_at, now);
	if (on_empty_lane)
		POKE(page->peer_admitted_at, now);
}

static bool is_just_after(uint64_t admitted_at)
{
	return admitted_at > stuck.moved_at + COUPLED_PATIENCE / 2 && since(admitted_at) < JUST_AFTER;
}

static void learn(uint64_t now)
{
	if (is_just_after(page->peer_admitted_at)) {
		if (!job_is_coupled(now))
			page->coupled_until = now + COUPLED_FOR;
	} else if (!is_just_after(page->admitted_at) && since(stuck.moved_at) > JUST_AFTER) {
		raise_to(&page->longest_ns, since(stuck.moved_at));
		page->coupled_until = 0;
	}
}

static bool is_overdue(uint64_t now)
{
	uint64_t longest = page->longest_ns, patience = CLAMP(2 * longest, FIRST_PATIENCE, MOST_PATIENCE);
	// The wall clock is the bound for a job whose own clock has stopped, say because its page is damaged.
	return since(stuck.waiting_from) > patience || now - stuck.waiting_from_wall > 3 * MOST_PATIENCE;
}

// stuck_review is told whether launches have finished since the last call, and whether counted and excused
// ones are left. If the counted ones should now be written off, it returns how many times in a row that was so.
unsigned stuck_review(uint64_t now, bool progressed, bool counted, bool excused)
{
	if (progressed && stuck.stood_still)
		learn(now);
	stuck.written_off &= excused;
	if (progressed || (!counted && !stuck.written_off)) {
		stuck.moved_at = job_clock();
		stuck.write_offs = 0;
		stuck.stood_still = false;
	}
	if (progressed)
		stuck.moved_at_wall = now;
	bool write_off = counted && !progressed && stuck.waiting_from_wall && is_overdue(now);
	if (progressed || !counted || write_off || !stuck.waiting_from_wall) {
		stuck.waiting_from = job_clock();
		stuck.waiting_from_wall = now;
	}
	stuck.written_off |= write_off;
	stuck.write_offs += write_off;
	stuck.stood_still |= write_off || (counted && job_is_coupled(now) && since(stuck.moved_at) > COUPLED_PATIENCE);
	POKE(annex->stuck_at, stuck.stood_still || stuck.written_off ? now : 0);
	return write_off ? stuck.write_offs : 0;
}

void stuck_after_fork(void) { stuck = (__typeof__(stuck)){0}; }
