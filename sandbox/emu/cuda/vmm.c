// Virtual memory management. Physical memory is freed when its last handle and mapping are gone.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cuda.h"

enum { FILE_HANDLE = 1, FABRIC_HANDLE = 8 };

struct physical {
	enum magic magic;
	int ordinal, references;
	uint64_t size, charged;
};

#define ON_HEAP(valid) \
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED); \
	VALID(valid); \
	HEAP_LOCKED()

static bool whole_pages(uint64_t size) { return size && size % PAGE == 0; }

static void drop(struct physical *physical)
{
	if (--physical->references)
		return;
	device_give_back(physical->ordinal, physical->charged);
	explicit_bzero(physical, sizeof *physical);
	free(physical);
}

API(cuMemGetAllocationGranularity, , 10020, size_t *granularity, const void *properties, UNUSED int option)
{
	VALID(granularity && properties);
	*granularity = PAGE;
	return CUDA_SUCCESS;
}

static CUresult physical_new(struct physical **handle, struct physical wanted)
{
	TRY(check_device(wanted.ordinal));
	TRY(device_take(wanted.ordinal, wanted.charged));
	*handle = malloc(sizeof wanted);
	if (!*handle) {
		device_give_back(wanted.ordinal, wanted.charged);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	**handle = wanted;
	return CUDA_SUCCESS;
}

API(cuMemCreate, , 10020, struct physical **handle, size_t size, const struct placement_properties *properties, uint64_t flags)
{
	ON_HEAP(handle && whole_pages(size) && properties && properties->location && !flags);
	REQUIRE(!(properties->handle_types & FABRIC_HANDLE), CUDA_ERROR_NOT_PERMITTED); // as without an IMEX channel
	bool on_device = properties->location == ON_DEVICE;
	return physical_new(handle, (struct physical){PHYSICAL_MAGIC, on_device ? properties->ordinal : 0, 1, size, on_device ? size : 0});
}

// The file holds a description of the memory, and none of its data.
API(cuMemExportToShareableHandle, , 10020, int *fd, const struct physical *physical, int type, uint64_t flags)
{
	ON_HEAP(fd && physical && physical->magic == PHYSICAL_MAGIC && !flags);
	REQUIRE(type == FILE_HANDLE, CUDA_ERROR_NOT_SUPPORTED);
	*fd = memfd_create("gpu-memory", MFD_CLOEXEC);
	if (write(*fd, physical, sizeof *physical) == sizeof *physical)
		return CUDA_SUCCESS;
	close(*fd);
	return CUDA_ERROR_OUT_OF_MEMORY;
}

// The memory stays on its maker's account.
API(cuMemImportFromShareableHandle, , 10020, struct physical **handle, intptr_t fd, int type)
{
	ON_HEAP(handle);
	REQUIRE(type == FILE_HANDLE, CUDA_ERROR_NOT_SUPPORTED);
	struct physical shared;
	VALID(pread(fd, &shared, sizeof shared, 0) == sizeof shared && shared.magic == PHYSICAL_MAGIC);
	return physical_new(handle, (struct physical){PHYSICAL_MAGIC, shared.ordinal, 1, shared.size, 0});
}

API(cuMemRelease, , 10020, struct physical *physical)
{
	ON_HEAP(physical && physical->magic == PHYSICAL_MAGIC);
	drop(physical);
	return CUDA_SUCCESS;
}

API(cuMemAddressReserve, , 10020, uint64_t *address, size_t size, UNUSED size_t alignment, UNUSED uint64_t hint, uint64_t flags)
{
	ON_HEAP(address && whole_pages(size) && !flags);
	REQUIRE(size < LARGEST_REQUEST, CUDA_ERROR_OUT_OF_MEMORY);
	*address = heap_reserve(size);
	return CUDA_SUCCESS;
}

API(cuMemAddressFree, , 10020, uint64_t address, size_t size)
{
	ON_HEAP(address && whole_pages(size));
	return heap_find(address) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

API(cuMemMap, , 10020, uint64_t address, size_t size, size_t offset, struct physical *physical, uint64_t flags)
{
	ON_HEAP(whole_pages(address) && whole_pages(size) && !offset && !flags);
	VALID(physical && physical->magic == PHYSICAL_MAGIC && size <= physical->size);
	struct allocation wanted = {
		.address = address,
		.size = size,
		.ordinal = physical->ordinal,
		.kind = MAPPED,
		.owner = physical,
	};
	TRY(heap_add(wanted, &address));
	physical->references++;
	return CUDA_SUCCESS;
}

API(cuMemUnmap, , 10020, uint64_t address, size_t size)
{
	ON_HEAP(whole_pages(size));
	for (uint64_t end = address + size; address < end;) {
		struct allocation *mapping = heap_find(address);
		VALID(mapping && mapping->kind == MAPPED && mapping->address == address && mapping->size <= end - address);
		address += mapping->size;
		drop(mapping->owner);
		heap_remove(mapping);
	}
	return CUDA_SUCCESS;
}

API(cuMemSetAccess, , 10020, uint64_t address, size_t size, const void *descriptions, size_t count)
{
	ON_HEAP(whole_pages(size) && descriptions && count);
	return heap_find(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(cuMemRetainAllocationHandle, , 11000, struct physical **handle, uint64_t address)
{
	ON_HEAP(handle);
	const struct allocation *mapping = heap_find(address);
	VALID(mapping && mapping->kind == MAPPED);
	*handle = mapping->owner;
	(*handle)->references++;
	return CUDA_SUCCESS;
}
