// The calls to CUDA, found as the CUDA runtime finds them: dlopen, dlsym, then cuGetProcAddress.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "gpuload.h"

enum { CUDA_VERSION = 12000, OUT_OF_MEMORY = 2, ATTRIBUTE_SMS = 16, ATTRIBUTE_MPS = 133 };

// spin waits for as many nanoseconds as its argument says. Given all ones, it writes to address 0.
static const char spin_ptx[] = ".version 6.0\n"
			       ".target sm_60\n"
			       ".address_size 64\n"
			       ".visible .entry spin(.param .u64 ns)\n"
			       "{\n"
			       "	.reg .pred %p;\n"
			       "	.reg .u64 %length, %start, %elapsed, %nowhere;\n"
			       "	ld.param.u64 %length, [ns];\n"
			       "	setp.eq.u64 %p, %length, 0xFFFFFFFFFFFFFFFF;\n"
			       "	@%p bra FAULT;\n"
			       "	mov.u64 %start, %globaltimer;\n"
			       "SPIN:\n"
			       "	mov.u64 %elapsed, %globaltimer;\n"
			       "	sub.u64 %elapsed, %elapsed, %start;\n"
			       "	setp.lt.u64 %p, %elapsed, %length;\n"
			       "	@%p bra SPIN;\n"
			       "	ret;\n"
			       "FAULT:\n"
			       "	add.u64 %nowhere, %length, 1;\n"
			       "	st.volatile.global.u64 [%nowhere], %length;\n"
			       "	ret;\n"
			       "}\n";

#define FUNCTIONS(X) \
	X(cuGetErrorName, int, const char **) \
	X(cuInit, unsigned) \
	X(cuDeviceGetCount, int *) \
	X(cuDeviceGet, int *, int) \
	X(cuDeviceGetName, char *, int, int) \
	X(cuDeviceGetUuid, unsigned char *, int) \
	X(cuDeviceGetAttribute, int *, int, int) \
	X(cuDevicePrimaryCtxRetain, void **, int) \
	X(cuCtxSetCurrent, void *) \
	X(cuCtxSynchronize, void) \
	X(cuModuleLoadData, void **, const void *) \
	X(cuModuleGetFunction, void **, void *, const char *) \
	X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
	  void *, void **, void **) \
	X(cuMemGetInfo, size_t *, size_t *) \
	X(cuMemAlloc, uint64_t *, size_t) \
	X(cuMemFree, uint64_t)

#define AS_POINTER(name, ...) static int (*name)(__VA_ARGS__);
FUNCTIONS(AS_POINTER)

static int device, sms;
static void *spin;
static uint64_t *buffers, held_bytes;
static size_t buffer_count;

static const char *error_name(int result)
{
	const char *name = NULL;
	cuGetErrorName(result, &name);
	return name ? name : "an unknown CUDA error";
}

static void check(const char *function, int result)
{
	if (!result)
		return;
	if (line_is_open())
		line_text("error", error_name(result));
	die(EXIT_CUDA, "%s: %s", function, error_name(result));
}

#define CALL(function, ...) check(#function, function(__VA_ARGS__))

typedef int get_address(const char *name, void **function, int version, uint64_t flags, int *status);

static void *resolve(get_address *get, const char *name)
{
	void *function = NULL;
	int status;
	if (get(name, &function, CUDA_VERSION, 0, &status) || !function)
		die(EXIT_CUDA, "the driver has no %s", name);
	return function;
}

static void load_driver(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW);
	if (!library)
		die(EXIT_CUDA, "no CUDA driver (%s): run it on a GPU node, or with srun or sbatch in the sandbox", dlerror());
	get_address *get = dlsym(library, "cuGetProcAddress_v2");
	if (!get)
		die(EXIT_CUDA, "the driver is older than CUDA 12: version 525 or later is needed");
	get = resolve(get, "cuGetProcAddress");
#define AS_LOOKUP(name, ...) name = resolve(get, #name);
	FUNCTIONS(AS_LOOKUP)
}

void gpu_open(void)
{
	void *context, *module;
	load_driver();
	CALL(cuInit, 0);
	CALL(cuDeviceGet, &device, options.device);
	CALL(cuDevicePrimaryCtxRetain, &context, device);
	CALL(cuCtxSetCurrent, context);
	CALL(cuDeviceGetAttribute, &sms, ATTRIBUTE_SMS, device);
	CALL(cuModuleLoadData, &module, spin_ptx);
	CALL(cuModuleGetFunction, &spin, module, "spin");
}

static void describe_uuid(bool mig)
{
	unsigned char bytes[16];
	CALL(cuDeviceGetUuid, bytes, device);
	char uuid[48], *end = uuid + sprintf(uuid, mig ? "MIG" : "GPU");
	for (int i = 0; i < 16; i++)
		end += sprintf(end, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", bytes[i]);
	line_text("uuid", uuid);
}

void gpu_describe(void)
{
	int count, mps;
	char name[128];
	size_t free_bytes, total_bytes;
	CALL(cuDeviceGetCount, &count);
	CALL(cuDeviceGetName, name, sizeof name, device);
	CALL(cuMemGetInfo, &free_bytes, &total_bytes);
	line_count("pid", getpid());
	line_count("devices", count);
	line_text("name", name);
	describe_uuid(strstr(name, " MIG "));
	line_count("sms", sms);
	line_count("total_bytes", total_bytes);
	line_count("free_bytes", free_bytes);
	if (!cuDeviceGetAttribute(&mps, ATTRIBUTE_MPS, device))
		line_count("mps", mps);
}

static int try_allocate(uint64_t bytes)
{
	uint64_t address;
	int result = cuMemAlloc(&address, bytes);
	if (result)
		return result;
	buffers = grow(buffers, buffer_count, sizeof *buffers);
	buffers[buffer_count++] = address;
	held_bytes += bytes;
	return 0;
}

void gpu_allocate(uint64_t bytes)
{
	check("cuMemAlloc", try_allocate(bytes));
	line_count("bytes", bytes);
	line_count("held_bytes", held_bytes);
}

void gpu_fill(uint64_t step)
{
	uint64_t before = held_bytes;
	int result;
	while (!(result = try_allocate(step)))
		;
	line_count("bytes", held_bytes - before);
	line_count("held_bytes", held_bytes);
	if (result != OUT_OF_MEMORY)
		check("cuMemAlloc", result);
}

void gpu_free(void)
{
	while (buffer_count)
		CALL(cuMemFree, buffers[--buffer_count]);
	line_count("bytes", held_bytes);
	held_bytes = 0;
}

void gpu_launch(uint64_t ns)
{
	void *parameters[] = {&ns};
	CALL(cuLaunchKernel, spin, sms, 1, 1, 32, 1, 1, 0, NULL, parameters, NULL);
}

void gpu_synchronize(void) { check("cuCtxSynchronize", cuCtxSynchronize()); }
