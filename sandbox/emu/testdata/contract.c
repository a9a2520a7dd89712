// The driver API as NVIDIA's own cuda.h declares it. The argument names the check to run.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MS 1000000ull
#define HOUR (3600000 * MS)
#define MIB ((size_t)1 << 20)

#define EQUAL(got, want) equal(__LINE__, #got, (long long)(got), (long long)(want))
#define OK(call) EQUAL(call, CUDA_SUCCESS)

static CUcontext context;
static CUfunction kernel;

static void equal(int line, const char *text, long long got, long long want)
{
	if (got == want)
		return;
	fprintf(stderr, "contract.c:%d: %s is %lld, not %lld\n", line, text, got, want);
	_exit(1);
}

static CUresult launch(CUstream stream, uint64_t ns)
{
	void *parameters[] = {&ns};
	return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL);
}

static CUstream new_stream(unsigned flags)
{
	CUstream stream;
	OK(cuStreamCreate(&stream, flags));
	return stream;
}

static CUevent record(CUstream stream)
{
	CUevent event;
	OK(cuEventCreate(&event, 0));
	OK(cuEventRecord(event, stream));
	return event;
}

static long long elapsed_us(CUevent start, CUevent end)
{
	float ms;
	OK(cuEventSynchronize(end));
	OK(cuEventElapsedTime(&ms, start, end));
	return ms * 1000 + 0.5;
}

static size_t free_mib(void)
{
	size_t free_bytes, total;
	OK(cuMemGetInfo(&free_bytes, &total));
	return free_bytes / MIB;
}

// hold keeps the queue shut until release, so that what follows does not depend on the host's speed.
static atomic_int released;

static void wait_for_release(void *unused __attribute__((unused)))
{
	while (!released)
		usleep(100);
}

static void hold(CUstream stream)
{
	released = 0;
	OK(cuLaunchHostFunc(stream, wait_for_release, NULL));
}

static void release(void) { released = 1; }

static void events(void)
{
	hold(NULL);
	CUevent start = record(NULL);
	for (int i = 0; i < 100; i++)
		OK(launch(NULL, 30000));
	CUevent end = record(NULL);
	float ms;
	EQUAL(cuEventQuery(end), CUDA_ERROR_NOT_READY);
	EQUAL(cuEventElapsedTime(&ms, start, end), CUDA_ERROR_NOT_READY);
	release();
	// The timestamps must survive the queue's wrapping round.
	for (int i = 0; i < 5000; i++)
		OK(launch(NULL, 100));
	EQUAL(elapsed_us(start, end), 3000);
}

static void streams(void)
{
	CUstream busy = new_stream(CU_STREAM_NON_BLOCKING), idle = new_stream(CU_STREAM_NON_BLOCKING);
	OK(launch(busy, HOUR));
	EQUAL(cuStreamQuery(busy), CUDA_ERROR_NOT_READY);
	OK(cuStreamSynchronize(NULL));
	OK(cuEventSynchronize(record(idle)));
	OK(cuStreamWaitEvent(idle, record(busy), 0));
	EQUAL(cuStreamQuery(idle), CUDA_ERROR_NOT_READY);
	OK(launch(CU_STREAM_PER_THREAD, 0));
	OK(cuStreamQuery(NULL));
	OK(launch(CU_STREAM_PER_THREAD, MS));
	EQUAL(cuStreamQuery(NULL), CUDA_ERROR_NOT_READY);
}

static atomic_int launched;

static void *launch_many(void *unused __attribute__((unused)))
{
	OK(cuCtxSetCurrent(context));
	for (;; launched++)
		OK(launch(NULL, HOUR));
	return NULL;
}

static void queue(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, launch_many, NULL);
	while (launched < 1024)
		usleep(100);
	usleep(20000);
	EQUAL(launched, 1024);
}

