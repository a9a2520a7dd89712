// The wrappers for NVML's memory queries. Programs that size themselves from NVML should see the share, and no guest.
#include <string.h>

#include "interposer.h"

struct nvml_memory {
	uint64_t total, free, used;
};

struct nvml_memory_v2 {
	unsigned version;
	uint64_t total, reserved, free, used;
};

// NVML also lists GPUs that are not the job's, unless a cgroup hides them.
static bool is_ours(const struct page *job, void *device)
{
	char uuid[UUID_BYTES];
	if (!job->gpu_uuid[0] || REAL(nvmlDeviceGetUUID)(device, uuid, sizeof uuid))
		return true;
	// A job can open no MIG instance but its own.
	return !strncmp(uuid, job->gpu_uuid, sizeof uuid) || !strncmp(uuid, "MIG-", 4);
}

static unsigned hex_value(char digit) { return digit <= '9' ? digit - '0' : (digit | ' ') - 'a' + 10; }

// card_of gives a device's bit among the page's cards, or 0.
static unsigned card_of(const struct page *job, void *device)
{
	char text[UUID_BYTES];
	unsigned char uuid[16];
	if (REAL(nvmlDeviceGetUUID)(device, text, sizeof text) || strncmp(text, "GPU-", 4))
		return 0;
	const char *digits = text + 4;
	for (size_t i = 0; i < sizeof uuid; i++, digits += 2) {
		digits += *digits == '-';
		uuid[i] = hex_value(digits[0]) << 4 | hex_value(digits[1]);
	}
	return card_with(job, uuid);
}

static void hide_guest(const struct page *job, void *device, uint64_t *available, uint64_t *used)
{
	uint64_t bytes = job && job->card_count ? reclaimable(job, card_of(job, device)) : 0;
	bytes = MIN(bytes, *used);
	*available += bytes;
	*used -= bytes;
}

static bool show_share(void *device, uint64_t *total, uint64_t *available, uint64_t *used)
{
	struct page *job = job_page();
	hide_guest(job, device, available, used);
	uint64_t limit = job ? job->memory_limit : 0;
	if (!limit || !is_ours(job, device))
		return false;
	uint64_t room = ledger_room(job), held = ledger_job_total(job);
	*total = MIN(*total, limit);
	*available = MIN(*available, room);
	*used = MIN(held, *total);
	return true;
}

EXPORT int nvmlDeviceGetMemoryInfo(void *device, struct nvml_memory *memory)
{
	int result = REAL(nvmlDeviceGetMemoryInfo)(device, memory);
	if (!result)
		show_share(device, &memory->total, &memory->free, &memory->used);
	return result;
}

EXPORT int nvmlDeviceGetMemoryInfo_v2(void *device, struct nvml_memory_v2 *memory)
{
	int result = REAL(nvmlDeviceGetMemoryInfo_v2)(device, memory);
	if (!result && show_share(device, &memory->total, &memory->free, &memory->used))
		memory->reserved = 0;
	return result;
}
