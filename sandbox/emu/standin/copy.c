// The runtime's copies and memsets.
#include <string.h>

#include "standin.h"

static bool on_device(const void *pointer)
{
	struct pointer_attributes attributes;
	return !cudaPointerGetAttributes(&attributes, pointer) && attributes.type == DEVICE_MEMORY;
}

static enum direction settle(enum direction direction, const void *to, const void *from)
{
	return direction == BY_ADDRESS ? (enum direction)(2 * on_device(from) + on_device(to)) : direction;
}

// The emulated driver moves data as soon as a copy is queued, so even an asynchronous one is over by now.
static CUresult copied(CUresult result, void *to, const void *from, size_t size, enum direction direction)
{
	if (result)
		return noted(result);
	if (direction == DEVICE_TO_HOST && !contents_known(from, size))
		memset(to, 0, size);
	if (direction == HOST_TO_DEVICE || direction == DEVICE_TO_DEVICE)
		contents_note_write(to, size, direction == HOST_TO_DEVICE || contents_known(from, size));
	return CUDA_SUCCESS;
}

// COPY picks the driver's call for a direction. A suffix of Async takes a stream among the arguments.
#define COPY(direction, suffix, ...) \
	((direction) == HOST_TO_DEVICE	   ? DRIVER(cuMemcpyHtoD##suffix, __VA_ARGS__) \
	 : (direction) == DEVICE_TO_HOST   ? DRIVER(cuMemcpyDtoH##suffix, __VA_ARGS__) \
	 : (direction) == DEVICE_TO_DEVICE ? DRIVER(cuMemcpyDtoD##suffix, __VA_ARGS__) \
					   : DRIVER(cuMemcpy##suffix, __VA_ARGS__))

RUNTIME cudaMemcpy(void *to, const void *from, size_t size, enum direction direction)
{
	direction = settle(direction, to, from);
	return copied(context_enter() ?: COPY(direction, , to, from, size), to, from, size, direction);
}

RUNTIME cudaMemcpyAsync(void *to, const void *from, size_t size, enum direction direction, void *stream)
{
	direction = settle(direction, to, from);
	return copied(context_enter() ?: COPY(direction, Async, to, from, size, stream), to, from, size, direction);
}

RUNTIME cudaMemcpyPeer(void *to, UNUSED int to_device, const void *from, UNUSED int from_device, size_t size)
{
	return cudaMemcpy(to, from, size, DEVICE_TO_DEVICE);
}

RUNTIME cudaMemcpyPeerAsync(void *to, UNUSED int to_device, const void *from, UNUSED int from_device, size_t size, void *stream)
{
	return cudaMemcpyAsync(to, from, size, DEVICE_TO_DEVICE, stream);
}

#define RECTANGLE char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t height, enum direction direction

RUNTIME cudaMemcpy2D(RECTANGLE)
{
	CUresult result = CUDA_SUCCESS;
	for (size_t row = 0; row < height && !result; row++)
		result = cudaMemcpy(to + row * to_pitch, from + row * from_pitch, width, direction);
	return result;
}

RUNTIME cudaMemcpy2DAsync(RECTANGLE, void *stream)
{
	CUresult result = CUDA_SUCCESS;
	for (size_t row = 0; row < height && !result; row++)
		result = cudaMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width, direction, stream);
	return result;
}

RUNTIME cudaMemsetAsync(void *to, int value, size_t size, void *stream)
{
	contents_note_write(to, size, value != 0); // zeros need no remembering
	return IN_CONTEXT(cuMemsetD8Async, to, value, size, stream);
}

RUNTIME cudaMemset(void *to, int value, size_t size)
{
	contents_note_write(to, size, value != 0);
	return IN_CONTEXT(cuMemsetD8, to, value, size);
}