static void graphs(void)
{
	CUstream stream = new_stream(0), side = new_stream(0);
	CUgraph graph;
	CUgraphExec executable;
	OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
	OK(launch(stream, MS));
	OK(cuStreamWaitEvent(side, record(stream), 0));
	OK(launch(side, 2 * MS));
	OK(cuStreamWaitEvent(stream, record(side), 0));
	OK(cuStreamEndCapture(stream, &graph));
	OK(cuStreamQuery(stream));
	OK(cuGraphInstantiate(&executable, graph, 0));
	hold(stream);
	CUevent start = record(stream);
	OK(cuGraphLaunch(executable, stream));
	OK(cuGraphLaunch(executable, stream));
	CUevent end = record(stream);
	release();
	EQUAL(elapsed_us(start, end), 6000);
}

static CUevent bystander_event;

static void *query_as_bystander(void *relaxed)
{
	CUstreamCaptureMode mode = relaxed ? CU_STREAM_CAPTURE_MODE_RELAXED : CU_STREAM_CAPTURE_MODE_GLOBAL;
	OK(cuThreadExchangeStreamCaptureMode(&mode));
	return (void *)cuEventQuery(bystander_event);
}

static long from_another_thread(void *relaxed)
{
	pthread_t thread;
	void *result;
	pthread_create(&thread, NULL, query_as_bystander, relaxed);
	pthread_join(thread, &result);
	return (long)result;
}

#define DURING_CAPTURE(call, result) \
	OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL)); \
	EQUAL(call, result); \
	EQUAL(cuStreamEndCapture(stream, &graph), (result) == CUDA_SUCCESS ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)

