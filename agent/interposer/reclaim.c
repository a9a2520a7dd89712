// An owner that needs memory which a guest holds asks for it, and waits until the guest has gone. A guest that finds
// its memory taken waits in the same way, to be sent back to the queue. Neither needs the agent to stay alive: without
// it the guest is ended by its own slurmstepd, and its epilog removes its folder.
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "interposer.h"

#define RETRY_PERIOD (10 * MILLISECOND)
#define LONGEST_WAIT (180 * SECOND) // for a guest that cannot be killed
#define STALE_FIGURES (500 * MILLISECOND)
#define FIGURES_PERIOD (MILLISECOND / 10)

// A container may show the page and nothing else of the run directory.
static bool guest_has_ended(const struct card *card)
{
	char path[PATH_MAX + 32];
	const char *name = strrchr(page_path(), '/');
	int folder = name ? name - page_path() : 0;
	snprintf(path, sizeof path, "%.*s/steps", folder, page_path());
	if (!card->guest_job || access(path, F_OK))
		return false;
	snprintf(path, sizeof path, "%.*s/../%lu", folder, page_path(), card->guest_job);
	return access(path, F_OK) != 0;
}

static bool figures_are_stale(const struct card *card, uint64_t now) { return now > card->told_at + STALE_FIGURES; }

// shared_among gives those of the cards on which the other side may hold memory.
static unsigned shared_among(const struct page *job, unsigned cards)
{
	unsigned shared = 0;
	uint64_t now = clock_ns();
	EACH_CARD(job, card, cards)
		if (now < card->shared_until && !(figures_are_stale(card, now) && guest_has_ended(card)))
			shared |= 1 << (card - job->cards);
	return shared;
}

// pause_for_guest returns false once the wait has been too long. Threads that wait together count their time once.
static bool pause_for_guest(struct page *job, struct reclaim *wait)
{
	uint64_t now = clock_ns();
	wait->since = wait->since ?: now;
	if (now - wait->since > LONGEST_WAIT)
		return false;
	sleep_ns(RETRY_PERIOD);
	uint64_t until = clock_ns(), counted = raise_to(&job->reclaim_counted_at, until);
	job->reclaim_ns += until - CLAMP(counted, now, until);
	return true;
}

static bool ask_and_pause(struct reclaim *wait)
{
	unsigned cards = shared_among(page, cards_of(page, wait->device));
	if (!cards)
		return false;
	EACH_CARD(page, card, cards)
		card->wanted_at = clock_ns();
	if (!wait->since)
		ring_agent();
	return pause_for_guest(page, wait);
}

static bool can_never_fit(const struct reclaim *wait)
{
	size_t available, total;
	return wait->bytes && REAL(cuMemGetInfo_v2)(&available, &total) == CUDA_SUCCESS && wait->bytes > total;
}

// reclaim_retry follows a call that ran out of memory, and tells whether to make it again.
bool reclaim_retry(struct reclaim *wait)
{
	if (!page || !page->card_count || (!wait->since && can_never_fit(wait)))
		return false;
	// A guest may have left just after the call, so there is always one more try.
	bool was_last = wait->is_last;
	wait->is_last = !ask_and_pause(wait);
	return !(was_last && wait->is_last);
}

// reclaim_headroom follows an owner's allocation. What the driver takes by itself may fail in any call,
// so there must be room for that beforehand.
void reclaim_headroom(void)
{
	struct reclaim wait = {.device = CURRENT_DEVICE};
	size_t available, total;
	if (!PEEK(announcing) || page->is_guest || PEEK(captures))
		return;
	while (REAL(cuMemGetInfo_v2)(&available, &total) == CUDA_SUCCESS && available < page->headroom && ask_and_pause(&wait))
		;
}

static void leave_meter(struct page *job)
{
	struct reclaim wait = {0};
	if (job->magic != PAGE_MAGIC || !job->card_count || job->is_guest)
		return;
	job->left_meter = 1;
	while (shared_among(job, EVERY_CARD) && pause_for_guest(job, &wait))
		;
}

// reclaim_all comes before an owner starts a program without the interposer, which could not wait for memory.
// It can run after vfork, so it takes no lock. Closing the file would drop the lock on a slot.
void reclaim_all(void)
{
	if (page)
		return leave_meter(page);
	int file = open(page_path(), O_RDWR | O_CLOEXEC | O_NONBLOCK);
	bool is_whole = file >= 0 && lseek(file, 0, SEEK_END) >= (off_t)sizeof *page;
	struct page *job = is_whole ? mmap(NULL, sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
	if (file >= 0 && !slot)
		close(file);
	if (job != MAP_FAILED) {
		leave_meter(job);
		munmap(job, sizeof *job);
	}
}

// reclaim_await_figures waits, if the agent is away, until it is back or the guest has gone.
// Until then nobody can say how much of the memory is the guest's.
void reclaim_await_figures(struct page *job)
{
	struct reclaim wait = {0};
	if (!job->card_count || job->is_guest)
		return;
	EACH_CARD(job, card, cards_of(job, CURRENT_DEVICE))
		while (shared_among(job, 1 << (card - job->cards)) && figures_are_stale(card, clock_ns()) && pause_for_guest(job, &wait))
			;
}

// await_new_figures returns once the agent has counted the guest's memory afresh. Its first word may be of an earlier count.
static void await_new_figures(const struct card *card)
{
	uint64_t deadline = clock_ns() + STALE_FIGURES;
	for (int round = 0; round < 2; round++) {
		uint64_t asked = clock_ns();
		ring_agent();
		for (uint64_t now = asked; card->guest_bytes && card->told_at <= asked; now = clock_ns()) {
			if (now > deadline || figures_are_stale(card, now))
				return;
			sleep_ns(FIGURES_PERIOD);
		}
	}
}

// reclaimable is the memory that an owner sees as free although a guest holds it. It is 0 unless that is of one card.
// It follows the driver's count, and what the guest had freed by then must not be counted twice.
uint64_t reclaimable(const struct page *job, unsigned cards)
{
	cards &= (1 << card_count(job)) - 1;
	if (__builtin_popcount(cards) != 1 || !shared_among(job, cards))
		return 0;
	const struct card *card = &job->cards[__builtin_ctz(cards)];
	uint64_t before = card->guest_bytes;
	if (before)
		await_new_figures(card);
	uint64_t after = card->guest_bytes;
	return MIN(before, after);
}

// Some calls take memory that only the driver can count. Their arguments are all integers or pointers.
#define TAKES_MEMORY(name)                                                                                             \
	EXPORT CUresult name(uintptr_t a, ANY_PARAMETERS)                                                              \
	{                                                                                                              \
		return RECLAIMING(CURRENT_DEVICE, 0, REAL(name)(a, ANY_ARGUMENTS));                                    \
	}

TAKES_MEMORY(cuModuleLoad)
TAKES_MEMORY(cuModuleLoadData)
TAKES_MEMORY(cuModuleLoadDataEx)
TAKES_MEMORY(cuModuleLoadFatBinary)
