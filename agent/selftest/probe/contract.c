// What the interposer assumes of the driver. Each command must hold with and without the interposer.
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "probe.h"

#define PER_THREAD_STREAM ((void *)2)
#define BUFFER_MIB 256

enum { WANT_PER_THREAD = 2, CAPTURE_GLOBAL = 0, CAPTURE_RELAXED = 2, ATTACH_GLOBAL = 1, NO_TIMING = 2 };
enum { POOL_THRESHOLD = 4, POOL_RESERVED = 5, POOL_USED = 7 };

const struct allocation_properties on_device = {.type = 1, .location_type = 1};

void between(const char *what, long long got, long long least, long long most)
{
	if (got < least || got > most)
		die("%s: %lld, where %lld to %lld was expected", what, got, least, most);
	printf("%s: %lld\n", what, got);
}

void equal(const char *what, long long got, long long wanted)
{
	if (got != wanted)
		die("%s: %lld, where %lld was expected", what, got, wanted);
	printf("%s: %lld\n", what, got);
}

// The interposer can do without equal pointers from the driver, but each lookup must reach its wrapper.
void lookups(void)
{
	static const struct {
		const char *name, *symbol;
		int flags;
	} cases[] = {
		{"cuLaunchKernel", "cuLaunchKernel", 0},
		{"cuLaunchKernel", "cuLaunchKernel_ptsz", WANT_PER_THREAD},
		{"cuLaunchKernelEx", "cuLaunchKernelEx", 0},
		{"cuGraphLaunch", "cuGraphLaunch", 0},
		{"cuMemAlloc", "cuMemAlloc_v2", WANT_PER_THREAD},
		{"cuMemAllocAsync", "cuMemAllocAsync_ptsz", WANT_PER_THREAD},
		{"cuMemCreate", "cuMemCreate", 0},
		{"cuGetProcAddress", "cuGetProcAddress_v2", 0},
	};
	for (size_t i = 0; i < COUNT(cases); i++) {
		void *function = NULL;
		int status;
		CALL(get_address, cases[i].name, &function, 12000, cases[i].flags, &status);
		bool same = function == dlsym(driver.library, cases[i].symbol);
		printf("%s %s the exported %s\n", cases[i].name, same ? "gives" : "does not give", cases[i].symbol);
		if (!function || (!same && getenv("LD_PRELOAD")))
			die("a lookup of %s goes around the interposer", cases[i].name);
	}
}

static void *query_as_sampler(void *busy)
{
	CALL(cuCtxSetCurrent, driver.context);
	equal("query of the legacy stream, for another thread's default stream", driver.cuStreamQuery(LEGACY_STREAM), NOT_READY);
	equal("query of another thread's stream", driver.cuStreamQuery(busy), NOT_READY);
	return NULL;
}

void streams(void)
{
	void *busy;
	CALL(cuStreamCreate, &busy, NON_BLOCKING);
	launch(busy, US);
	CALL(cuCtxSynchronize);
	equal("query of an idle legacy stream", driver.cuStreamQuery(LEGACY_STREAM), 0);
	launch(busy, 5000 * MS);
	launch(PER_THREAD_STREAM, 5000 * MS);
	pthread_t sampler;
	if (pthread_create(&sampler, NULL, query_as_sampler, busy) || pthread_join(sampler, NULL))
		die("cannot start a thread");
	_exit(0); // without waiting for the kernels
}

void graphs(void)
{
	void *stream, *graph, *executable, *start, *end;
	CALL(cuStreamCreate, &stream, 0);
	CALL(cuEventCreate, &start, 0);
	CALL(cuEventCreate, &end, 0);
	launch(stream, 50 * MS); // which the interposer's sampler would like to ask about during the capture
	CALL(cuStreamBeginCapture, stream, CAPTURE_GLOBAL);
	launch(stream, 10 * MS);
	usleep(30000);
	CALL(cuStreamEndCapture, stream, &graph);
	CALL(cuGraphInstantiateWithFlags, &executable, graph, 0);
	uint64_t began = now();
	CALL(cuEventRecord, start, stream);
	CALL(cuGraphLaunch, executable, stream);
	CALL(cuGraphLaunch, executable, stream);
	CALL(cuEventRecord, end, stream);
	uint64_t ns = elapsed_ns(start, end);
	between("us between events around two graphs of 10 ms", ns / US, 19000, (now() - began + MS) / US);
}

static long long pool_mib(void *pool, int attribute)
{
	uint64_t bytes;
	CALL(cuMemPoolGetAttribute, pool, attribute, &bytes);
	return bytes / MIB;
}

