// Which device memory holds what a program would expect. No kernel writes its results, so they would be
// whatever an earlier tensor left in the allocator's cache, and a count among them could ask for any amount
// of memory. Whatever a kernel may have written therefore reads as zeros.
#include <pthread.h>

#include "standin.h"

enum { REMEMBERED = 4096, LARGEST_NUMBER = 8 };

static struct write {
	uintptr_t address;
	size_t size;
	uint64_t kernels; // launched before it
	bool known;
} writes[REMEMBERED];

static uint64_t write_count;
static pthread_mutex_t writes_mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t kernels;

void contents_note_kernel(void) { kernels++; }

void contents_note_write(const void *address, size_t size, bool known)
{
	pthread_mutex_lock(&writes_mutex);
	writes[write_count++ % REMEMBERED] = (struct write){(uintptr_t)address, size, kernels, known};
	pthread_mutex_unlock(&writes_mutex);
}

static struct write latest_write_to(uintptr_t address, size_t size)
{
	struct write latest = {0};
	pthread_mutex_lock(&writes_mutex);
	for (uint64_t age = 1; age <= REMEMBERED && age <= write_count && !latest.size; age++) {
		const struct write *write = &writes[(write_count - age) % REMEMBERED];
		if (write->address < address + size && address < write->address + write->size)
			latest = *write;
	}
	pthread_mutex_unlock(&writes_mutex);
	return latest;
}

// Once a kernel has run, only an array that is read just as it was written is taken to be the same one.
bool contents_known(const void *pointer, size_t size)
{
	uintptr_t address = (uintptr_t)pointer;
	struct write write = latest_write_to(address, size);
	bool within = write.address <= address && address + size <= write.address + write.size;
	return write.known && within && (write.kernels == kernels || (size == write.size && size > LARGEST_NUMBER));
}