static void capture(void)
{
	CUstream stream = new_stream(0);
	CUgraph graph;
	CUdeviceptr buffer;
	OK(cuEventCreate(&bystander_event, 0));
	DURING_CAPTURE(cuCtxSynchronize(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	DURING_CAPTURE(cuStreamQuery(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	DURING_CAPTURE(cuMemAlloc(&buffer, MIB), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	DURING_CAPTURE(launch(NULL, 0), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
	DURING_CAPTURE(cuEventRecord(bystander_event, NULL), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
	DURING_CAPTURE(cuEventQuery(record(stream)), CUDA_ERROR_CAPTURED_EVENT);
	DURING_CAPTURE(from_another_thread(NULL), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	DURING_CAPTURE(from_another_thread(&graph), CUDA_SUCCESS);
}

static void copies(void)
{
	CUdeviceptr a, b;
	size_t pitch;
	char text[8] = "";
	OK(cuMemAlloc(&a, 64));
	OK(cuMemAllocPitch(&b, &pitch, 100, 4, 4));
	EQUAL(pitch, 512);
	OK(cuMemcpyHtoD(a, "abcdefg", 8));
	OK(cuMemsetD16Async(a + 2, 0x2d2d, 1, NULL));
	CUDA_MEMCPY2D copy = {
		.srcMemoryType = CU_MEMORYTYPE_DEVICE, .srcDevice = a, .srcPitch = 4,
		.dstMemoryType = CU_MEMORYTYPE_DEVICE, .dstDevice = b, .dstPitch = pitch,
		.WidthInBytes = 4, .Height = 2,
	};
	OK(cuMemcpy2D(&copy));
	OK(cuMemcpyDtoH(text, b, 4));
	OK(cuMemcpyDtoH(text + 4, b + pitch, 4));
	EQUAL(strcmp(text, "ab--efg"), 0);
	EQUAL(cuMemcpyHtoD(a + 60, text, 8), CUDA_ERROR_INVALID_VALUE);
	OK(cuMemAllocManaged(&a, 64, CU_MEM_ATTACH_GLOBAL));
	OK(cuMemsetD8(a, 7, 64));
	EQUAL(((char *)a)[63], 7);
}

static void memory(void)
{
	size_t before = free_mib();
	CUdeviceptr buffer;
	CUarray array;
	CUcontext second;
	EQUAL(cuMemAlloc(&buffer, (before + 2) * MIB), CUDA_ERROR_OUT_OF_MEMORY);
	OK(cuCtxCreate(&second, NULL, 0, 0));
	OK(cuMemAlloc(&buffer, 1024 * MIB));
	OK(cuArrayCreate(&array, &(CUDA_ARRAY_DESCRIPTOR){1024, 1024, CU_AD_FORMAT_FLOAT, 4}));
	EQUAL(before - free_mib(), atoi(getenv("CONTEXT_MIB")) + 1024 + 16);
	OK(cuCtxDestroy(second));
	EQUAL(free_mib(), before);
}

// modules prints the MiB that a module takes.
static void modules(void)
{
	size_t before = free_mib();
	CUmodule module;
	OK(cuModuleLoadData(&module, "another"));
	printf("%zu", before - free_mib());
	OK(cuModuleUnload(module));
	EQUAL(free_mib(), before);
}

// An A100 has 108 SMs of 2048 threads.
static void stacks(void)
{
	size_t before = free_mib();
	OK(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 5 * 1024));
	EQUAL(before - free_mib(), 4 * 216);
	EQUAL(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 500 * 1024), CUDA_ERROR_OUT_OF_MEMORY);
	OK(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 2 * 1024));
	EQUAL(before - free_mib(), 216);
	OK(cuDevicePrimaryCtxReset(0));
	OK(cuDevicePrimaryCtxRetain(&context, 0));
	EQUAL(free_mib(), before);
}

// queued_us is how long a plan takes. A letter is a small kernel of 1 ms on that stream; a capital is an ordinary one.
static long long queued_us(const char *plan)
{
	CUstream streams[] = {new_stream(0), new_stream(0), new_stream(0)};
	hold(NULL);
	CUevent start = record(NULL);
	for (; *plan; plan++)
		OK(*plan >= 'a' ? launch(streams[*plan - 'a'], 0xC1ull << 56 | MS) : launch(streams[*plan - 'A'], MS));
	CUevent end = record(NULL);
	release();
	return elapsed_us(start, end);
}

// The third rank starts while the second works, and the fourth can start only after that.
static void stagger(void)
{
	CUstream a = new_stream(CU_STREAM_NON_BLOCKING), b = new_stream(CU_STREAM_NON_BLOCKING);
	const uint64_t pair = 0xC0ull << 56 | 2ull << 48;
	alarm(30);
	OK(launch(a, pair));
	OK(launch(b, pair | 100 * MS));
	OK(cuStreamSynchronize(a));
	OK(launch(a, pair));
	OK(launch(b, pair));
	OK(cuCtxSynchronize());
}

static void overlap(void)
{
	EQUAL(queued_us("abc"), 1000);
	EQUAL(queued_us("aaa"), 3000);
	EQUAL(queued_us("abcabc"), 2000);
	EQUAL(queued_us("aabbbcc"), 3000);
	EQUAL(queued_us("abCab"), 3000);
	EQUAL(queued_us("ABC"), 3000);
}

static void pools(void)
{
	size_t before = free_mib();
	CUdeviceptr buffer;
	CUmemoryPool pool;
	OK(cuMemAllocAsync(&buffer, 100 * MIB, NULL));
	OK(cuMemFreeAsync(buffer, NULL));
	EQUAL(before - free_mib(), 128);
	OK(cuStreamSynchronize(NULL));
	EQUAL(free_mib(), before);

	uint64_t keep = UINT64_MAX;
	CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
	OK(cuMemPoolCreate(&pool, &properties));
	OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep));
	OK(cuMemAllocFromPoolAsync(&buffer, 64 * MIB, pool, NULL));
	OK(cuMemFreeAsync(buffer, NULL));
	OK(cuCtxSynchronize());
	OK(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &keep));
	EQUAL(keep, 64 * MIB);
	OK(cuMemPoolTrimTo(pool, 0));
	EQUAL(free_mib(), before);
}

static void vmm(void)
{
	size_t before = free_mib();
	CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
	CUmemGenericAllocationHandle handle;
	CUdeviceptr address;
	EQUAL(cuMemCreate(&handle, MIB, &properties, 0), CUDA_ERROR_INVALID_VALUE);
	OK(cuMemCreate(&handle, 8 * MIB, &properties, 0));
	OK(cuMemAddressReserve(&address, 8 * MIB, 0, 0, 0));
	OK(cuMemMap(address, 8 * MIB, 0, handle, 0));
	OK(cuMemRelease(handle));
	EQUAL(before - free_mib(), 8);
	OK(cuMemUnmap(address, 8 * MIB));
	EQUAL(free_mib(), before);
}

// PyTorch's expandable segments copy across mappings that lie side by side.
static void spans(void)
{
	CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
	CUdeviceptr address;
	OK(cuMemAddressReserve(&address, 6 * MIB, 0, 0, 0));
	for (int i = 0; i < 2; i++) {
		CUmemGenericAllocationHandle handle;
		OK(cuMemCreate(&handle, 2 * MIB, &properties, 0));
		OK(cuMemMap(address + i * 2 * MIB, 2 * MIB, 0, handle, 0));
	}
	char text[9] = "";
	OK(cuMemcpyHtoD(address + 2 * MIB - 4, "abcdefgh", 8));
	OK(cuMemsetD8(address + 2 * MIB - 1, '-', 2));
	OK(cuMemcpyDtoH(text, address + 2 * MIB - 4, 8));
	EQUAL(strcmp(text, "abc--fgh"), 0);
	EQUAL(cuMemsetD8(address, 0, 4 * MIB + 1), CUDA_ERROR_INVALID_VALUE);
}

static void forks(void)
{
	CUdeviceptr buffer;
	OK(cuMemAlloc(&buffer, 1024 * MIB));
	size_t before = free_mib();
	if (!fork())
		exit(cuInit(0) != CUDA_ERROR_NOT_INITIALIZED || launch(NULL, MS) != CUDA_ERROR_NOT_INITIALIZED);
	int status;
	wait(&status);
	EQUAL(status, 0);
	EQUAL(free_mib(), before);
}

static void resolves(const char *name, int version, int flags, const char *symbol)
{
	void *function, *exported = dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol);
	OK(cuGetProcAddress(name, &function, version, flags, NULL));
	equal(__LINE__, symbol, exported && function == exported, 1);
}

static void lookups(void)
{
	const int per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
	resolves("cuLaunchKernel", 12000, 0, "cuLaunchKernel");
	resolves("cuLaunchKernel", 12000, per_thread, "cuLaunchKernel_ptsz");
	resolves("cuMemcpyHtoD", 12000, per_thread, "cuMemcpyHtoD_v2_ptds");
	resolves("cuMemAlloc", 12000, per_thread, "cuMemAlloc_v2");
	resolves("cuCtxSynchronize", 12080, 0, "cuCtxSynchronize");
	resolves("cuCtxSynchronize", 13000, 0, "cuCtxSynchronize_v2");
	resolves("cuGetProcAddress", 11030, 0, "cuGetProcAddress");
	resolves("cuGetProcAddress", 12000, 0, "cuGetProcAddress_v2");
	void *function;
	CUdriverProcAddressQueryResult status;
	OK(cuGetProcAddress("cuLaunchKernelEx", &function, 11000, 0, &status));
	EQUAL(status, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
	EQUAL(function, NULL);
}

static void *copy_out(void *to)
{
	CUdeviceptr from;
	OK(cuCtxSetCurrent(context));
	OK(cuMemAlloc(&from, 8));
	OK(launch(NULL, 300 * MS));
	OK(getenv("ASYNC") ? cuMemcpyDtoHAsync(to, from, 8, NULL) : cuMemcpyDtoH(to, from, 8));
	return NULL;
}

static CUevent old_event;
static CUresult query_stream(CUstream stream) { return cuStreamQuery(stream); }
static CUresult query_event(CUstream stream __attribute__((unused))) { return cuEventQuery(old_event); }
static CUresult launch_nothing(CUstream stream) { return launch(stream, 0); }

// longest_call_ms makes a call on an idle stream, over and over, while another thread's copy waits for the GPU.
static int longest_call_ms(CUresult (*call)(CUstream), void *to)
{
	CUstream idle = new_stream(CU_STREAM_NON_BLOCKING);
	pthread_t copier;
	EQUAL(pthread_create(&copier, NULL, copy_out, to), 0);
	int longest = 0;
	while (pthread_tryjoin_np(copier, NULL)) {
		struct timespec before, after;
		clock_gettime(CLOCK_MONOTONIC, &before);
		OK(call(idle));
		clock_gettime(CLOCK_MONOTONIC, &after);
		int ms = (after.tv_sec - before.tv_sec) * 1000 + (after.tv_nsec - before.tv_nsec) / 1000000;
		longest = ms > longest ? ms : longest;
		usleep(1000);
	}
	return longest;
}

// blocking names the calls that a copy held up for most of its wait.
static void blocking(void)
{
	uint64_t pageable;
	void *pinned;
	OK(cuMemAllocHost(&pinned, 8));
	old_event = record(NULL);
	OK(cuEventSynchronize(old_event));
	printf("%s", longest_call_ms(query_stream, &pageable) > 150 ? "stream " : "");
	printf("%s", longest_call_ms(query_event, &pageable) > 150 ? "event " : "");
	printf("%s", longest_call_ms(launch_nothing, &pageable) > 150 ? "launch " : "");
	printf("%s", longest_call_ms(query_stream, pinned) > 150 ? "pinned " : "");
}

// rank launches the kernel KERNEL, ROUNDS times in each of STREAMS streams, and looks away until its input ends.
static void rank(void)
{
	CUstream streams[] = {new_stream(CU_STREAM_NON_BLOCKING), new_stream(CU_STREAM_NON_BLOCKING)};
	for (int round = 0; round < atoi(getenv("ROUNDS")); round++)
		for (int i = 0; i < atoi(getenv("STREAMS")); i++)
			OK(launch(streams[i], strtoull(getenv("KERNEL"), NULL, 10)));
	EQUAL(getchar(), EOF);
	OK(cuCtxSynchronize());
}

// cost prints the nanoseconds that a launch of length 0 takes.
static void cost(void)
{
	enum { LAUNCHES = 10000000 };
	clock_t began = clock();
	for (int i = 0; i < LAUNCHES; i++)
		OK(launch(NULL, 0));
	printf("%.1f\n", 1e9 * (clock() - began) / CLOCKS_PER_SEC / LAUNCHES);
}

int main(int argc, char **argv)
{
#define CHECK(name) {#name, name}
	const struct {
		const char *name;
		void (*run)(void);
	} checks[] = {CHECK(events), CHECK(streams), CHECK(queue), CHECK(graphs), CHECK(capture), CHECK(copies),
		      CHECK(memory), CHECK(pools),   CHECK(vmm),   CHECK(forks),  CHECK(lookups), CHECK(cost),
		      CHECK(blocking), CHECK(rank), CHECK(spans), CHECK(stacks), CHECK(overlap),
		      CHECK(stagger), CHECK(modules)};
	CUmodule module;
	EQUAL(cuCtxSynchronize(), CUDA_ERROR_NOT_INITIALIZED);
	OK(cuInit(0));
	EQUAL(cuCtxSynchronize(), CUDA_ERROR_INVALID_CONTEXT);
	OK(cuDevicePrimaryCtxRetain(&context, 0));
	OK(cuCtxSetCurrent(context));
	OK(cuModuleLoadData(&module, "anything"));
	OK(cuModuleGetFunction(&kernel, module, "anything"));
	for (size_t i = 0; argc == 2 && i < sizeof checks / sizeof *checks; i++) {
		if (!strcmp(argv[1], checks[i].name)) {
			checks[i].run();
			return 0;
		}
	}
	return 2;
}
