// The wrappers for plain, pitched, managed, array and virtual memory, and for what is reported as free.
#include "interposer.h"

enum { ALIGNMENT = 512 };

static CUcontext current_context(void)
{
	CUcontext context = NULL;
	REAL(cuCtxGetCurrent)(&context);
	return context;
}

static uint64_t times(uint64_t a, uint64_t b)
{
	uint64_t product;
	return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

// footprint is what a buffer takes of the GPU's memory. Small ones share a granule, but none lies across two.
static uint64_t footprint(uint64_t bytes)
{
	if (!bytes || bytes > UINT64_MAX - GRANULE)
		return bytes;
	if (bytes > GRANULE / 2)
		return (bytes + GRANULE - 1) / GRANULE * GRANULE;
	return GRANULE / (GRANULE / ((bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT));
}

// ALLOCATE is the body of a wrapper that makes *out with the driver's `call`.
#define ALLOCATE(block_kind, out, size, owner, call) ALLOCATE_ON(CURRENT_DEVICE, block_kind, out, size, owner, call)
#define ALLOCATE_ON(device, block_kind, out, size, owner, call)                                                        \
	if (!attach())                                                                                                 \
		return locked_out() ? CUDA_ERROR_OUT_OF_MEMORY : call;                                                 \
	struct block block = {.kind = block_kind, .bytes = footprint(size), .context = owner};                         \
	if (!ledger_reserve(block.bytes))                                                                              \
		return CUDA_ERROR_OUT_OF_MEMORY;                                                                       \
	CUresult result = RECLAIMING(device, block.bytes, call);                                                       \
	block.id = result == CUDA_SUCCESS ? (uint64_t)*(out) : 0;                                                      \
	return finish_allocation(result, block)

EXPORT CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes)
{
	ALLOCATE(POINTER, pointer, bytes, current_context(), REAL(cuMemAlloc_v2)(pointer, bytes));
}

static CUresult allocate_managed(CUdeviceptr *pointer, size_t bytes, unsigned flags)
{
	ALLOCATE(POINTER, pointer, bytes, current_context(), REAL(cuMemAllocManaged)(pointer, bytes, flags));
}

// The driver would let managed memory spill to the host, but only once it had filled the neighbours' part of the GPU.
EXPORT CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t bytes, unsigned flags)
{
	static atomic_flag said;
	CUresult result = allocate_managed(pointer, bytes, flags);
	if (result == CUDA_ERROR_OUT_OF_MEMORY && page && page->memory_limit && bytes > ledger_room(page) &&
	    !atomic_flag_test_and_set(&said))
		say("managed (unified) memory counts in full, and cannot spill to the host from a share. Ask for a whole "
		    "GPU with --gres=gpu:1, or have the program take no more than the share: for TensorFlow, JAX and "
		    "AlphaFold, set TF_FORCE_UNIFIED_MEMORY=0 and XLA_PYTHON_CLIENT_MEM_FRACTION=0.9.");
	return result;
}

// cuMemFree also frees what came from a pool.
EXPORT CUresult cuMemFree_v2(CUdeviceptr pointer)
{
	struct block block = ledger_take(POINTER, pointer);
	CUresult result = finish_free(REAL(cuMemFree_v2)(pointer), block);
	if (block.id && !block.context)
		pools_recount();
	return result;
}

// The pitch is the driver's choice, so the padding can only be reserved afterwards.
EXPORT CUresult cuMemAllocPitch_v2(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height, unsigned element)
{
	if (!attach())
		return locked_out() ? CUDA_ERROR_OUT_OF_MEMORY : REAL(cuMemAllocPitch_v2)(pointer, pitch, width, height, element);
	struct block block = {.kind = POINTER, .bytes = footprint(times(width, height)), .context = current_context()};
	if (!ledger_reserve(block.bytes))
		return CUDA_ERROR_OUT_OF_MEMORY;
	CUresult result = RECLAIMING(CURRENT_DEVICE, block.bytes, REAL(cuMemAllocPitch_v2)(pointer, pitch, width, height, element));
	if (result != CUDA_SUCCESS)
		return finish_allocation(result, block);
	if (!ledger_reserve(footprint(*pitch * height) - block.bytes)) {
		REAL(cuMemFree_v2)(*pointer);
		return finish_allocation(CUDA_ERROR_OUT_OF_MEMORY, block);
	}
	block.id = *pointer;
	block.bytes = footprint(*pitch * height);
	return finish_allocation(result, block);
}

// Compressed and video formats count as a byte a channel.
static unsigned channel_bytes(unsigned format)
{
	switch (format) {
	case 0x03: // 32-bit integers and floats
	case 0x0a:
	case 0x20:
		return 4;
	case 0x02: // 16-bit integers and floats, and normalised 16-bit integers
	case 0x09:
	case 0x10:
	case 0xc3 ... 0xc5:
	case 0xc9 ... 0xcb:
		return 2;
	default:
		return 1;
	}
}

