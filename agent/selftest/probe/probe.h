// The probe asks CUDA's driver what gpuload cannot. It needs no CUDA toolkit to build.
// A line that starts with { is a result; any other is for the reader. A failure ends it with status 1.
#ifndef PROBE_H
#define PROBE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define US UINT64_C(1000)
#define MS (1000 * US)
#define MIB (UINT64_C(1) << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define LEGACY_STREAM ((void *)1)
#define CAP_MIB 1024
#define PAST_THE_CAP (1280 * MIB)

enum { OUT_OF_MEMORY = 2, NOT_READY = 600 };
enum { NON_BLOCKING = 1 };

struct allocation_properties {
	int type, handle_types, location_type, location_id;
	uint64_t unused[2];
};

#define FUNCTIONS(X) \
	X(cuInit, unsigned) \
	X(cuDevicePrimaryCtxRetain, void **, int) \
	X(cuCtxSetCurrent, void *) \
	X(cuCtxSynchronize, void) \
	X(cuModuleLoadData, void **, const void *) \
	X(cuModuleGetFunction, void **, void *, const char *) \
	X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
	  void *, void **, void **) \
	X(cuStreamCreate, void **, unsigned) \
	X(cuStreamQuery, void *) \
	X(cuStreamBeginCapture, void *, int) \
	X(cuStreamEndCapture, void *, void **) \
	X(cuGraphInstantiateWithFlags, void **, void *, uint64_t) \
	X(cuGraphLaunch, void *, void *) \
	X(cuEventCreate, void **, unsigned) \
	X(cuEventRecord, void *, void *) \
	X(cuEventSynchronize, void *) \
	X(cuEventElapsedTime, float *, void *, void *) \
	X(cuMemGetInfo, size_t *, size_t *) \
	X(cuMemAlloc, uint64_t *, size_t) \
	X(cuMemAllocManaged, uint64_t *, size_t, unsigned) \
	X(cuMemAllocAsync, uint64_t *, size_t, void *) \
	X(cuMemFreeAsync, uint64_t, void *) \
	X(cuDeviceGetDefaultMemPool, void **, int) \
	X(cuMemPoolSetAttribute, void *, int, uint64_t *) \
	X(cuMemPoolGetAttribute, void *, int, uint64_t *) \
	X(cuMemPoolTrimTo, void *, size_t) \
	X(cuMemCreate, uint64_t *, size_t, const struct allocation_properties *, uint64_t) \
	X(cuMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t) \
	X(cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t) \
	X(cuMemUnmap, uint64_t, size_t) \
	X(cuMemRelease, uint64_t) \
	X(cuMemPoolCreate, void **, const void *) \
	X(cuMemAllocFromPoolAsync, uint64_t *, size_t, void *, void *) \
	X(cuMemcpyDtoH, void *, uint64_t, size_t) \
	X(cuMemcpyHtoD, uint64_t, const void *, size_t) \
	X(cuDeviceTotalMem, size_t *, int) \
	X(cuCtxSetLimit, int, size_t) \
	X(cuStreamWaitEvent, void *, void *, unsigned) \
	X(cuStreamDestroy, void *) \
	X(cuThreadExchangeStreamCaptureMode, int *) \
	X(cuEventQuery, void *)

#define AS_MEMBER(name, ...) int (*name)(__VA_ARGS__);
extern struct driver {
	FUNCTIONS(AS_MEMBER)
	int (*get_address)(const char *name, void **function, int version, uint64_t flags, int *status);
	void *library, *context;
} driver;

#define CALL(function, ...) succeed(#function, driver.function(__VA_ARGS__))

// main.c
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void succeed(const char *function, int result);
void open_gpu(void);
void launch(void *stream, uint64_t ns);
void synchronize(void), copy_to_host(void);
uint64_t elapsed_ns(void *start, void *end);
uint64_t now(void);
bool await_line(void);
void figure(const char *name, double value, const char *unit);

// contract.c
extern const struct allocation_properties on_device;
void between(const char *what, long long got, long long least, long long most);
void equal(const char *what, long long got, long long wanted);
long long free_mib(void);
void *keep_in_default_pool(size_t bytes);
void lookups(void), streams(void), graphs(void), forks(void), capture_events(void), orphan_events(void);
void pools(void), mappings(void), allocators(void);

// measure.c
void launches(void), turns(void);
void load(uint64_t kernel_ns, uint64_t kernels, uint64_t gap_ns, const char *manner);

// blocking.c, holding.c, loading.c and parking.c
void blocking(void);
void rounding(void), granules(void), fill_odd(void), fill_pool(void);
void lazy_stub(void), deep_bind(void), total(void), nvml_view(void);
void hold(void), park(void);

#endif
