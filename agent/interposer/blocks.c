// This process's list of the GPU memory that it holds.
#include <search.h>
#include <stdlib.h>

#include "interposer.h"

static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static struct block *blocks;

static int compare(const void *left, const void *right)
{
	const struct block *a = left, *b = right;
	return a->kind != b->kind ? (int)a->kind - (int)b->kind : (a->id > b->id) - (a->id < b->id);
}

static struct block *find(enum kind kind, uint64_t id)
{
	struct block **node = tfind(&(struct block){.kind = kind, .id = id}, &tree, compare);
	return node ? *node : NULL;
}

static void erase(struct block *block)
{
	tdelete(block, &tree, compare);
	*(block->previous ? &block->previous->next : &blocks) = block->next;
	if (block->next)
		block->next->previous = block->previous;
	free(block);
}

// ledger_add lists a block whose bytes are already reserved.
void ledger_add(struct block block)
{
	pthread_mutex_lock(&blocks_lock);
	// The driver gives out an address again only if it was freed, here in some way that we did not see.
	struct block *old = find(block.kind, block.id);
	if (old) {
		ledger_release(old->bytes);
		erase(old);
	}
	struct block *added = malloc(sizeof *added);
	if (added) {
		*added = block;
		added->references = 1;
		added->previous = NULL;
		added->next = blocks;
		if (blocks)
			blocks->previous = added;
		blocks = added;
		tsearch(added, &tree, compare);
	}
	pthread_mutex_unlock(&blocks_lock);
}

bool ledger_retain(enum kind kind, uint64_t id)
{
	pthread_mutex_lock(&blocks_lock);
	struct block *block = find(kind, id);
	if (block)
		block->references++;
	pthread_mutex_unlock(&blocks_lock);
	return block != NULL;
}

// ledger_take drops a reference. With the last it unlists the block, whose bytes stay reserved.
// It comes before the driver's free, after which another thread may be given the same address.
struct block ledger_take(enum kind kind, uint64_t id)
{
	struct block taken = {0};
	pthread_mutex_lock(&blocks_lock);
	struct block *block = find(kind, id);
	if (block && --block->references == 0) {
		taken = *block;
		erase(block);
	}
	pthread_mutex_unlock(&blocks_lock);
	if (taken.bytes)
		ledger_begin_change();
	return taken;
}

// finish_allocation follows ledger_reserve and the driver's answer.
CUresult finish_allocation(CUresult result, struct block block)
{
	if (result == CUDA_SUCCESS) {
		ledger_add(block);
		raise_to(&page->memory_peak, ledger_job_total(page));
	} else {
		ledger_release(block.bytes);
	}
	ledger_end_change();
	if (result == CUDA_SUCCESS && block.bytes)
		reclaim_headroom();
	return result;
}

// finish_free follows ledger_take and the driver's answer.
CUresult finish_free(CUresult result, struct block block)
{
	if (block.id && result == CUDA_SUCCESS)
		ledger_release(block.bytes);
	else if (block.id)
		ledger_add(block);
	ledger_end_change();
	return result;
}

void ledger_drop_context(CUcontext context)
{
	pthread_mutex_lock(&blocks_lock);
	for (struct block *block = blocks, *next; block; block = next) {
		next = block->next;
		if (block->context == context) {
			ledger_release(block->bytes);
			erase(block);
		}
	}
	pthread_mutex_unlock(&blocks_lock);
}

void blocks_after_fork(void)
{
	pthread_mutex_init(&blocks_lock, NULL);
	tree = blocks = NULL;
}
