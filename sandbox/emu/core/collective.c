// Kernels that wait for each other. They meet in a file that several machines may share, so no lock guards it.
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "emu.h"

// Each round of a group is one kernel of every rank. kernels.go knows this struct's size.
struct group {
	_Atomic uint64_t arrivals;
	_Atomic uint64_t latest[2]; // of an odd and an even round: no rank is two rounds ahead of another
};

static struct group *group_of(const struct rank *rank)
{
	static const struct state *machine;
	static struct group *groups;
	if (machine != emu) {
		char path[PATH_MAX + 8];
		snprintf(path, sizeof path, "%s/fabric", emu_root);
		int fd = open(path, O_RDWR | O_CLOEXEC);
		groups = emu_map(fd, (UINT16_MAX + 1) * sizeof *groups, 0);
		close(fd);
		machine = emu;
	}
	return &groups[rank->group];
}

static void arrive(struct rank *rank, uint64_t at)
{
	struct group *group = group_of(rank);
	rank->round = group->arrivals / rank->ranks + 1;
	_Atomic uint64_t *latest = &group->latest[rank->round % 2];
	for (uint64_t seen = *latest; seen < at && !atomic_compare_exchange_weak(latest, &seen, at);)
		;
	group->arrivals++;
}

static bool can_start(const struct context *context, const struct rank *rank)
{
	return rank->ranks && !rank->round && rank->after <= context->done;
}

// collective_arrive is told that the first queued command runs. If that is a rank, those that are first
// in the context's other streams start with it, since on hardware they would run beside it.
void collective_arrive(struct context *context, uint64_t at)
{
	if (!queue_at(context, context->done + 1)->rank.ranks || context->rank_running == context->done + 1)
		return;
	context->rank_running = context->done + 1;
	for (uint64_t number = context->done + 1; number <= context->issued; number++)
		if (can_start(context, &queue_at(context, number)->rank))
			arrive(&queue_at(context, number)->rank, at);
}

// collective_join makes a rank of the kernel that has just been queued.
void collective_join(struct context *context, struct rank rank)
{
	if (context->rank_running == context->done + 1 && can_start(context, &rank))
		arrive(&rank, emu->now);
	queue_at(context, context->issued)->rank = rank;
}

// collective_start is the time from which a command does its work: 0 for any but a rank, and
// UINT64_MAX while a rank is missing.
uint64_t collective_start(const struct command *command)
{
	const struct rank *rank = &command->rank;
	if (!rank->ranks)
		return 0;
	const struct group *group = group_of(rank);
	bool complete = rank->round && group->arrivals >= (uint64_t)rank->round * rank->ranks;
	return complete ? group->latest[rank->round % 2] : UINT64_MAX;
}
