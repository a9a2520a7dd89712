// The wrappers for stream-ordered memory. A pool keeps what is freed into it, and that still
// occupies the GPU, so it counts against the job until the pool lets it go.
#include <stdlib.h>

#include "interposer.h"

struct pool {
	CUpool handle;
	bool on_host;
	uint64_t cached; // part of our slot's bytes
	struct pool *next;
};

static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static struct pool *pools;
static atomic_bool may_shrink; // a pool has a cache, or a free may not have reached its pool yet

// place_of needs the lock. It gives the link to a pool's record, or the list's end.
static struct pool **place_of(CUpool handle)
{
	struct pool **link = &pools;
	while (*link && (*link)->handle != handle)
		link = &(*link)->next;
	return link;
}

static struct pool *listed(CUpool handle)
{
	struct pool **link = place_of(handle);
	if (!*link && (*link = calloc(1, sizeof **link)))
		(*link)->handle = handle;
	return *link;
}

static uint64_t cache_of(CUpool pool)
{
	uint64_t reserved = 0, used = 0;
	if (REAL(cuMemPoolGetAttribute)(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved) ||
	    REAL(cuMemPoolGetAttribute)(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used))
		return 0;
	return reserved - MIN(used, reserved);
}

// recount returns by how much the caches have grown.
static int64_t recount(bool trim)
{
	if (!page || captures)
		return 0;
	pthread_mutex_lock(&pools_lock);
	int64_t growth = 0;
	for (struct pool *pool = pools; pool; pool = pool->next) {
		if (pool->on_host)
			continue;
		if (trim)
			REAL(cuMemPoolTrimTo)(pool->handle, 0);
		uint64_t cached = cache_of(pool->handle);
		growth += cached - pool->cached;
		pool->cached = cached;
		if (cached)
			may_shrink = true;
	}
	ledger_adjust(growth);
	pthread_mutex_unlock(&pools_lock);
	return growth;
}

void pools_recount(void) { recount(false); }
void pools_trim(void) { recount(true); }

static bool has_cache(void)
{
	bool any = false;
	pthread_mutex_lock(&pools_lock);
	for (struct pool *pool = pools; pool; pool = pool->next)
		any |= pool->cached > 0;
	pthread_mutex_unlock(&pools_lock);
	return any;
}

// pools_drain is the last resort before a refusal. A trim may pass over frees whose end the host has not seen.
void pools_drain(void)
{
	if (!captures && has_cache() && REAL(cuCtxSynchronize)() == CUDA_SUCCESS)
		pools_trim();
}

// pools_make_room is ledger_is_within, for which the pools' caches are given up if need be.
bool pools_make_room(uint64_t overdraft)
{
	if (ledger_is_within(overdraft))
		return true;
	pools_trim();
	if (!ledger_is_within(overdraft))
		pools_drain();
	return ledger_is_within(overdraft);
}

// A sync makes pools give back what is above their release threshold.
void pools_after_sync(void)
{
	if (PEEK(may_shrink) && atomic_exchange(&may_shrink, false))
		pools_recount();
}

void pools_after_fork(void)
{
	pthread_mutex_init(&pools_lock, NULL);
	pools = NULL;
}

// reserve sets a block's bytes aside, taking them from its pool's cache where that is large enough.
static bool reserve(CUpool handle, struct block *block)
{
	pthread_mutex_lock(&pools_lock);
	struct pool *pool = handle ? listed(handle) : NULL;
	if (pool && pool->on_host)
		block->bytes = 0;
	bool reused = pool && !captures && pool->cached >= block->bytes;
	if (reused)
		pool->cached -= block->bytes;
	pthread_mutex_unlock(&pools_lock);
	return reused || ledger_reserve(block->bytes);
}

static CUpool current_pool(void)
{
	CUdevice device;
	CUpool pool = NULL;
	if (REAL(cuCtxGetDevice)(&device) == CUDA_SUCCESS)
		REAL(cuDeviceGetMemPool)(&pool, device);
	return pool;
}

