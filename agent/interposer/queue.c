// How much work a process may have queued. Queued work cannot be held back, so a hold takes effect only
// as fast as the job's queues drain. The bound is a window of launches, for all threads and streams
// together, sized from how long the last ones took. A lane draws on it in batches, with an event
// behind each. The functions need streams_lock.
#include <stdlib.h>

#include "interposer.h"

#define MPS_QUEUE (20 * MILLISECOND)
#define RESTING_QUEUE (10 * MILLISECOND)
#define LONG_LAUNCH (100 * MILLISECOND) // two of these at once would be too coarse a step

enum {
	LARGEST_BATCH = 512,
	// Beside a neighbour, the window passes this size only if it keeps the program waiting. It is
	// what a program that turns from tiny kernels to long ones can queue before that is seen.
	FREE_WINDOW = 64,
};

struct terms {
	bool paced, lone;
	uint64_t queue_ns, rest_ns;
};

struct tally {
	uint64_t finished;
	uint64_t counted; // launches that are unfinished, or allowed and still to come
	unsigned lanes;	  // with any of those
	CUcontext context; // of one of them
	bool excused;
};

static struct queue {
	uint64_t launch_ns; // the time that a launch has taken lately; 0 is unknown
	uint64_t ceiling;   // of the window, which at most doubles at each estimate
	unsigned extra;	    // launches let through for work that stands still
	bool used_up, waited;
	bool round_is_open; // nothing has been seen to finish since the queue was empty

	struct tally tally;
	uint64_t reviewed_at;
	uint64_t busy_ns, done; // since the last estimate
} queue;

static struct terms terms_under(uint32_t gate)
{
	// Under MPS, a job's first process is paced too, so that a second one never finds minutes of work queued.
	if (!(gate & GATE_PACE) && slots_used(page) == 1)
		return (struct terms){.paced = always_paced, .lone = true, .queue_ns = LONE_QUOTA / 2};
	if (!(gate & GATE_PACE))
		return (struct terms){.paced = always_paced, .queue_ns = MPS_QUEUE};
	uint64_t quota = page->quota_ns, rest = page->rest_ns;
	if (quota >= LONE_QUOTA)
		return (struct terms){.paced = true, .lone = true, .queue_ns = quota / 2 / MAX(slots_used(page), 1)};
	return (struct terms){.paced = true, .queue_ns = rest ? RESTING_QUEUE : quota / 2, .rest_ns = rest};
}

static uint64_t counted_on(struct lane *lane)
{
	uint64_t to = MAX(lane->launched, lane->allowed), from = MAX(lane->finished, lane->excused);
	return to - MIN(from, to);
}

static struct tally take_tally(void)
{
	struct tally tally = {0};
	EACH_LANE(lane) {
		uint64_t launched = lane->launched, finished = lane->finished;
		// A lane that has run dry gives back the rest of its batch, unless it has yet to begin it.
		if (MAX(finished, lane->excused) >= launched && launched > lane->allowed_from)
			POKE(lane->allowed, 0);
		uint64_t counted = counted_on(lane);
		tally.finished += finished;
		tally.counted += counted;
		tally.lanes += counted > 0;
		if (counted)
			tally.context = lane->context;
		tally.excused |= lane->excused > finished;
	}
	return tally;
}

static uint64_t window(struct terms terms)
{
	if (!queue.launch_ns)
		return MAX(queue.extra, 1);
	// A second launch keeps the GPU busy while we learn that the first is done.
	uint64_t least = queue.launch_ns > LONG_LAUNCH || terms.rest_ns ? 1 : 2;
	return MAX(MIN(terms.queue_ns / queue.launch_ns, queue.ceiling), least);
}

static void estimate(struct terms terms)
{
	uint64_t size = window(terms), largest = terms.lone ? 2 * LARGEST_BATCH * MAX(queue.tally.lanes, 1) : LARGEST_BATCH;
	// Launches are seen to finish a batch at a time, so a few of them say little.
	if (queue.done < size / 2 && queue.busy_ns < 2 * terms.queue_ns)
		return;
	bool grows = queue.waited || (queue.used_up && (terms.lone || size < FREE_WINDOW));
	queue.ceiling = grows ? MAX(MIN(2 * size, largest), size) : size;
	queue.launch_ns = MAX(queue.busy_ns / queue.done, 1);
	queue.busy_ns = queue.done = queue.extra = 0;
	queue.used_up = queue.waited = false;
}

static void write_off(unsigned times)
{
	EACH_LANE(lane) {
		lane->excused = lane->launched;
		lane->allowed = 0;
	}
	queue.launch_ns = 0;
	queue.extra = times;
}

// Under MPS, processes that the user has capped further fit into the job's cap side by side.
static uint64_t part_of_cap(void)
{
	static uint64_t part;
	if (!part) {
		const char *variable = getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
		double percent = variable ? strtod(variable, NULL) : 0, cap = page->thread_permille / 10.0;
		part = percent > 0 && percent < cap ? MAX(percent / cap * WHOLE_TURN, 1) : WHOLE_TURN;
	}
	return part;
}

