// What a launch goes through when it may have to wait.
#include "interposer.h"

#define LONGEST_LEASE SECOND
#define SHORTEST_POLL (20 * MICROSECOND)
#define LONGEST_POLL (400 * MICROSECOND)
#define LONGEST_SLEEP (10 * MILLISECOND) // the job may get stuck, or a process that we wait for may die

atomic_int gate_waiters;
atomic_bool always_paced;   // whatever the agent says: a job with a cap under MPS
atomic_bool always_checked; // the process is dying or announces its launches, or the job is far past its memory limit

// Threads get their batches in the order in which they asked, and only the first one polls the driver.
static struct waiter {
	_Atomic uint32_t wake;
	struct waiter *next;
} *line; // under streams_lock

// gate_state is the agent's order. Once its lease has run out, a guest is held and any other job is free.
uint32_t gate_state(uint64_t now)
{
	uint32_t state = page->gate;
	uint64_t until = page->lease_until;
	uint32_t lapsed = page->is_guest ? GATE_HOLD | GATE_PACE : 0;
	if (state == lapsed || (now < until && until - now <= LONGEST_LEASE))
		return state;
	atomic_compare_exchange_strong(&page->gate, &state, lapsed);
	return lapsed;
}

static struct waiter **place_of(struct waiter *waiter)
{
	struct waiter **link = &line;
	while (*link != waiter)
		link = &(*link)->next;
	return link;
}

static void leave_line(struct waiter *waiter)
{
	bool was_first = line == waiter;
	*place_of(waiter) = waiter->next;
	if (was_first && line)
		futex_wake(&line->wake);
	if (was_first)
		turn_stop_waiting();
}

// wait_for_batch returns for how long the launch was held.
static uint64_t wait_for_batch(struct lane *lane)
{
	struct waiter self = {0};
	bool waited = false;
	pthread_mutex_lock(&streams_lock);
	uint64_t now = clock_ns(), start = now, held = 0;
	*place_of(NULL) = &self;
	for (;;) {
		uint32_t gate = gate_state(now), own_wake = self.wake, turn_wake = annex->wake;
		bool first = line == &self;
		enum obstacle obstacle = queue_admit(lane, gate, first, now);
		if (obstacle == NO_OBSTACLE)
			break;
		if (!waited) {
			gate_waiters++;
			publish_wanting();
			waited = true;
		}
		uint64_t asleep_at = now, rest = page->rest_until - now;
		pthread_mutex_unlock(&streams_lock);
		if (obstacle == HOLD && (first || job_is_coupled(now)))
			futex_wait(&page->gate, gate, LONGEST_SLEEP);
		else if (obstacle == TURN)
			futex_wait(&annex->wake, turn_wake, LONGEST_SLEEP);
		else if (obstacle == REST)
			futex_wait(&self.wake, own_wake, MIN(rest, LONGEST_SLEEP));
		else if (obstacle == WINDOW)
			futex_wait(&self.wake, own_wake, CLAMP((now - start - held) / 8, SHORTEST_POLL, LONGEST_POLL));
		else
			futex_wait(&self.wake, own_wake, 5 * LONGEST_SLEEP);
		pthread_mutex_lock(&streams_lock);
		now = clock_ns();
		if (obstacle != WINDOW)
			held += now - asleep_at;
	}
	leave_line(&self);
	pthread_mutex_unlock(&streams_lock);
	if (waited) {
		gate_waiters--;
		sampler_wake();
	}
	return held;
}

// Memory that the driver takes by itself, for modules, graphs and stacks, cannot be refused beforehand.
// On a full GPU it is the launch that fails, and so it is here.
static bool is_overdrawn(void)
{
	return PEEK(page->overdrawn) && !pools_make_room(page->overdraft) && !ledger_refuse(ledger_job_total(page));
}

// gate_pass waits until a launch may go, and gives the lane to count it on, or NULL if it does not count.
// It returns false if the launch must fail for want of memory.
bool gate_pass(CUstream stream, struct lane **lane)
{
	*lane = NULL;
	if (!attach() || (PEEK(captures) && is_capturing(stream)))
		return true;
	if (is_overdrawn())
		return false;
	struct lane *own = *lane = lane_for(stream);
	uint32_t gate = PEEK(page->is_guest) ? gate_state(clock_ns()) : PEEK(page->gate);
	if ((gate & GATE_CALL) && !PEEK(burst_is_open)) {
		publish_wanting();
		ring_agent();
	}
	bool paced = (gate & GATE_PACE) || PEEK(always_paced);
	bool must_ask = own && ((gate & GATE_HOLD) || (paced && PEEK(own->launched) >= PEEK(own->allowed)));
	uint64_t held = must_ask ? wait_for_batch(own) : 0;
	while (PEEK(dying))
		sleep_ns(MILLISECOND);
	if (!PEEK(burst_is_open))
		burst_open(held);
	if (PEEK(announcing))
		lending_announce(own);
	return true;
}

void gate_after_fork(void)
{
	gate_waiters = 0;
	always_paced = always_checked = false;
	line = NULL;
}
