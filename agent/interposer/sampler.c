// A thread that asks the driver, at random moments, whether the process has unfinished work.
// Sampling costs launches nothing, needs no sync from the program, and is unbiased for any kernel length.
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "interposer.h"

// The periods are not round, so that they keep step neither with the scheduler nor with a program's timer.
#define SHARED_PERIOD (1013 * MICROSECOND) // while the scheduler acts on the samples
#define LONE_PERIOD (4051 * MICROSECOND)   // a sample takes a core from the program for some tens of µs
#define DOZE_PERIOD (10 * MILLISECOND)
#define DOZE_AFTER (200 * MILLISECOND)
#define HEARTBEAT_PERIOD (STALE_NS / 3)
#define BLOCKED_AFTER (150 * MICROSECOND) // a question that the driver answers at once takes a few µs
#define MERGE_GAP (2 * MILLISECOND)

// Written by the sampler's thread alone, apart from stopped, which is under streams_lock.
static struct sampler {
	bool stopped, pending;
	uint64_t launched;
	uint64_t sampled_at, wanted_at, merged_from;
	uint64_t burst_time;
} sampler;

static _Atomic uint32_t wake;
static atomic_bool parked;

static bool count_launches(void)
{
	uint64_t fresh = streams_launched() - sampler.launched;
	sampler.launched += fresh;
	page->launches += fresh;
	return fresh > 0;
}

static void merge_bursts(uint64_t now)
{
	if (sampler.wanted_at < sampler.sampled_at && now - sampler.wanted_at > MERGE_GAP + SHARED_PERIOD)
		sampler.merged_from = sampler.sampled_at;
	sampler.wanted_at = now;
	page->merged_ns = now - sampler.merged_from;
}

static bool dozing(void) { return sampler.sampled_at - sampler.wanted_at > DOZE_AFTER; }

// A doze is too long to leave to chance: a short burst would count as nothing, or as a whole period.
// So work that began during one is counted by the host's clock.
static void count_work_begun_in_doze(bool pending, uint64_t now)
{
	uint64_t in_bursts = burst_time(now);
	if ((pending || !burst_is_open) && in_bursts > sampler.burst_time) {
		page->pending_ns += MIN(in_bursts - sampler.burst_time, DOZE_PERIOD);
		page->context_ns += MIN(in_bursts - sampler.burst_time, DOZE_PERIOD);
	}
}

// sample needs streams_lock. It returns whether the job has just fallen idle.
static bool sample(uint64_t asked_at, bool maybe_pending, bool others_pending)
{
	bool launched = count_launches(), pending = streams_poll(true);
	uint64_t now = clock_ns();
	// A copy that waits for the GPU can block every other call until the GPU is idle. The answer is
	// then always "idle", and it is the wait that tells the truth about the moment of asking.
	bool blocked = maybe_pending && now - asked_at > BLOCKED_AFTER;
	// Idle means for a whole period, not just between a sync and the next launch.
	bool wanting = pending || blocked || launched || gate_waiters || sampler.pending;
	queue_review(now);

	if (dozing() && launched && !others_pending)
		count_work_begun_in_doze(pending || blocked, asked_at);
	if (pending && !burst_is_open)
		burst_open(0);
	// With launches still to be counted, the burst has only just begun.
	if (!pending && streams_launched() == sampler.launched)
		burst_close(blocked ? now : now - (now - sampler.sampled_at) / 2);
	if (wanting)
		merge_bursts(now);
	sampler.sampled_at = now;
	sampler.burst_time = burst_time(now);
	sampler.pending = pending || blocked;
	lending_publish(now);
	return publish(now, sampler.pending, wanting);
}

// All of a job's processes sample at the same moments, since only then do their samples give the time
// in which any was pending. Each period has one moment, at a place that depends on the job.
static uint64_t next_moment(uint64_t period, uint64_t now)
{
	uint64_t job = 0;
	for (const char *letter = page_path(); *letter; letter++)
		job = job * 131 + *letter;
	for (uint64_t count = now / period;; count++) {
		uint64_t mixed = (count + job) * UINT64_C(0x9e3779b97f4a7c15);
		mixed = (mixed ^ mixed >> 32) * UINT64_C(0xd6e8feb86659fd93);
		uint64_t moment = count * period + (mixed >> 32) % period;
		if (moment > now)
			return moment;
	}
}

