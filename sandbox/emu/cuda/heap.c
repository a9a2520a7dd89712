// The table of allocations, and the data in them. Device addresses lie above any host address and
// take no host memory; only a small buffer that is copied to gets some.
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cuda.h"

#define FIRST_ADDRESS (UINT64_C(1) << 60)
#define LARGEST_KEPT (64 * MIB)

pthread_mutex_t heap_mutex = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static struct allocation *allocations;

CUresult device_take(int ordinal, uint64_t bytes)
{
	LOCKED_FRESH();
	TRY(self->error);
	return memory_charge(self, ordinal, bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void device_give_back(int ordinal, uint64_t bytes)
{
	LOCKED();
	self->holdings[ordinal].bytes -= bytes;
}

uint64_t heap_reserve(uint64_t size)
{
	static uint64_t next = FIRST_ADDRESS;
	uint64_t address = next;
	next += round_up(size, PAGE);
	return address;
}

// Ranges that overlap compare as equal.
static int compare(const void *left, const void *right)
{
	const struct allocation *a = left, *b = right;
	return (a->address >= b->address + b->size) - (b->address >= a->address + a->size);
}

// heap_add charges the device and records the allocation, at a new address unless it has one.
CUresult heap_add(struct allocation wanted, uint64_t *address)
{
	VALID(!wanted.address || !tfind(&wanted, &tree, compare));
	TRY(device_take(wanted.ordinal, wanted.charged));
	if (!wanted.address)
		wanted.address = heap_reserve(wanted.size);
	struct allocation *allocation = malloc(sizeof *allocation);
	if (allocation)
		*allocation = wanted;
	if (!allocation || !tsearch(allocation, &tree, compare)) {
		device_give_back(wanted.ordinal, wanted.charged);
		free(allocation);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	allocation->next = allocations;
	allocation->link = &allocations;
	if (allocations)
		allocations->link = &allocation->next;
	allocations = allocation;
	*address = wanted.address;
	return CUDA_SUCCESS;
}

struct allocation *heap_find(uint64_t address)
{
	struct allocation **found = tfind(&(struct allocation){.address = address, .size = 1}, &tree, compare);
	return found ? *found : NULL;
}

void heap_remove(struct allocation *allocation)
{
	tdelete(allocation, &tree, compare);
	*allocation->link = allocation->next;
	if (allocation->next)
		allocation->next->link = allocation->link;
	device_give_back(allocation->ordinal, allocation->charged);
	if (allocation->kind == POOLED)
		pool_return(allocation);
	if (allocation->data)
		munmap(allocation->data, allocation->size);
	free(allocation);
}

void heap_free_context(struct cuda_context *context)
{
	for (struct allocation *allocation = allocations, *next; allocation; allocation = next) {
		next = allocation->next;
		if (allocation->context == context)
			heap_remove(allocation);
	}
}

char *host_pages(size_t size)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	return pages == MAP_FAILED ? NULL : pages;
}

// Managed memory lies among the host's addresses, but is in the table.
bool is_host_address(uint64_t address)
{
	HEAP_LOCKED();
	return address && address < FIRST_ADDRESS && !heap_find(address);
}

// locate finds the host memory behind an address: NULL for a buffer that is too large to keep, or has only
// zeros and is not to be filled. It cuts the span short at the end of a mapping, since the next may lie beside it.
static CUresult locate(uint64_t address, size_t *span, bool filling, char **bytes)
{
	*bytes = (char *)address;
	if (address < FIRST_ADDRESS)
		return address ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
	struct allocation *allocation = heap_find(address);
	VALID(allocation);
	size_t room = allocation->address + allocation->size - address;
	VALID(*span <= room || allocation->kind == MAPPED);
	*span = MIN(*span, room);
	if (filling && !allocation->data && allocation->size <= LARGEST_KEPT)
		allocation->data = host_pages(allocation->size);
	*bytes = allocation->data ? allocation->data + (address - allocation->address) : NULL;
	return CUDA_SUCCESS;
}

static void fill(char *to, size_t size, const struct transfer *transfer)
{
	if (transfer->pattern_size <= 1)
		memset(to, transfer->pattern, size);
	else
		for (size_t i = 0; i < size; i += transfer->pattern_size)
			memcpy(to + i, &transfer->pattern, MIN(transfer->pattern_size, size - i));
}

static CUresult transfer_row(const struct transfer *transfer, size_t row)
{
	for (size_t done = 0, piece; done < transfer->width; done += piece) {
		char *to, *from = NULL;
		piece = transfer->width - done;
		if (!transfer->pattern_size)
			TRY(locate(transfer->from + row * transfer->from_pitch + done, &piece, false, &from));
		TRY(locate(transfer->to + row * transfer->to_pitch + done, &piece, from || transfer->pattern, &to));
		if (to && from)
			memmove(to, from, piece);
		else if (to)
			fill(to, piece, transfer);
	}
	return CUDA_SUCCESS;
}

CUresult transfer_run(const struct transfer *transfer)
{
	HEAP_LOCKED();
	for (size_t row = 0; row < transfer->height; row++)
		TRY(transfer_row(transfer, row));
	return CUDA_SUCCESS;
}
