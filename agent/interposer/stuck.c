// Work that stands still may be waiting for a launch that we keep back, as the ranks of a collective do.
// From outside it looks just like a long kernel, and rescuing those would let a job queue work for ever.
// So the first rescue comes late, and each later one waits for twice as long as work has ever stood still.
// A long kernel then ends by itself. Work that twice ends only after a rescue on another stream shows
// that the job is coupled: for a while its streams do not wait for each other, and rescues come early.
// The functions need streams_lock.
#include "interposer.h"

#define FIRST_PATIENCE SECOND
#define MOST_PATIENCE (20 * SECOND)
#define COUPLED_PATIENCE (10 * MILLISECOND)
#define COUPLED_FOR (600 * SECOND)

static struct {
	uint64_t moved_at, waiting_from; // by job_clock: the last progress, and that or the last write-off
	uint64_t moved_at_wall, waiting_from_wall;
	unsigned write_offs; // since the last progress
	bool written_off;    // some of that work is still unfinished
	uint64_t stopped_at, written_off_at; // by job_clock: when that work last moved, and when we gave up on it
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
bool job_may_be_coupled(void) { return page->suspected_at != 0; }

// job_is_stuck goes only by what was seen after our own last launch ended, which may have freed the others.
bool job_is_stuck(uint64_t now)
{
	for (int i = 0; i < slots_used(page); i++)
		if (page->annexes[i].stuck_at > stuck.moved_at_wall + MILLISECOND && slot_is_fresh(i, now))
			return true;
	return false;
}

// A launch that is itself a rescue must stand still for longer before it brings on another, and the longer
// the further into the hold it came. Otherwise ordinary kernels would rescue each other for ever.
void stuck_note_admission(struct lane *lane, bool is_rescue)
{
	uint64_t now = job_clock();
	if (!is_rescue)
		POKE(page->admitted_freely_at, now);
	lane->patience = MIN(COUPLED_PATIENCE + 2 * since(page->admitted_freely_at), MOST_PATIENCE);
	if (lane->finished >= lane->launched) {
		POKE(page->peer_admitted_at, now);
		lane->moved_at = now;
	}
}

static bool a_lane_stands_still(void)
{
	bool any = false;
	uint64_t now = job_clock();
	EACH_LANE(lane) {
		uint64_t finished = lane->finished;
		if (finished != lane->moved_to)
			lane->moved_at = now;
		lane->moved_to = finished;
		any |= finished < lane->launched && now > lane->moved_at + lane->patience;
	}
	return any;
}

// learn follows the end of work that was written off.
static void learn(uint64_t now)
{
	if (job_is_coupled(now))
		return;
	uint64_t suspected_at = page->suspected_at;
	bool freed = page->peer_admitted_at + COUPLED_PATIENCE > stuck.written_off_at;
	// Several ranks see the same meeting end, which is one sign and not two.
	if (freed && suspected_at && suspected_at < stuck.written_off_at) {
		page->coupled_until = now + COUPLED_FOR;
		page->longest_ns = 0;
		return;
	}
	if (freed && !suspected_at)
		page->suspected_at = job_clock();
	raise_to(&page->longest_ns, since(stuck.stopped_at));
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
	if (stuck.written_off && !excused)
		learn(now);
	stuck.written_off &= excused;
	if (progressed || (!counted && !stuck.written_off)) {
		stuck.moved_at = job_clock();
		stuck.write_offs = 0;
	}
	if (progressed)
		stuck.moved_at_wall = now;
	bool write_off = counted && !progressed && stuck.waiting_from_wall && is_overdue(now);
	if (progressed || !counted || write_off || !stuck.waiting_from_wall) {
		stuck.waiting_from = job_clock();
		stuck.waiting_from_wall = now;
	}
	if (write_off && !stuck.written_off) {
		stuck.stopped_at = stuck.moved_at;
		stuck.written_off_at = job_clock();
	}
	stuck.written_off |= write_off;
	stuck.write_offs += write_off;
	bool stands_still = a_lane_stands_still() && (stuck.written_off || job_is_coupled(now));
	POKE(annex->stuck_at, stands_still ? now : 0);
	return write_off ? stuck.write_offs : 0;
}

void stuck_after_fork(void) { stuck = (__typeof__(stuck)){0}; }
