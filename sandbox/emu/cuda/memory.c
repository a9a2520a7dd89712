// Plain, pitched, managed and array memory.
#include <stdlib.h>
#include <sys/mman.h>

#include "cuda.h"

#define ALIGNMENT 512

// The driver carves small buffers out of pages and gives large ones whole pages.
static uint64_t footprint(size_t size) { return round_up(size, size > MIB ? PAGE : ALIGNMENT); }

static CUresult check_may_block(void)
{
	LOCKED();
	return capture_check_unsafe_call();
}

CUresult check_request(const void *result, size_t size)
{
	VALID(result && size);
	REQUIRE(size < LARGEST_REQUEST, CUDA_ERROR_OUT_OF_MEMORY);
	return check_may_block();
}

API(cuMemAlloc, _v2, 3020, uint64_t *address, size_t size)
{
	CURRENT(context);
	TRY(check_request(address, size));
	HEAP_LOCKED();
	struct allocation wanted = {.size = size, .charged = footprint(size), .ordinal = context->ordinal, .context = context};
	return heap_add(wanted, address);
}

static size_t product(size_t a, size_t b)
{
	size_t result;
	return __builtin_mul_overflow(a, b, &result) ? SIZE_MAX : result;
}

API(cuMemAllocPitch, _v2, 3020, uint64_t *address, size_t *pitch, size_t width, size_t height, unsigned element_size)
{
	VALID(pitch && (element_size == 4 || element_size == 8 || element_size == 16));
	TRY(cuMemAlloc_v2(address, product(round_up(width, ALIGNMENT), height)));
	*pitch = round_up(width, ALIGNMENT);
	return CUDA_SUCCESS;
}

// Managed memory may exceed the device, so it counts only if it fits. The host can touch it unless
// an address-space limit left no room for it there.
API(cuMemAllocManaged, , 6000, uint64_t *address, size_t size, unsigned flags)
{
	enum { ATTACH_GLOBAL = 1, ATTACH_HOST = 2 };
	CURRENT(context);
	VALID(flags == ATTACH_GLOBAL || flags == ATTACH_HOST);
	TRY(check_request(address, size));
	char *data = host_pages(size);
	struct allocation wanted = {
		.address = (uint64_t)data,
		.size = size,
		.charged = footprint(size),
		.ordinal = context->ordinal,
		.kind = MANAGED,
		.context = context,
		.data = data,
	};
	HEAP_LOCKED();
	if (!heap_add(wanted, address))
		return CUDA_SUCCESS;
	wanted.charged = 0;
	CUresult result = heap_add(wanted, address);
	if (result && data)
		munmap(data, size);
	return result;
}

CUresult memory_free(uint64_t address)
{
	if (!address)
		return CUDA_SUCCESS;
	HEAP_LOCKED();
	struct allocation *allocation = heap_find(address);
	VALID(allocation && allocation->address == address && allocation->kind != MAPPED);
	heap_remove(allocation);
	return CUDA_SUCCESS;
}

static CUresult drain(struct cuda_context *context)
{
	LOCKED();
	TRY(capture_check_unsafe_call());
	return await(context, context->shared->issued);
}

// Freeing waits for the context's work, as it does on hardware.
API(cuMemFree, _v2, 3020, uint64_t address)
{
	CURRENT(context);
	TRY(drain(context));
	return memory_free(address);
}

API(cuMemGetInfo, _v2, 3020, size_t *free_bytes, size_t *total_bytes)
{
	CURRENT(context);
	LOCKED_FRESH();
	struct device device = context->shared->device;
	if (free_bytes)
		*free_bytes = memory_available(self, context->ordinal);
	if (total_bytes)
		*total_bytes = memory_total(device) - memory_reserved(device);
	return CUDA_SUCCESS;
}

API(cuMemGetAddressRange, _v2, 3020, uint64_t *base, size_t *size, uint64_t address)
{
	CURRENT(context);
	HEAP_LOCKED();
	const struct allocation *allocation = heap_find(address);
	REQUIRE(allocation, CUDA_ERROR_NOT_FOUND);
	if (base)
		*base = allocation->address;
	if (size)
		*size = allocation->size;
	return CUDA_SUCCESS;
}

API(cuPointerGetAttribute, , 4000, void *value, int attribute, uint64_t address)
{
	enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_POINTER = 3, IS_MANAGED = 8, ORDINAL = 9, RANGE_START = 11, RANGE_SIZE = 12 };
	enum { DEVICE_MEMORY = 2 };
	HEAP_LOCKED();
	const struct allocation *allocation = heap_find(address);
	VALID(value && allocation);
	if (attribute == CONTEXT)
		*(void **)value = allocation->context;
	else if (attribute == MEMORY_TYPE)
		*(unsigned *)value = DEVICE_MEMORY;
	else if (attribute == DEVICE_POINTER)
		*(uint64_t *)value = address;
	else if (attribute == IS_MANAGED)
		*(unsigned *)value = allocation->kind == MANAGED;
	else if (attribute == ORDINAL)
		*(int *)value = allocation->ordinal;
	else if (attribute == RANGE_START)
		*(uint64_t *)value = allocation->address;
	else if (attribute == RANGE_SIZE)
		*(size_t *)value = allocation->size;
	else
		return CUDA_ERROR_NOT_SUPPORTED;
	return CUDA_SUCCESS;
}

API(cuMemAdvise, , 8000, UNUSED uint64_t address, UNUSED size_t size) { return check_device(0); }
API(cuMemAdvise, _v2, 12020, UNUSED uint64_t address, UNUSED size_t size) { return check_device(0); }

// An array's handle is the address of its data.
struct array_2d {
	size_t width, height;
	unsigned format, channels;
};

struct array_3d {
	size_t width, height, depth;
	unsigned format, channels, flags;
};

static size_t element_size(const struct array_3d *array)
{
	enum { U8 = 1, U16, U32, S8 = 8, S16, S32, HALF = 0x10, FLOAT = 0x20 };
	static const size_t sizes[] = {[U8] = 1, [U16] = 2, [U32] = 4, [S8] = 1, [S16] = 2, [S32] = 4, [HALF] = 2, [FLOAT] = 4};
	bool known = array->format < COUNT(sizes) && (array->channels == 1 || array->channels == 2 || array->channels == 4);
	return known ? sizes[array->format] * array->channels : 0;
}

API(cuMipmappedArrayCreate, , 5000, uint64_t *handle, const struct array_3d *array, unsigned levels)
{
	VALID(array && array->width);
	size_t size = 0;
	for (unsigned level = 0; level < MIN(MAX(levels, 1), 32); level++) {
		size_t plane = product(MAX(1, array->width >> level), MAX(1, array->height >> level));
		size_t elements = product(plane, MAX(1, array->depth >> level));
		size += MIN(LARGEST_REQUEST, product(elements, element_size(array)));
	}
	return cuMemAlloc_v2(handle, size);
}

API(cuArray3DCreate, _v2, 3020, uint64_t *handle, const struct array_3d *array)
{
	return cuMipmappedArrayCreate(handle, array, 1);
}

API(cuArrayCreate, _v2, 3020, uint64_t *handle, const struct array_2d *array)
{
	VALID(array);
	return cuArray3DCreate_v2(handle, &(struct array_3d){array->width, array->height, 0, array->format, array->channels, 0});
}

API(cuArrayDestroy, , 2000, uint64_t handle) { return handle ? cuMemFree_v2(handle) : CUDA_ERROR_INVALID_HANDLE; }
API(cuMipmappedArrayDestroy, , 5000, uint64_t handle) { return cuArrayDestroy(handle); }
