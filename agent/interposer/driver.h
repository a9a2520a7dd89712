// The little of CUDA's driver API that the interposer needs, so that it builds without the toolkit.
#ifndef DRIVER_H
#define DRIVER_H

#include <stddef.h>
#include <stdint.h>

typedef int CUresult;
typedef int CUdevice;
typedef uint64_t CUdeviceptr;
typedef void *CUcontext, *CUstream, *CUevent, *CUpool;

enum {
	CUDA_SUCCESS = 0,
	CUDA_ERROR_OUT_OF_MEMORY = 2,
	CUDA_ERROR_INVALID_DEVICE = 101,
	CUDA_ERROR_NOT_FOUND = 500,
	CUDA_ERROR_NOT_READY = 600,
	CU_EVENT_DISABLE_TIMING = 2,
	CU_STREAM_CAPTURE_MODE_RELAXED = 2,
	CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 2,
	CU_MEM_LOCATION_TYPE_DEVICE = 1,
	CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5,
	CU_MEMPOOL_ATTR_USED_MEM_CURRENT = 7,
	CUDA_ARRAY3D_LAYERED = 0x01,
	CUDA_ARRAY3D_CUBEMAP = 0x04,
	CUDA_ARRAY3D_SPARSE = 0x40,
	CUDA_ARRAY3D_DEFERRED_MAPPING = 0x80,
};

#define CU_STREAM_LEGACY ((CUstream)1)
#define CU_STREAM_PER_THREAD ((CUstream)2)

// Which stream NULL stands for depends on the form of the function.
static inline CUstream or_default(CUstream stream, CUstream fallback) { return stream ? stream : fallback; }

// The arguments of copies and captures are all integers or pointers, and few enough to travel in registers.
#define ANY_PARAMETERS uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f
#define ANY_ARGUMENTS b, c, d, e, f

// The leading fields of CUlaunchConfig.
struct launch_config {
	unsigned grid[3], block[3], shared_bytes;
	CUstream stream;
};

// The leading fields of CUmemAllocationProp and of CUmemPoolProps.
struct memory_properties {
	int type, handle_types, location_type, location_id;
};

struct array_2d {
	size_t width, height;
	unsigned format, channels;
};

struct array_3d {
	size_t width, height, depth;
	unsigned format, channels, flags;
};

enum function {
#define WRAP(base, suffix, since) ENTRY_##base##suffix,
#define USE(name) ENTRY_##name,
#include "entries.def"
	ENTRIES
};

extern void *_Atomic driver_functions[ENTRIES];
void *driver_find(enum function entry);
void *driver_load(enum function entry);

static inline void *driver_function(enum function entry)
{
	void *function = driver_functions[entry];
	return __builtin_expect(function != NULL, 1) ? function : driver_load(entry);
}

// REAL is the driver's own function, of the type with which it is declared here.
#define REAL(name) ((__typeof__(&name))driver_function(ENTRY_##name))
#define EXPORT __attribute__((visibility("default")))

// Called, but not wrapped.
CUresult cuCtxGetCurrent(CUcontext *);
CUresult cuCtxGetDevice(CUdevice *);
CUresult cuCtxGetLimit(size_t *, int);
CUresult cuDeviceGetMemPool(CUpool *, CUdevice);
CUresult cuDeviceGetUuid(unsigned char *, CUdevice);
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *, int *);
CUresult cuEventCreate(CUevent *, unsigned);
CUresult cuEventDestroy_v2(CUevent);
CUresult cuEventRecord(CUevent, CUstream);
CUresult cuMemPoolGetAttribute(CUpool, int, void *);
CUresult cuStreamIsCapturing(CUstream, int *);
CUresult cuThreadExchangeStreamCaptureMode(int *);
int nvmlDeviceGetUUID(void *, char *, unsigned);

// Wrapped, and called from elsewhere too.
EXPORT CUresult cuCtxSetCurrent(CUcontext);
EXPORT CUresult cuEventQuery(CUevent);
EXPORT CUresult cuMemAllocManaged(CUdeviceptr *, size_t, unsigned);
EXPORT CUresult cuMemFreeAsync(CUdeviceptr, CUstream);
EXPORT CUresult cuMemGetInfo_v2(size_t *, size_t *);
EXPORT CUresult cuMemPoolTrimTo(CUpool, size_t);
EXPORT CUresult cuStreamQuery(CUstream);
EXPORT CUresult cuCtxSynchronize(void);
EXPORT CUresult cuStreamSynchronize(CUstream);

#endif
