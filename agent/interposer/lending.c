// A job that shares a GPU with a guest, or is one, tells the agent when it uses each of its GPUs.
// The agent lets the guest launch only while the owners are idle.
#include <string.h>

#include "interposer.h"

enum { DEVICES = 64 };

atomic_bool announcing;

static word *own_idle_cards(void) { return &page->idle_cards[slot - page->slots]; }

// card_with gives the bit of the card with this UUID, or 0.
unsigned card_with(const struct page *job, const unsigned char uuid[16])
{
	for (int i = 0; i < card_count(job); i++)
		if (!memcmp(uuid, job->cards[i].uuid, sizeof job->cards[i].uuid))
			return 1 << i;
	return 0;
}

static unsigned look_up(const struct page *job, CUdevice device)
{
	unsigned char uuid[16];
	return (REAL(cuDeviceGetUuid)(uuid, device) ? 0 : card_with(job, uuid)) ?: EVERY_CARD;
}

// cards_of gives a device's bit among the page's cards. If the device is unknown, it may be any of them.
unsigned cards_of(const struct page *job, CUdevice device)
{
	static atomic_uint known[DEVICES];
	if (card_count(job) < 2 || (device == CURRENT_DEVICE && REAL(cuCtxGetDevice)(&device)) || (unsigned)device >= DEVICES)
		return EVERY_CARD;
	return known[device] ? known[device] : (known[device] = look_up(job, device));
}

// lending_announce comes just before a launch. Only the first one after a guest was let run wakes the agent.
void lending_announce(struct lane *lane)
{
	if (lane && !PEEK(lane->cards))
		POKE(lane->cards, cards_of(page, CURRENT_DEVICE));
	uint64_t cards = lane ? PEEK(lane->cards) : EVERY_CARD, now = clock_ns();
	if (PEEK(*own_idle_cards()) & cards)
		*own_idle_cards() &= ~cards;
	EACH_CARD(page, card, cards) {
		card->used_at = now;
		if (card->guest_runs && atomic_exchange(&card->guest_runs, 0)) {
			card->came_at = now;
			ring_agent();
		}
	}
}

// lending_publish follows a sample. A process that does not announce its launches says of no GPU that it is idle.
void lending_publish(uint64_t now)
{
	uint64_t idle = announcing ? EVERY_CARD : 0, before = PEEK(*own_idle_cards());
	if (idle)
		EACH_LANE(lane)
			if (PEEK(lane->finished) < PEEK(lane->launched))
				idle &= ~(PEEK(lane->cards) ?: EVERY_CARD);
	EACH_CARD(page, card, idle & ~before)
		raise_to(&card->used_at, now);
	if (before != (idle | CAN_LEND))
		*own_idle_cards() = idle | CAN_LEND;
}

// lending_is_on tells whether the job is a guest, or may have one.
bool lending_is_on(const struct page *job)
{
	if (!job->card_count)
		return false;
	uint64_t now = clock_ns();
	EACH_CARD(job, card, EVERY_CARD)
		if (now < card->shared_until)
			return true;
	return job->is_guest;
}
