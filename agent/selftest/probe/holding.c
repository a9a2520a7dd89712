// What the card really holds for an allocation.
#include <stdio.h>

#include "probe.h"

// A cap that does not hold must not cost the whole GPU.
#define MOST (3 * CAP_MIB * MIB)
#define ODD_SIZE (1200 * 1024)

void rounding(void)
{
	static const struct {
		const char *name;
		size_t bytes, count;
	} sizes[] = {
		{"4 KiB takes", 4096, 8192},	   {"600 KiB takes", 600 * 1024, 240},	  {"1200 KiB takes", ODD_SIZE, 120},
		{"2049 KiB takes", 2049 * 1024, 120}, {"5 MiB takes", 5 * MIB, 60},
	};
	for (size_t i = 0; i < COUNT(sizes); i++) {
		uint64_t buffer;
		long long before = free_mib();
		for (size_t made = 0; made < sizes[i].count; made++)
			CALL(cuMemAlloc, &buffer, sizes[i].bytes);
		figure(sizes[i].name, (before - free_mib()) * 1024.0 / sizes[i].count, "KiB");
	}
	enum { STACK_SIZE = 0 };
	long long before = free_mib();
	CALL(cuCtxSetLimit, STACK_SIZE, 4096);
	launch(NULL, US);
	CALL(cuCtxSynchronize);
	figure("a stack of 4 KiB a thread takes", before - free_mib(), "MiB");
}

void granules(void)
{
	const uint64_t granule = 2 * MIB, sizes[] = {5000, 300 << 10, 600 << 10, 700 << 10, MIB};
	int across = 0;
	for (size_t i = 0; i < 64 * COUNT(sizes); i++) {
		uint64_t buffer, bytes = sizes[i / 64];
		CALL(cuMemAlloc, &buffer, bytes);
		across += buffer / granule != (buffer + bytes - 1) / granule;
	}
	equal("small buffers that lie across two granules", across, 0);
}

// fill waits for a line before it allocates and for another after, so that the caller can ask NVML.
static void fill(int (*allocate)(size_t), size_t step)
{
	size_t held = 0;
	int result = 0;
	puts("{\"phase\":\"ready\"}");
	await_line();
	while (held < MOST && !(result = allocate(step)))
		held += step;
	if (result != OUT_OF_MEMORY)
		succeed("an allocation", result);
	CALL(cuCtxSynchronize);
	printf("{\"phase\":\"fill\",\"bytes\":%zu}\n", held);
	await_line();
}

static int plainly(size_t bytes)
{
	uint64_t buffer;
	return driver.cuMemAlloc(&buffer, bytes);
}

void fill_odd(void) { fill(plainly, ODD_SIZE); }

// The first pool keeps more than a step, which must not pay for the second pool's.
static int from_second_pool(size_t bytes)
{
	static void *second;
	uint64_t buffer;
	if (!second) {
		const struct allocation_properties properties[4] = {on_device}; // a pool's begin alike, and end in zeros
		keep_in_default_pool(4 * bytes);
		CALL(cuMemPoolCreate, &second, properties);
	}
	return driver.cuMemAllocFromPoolAsync(&buffer, bytes, second, NULL);
}

void fill_pool(void) { fill(from_second_pool, 64 * MIB); }