// With nobody to protect yet, processes run side by side while their queues together are short.
static uint64_t part_of_turn(struct terms terms, uint64_t launches)
{
	if (!terms.lone)
		return part_of_cap();
	return queue.launch_ns ? launches * queue.launch_ns / (LONE_QUOTA / 2 / WHOLE_TURN) : WHOLE_TURN;
}

// queue_review takes in what has been seen to finish. It asks the driver nothing.
void queue_review(uint64_t now)
{
	struct terms terms = terms_under(page->gate);
	struct tally tally = take_tally();
	uint64_t done = tally.finished - queue.tally.finished;
	now = MAX(now, queue.reviewed_at);
	if (queue.tally.counted || queue.tally.excused)
		queue.busy_ns += now - queue.reviewed_at;
	queue.reviewed_at = now;
	if (done) {
		queue.done += done;
		queue.round_is_open = false;
		estimate(terms);
	}
	if (done && terms.rest_ns)
		page->rest_until = MAX(page->rest_until, now) + done * terms.rest_ns;
	bool restrained = terms.paced || (page->gate & GATE_HOLD);
	unsigned write_offs = stuck_review(now, done > 0, restrained && tally.counted, tally.excused);
	if (write_offs) {
		write_off(write_offs);
		tally = take_tally();
	}
	queue.tally = tally;
	// A program that has let its queue run dry may turn to other kernels next.
	if (!tally.counted && !gate_waiters && !terms.lone)
		queue.ceiling = MIN(queue.ceiling, FREE_WINDOW);
	if (!tally.counted)
		turn_release(now);
	else if (terms.paced && !annex->turn) // the work was queued before there were turns
		annex->turn = MIN(part_of_turn(terms, tally.counted), WHOLE_TURN);
}

static uint64_t batch_for(struct lane *lane, struct terms terms)
{
	unsigned sharing = queue.tally.lanes + !counted_on(lane);
	return CLAMP(window(terms) / (terms.rest_ns ? sharing : 2 * sharing), 1, LARGEST_BATCH);
}

static bool window_has_room(struct lane *lane, struct terms terms)
{
	uint64_t counted = queue.tally.counted, wanted = counted + batch_for(lane, terms);
	// Each context with work gets a slice of the GPU, or under MPS a cap, so they take turns as processes do.
	if (counted && lane->context != queue.tally.context && (!terms.lone || always_paced))
		return false;
	if (!terms.rest_ns)
		return !counted || wanted <= window(terms);
	// A job that rests works in rounds, with one batch for each lane. A rest must not overlap its work.
	return !counted || (queue.round_is_open && !counted_on(lane) && wanted <= 2 * window(terms));
}

// Batches that were given while fewer lanes had work are too large now, and would keep the new lanes
// waiting for launches that may never come.
static void trim_batches(uint64_t batch)
{
	EACH_LANE(lane)
		if (lane->allowed > lane->launched + batch)
			POKE(lane->allowed, lane->launched + batch);
}

static enum obstacle allow(struct lane *lane, uint64_t batch, bool is_rescue)
{
	stuck_note_admission(lane, is_rescue);
	queue.tally.context = lane->context;
	queue.round_is_open |= !queue.tally.counted;
	queue.tally.lanes += !counted_on(lane);
	queue.tally.counted += batch;
	lane->allowed_from = lane->launched;
	POKE(lane->allowed, lane->launched + batch);
	return NO_OBSTACLE;
}

// queue_admit gives a lane its next batch, or says what it has to wait for.
enum obstacle queue_admit(struct lane *lane, uint32_t gate, bool first_in_line, uint64_t now)
{
	struct terms terms = terms_under(gate);
	bool held = gate & GATE_HOLD, coupled = job_is_coupled(now);
	if (!held && !terms.paced)
		return NO_OBSTACLE;
	if (!first_in_line && !coupled && !held && lane->marker_count)
		return LINE;

	queue.used_up |= lane->allowed > lane->allowed_from + 1 ? lane->launched >= lane->allowed : queue.tally.counted > 0;
	POKE(lane->allowed, 0);
	if (lane_poll(lane))
		lane_mark(lane);
	queue_review(now);
	if (first_in_line && !window_has_room(lane, terms)) {
		trim_batches(batch_for(lane, terms));
		streams_poll(false);
		queue_review(now);
	}

	bool empty = !counted_on(lane), rescued = empty && job_is_stuck(now);
	bool resting = terms.rest_ns && now < page->rest_until;
	if ((held || resting) && !rescued)
		return held ? HOLD : REST;
	if (empty && (coupled || !terms.paced || (rescued && job_may_be_coupled())))
		return allow(lane, 1, held || resting);
	if (!first_in_line)
		return LINE;
	if (!window_has_room(lane, terms)) {
		queue.waited = true;
		return WINDOW;
	}
	uint64_t batch = held ? 1 : batch_for(lane, terms);
	if (!coupled && !turn_take(part_of_turn(terms, queue.tally.counted + batch), now))
		return queue.tally.counted ? WINDOW : TURN;
	return allow(lane, batch, held || resting);
}

void queue_after_fork(void) { queue = (struct queue){0}; }