// A pool grows in steps of its own, and may grow although its cache looked large enough. So the limit
// is checked again afterwards, and an allocation that took the job past it is undone.
static CUresult allocated(CUresult result, const CUdeviceptr *pointer, CUstream stream, struct block block)
{
	block.id = result == CUDA_SUCCESS ? *pointer : 0;
	if (recount(false) <= 0 || result != CUDA_SUCCESS || pools_make_room(0))
		return finish_allocation(result, block);
	ledger_refuse(ledger_job_total(page));
	REAL(cuMemFreeAsync)(block.id, stream);
	REAL(cuStreamSynchronize)(stream);
	pools_trim();
	return finish_allocation(CUDA_ERROR_OUT_OF_MEMORY, block);
}

// A pool or a stream may be of another device than the current one.
#define ALLOCATE(name, parameters, arguments, from, fallback)                                                          \
	EXPORT CUresult name parameters                                                                                \
	{                                                                                                              \
		if (!attach())                                                                                         \
			return locked_out() ? CUDA_ERROR_OUT_OF_MEMORY : REAL(name) arguments;                         \
		struct block block = {.kind = POINTER, .bytes = bytes};                                                \
		if (!reserve(from, &block))                                                                            \
			return CUDA_ERROR_OUT_OF_MEMORY;                                                               \
		CUresult result = RECLAIMING(ANY_DEVICE, bytes, REAL(name) arguments);                                 \
		return allocated(result, pointer, or_default(stream, fallback), block);                                \
	}

#define POOL_WRAPPERS(suffix, fallback)                                                                                \
	ALLOCATE(cuMemAllocAsync##suffix, (CUdeviceptr * pointer, size_t bytes, CUstream stream),                      \
		 (pointer, bytes, stream), captures ? NULL : current_pool(), fallback)                                 \
	ALLOCATE(cuMemAllocFromPoolAsync##suffix, (CUdeviceptr * pointer, size_t bytes, CUpool pool, CUstream stream), \
		 (pointer, bytes, pool, stream), pool, fallback)                                                       \
	EXPORT CUresult cuMemFreeAsync##suffix(CUdeviceptr pointer, CUstream stream)                                   \
	{                                                                                                              \
		struct block block = ledger_take(POINTER, pointer);                                                    \
		CUresult result = finish_free(REAL(cuMemFreeAsync##suffix)(pointer, stream), block);                   \
		may_shrink = true;                                                                                     \
		pools_recount();                                                                                       \
		return result;                                                                                         \
	}

POOL_WRAPPERS(, CU_STREAM_LEGACY)
POOL_WRAPPERS(_ptsz, CU_STREAM_PER_THREAD)

EXPORT CUresult cuMemPoolCreate(CUpool *handle, const struct memory_properties *properties)
{
	CUresult result = REAL(cuMemPoolCreate)(handle, properties);
	pthread_mutex_lock(&pools_lock);
	struct pool *pool = result == CUDA_SUCCESS ? listed(*handle) : NULL;
	if (pool)
		pool->on_host = properties->location_type != CU_MEM_LOCATION_TYPE_DEVICE;
	pthread_mutex_unlock(&pools_lock);
	return result;
}

EXPORT CUresult cuMemPoolDestroy(CUpool handle)
{
	pthread_mutex_lock(&pools_lock);
	CUresult result = REAL(cuMemPoolDestroy)(handle);
	struct pool **link = place_of(handle), *pool = *link;
	if (result == CUDA_SUCCESS && pool) {
		if (pool->cached)
			ledger_release(pool->cached);
		*link = pool->next;
		free(pool);
	}
	pthread_mutex_unlock(&pools_lock);
	return result;
}

CUresult cuMemPoolTrimTo(CUpool pool, size_t keep)
{
	CUresult result = REAL(cuMemPoolTrimTo)(pool, keep);
	pools_recount();
	return result;
}