static void wait_for_next_sample(uint32_t gate)
{
	// While launches wait and nothing is queued, every sample would say the same.
	uint32_t seen = wake;
	parked = true;
	if (gate_waiters && !sampler.pending && !streams_unfinished())
		futex_wait(&wake, seen, STALE_NS);
	parked = false;

	bool acted_on = (gate && page->quota_ns < LONE_QUOTA) || (always_paced && slots_used(page) > 1);
	uint64_t now = clock_ns(), moment = next_moment(acted_on ? SHARED_PERIOD : LONE_PERIOD, now);
	sleep_ns(dozing() ? DOZE_PERIOD : moment - now);
}

void sampler_wake(void)
{
	if (parked)
		futex_wake(&wake);
}

// A sampler that gets a core only once the program sleeps would see it only just after its launches.
// From Linux 6.12, a thread that asks for short slices runs as soon as it wakes.
static void ask_to_be_punctual(void)
{
	struct {
		uint32_t size, policy;
		uint64_t flags;
		uint32_t nice, priority;
		uint64_t slice, deadline, period;
	} attributes = {0};
	prctl(PR_SET_TIMERSLACK, 1);
	if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) || attributes.policy != SCHED_OTHER)
		return;
	attributes.slice = 100 * MICROSECOND;
	syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static void read_standing_orders(void)
{
	always_paced = page->thread_permille && page->thread_permille < 1000;
	announcing = lending_is_on(page);
	always_checked = page->overdrawn || announcing;
	if (dying)
		always_checked = true;
}

static void *take_samples(void *unused)
{
	prctl(PR_SET_NAME, "cotenant");
	ask_to_be_punctual();
	for (;;) {
		// The driver, or a thread that is inside it, may keep us waiting, so the likely answer goes out first.
		uint64_t asked_at = clock_ns();
		bool maybe_pending = streams_unfinished() && !sampler.stopped, others_pending = pending_processes() > 0;
		if (maybe_pending && !sampler.pending)
			publish(asked_at, true, true);
		pthread_mutex_lock(&streams_lock);
		bool stopped = sampler.stopped;
		bool fell_idle = stopped ? publish(clock_ns(), false, false) : sample(asked_at, maybe_pending, others_pending);
		pthread_mutex_unlock(&streams_lock);
		if (stopped)
			return unused;
		uint32_t gate = gate_state(clock_ns());
		if (fell_idle && (gate & GATE_RING))
			ring_agent();
		read_standing_orders();
		wait_for_next_sample(gate);
	}
}

// This thread never calls the driver, so a process whose sampler is blocked is not taken for stopped.
static void *beat(void *unused)
{
	prctl(PR_SET_NAME, "cotenant-alive");
	for (;;) {
		sleep_ns(HEARTBEAT_PERIOD);
		publish_time(clock_ns());
	}
	return unused;
}

// stop runs at exit. It was registered after the driver's own handler, and so runs before it.
static void stop(void)
{
	if (!page)
		return;
	// exit may have been called by a signal handler that interrupted the lock's holder.
	for (int tries = 0; pthread_mutex_trylock(&streams_lock); tries++) {
		if (tries == 1000)
			return;
		sleep_ns(MILLISECOND);
	}
	uint64_t now = clock_ns();
	sampler.stopped = true;
	count_launches();
	burst_close(now);
	turn_stop_waiting();
	turn_release(now);
	if (publish(now, false, false) && (page->gate & GATE_RING))
		ring_agent();
	pthread_mutex_unlock(&streams_lock);
}

static bool start_thread(void *(*run)(void *))
{
	sigset_t all, previous;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &previous);
	pthread_t thread;
	bool started = !pthread_create(&thread, NULL, run, NULL);
	pthread_sigmask(SIG_SETMASK, &previous, NULL);
	return started && !pthread_detach(thread);
}

bool sampler_start(void)
{
	uint64_t now = clock_ns();
	sampler = (struct sampler){.sampled_at = now, .wanted_at = now, .merged_from = now};
	parked = false;
	read_standing_orders();
	return start_thread(take_samples) && start_thread(beat) && !atexit(stop);
}
