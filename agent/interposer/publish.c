// How a process's samples add up to the job's. Nothing here takes a lock or calls the driver.
#include "interposer.h"

static int own_index(void) { return slot - page->slots; }
static uint64_t own_bit(void) { return UINT64_C(1) << own_index() % 64; }
static int mask_words(void) { return (slots_used(page) + 63) / 64; }
static struct masks *masks_at(int index) { return index ? &page->more_masks[index - 1] : &page->masks; }

int pending_processes(void)
{
	int count = 0;
	for (int i = 0; i < mask_words(); i++)
		count += __builtin_popcountll(masks_at(i)->pending);
	return count;
}

static bool anyone_wants(void)
{
	for (int i = 0; i < mask_words(); i++)
		if (masks_at(i)->wanting)
			return true;
	return false;
}

static void drop_stale_processes(uint64_t now)
{
	for (int i = 0; i < mask_words(); i++) {
		struct masks *masks = masks_at(i);
		for (uint64_t rest = masks->pending | masks->wanting; rest; rest &= rest - 1) {
			if (!slot_is_fresh(i * 64 + __builtin_ctzll(rest), now)) {
				masks->pending &= ~(rest & -rest);
				masks->wanting &= ~(rest & -rest);
			}
		}
	}
}

// publish_time says that the process is alive, and that its last sample still stands.
// Each sample stands until the job's next one, whichever process takes it: that gives the union.
void publish_time(uint64_t now)
{
	raise_to(&slot->sampled_at, now);
	uint64_t since = raise_to(&page->sampled_at, now);
	int processes = pending_processes();
	if (processes && since < now) {
		page->pending_ns += MIN(now - since, STALE_NS);
		page->context_ns += MIN(now - since, STALE_NS) * processes;
	}
}

static void set_own_bit(word *mask, bool set)
{
	if (set)
		*mask |= own_bit();
	else
		*mask &= ~own_bit();
}

// publish returns whether the job has just fallen idle.
bool publish(uint64_t now, bool pending, bool wanting)
{
	bool wanted = anyone_wants();
	publish_time(now);
	drop_stale_processes(now);
	set_own_bit(&masks_at(own_index() / 64)->pending, pending);
	set_own_bit(&masks_at(own_index() / 64)->wanting, wanting);
	return wanted && !anyone_wants();
}

void publish_wanting(void) { set_own_bit(&masks_at(own_index() / 64)->wanting, true); }
