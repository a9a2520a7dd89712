// Copies and memsets. They take no GPU time, but a blocking copy waits for its stream.
#include "cuda.h"

static bool pageable(uint64_t address) { return is_host_address(address) && !host_pinned(address); }

static CUresult finish(struct stream *handle, struct transfer transfer)
{
	TRY(pageable(transfer.to) || pageable(transfer.from) ? stream_drain_locked(handle) : stream_synchronize(handle));
	return transfer_run(&transfer);
}

// As NVIDIA documents, even the asynchronous form of a copy to pageable memory returns only when it is done.
static CUresult start(struct stream *handle, struct transfer transfer)
{
	if (!captures_open && !transfer.pattern_size && pageable(transfer.to))
		return finish(handle, transfer);
	return submit(handle, &(struct work){.kind = TRANSFER, .transfer = transfer});
}

static struct transfer linear(uint64_t to, uint64_t from, size_t size)
{
	return (struct transfer){.to = to, .from = from, .width = size, .height = 1};
}

#define LIST(...) __VA_ARGS__

// COPY defines the blocking and asynchronous forms of a copy, each with its per-thread twin.
#define COPY(name, suffix, since, parameters, transfer) \
	TWINS(name, suffix, _ptds, since, parameters, finish(DEFAULT_STREAM, transfer)) \
	TWINS(name##Async, suffix, _ptsz, since, (LIST parameters, struct stream *s), start(STREAM(s), transfer))

#define BLOCKING_COPY(name, parameters, transfer) TWINS(name, _v2, _ptds, 3020, parameters, finish(DEFAULT_STREAM, transfer))

COPY(cuMemcpy, , 4000, (uint64_t to, uint64_t from, size_t size), linear(to, from, size))
COPY(cuMemcpyHtoD, _v2, 3020, (uint64_t to, uint64_t from, size_t size), linear(to, from, size))
COPY(cuMemcpyDtoH, _v2, 3020, (uint64_t to, uint64_t from, size_t size), linear(to, from, size))
COPY(cuMemcpyDtoD, _v2, 3020, (uint64_t to, uint64_t from, size_t size), linear(to, from, size))
COPY(cuMemcpyHtoA, _v2, 3020, (uint64_t to, size_t offset, uint64_t from, size_t size), linear(to + offset, from, size))
COPY(cuMemcpyAtoH, _v2, 3020, (uint64_t to, uint64_t from, size_t offset, size_t size), linear(to, from + offset, size))
COPY(cuMemcpyPeer, , 4000, (uint64_t to, UNUSED void *to_context, uint64_t from, UNUSED void *from_context, size_t size),
     linear(to, from, size))
BLOCKING_COPY(cuMemcpyDtoA, (uint64_t to, size_t offset, uint64_t from, size_t size), linear(to + offset, from, size))
BLOCKING_COPY(cuMemcpyAtoD, (uint64_t to, uint64_t from, size_t offset, size_t size), linear(to, from + offset, size))
BLOCKING_COPY(cuMemcpyAtoA, (uint64_t to, size_t to_offset, uint64_t from, size_t from_offset, size_t size),
	      linear(to + to_offset, from + from_offset, size))

struct side {
	size_t x, y;
	enum { HOST = 1, ARRAY = 3 } type;
	uint64_t host, device, array;
	size_t pitch;
};

struct copy_2d {
	struct side from, to;
	size_t width, height;
};

// An array is taken to be as wide as the copy.
static size_t pitch_of(const struct side *side, size_t width) { return side->type == ARRAY ? width : side->pitch; }

static uint64_t corner_of(const struct side *side, size_t width)
{
	uint64_t base = side->type == HOST ? side->host : side->type == ARRAY ? side->array : side->device;
	return base + side->y * pitch_of(side, width) + side->x;
}

static struct transfer rectangle(const struct copy_2d *copy)
{
	if (!copy)
		return linear(0, 0, 1); // which is refused
	return (struct transfer){
		.to = corner_of(&copy->to, copy->width),
		.from = corner_of(&copy->from, copy->width),
		.width = copy->width,
		.height = copy->height,
		.to_pitch = pitch_of(&copy->to, copy->width),
		.from_pitch = pitch_of(&copy->from, copy->width),
	};
}

COPY(cuMemcpy2D, _v2, 3020, (const struct copy_2d *copy), rectangle(copy))
BLOCKING_COPY(cuMemcpy2DUnaligned, (const struct copy_2d *copy), rectangle(copy))

// A 3D copy orders and waits like the others, but moves no data.
COPY(cuMemcpy3D, _v2, 3020, (UNUSED const void *copy), linear(0, 0, 0))

static struct transfer pattern(uint64_t to, size_t pitch, uint32_t value, unsigned size, size_t width, size_t height)
{
	return (struct transfer){
		.to = to,
		.width = width * size,
		.height = height,
		.to_pitch = pitch,
		.pattern = value,
		.pattern_size = size,
	};
}

// Even the plain form of a memset does not wait.
#define SET(name, parameters, transfer) \
	TWINS(name, _v2, _ptds, 3020, parameters, start(DEFAULT_STREAM, transfer)) \
	TWINS(name##Async, , _ptsz, 3020, (LIST parameters, struct stream *s), start(STREAM(s), transfer))

#define SETS(bits) \
	SET(cuMemsetD##bits, (uint64_t to, uint##bits##_t value, size_t count), pattern(to, 0, value, bits / 8, count, 1)) \
	SET(cuMemsetD2D##bits, (uint64_t to, size_t pitch, uint##bits##_t value, size_t width, size_t height), \
	    pattern(to, pitch, value, bits / 8, width, height))

SETS(8)
SETS(16)
SETS(32)

TWINS(cuMemPrefetchAsync, , _ptsz, 8000, (UNUSED uint64_t address, UNUSED size_t size, UNUSED int ordinal, struct stream *s),
      submit_nothing(STREAM(s)))
TWINS(cuMemPrefetchAsync, _v2, _ptsz, 12020,
      (UNUSED uint64_t address, UNUSED size_t size, UNUSED uint64_t location, UNUSED unsigned flags, struct stream *s),
      submit_nothing(STREAM(s)))
