// The call patterns of PyTorch and XLA, one to a run. The test gives each a cap of CAP bytes.
// Functions are declared here without prototypes, so sizes must be size_t and handles pointers.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define CAP (2048 * MIB)
#define ZERO ((size_t)0)

#define EQUAL(got, want) \
	do { \
		long long value = (got); \
		if (value != (long long)(want)) { \
			printf("line %d: %s is %lld, not %lld\n", __LINE__, #got, value, (long long)(want)); \
			exit(1); \
		} \
	} while (0)
#define OK(call) EQUAL(call, 0)

enum { OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NOT_PERMITTED = 800 };
enum { TO_DEVICE = 1, TO_HOST, WITHIN_DEVICE };
enum { GLOBAL_MODE, RELAXED_MODE = 2, NON_BLOCKING = 1 };

typedef int function();

static function *found(void *library, const char *name)
{
	function *f = dlsym(library, name);
	if (!f) {
		printf("%s is missing\n", name);
		exit(1);
	}
	return f;
}

// PyTorch finds the driver's functions through the runtime.
static function *entry_point(const char *name)
{
	function *f = NULL;
	OK(found(RTLD_DEFAULT, "cudaGetDriverEntryPointByVersion")(name, &f, 12000, ZERO, NULL));
	EQUAL(f != NULL, 1);
	return f;
}

#define CALL(name, ...) found(RTLD_DEFAULT, #name)(__VA_ARGS__)
#define DRIVER(name, ...) entry_point(#name)(__VA_ARGS__)
#define LOADED(library, name, ...) found(dlopen(library, RTLD_LAZY), #name)(__VA_ARGS__)
#define XLA(...) LOADED("libcuda.so.1", __VA_ARGS__)
#define NVML(...) LOADED("libnvidia-ml.so.1", __VA_ARGS__)

struct dim3 {
	unsigned x, y, z;
};

struct ipc_handle {
	char bytes[64];
};

static size_t available(void)
{
	size_t free_bytes, total;
	OK(CALL(cudaMemGetInfo, &free_bytes, &total));
	return free_bytes;
}

// A kernel of 32 million threads takes a millisecond.
static void launch(void *stream)
{
	void *pointer = &pointer, *arguments[] = {&pointer};
	OK(CALL(cudaLaunchKernel, launch, (struct dim3){125000, 1, 1}, (struct dim3){256, 1, 1}, arguments, ZERO, stream));
}

// The default allocator takes segments until one is refused. To word its error it then asks NVML who holds
// the memory, and asserts success. It frees its cache, and tries again.
static void caching(void)
{
	void *segments[32], *gpu;
	size_t count = 0;
	while (count < 32 && !CALL(cudaMalloc, &segments[count], 128 * MIB))
		count++;
	EQUAL(count * 128 * MIB, CAP);
	EQUAL(CALL(cudaGetLastError), OUT_OF_MEMORY);
	OK(CALL(cudaGetLastError));

	char bus[32];
	struct { unsigned pid; uint64_t bytes; } processes[8];
	unsigned listed = 8;
	OK(CALL(cudaDeviceGetPCIBusId, bus, 32, 0));
	OK(NVML(nvmlInit_v2));
	OK(NVML(nvmlDeviceGetHandleByPciBusId_v2, bus, &gpu));
	OK(NVML(nvmlDeviceGetComputeRunningProcesses, gpu, &listed, processes));
	EQUAL(listed, 1);
	EQUAL(processes[0].bytes >= CAP, 1);

	while (count)
		OK(CALL(cudaFree, segments[--count]));
	OK(CALL(cudaMalloc, segments, CAP));
}

struct placement {
	int type, handle_types, location, device;
	uint64_t unused[2];
};

// expandable_segments reserves more addresses than the GPU has memory, and tries for a fabric handle before
// it settles for files. It releases a piece only after unmapping it, and tensors lie across pieces.
static void expandable(void)
{
	const size_t piece = 32 * MIB;
	struct placement fabric = {1, 8, 1, 0, {0}}, file = {1, 1, 1, 0, {0}};
	void *pieces[128];
	char *base;
	size_t count = 0;
	OK(CALL(cudaFree, NULL));
	OK(DRIVER(cuMemAddressReserve, &base, 90 * 1024 * MIB, ZERO, NULL, ZERO));
	EQUAL(DRIVER(cuMemCreate, pieces, piece, &fabric, ZERO), NOT_PERMITTED);
	for (; count < 128 && !DRIVER(cuMemCreate, &pieces[count], piece, &file, ZERO); count++)
		OK(DRIVER(cuMemMap, base + count * piece, piece, ZERO, pieces[count], ZERO));
	EQUAL(count * piece, CAP);
	OK(CALL(cudaMemsetAsync, base, 0, CAP, NULL));

	// Memory that is shared is counted once, even at the cap.
	int fd;
	void *imported;
	OK(DRIVER(cuMemExportToShareableHandle, &fd, pieces[0], 1, ZERO));
	OK(DRIVER(cuMemImportFromShareableHandle, &imported, (intptr_t)fd, 1));
	OK(DRIVER(cuMemMap, base + CAP, piece, ZERO, imported, ZERO));
	OK(DRIVER(cuMemUnmap, base + CAP, piece));
	OK(DRIVER(cuMemRelease, imported));
	EQUAL(available(), 0);

	for (size_t i = 0; i < count; i++) {
		OK(DRIVER(cuMemUnmap, base + i * piece, piece));
		OK(DRIVER(cuMemRelease, pieces[i]));
	}
	EQUAL(available(), CAP);
}

// The cudaMallocAsync allocator tells its pool to keep everything, and trims it only to empty the cache.
static void pooled(void)
{
	enum { RELEASE_THRESHOLD = 4 };
	void *pool, *blocks[32];
	OK(CALL(cudaDeviceGetDefaultMemPool, &pool, 0));
	OK(CALL(cudaMemPoolSetAttribute, pool, RELEASE_THRESHOLD, &(uint64_t){UINT64_MAX}));
	for (int round = 0; round < 2; round++) {
		size_t count = 0;
		while (count < 32 && !CALL(cudaMallocAsync, &blocks[count], 128 * MIB, NULL))
			count++;
		EQUAL(count * 128 * MIB, CAP);
		EQUAL(CALL(cudaGetLastError), OUT_OF_MEMORY);
		while (count)
			OK(CALL(cudaFreeAsync, blocks[--count], NULL));
		OK(CALL(cudaDeviceSynchronize));
	}
	OK(CALL(cudaMemPoolTrimTo, pool, ZERO));
	EQUAL(available(), CAP);
}

// torch.cuda.graph captures in global mode while earlier work still runs. The default allocator relaxes the mode
// around cudaMalloc, and the pooled one allocates in the stream. Ten launches and ten replays of two take 30 ms.
static void graph(void)
{
	void *stream, *side, *event, *block, *pooled_block, *captured, *executable;
	int mode = RELAXED_MODE;
	OK(CALL(cudaStreamCreateWithPriority, &stream, NON_BLOCKING, 0));
	OK(CALL(cudaStreamCreateWithPriority, &side, NON_BLOCKING, 0));
	OK(CALL(cudaEventCreate, &event));
	for (int i = 0; i < 10; i++)
		launch(stream);
	OK(CALL(cudaStreamBeginCapture, stream, GLOBAL_MODE));
	OK(CALL(cudaThreadExchangeStreamCaptureMode, &mode));
	OK(CALL(cudaMalloc, &block, 20 * MIB));
	OK(CALL(cudaThreadExchangeStreamCaptureMode, &mode));
	OK(CALL(cudaMallocAsync, &pooled_block, 20 * MIB, stream));
	OK(CALL(cudaMemsetAsync, pooled_block, 0, MIB, stream));
	launch(stream);
	OK(CALL(cudaEventRecord, event, stream));
	OK(CALL(cudaStreamWaitEvent, side, event, 0));
	launch(side);
	usleep(30000); // for the interposer's sampler to wake
	OK(CALL(cudaEventRecord, event, side));
	OK(CALL(cudaStreamWaitEvent, stream, event, 0));
	OK(CALL(cudaFreeAsync, pooled_block, stream));
	OK(CALL(cudaStreamEndCapture, stream, &captured));
	OK(CALL(cudaGraphInstantiateWithFlags, &executable, captured, ZERO));
	OK(CALL(cudaGraphDestroy, captured));
	for (int i = 0; i < 10; i++)
		OK(CALL(cudaGraphLaunch, executable, NULL));
	OK(CALL(cudaDeviceSynchronize));
}

// A loader's forked worker inherits tensors that it cannot use, and its end gives none of their memory back.
static void forked(void)
{
	void *block;
	int status;
	OK(CALL(cudaMalloc, &block, 512 * MIB));
	launch(NULL);
	if (!fork()) {
		EQUAL(CALL(cudaFree, block), NOT_INITIALIZED);
		exit(0);
	}
	wait(&status);
	OK(status);
	EQUAL(available(), CAP - 512 * MIB);
	OK(CALL(cudaDeviceSynchronize));
}

// torch.multiprocessing opens a sender's tensor, which takes no more of the GPU.
static void shared(void)
{
	void *block, *opened;
	struct ipc_handle handle;
	OK(CALL(cudaMalloc, &block, CAP));
	OK(CALL(cudaIpcGetMemHandle, &handle, block));
	OK(CALL(cudaIpcOpenMemHandle, &opened, handle, 1));
	OK(CALL(cudaMemset, opened, 0, CAP));
	OK(CALL(cudaIpcCloseMemHandle, opened));
	EQUAL(available(), 0);
}

// XLA finds the driver's functions by dlsym, builds graphs node by node, and passes addresses to its kernels.
// A launch and two replays take 3 ms.
static void xla(void)
{
	void *buffer, *arguments[] = {&buffer}, *module, *built, *node, *executable;
	struct {
		int kind, reserved[3];
		void *function;
		unsigned grid[3], block[3], shared_bytes;
		void **arguments, **extra;
	} kernel = {.grid = {125000, 1, 1}, .block = {256, 1, 1}, .arguments = arguments};
	OK(CALL(cudaSetDevice, 0));
	EQUAL(XLA(cuMemAlloc_v2, &buffer, CAP + 1), OUT_OF_MEMORY);
	OK(XLA(cuMemAlloc_v2, &buffer, CAP / 4 * 3));
	OK(XLA(cuModuleLoadData, &module, ".version 8.0"));
	OK(XLA(cuModuleGetFunction, &kernel.function, module, "by_hand"));
	OK(XLA(cuLaunchKernel, kernel.function, 125000, 1, 1, 256, 1, 1, 0, NULL, arguments, NULL));
	OK(CALL(cudaGetFuncBySymbol, &kernel.function, xla));
	buffer = NULL;
	OK(XLA(cuGraphCreate, &built, 0));
	OK(XLA(cuGraphAddNode_v2, &node, built, NULL, NULL, ZERO, &kernel));
	OK(XLA(cuGraphInstantiateWithFlags, &executable, built, ZERO));
	OK(XLA(cuGraphLaunch, executable, NULL));
	OK(XLA(cuGraphExecKernelNodeSetParams_v2, executable, node, &kernel.function));
	OK(XLA(cuGraphLaunch, executable, NULL));
	OK(XLA(cuCtxSynchronize));
}

static void *backend_descriptor(int attribute, const void *values, size_t count)
{
	void *descriptor;
	OK(CALL(cudnnBackendCreateDescriptor, 0, &descriptor));
	OK(CALL(cudnnBackendSetAttribute, descriptor, attribute, 0, count, values));
	return descriptor;
}

// A product of 9e9 multiplications in full precision, and a convolution of 62.5e9 in TF32, take a millisecond each.
static void libraries(void)
{
	enum { SIZES = 902, FILTER = 703, OUTPUT = 705, OPERATIONS = 801, GRAPH = 201, RESULTS = 202, CONFIG = 401 };
	void *blas, *dnn, *config;
	OK(CALL(cublasCreate_v2, &blas));
	OK(CALL(cublasSgemm_v2, blas, 0, 0, 3000, 3000, 1000));

	void *filter = backend_descriptor(SIZES, (int64_t[]){100, 250, 5, 5}, 4);
	void *output = backend_descriptor(SIZES, (int64_t[]){10, 100, 100, 100}, 4);
	void *operation = backend_descriptor(FILTER, &filter, 1);
	OK(CALL(cudnnBackendSetAttribute, operation, OUTPUT, 0, (size_t)1, &output));
	void *operations = backend_descriptor(OPERATIONS, &operation, 1);
	int64_t engines;
	OK(CALL(cudnnBackendCreateDescriptor, 0, &config));
	OK(CALL(cudnnBackendGetAttribute, backend_descriptor(GRAPH, &operations, 1), RESULTS, 0, (size_t)1, &engines, &config));
	EQUAL(engines, 1);
	OK(CALL(cudnnCreate, &dnn));
	OK(CALL(cudnnBackendExecute, dnn, backend_descriptor(CONFIG, &config, 1), NULL));
	OK(CALL(cudaDeviceSynchronize));
}

static int first_of(const void *on_device, size_t size)
{
	int values[4] = {-1};
	OK(CALL(cudaMemcpy, values, on_device, size, TO_HOST));
	return values[0];
}

// A kernel's result must not read as what an earlier tensor left in the same block.
static void contents(void)
{
	int *array, *copy, values[4] = {7, 7, 7, 7};
	OK(CALL(cudaMalloc, &array, sizeof values));
	OK(CALL(cudaMalloc, &copy, sizeof values));
	OK(CALL(cudaMemcpy, array, values, sizeof values, TO_DEVICE));
	EQUAL(first_of(array + 1, sizeof(int)), 7);
	launch(NULL);
	EQUAL(first_of(array, sizeof(int)), 0);
	OK(CALL(cudaMemcpy, copy, array, sizeof values, WITHIN_DEVICE));
	EQUAL(first_of(copy, sizeof values), 7);
}

int main(int argc, char **argv)
{
#define PATTERN(name) {#name, name}
	const struct {
		const char *name;
		void (*run)(void);
	} patterns[] = {PATTERN(caching), PATTERN(expandable), PATTERN(pooled),	   PATTERN(graph),   PATTERN(forked),
			PATTERN(shared),  PATTERN(xla),	       PATTERN(libraries), PATTERN(contents)};
	for (size_t i = 0; argc == 2 && i < sizeof patterns / sizeof *patterns; i++) {
		if (!strcmp(argv[1], patterns[i].name)) {
			patterns[i].run();
			return 0;
		}
	}
	return 2;
}