// forks follows NCCL, which joins a stream of its own to the capture and destroys it.
void forks(void)
{
	void *origin, *side, *event, *graph;
	CALL(cuStreamCreate, &origin, NON_BLOCKING);
	CALL(cuStreamCreate, &side, NON_BLOCKING);
	CALL(cuEventCreate, &event, NO_TIMING);
	launch(origin, 50 * MS);
	CALL(cuStreamBeginCapture, origin, CAPTURE_GLOBAL);
	CALL(cuEventRecord, event, origin);
	CALL(cuStreamWaitEvent, side, event, 0);
	CALL(cuEventRecord, event, side);
	CALL(cuStreamWaitEvent, origin, event, 0);
	CALL(cuStreamDestroy, side);
	launch(origin, MS);
	usleep(30000); // for the interposer's sampler to wake
	equal("end of the capture", driver.cuStreamEndCapture(origin, &graph), 0);
}

static void *query_relaxed(void *event)
{
	int mode = CAPTURE_RELAXED;
	CALL(cuCtxSetCurrent, driver.context);
	CALL(cuThreadExchangeStreamCaptureMode, &mode);
	equal("query of an earlier event, during another thread's capture", driver.cuEventQuery(event), NOT_READY);
	return NULL;
}

// mark_busy_stream gives an event behind a kernel that outlasts any stall of the host.
static void *mark_busy_stream(void **stream)
{
	void *event;
	CALL(cuStreamCreate, stream, NON_BLOCKING);
	CALL(cuEventCreate, &event, NO_TIMING);
	launch(*stream, 1000 * MS);
	CALL(cuEventRecord, event, *stream);
	return event;
}

void capture_events(void)
{
	void *stream, *graph, *event = mark_busy_stream(&stream);
	pthread_t sampler;
	CALL(cuStreamBeginCapture, stream, CAPTURE_GLOBAL);
	if (pthread_create(&sampler, NULL, query_relaxed, event) || pthread_join(sampler, NULL))
		die("cannot start a thread");
	launch(stream, MS);
	equal("end of the capture", driver.cuStreamEndCapture(stream, &graph), 0);
}

void orphan_events(void)
{
	void *stream, *event = mark_busy_stream(&stream);
	CALL(cuStreamDestroy, stream);
	equal("query of a destroyed stream's event", driver.cuEventQuery(event), NOT_READY);
	synchronize();
	equal("query once its kernel has ended", driver.cuEventQuery(event), 0);
}

void *keep_in_default_pool(size_t bytes)
{
	void *pool;
	uint64_t buffer, keep = UINT64_MAX;
	CALL(cuDeviceGetDefaultMemPool, &pool, 0);
	CALL(cuMemPoolSetAttribute, pool, POOL_THRESHOLD, &keep);
	CALL(cuMemAllocAsync, &buffer, bytes, NULL);
	equal("MiB used in the pool", pool_mib(pool, POOL_USED), bytes / MIB);
	CALL(cuMemFreeAsync, buffer, NULL);
	CALL(cuCtxSynchronize);
	return pool;
}

void pools(void)
{
	void *pool = keep_in_default_pool(BUFFER_MIB * MIB);
	equal("MiB used after the free", pool_mib(pool, POOL_USED), 0);
	between("MiB that the pool keeps", pool_mib(pool, POOL_RESERVED), BUFFER_MIB, 2 * BUFFER_MIB);
	CALL(cuMemPoolTrimTo, pool, 0);
	equal("MiB kept after a trim", pool_mib(pool, POOL_RESERVED), 0);
}

long long free_mib(void)
{
	size_t free_bytes, total;
	CALL(cuMemGetInfo, &free_bytes, &total);
	return free_bytes / MIB;
}

void mappings(void)
{
	const long long before = free_mib(), page_tables = 16;
	uint64_t handle, address;
	CALL(cuMemCreate, &handle, BUFFER_MIB * MIB, &on_device, 0);
	CALL(cuMemAddressReserve, &address, BUFFER_MIB * MIB, 0, 0, 0);
	CALL(cuMemMap, address, BUFFER_MIB * MIB, 0, handle, 0);
	CALL(cuMemRelease, handle);
	between("MiB taken while released but mapped", before - free_mib(), BUFFER_MIB, BUFFER_MIB + page_tables);
	CALL(cuMemUnmap, address, BUFFER_MIB * MIB);
	between("MiB taken once unmapped", before - free_mib(), 0, page_tables);
}

// allocators is for a job with a cap of 1 GiB.
void allocators(void)
{
	uint64_t buffer;
	between("MiB shown as free", free_mib(), 1, CAP_MIB);
	equal("cuMemAlloc past the cap", driver.cuMemAlloc(&buffer, PAST_THE_CAP), OUT_OF_MEMORY);
	equal("cuMemAllocManaged past the cap", driver.cuMemAllocManaged(&buffer, PAST_THE_CAP, ATTACH_GLOBAL), OUT_OF_MEMORY);
	equal("cuMemAllocAsync past the cap", driver.cuMemAllocAsync(&buffer, PAST_THE_CAP, NULL), OUT_OF_MEMORY);
	equal("cuMemCreate past the cap", driver.cuMemCreate(&buffer, PAST_THE_CAP, &on_device, 0), OUT_OF_MEMORY);
	equal("cuMemAlloc of the whole cap", driver.cuMemAlloc(&buffer, CAP_MIB * MIB), 0);
}
