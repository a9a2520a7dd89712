// The runtime's calls that allocate, describe and share memory.
#include "standin.h"

RUNTIME cudaMalloc(void **pointer, size_t size)
{
	*pointer = NULL;
	return size ? IN_CONTEXT(cuMemAlloc, pointer, size) : noted(context_enter());
}

// Programs free a null pointer to have the context made.
RUNTIME cudaFree(void *pointer) { return pointer ? IN_CONTEXT(cuMemFree, pointer) : noted(context_enter()); }

RUNTIME cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height)
{
	return IN_CONTEXT(cuMemAllocPitch, pointer, pitch, width, height, 4);
}

RUNTIME cudaMallocManaged(void **pointer, size_t size, unsigned flags) { return IN_CONTEXT(cuMemAllocManaged, pointer, size, flags); }
RUNTIME cudaMemGetInfo(size_t *free_bytes, size_t *total) { return IN_CONTEXT(cuMemGetInfo, free_bytes, total); }
RUNTIME cudaMemAdvise(void *pointer, size_t size, int advice, int device) { return IN_CONTEXT(cuMemAdvise, pointer, size, advice, device); }

RUNTIME cudaMemPrefetchAsync(void *pointer, size_t size, int device, void *stream)
{
	return IN_CONTEXT(cuMemPrefetchAsync, pointer, size, device, stream);
}

RUNTIME cudaHostAlloc(void **pointer, size_t size, unsigned flags)
{
	*pointer = NULL;
	return size ? IN_CONTEXT(cuMemHostAlloc, pointer, size, flags) : noted(context_enter());
}

RUNTIME cudaMallocHost(void **pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }
RUNTIME cudaFreeHost(void *pointer) { return IN_CONTEXT(cuMemFreeHost, pointer); }
RUNTIME cudaHostRegister(void *pointer, size_t size, unsigned flags) { return IN_CONTEXT(cuMemHostRegister, pointer, size, flags); }
RUNTIME cudaHostUnregister(void *pointer) { return IN_CONTEXT(cuMemHostUnregister, pointer); }

RUNTIME cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags)
{
	return IN_CONTEXT(cuMemHostGetDevicePointer, on_device, on_host, flags);
}

RUNTIME cudaPointerGetAttributes(struct pointer_attributes *attributes, const void *pointer)
{
	enum { MEMORY_TYPE = 2, IS_MANAGED = 8, ORDINAL = 9 };
	unsigned type = UNREGISTERED, managed = false;
	int asked[] = {MEMORY_TYPE, IS_MANAGED, ORDINAL};
	void *answers[] = {&type, &managed, &attributes->device};
	CUresult result = STARTED(cuPointerGetAttributes, (unsigned)COUNT(asked), asked, answers, pointer);
	attributes->type = managed ? MANAGED_MEMORY : type;
	attributes->on_device = attributes->type == UNREGISTERED ? NULL : pointer;
	attributes->on_host = attributes->type == DEVICE_MEMORY ? NULL : pointer;
	return result;
}

RUNTIME cudaMallocAsync(void **pointer, size_t size, void *stream) { return IN_CONTEXT(cuMemAllocAsync, pointer, size, stream); }
RUNTIME cudaFreeAsync(void *pointer, void *stream) { return IN_CONTEXT(cuMemFreeAsync, pointer, stream); }

RUNTIME cudaMallocFromPoolAsync(void **pointer, size_t size, void *pool, void *stream)
{
	return IN_CONTEXT(cuMemAllocFromPoolAsync, pointer, size, pool, stream);
}

RUNTIME cudaDeviceGetDefaultMemPool(void **pool, int device) { return STARTED(cuDeviceGetDefaultMemPool, pool, device); }
RUNTIME cudaDeviceGetMemPool(void **pool, int device) { return STARTED(cuDeviceGetMemPool, pool, device); }
RUNTIME cudaDeviceSetMemPool(int device, void *pool) { return STARTED(cuDeviceSetMemPool, device, pool); }
RUNTIME cudaMemPoolCreate(void **pool, const void *properties) { return STARTED(cuMemPoolCreate, pool, properties); }
RUNTIME cudaMemPoolDestroy(void *pool) { return STARTED(cuMemPoolDestroy, pool); }
RUNTIME cudaMemPoolTrimTo(void *pool, size_t keep) { return STARTED(cuMemPoolTrimTo, pool, keep); }
RUNTIME cudaMemPoolGetAttribute(void *pool, int attribute, void *value) { return STARTED(cuMemPoolGetAttribute, pool, attribute, value); }
RUNTIME cudaMemPoolSetAttribute(void *pool, int attribute, void *value) { return STARTED(cuMemPoolSetAttribute, pool, attribute, value); }
ACCEPTED(cudaMemPoolSetAccess)

struct ipc_handle {
	char bytes[64];
};

RUNTIME cudaIpcGetMemHandle(struct ipc_handle *handle, void *pointer) { return IN_CONTEXT(cuIpcGetMemHandle, handle, pointer); }
RUNTIME cudaIpcCloseMemHandle(void *pointer) { return IN_CONTEXT(cuIpcCloseMemHandle, pointer); }
RUNTIME cudaIpcGetEventHandle(struct ipc_handle *handle, void *event) { return IN_CONTEXT(cuIpcGetEventHandle, handle, event); }
RUNTIME cudaIpcOpenEventHandle(void **event, struct ipc_handle handle) { return IN_CONTEXT(cuIpcOpenEventHandle, event, handle); }

RUNTIME cudaIpcOpenMemHandle(void **pointer, struct ipc_handle handle, unsigned flags)
{
	return IN_CONTEXT(cuIpcOpenMemHandle, pointer, handle, flags);
}