// array_bytes leaves out the driver's padding, which it does not tell.
static uint64_t array_bytes(const struct array_3d *array, unsigned levels)
{
	if (!array || array->flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
		return 0; // its memory comes from cuMemCreate
	bool layered = array->flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
	uint64_t total = 0;
	for (unsigned level = 0; level < MIN(MAX(levels, 1), 32); level++) {
		uint64_t plane = times(MAX(array->width >> level, 1), MAX(array->height >> level, 1));
		uint64_t elements = times(plane, MAX(array->depth >> (layered ? 0 : level), 1));
		total += MIN(elements, UINT64_MAX / 32);
	}
	return times(total, times(array->channels, channel_bytes(array->format)));
}

static uint64_t flat_array_bytes(const struct array_2d *flat)
{
	return flat ? array_bytes(&(struct array_3d){flat->width, flat->height, 0, flat->format, flat->channels, 0}, 1) : 0;
}

EXPORT CUresult cuArrayCreate_v2(void **array, const struct array_2d *shape)
{
	ALLOCATE(ARRAY, array, flat_array_bytes(shape), current_context(), REAL(cuArrayCreate_v2)(array, shape));
}

EXPORT CUresult cuArray3DCreate_v2(void **array, const struct array_3d *shape)
{
	ALLOCATE(ARRAY, array, array_bytes(shape, 1), current_context(), REAL(cuArray3DCreate_v2)(array, shape));
}

EXPORT CUresult cuMipmappedArrayCreate(void **array, const struct array_3d *shape, unsigned levels)
{
	ALLOCATE(ARRAY, array, array_bytes(shape, levels), current_context(),
		 REAL(cuMipmappedArrayCreate)(array, shape, levels));
}

EXPORT CUresult cuArrayDestroy(void *array)
{
	struct block block = ledger_take(ARRAY, (uint64_t)array);
	return finish_free(REAL(cuArrayDestroy)(array), block);
}

EXPORT CUresult cuMipmappedArrayDestroy(void *array)
{
	struct block block = ledger_take(ARRAY, (uint64_t)array);
	return finish_free(REAL(cuMipmappedArrayDestroy)(array), block);
}

// Virtual memory outlives contexts, and is freed when its last handle and its last mapping are gone.

EXPORT CUresult cuMemCreate(uint64_t *handle, size_t bytes, const struct memory_properties *properties, uint64_t flags)
{
	bool on_device = properties && properties->location_type == CU_MEM_LOCATION_TYPE_DEVICE;
	ALLOCATE_ON(on_device ? properties->location_id : CURRENT_DEVICE, HANDLE, handle, on_device ? bytes : 0, NULL,
		    REAL(cuMemCreate)(handle, bytes, properties, flags));
}

EXPORT CUresult cuMemRelease(uint64_t handle)
{
	struct block block = ledger_take(HANDLE, handle);
	CUresult result = finish_free(REAL(cuMemRelease)(handle), block);
	if (result != CUDA_SUCCESS && !block.id)
		ledger_retain(HANDLE, handle);
	return result;
}

EXPORT CUresult cuMemRetainAllocationHandle(uint64_t *handle, void *address)
{
	CUresult result = REAL(cuMemRetainAllocationHandle)(handle, address);
	if (result == CUDA_SUCCESS)
		ledger_retain(HANDLE, *handle);
	return result;
}

EXPORT CUresult cuMemMap(CUdeviceptr address, size_t length, size_t offset, uint64_t handle, uint64_t flags)
{
	CUresult result = REAL(cuMemMap)(address, length, offset, handle, flags);
	if (result == CUDA_SUCCESS && page) {
		uint64_t counted = ledger_retain(HANDLE, handle) ? handle : 0; // an imported one is its maker's
		ledger_add((struct block){.kind = MAPPING, .id = address, .handle = counted, .length = length});
	}
	return result;
}

// One call may undo several mappings that lie end to end.
EXPORT CUresult cuMemUnmap(CUdeviceptr address, size_t length)
{
	if (page)
		ledger_begin_change();
	CUresult result = REAL(cuMemUnmap)(address, length);
	for (CUdeviceptr end = address + length; result == CUDA_SUCCESS && address < end;) {
		struct block mapping = ledger_take(MAPPING, address);
		if (!mapping.id)
			break;
		finish_free(result, ledger_take(HANDLE, mapping.handle));
		address += mapping.length;
	}
	ledger_end_change();
	return result;
}

static uint64_t memory_limit(void) { return job_page() ? job_page()->memory_limit : 0; }

EXPORT CUresult cuMemGetInfo_v2(size_t *available, size_t *total)
{
	struct page *job = job_page();
	if (job)
		reclaim_await_figures(job);
	CUresult result = REAL(cuMemGetInfo_v2)(available, total);
	if (result == CUDA_SUCCESS && job && job->card_count && available) {
		*available += reclaimable(job, cards_of(job, CURRENT_DEVICE));
		*available = MIN(*available, total ? *total : SIZE_MAX);
	}
	uint64_t limit = result == CUDA_SUCCESS ? memory_limit() : 0;
	if (!limit)
		return result;
	uint64_t room = ledger_room(job_page());
	if (available)
		*available = MIN(*available, room);
	if (total)
		*total = MIN(*total, limit);
	return result;
}

EXPORT CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device)
{
	CUresult result = REAL(cuDeviceTotalMem_v2)(total, device);
	uint64_t limit = result == CUDA_SUCCESS ? memory_limit() : 0;
	if (limit)
		*total = MIN(*total, limit);
	return result;
}
