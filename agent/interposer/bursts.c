// A burst runs from a launch on an idle process until all its work is seen to be done, be it
// after a sync or by the sampler. A gap runs from there to the next launch.
#include "interposer.h"

atomic_bool burst_is_open;

static word opened_at; // 0 between bursts
static word held_before;
static uint64_t closed_at, closed_total;

// burst_open is on the launch path, so it leaves the counting to burst_close.
void burst_open(uint64_t held_ns)
{
	if (!PEEK(opened_at)) {
		POKE(held_before, held_ns);
		POKE(opened_at, clock_ns());
	}
	POKE(burst_is_open, true);
}

static void count(word *histogram, uint64_t ns)
{
	int bucket = 63 - __builtin_clzll(ns / MICROSECOND | 1);
	histogram[MIN(bucket, BUCKETS - 1)]++;
}

// burst_close needs streams_lock, as does burst_time.
void burst_close(uint64_t at)
{
	uint64_t start = opened_at, held = held_before;
	opened_at = 0;
	burst_is_open = false;
	if (!start)
		return;
	uint64_t length = MAX(at, start) - start;
	uint64_t behind = gate_state(at) ? page->behind_permille : 0;
	count(page->bursts, length - length * MIN(behind, 1000) / 1000);
	if (closed_at)
		count(page->gaps, MAX(start - held, closed_at) - closed_at);
	page->bursts_ended++;
	closed_total += length;
	closed_at = start + length;
}

// burst_time is the length of all bursts up to now.
uint64_t burst_time(uint64_t now)
{
	uint64_t start = opened_at;
	return closed_total + (start && start < now ? now - start : 0);
}

// burst_settle follows a sync. That covers one stream or event, so the others have to be asked.
void burst_settle(void)
{
	if (!PEEK(opened_at) || pthread_mutex_trylock(&streams_lock))
		return;
	bool pending = streams_poll(false);
	uint64_t now = clock_ns();
	if (!pending)
		burst_close(now);
	queue_review(now);
	pthread_mutex_unlock(&streams_lock);
}

void bursts_after_fork(void)
{
	burst_is_open = false;
	opened_at = closed_at = closed_total = 0;
}
