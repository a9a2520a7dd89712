// Stream-ordered memory. A pool takes from the device in chunks and keeps what is freed until the
// next synchronisation, so the device's count runs ahead of the program's.
#include <stdlib.h>

#include "cuda.h"

#define CHUNK (32 * MIB)

struct pool {
	enum magic magic;
	int ordinal;
	uint64_t threshold, reserved, reserved_high, used, used_high;
	uint64_t unseen; // freed since the last synchronisation, which NVIDIA allows a trim to pass over
	struct pool *next;
};

static struct pool *_Atomic pools;
static struct pool *default_pools[MAX_GPUS], *current_pools[MAX_GPUS];

#define ON_POOL(pool) \
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED); \
	HEAP_LOCKED(); \
	VALID(pool && pool->magic == POOL_MAGIC)

static void trim(struct pool *pool, uint64_t keep)
{
	uint64_t kept = round_up(MAX(pool->used + pool->unseen, MIN(keep, pool->reserved)), CHUNK);
	if (kept >= pool->reserved)
		return;
	device_give_back(pool->ordinal, pool->reserved - kept);
	pool->reserved = kept;
}

void pools_trim(void)
{
	if (!pools)
		return;
	HEAP_LOCKED();
	for (struct pool *pool = pools; pool; pool = pool->next) {
		pool->unseen = 0;
		trim(pool, pool->threshold);
	}
}

void pool_return(struct allocation *allocation)
{
	struct pool *pool = allocation->owner;
	pool->used -= allocation->size;
	if (pool->magic == POOL_MAGIC)
		pool->unseen += allocation->size;
	else
		trim(pool, 0);
}

static CUresult pool_new(int ordinal, struct pool **pool)
{
	*pool = malloc(sizeof **pool);
	REQUIRE(*pool, CUDA_ERROR_OUT_OF_MEMORY);
	**pool = (struct pool){.magic = POOL_MAGIC, .ordinal = ordinal, .next = pools};
	pools = *pool;
	return CUDA_SUCCESS;
}

API(cuDeviceGetDefaultMemPool, , 11020, struct pool **pool, int ordinal)
{
	TRY(check_device(ordinal));
	VALID(pool);
	HEAP_LOCKED();
	if (!default_pools[ordinal])
		TRY(pool_new(ordinal, &default_pools[ordinal]));
	*pool = default_pools[ordinal];
	return CUDA_SUCCESS;
}

API(cuDeviceGetMemPool, , 11020, struct pool **pool, int ordinal)
{
	TRY(cuDeviceGetDefaultMemPool(pool, ordinal));
	if (current_pools[ordinal])
		*pool = current_pools[ordinal];
	return CUDA_SUCCESS;
}

API(cuDeviceSetMemPool, , 11020, int ordinal, struct pool *pool)
{
	ON_POOL(pool);
	VALID(pool->ordinal == ordinal);
	current_pools[ordinal] = pool;
	return CUDA_SUCCESS;
}

API(cuMemPoolCreate, , 11020, struct pool **pool, const struct placement_properties *properties)
{
	VALID(pool && properties);
	REQUIRE(properties->location == ON_DEVICE, CUDA_ERROR_NOT_SUPPORTED);
	TRY(check_device(properties->ordinal));
	HEAP_LOCKED();
	return pool_new(properties->ordinal, pool);
}

// The struct stays, since allocations may outlive their pool.
API(cuMemPoolDestroy, , 11020, struct pool *pool)
{
	ON_POOL(pool);
	VALID(pool != default_pools[pool->ordinal]);
	if (current_pools[pool->ordinal] == pool)
		current_pools[pool->ordinal] = NULL;
	pool->magic = 0;
	pool->unseen = 0;
	trim(pool, 0);
	return CUDA_SUCCESS;
}

API(cuMemPoolTrimTo, , 11020, struct pool *pool, size_t keep)
{
	ON_POOL(pool);
	trim(pool, keep);
	return CUDA_SUCCESS;
}

enum { RELEASE_THRESHOLD = 4, RESERVED, RESERVED_HIGH, USED, USED_HIGH };

API(cuMemPoolGetAttribute, , 11020, struct pool *pool, int attribute, void *value)
{
	ON_POOL(pool);
	VALID(value && attribute > 0 && attribute <= USED_HIGH);
	const uint64_t sizes[] = {pool->threshold, pool->reserved, pool->reserved_high, pool->used, pool->used_high};
	if (attribute < RELEASE_THRESHOLD)
		*(int *)value = true; // the policies on reuse
	else
		*(uint64_t *)value = sizes[attribute - RELEASE_THRESHOLD];
	return CUDA_SUCCESS;
}

API(cuMemPoolSetAttribute, , 11020, struct pool *pool, int attribute, const void *value)
{
	ON_POOL(pool);
	VALID(value && attribute > 0 && attribute <= USED_HIGH && attribute != RESERVED && attribute != USED);
	if (attribute == RELEASE_THRESHOLD)
		pool->threshold = *(const uint64_t *)value;
	if (attribute == RESERVED_HIGH)
		pool->reserved_high = pool->reserved;
	if (attribute == USED_HIGH)
		pool->used_high = pool->used;
	return CUDA_SUCCESS;
}

static CUresult allocate_from(uint64_t *address, size_t size, struct pool *pool, struct stream *handle)
{
	TRY(submit_nothing(handle));
	ON_POOL(pool);
	VALID(address);
	*address = 0;
	if (!size)
		return CUDA_SUCCESS;
	REQUIRE(size < LARGEST_REQUEST, CUDA_ERROR_OUT_OF_MEMORY);
	uint64_t needed = round_up(pool->used + size, CHUNK);
	if (needed > pool->reserved) {
		TRY(device_take(pool->ordinal, needed - pool->reserved));
		pool->reserved = needed;
	}
	TRY(heap_add((struct allocation){.size = size, .ordinal = pool->ordinal, .kind = POOLED, .owner = pool}, address));
	pool->used += size;
	pool->unseen -= MIN(pool->unseen, size);
	pool->used_high = MAX(pool->used_high, pool->used);
	pool->reserved_high = MAX(pool->reserved_high, pool->reserved);
	return CUDA_SUCCESS;
}

static CUresult allocate(uint64_t *address, size_t size, struct stream *handle)
{
	int ordinal;
	struct pool *pool;
	TRY(stream_device(handle, &ordinal));
	TRY(cuDeviceGetMemPool(&pool, ordinal));
	return allocate_from(address, size, pool, handle);
}

static CUresult release(uint64_t address, struct stream *handle)
{
	TRY(submit_nothing(handle));
	return memory_free(address);
}

TWINS(cuMemAllocAsync, , _ptsz, 11020, (uint64_t *address, size_t size, struct stream *s), allocate(address, size, STREAM(s)))
TWINS(cuMemAllocFromPoolAsync, , _ptsz, 11020, (uint64_t *address, size_t size, struct pool *pool, struct stream *s),
      allocate_from(address, size, pool, STREAM(s)))
TWINS(cuMemFreeAsync, , _ptsz, 11020, (uint64_t address, struct stream *s), release(address, STREAM(s)))
