// The job's memory total, and its limit.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "interposer.h"

static atomic_flag refusal_said;
static __thread bool changing;
static uint64_t contexts; // of this process; contexts.c opens and closes one at a time

static uint64_t saturating_add(uint64_t a, uint64_t b) { return a + b < a ? UINT64_MAX : a + b; }

// total_with is the job's total if it had so many more contexts. The first context is outside the limit.
// It leaves out the slots of processes that have ended, however they did.
static uint64_t total_with(const struct page *job, uint64_t more_contexts)
{
	uint64_t total = 0, count = more_contexts;
	for (int i = 0, end = MAX(slots_used(job), FIRST_RELEASE_SLOTS); i < end; i++) {
		const struct slot *other = &job->slots[i];
		if ((other->bytes || other->has_context) && slot_is_live(i)) {
			total = saturating_add(total, saturating_add(other->bytes, job->annexes[i].excess));
			count += other->has_context != 0;
		}
	}
	return saturating_add(total, count > 1 ? (count - 1) * job->context_bytes : 0);
}

uint64_t ledger_job_total(const struct page *job) { return total_with(job, 0); }

// ledger_room is the largest allocation that the limit would allow.
uint64_t ledger_room(const struct page *job)
{
	uint64_t limit = job->memory_limit, total = ledger_job_total(job);
	return (limit - MIN(total, limit)) / GRANULE * GRANULE;
}

bool ledger_is_within(uint64_t overdraft)
{
	return !page->memory_limit || ledger_job_total(page) <= saturating_add(page->memory_limit, overdraft);
}

// claim adds bytes, or the process's first context, if the job stays within its limit, and gives the total needed.
// It starts over if another claim succeeded meanwhile, so no process ever waits for another.
static bool claim(uint64_t bytes, bool context, uint64_t *needed)
{
	for (;;) {
		uint64_t generation = page->memory_generation, limit = page->memory_limit;
		*needed = saturating_add(total_with(page, context), bytes);
		if (limit && *needed > limit)
			return false;
		ledger_adjust(bytes);
		slot->has_context += context;
		if (atomic_compare_exchange_strong(&page->memory_generation, &generation, generation + 1))
			return true;
		slot->has_context -= context;
		ledger_release(bytes);
	}
}

// size_text rounds as share.FormatSize does, so that a limit reads the same in every message.
static const char *size_text(char text[32], uint64_t bytes)
{
	if (bytes < UINT64_C(1) << 30)
		snprintf(text, 32, "%.0f MiB", (double)bytes / (1 << 20));
	else
		snprintf(text, 32, "%.1f GiB", (double)bytes / (1 << 30));
	return text;
}

// musl lacks it, and its programs must still start.
#pragma weak on_exit

// The process that counts in page->stopped_processes. A forked child inherits it, and is not that process.
static _Atomic pid_t stopped;

static void note_stopped(void)
{
	if (atomic_exchange(&stopped, getpid()) != getpid())
		page->stopped_processes++;
}

static void note_recovered(void)
{
	if (stopped && atomic_exchange(&stopped, 0) == getpid())
		page->stopped_processes--;
}

// A process that ends well has got over any refusal. One that fails has not, whatever it allocated since.
static void note_exit(int status, void *refused_pid)
{
	if (status == 0)
		note_recovered();
	else if ((intptr_t)refused_pid == getpid())
		note_stopped();
}

// ledger_refuse always returns false. Frameworks free their caches and try again, so a process says it only once.
bool ledger_refuse(uint64_t needed)
{
	page->refusals++;
	note_stopped();
	raise_to(&page->largest_refused, needed);
	char limit[32], total[32];
	size_text(limit, page->memory_limit);
	bool reads_alike = strcmp(limit, size_text(total, needed)) == 0;
	if (!atomic_flag_test_and_set(&refusal_said)) {
		if (on_exit)
			on_exit(note_exit, (void *)(intptr_t)getpid());
		say("out of GPU memory: this job's limit is %s (%lu MiB) and it would need %s.%s%.*s", limit,
		    page->memory_limit >> 20, reads_alike ? "a little more" : total,
		    page->hint[0] ? " " : "", HINT_BYTES, page->hint);
	}
	return false;
}

// Until a change ends, our count may be above the driver's, and the agent must not take that for a smaller excess.
void ledger_begin_change(void)
{
	if (!changing)
		annex->changes += (UINT64_C(1) << 32) + 1;
	changing = true;
}

void ledger_end_change(void)
{
	if (changing)
		annex->changes--;
	changing = false;
}

static bool claim_for_change(uint64_t bytes, uint64_t *needed)
{
	ledger_begin_change();
	if (claim(bytes, false, needed)) {
		note_recovered();
		return true;
	}
	ledger_end_change();
	return false;
}

bool ledger_reserve(uint64_t bytes)
{
	uint64_t needed;
	if (!bytes || claim_for_change(bytes, &needed))
		return true;
	pools_trim();
	if (annex->excess) // the driver may have given it back since
		await_measurement();
	if (claim_for_change(bytes, &needed))
		return true;
	pools_drain();
	return claim_for_change(bytes, &needed) || ledger_refuse(needed);
}

// ledger_adjust records a change that has already happened, whatever the limit.
void ledger_adjust(int64_t bytes) { raise_to(&annex->most_bytes, slot->bytes += bytes); }

void ledger_release(uint64_t bytes) { slot->bytes -= bytes; }

// ledger_open_context charges for a context that is about to be made.
bool ledger_open_context(void)
{
	uint64_t needed;
	if (!contexts && !claim(0, true, &needed))
		return ledger_refuse(needed);
	if (contexts && !ledger_reserve(page->context_bytes))
		return false;
	ledger_end_change(); // a new context is measured as soon as it is made
	contexts++;
	raise_to(&page->memory_peak, ledger_job_total(page));
	return true;
}

void ledger_close_context(void)
{
	if (contexts > 1)
		ledger_release(MIN(page->context_bytes, slot->bytes));
	else
		slot->has_context = annex->excess = 0;
	contexts -= contexts > 0;
}

void ledger_after_fork(void) { contexts = 0; }
