// Pinned host memory. It is ordinary memory, but copies treat it differently.
#include <stdlib.h>

#include "cuda.h"

struct pin {
	uint64_t address, size;
	struct pin *next;
};

static struct pin *pins; // guarded by the heap's lock

bool host_pinned(uint64_t address)
{
	HEAP_LOCKED();
	const struct pin *pin = pins;
	while (pin && address - pin->address >= pin->size)
		pin = pin->next;
	return pin;
}

API(cuMemHostRegister, _v2, 6050, void *pointer, size_t size)
{
	TRY(check_device(0));
	VALID(pointer && size);
	struct pin *pin = malloc(sizeof *pin);
	REQUIRE(pin, CUDA_ERROR_OUT_OF_MEMORY);
	HEAP_LOCKED();
	*pin = (struct pin){(uint64_t)pointer, size, pins};
	pins = pin;
	return CUDA_SUCCESS;
}

API(cuMemHostUnregister, , 4000, void *pointer)
{
	TRY(check_device(0));
	HEAP_LOCKED();
	struct pin **link = &pins;
	while (*link && (*link)->address != (uint64_t)pointer)
		link = &(*link)->next;
	struct pin *pin = *link;
	VALID(pin);
	*link = pin->next;
	free(pin);
	return CUDA_SUCCESS;
}

API(cuMemHostAlloc, , 2020, void **pointer, size_t size, UNUSED unsigned flags)
{
	enum { ALIGNMENT = 512 };
	CURRENT(context);
	TRY(check_request(pointer, size));
	REQUIRE(!posix_memalign(pointer, ALIGNMENT, size), CUDA_ERROR_OUT_OF_MEMORY);
	CUresult result = cuMemHostRegister_v2(*pointer, size);
	if (result)
		free(*pointer);
	return result;
}

API(cuMemAllocHost, _v2, 3020, void **pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }

API(cuMemFreeHost, , 2000, void *pointer)
{
	if (pointer)
		TRY(cuMemHostUnregister(pointer));
	free(pointer);
	return CUDA_SUCCESS;
}

API(cuMemHostGetDevicePointer, _v2, 3020, void **address, void *pointer, unsigned flags)
{
	VALID(address && pointer && !flags);
	*address = pointer;
	return CUDA_SUCCESS;
}
