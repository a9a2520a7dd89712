// What a device is, and its settings.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "nvml.h"

NVML nvmlDeviceGetName(void *handle, char *name, unsigned size)
{
	ENTER_DEVICE(handle, name);
	char text[128];
	device_name(device, text, sizeof text);
	return copy_text(name, size, text);
}

NVML nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size)
{
	ENTER_DEVICE(handle, uuid);
	return copy_text(uuid, size, device_uuid(device));
}

NVML nvmlDeviceGetMinorNumber(void *handle, unsigned *minor)
{
	ENTER_GPU(handle, minor);
	*minor = device.minor;
	return NVML_SUCCESS;
}

struct pci_info {
	char legacy_bus_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char bus_id[32];
};

NVML nvmlDeviceGetPciInfo_v3(void *handle, struct pci_info *pci)
{
	ENTER_GPU(handle, pci);
	uint8_t bus = gpu_pci_bus(device.minor);
	*pci = (struct pci_info){.bus = bus, .device_id = emu->config.pci_id};
	snprintf(pci->legacy_bus_id, sizeof pci->legacy_bus_id, "0000:%02X:00.0", bus);
	snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", bus);
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor)
{
	ENTER_GPU(handle, major && minor);
	*major = emu->config.capability / 10;
	*minor = emu->config.capability % 10;
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetArchitecture(void *handle, unsigned *architecture)
{
	ENTER_GPU(handle, architecture);
	enum { VOLTA = 5, AMPERE = 7, HOPPER = 9, BLACKWELL = 10 };
	static const unsigned by_major[] = {[7] = VOLTA, [8] = AMPERE, [9] = HOPPER, [10] = BLACKWELL};
	*architecture = by_major[emu->config.capability / 10];
	return NVML_SUCCESS;
}

// A GPU that was given no CPUs is near them all, as on a machine with one socket.
NVML nvmlDeviceGetCpuAffinity(void *handle, unsigned words, unsigned long *mask)
{
	ENTER_GPU(handle, words && mask);
	static const uint64_t none[MAX_CPUS / 64];
	const uint64_t *near = emu->config.gpus[device.minor].near_cpus;
	memset(mask, 0, words * sizeof *mask);
	memcpy(mask, near, MIN(words * sizeof *mask, sizeof none));
	long cpus = memcmp(near, none, sizeof none) ? 0 : sysconf(_SC_NPROCESSORS_CONF);
	for (long cpu = 0; cpu < cpus && cpu / 64 < words; cpu++)
		mask[cpu / 64] |= 1ul << cpu % 64;
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetComputeMode(void *handle, int *mode)
{
	ENTER_DEVICE(handle, mode);
	*mode = emu->gpus[device.minor].compute_mode;
	return NVML_SUCCESS;
}

NVML nvmlDeviceSetComputeMode(void *handle, int mode)
{
	enum { EXCLUSIVE_THREAD = 1, MODES = 4 };
	ENTER_DEVICE(handle, mode >= 0 && mode < MODES);
	REQUIRE(privileged(), NVML_NO_PERMISSION);
	REQUIRE(mode != EXCLUSIVE_THREAD && !in_mig_mode(device), NVML_NOT_SUPPORTED);
	emu->gpus[device.minor].compute_mode = mode;
	return NVML_SUCCESS;
}

struct memory_v1 {
	uint64_t total, free, used;
};

struct memory_v2 {
	unsigned version;
	uint64_t total, reserved, free, used;
};

// The first version counts the driver's reserve as used.
NVML nvmlDeviceGetMemoryInfo(void *handle, struct memory_v1 *memory)
{
	ENTER_DEVICE(handle, memory);
	REQUIRE(may_monitor(device), NVML_NO_PERMISSION);
	memory->total = memory_total(device);
	memory->used = memory_reserved(device) + memory_used(device);
	memory->free = memory->total - memory->used;
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetMemoryInfo_v2(void *handle, struct memory_v2 *memory)
{
	ENTER_DEVICE(handle, memory);
	REQUIRE(memory->version == STRUCT_VERSION(struct memory_v2, 2), NVML_VERSION_MISMATCH);
	REQUIRE(may_monitor(device), NVML_NO_PERMISSION);
	memory->total = memory_total(device);
	memory->reserved = memory_reserved(device);
	memory->used = memory_used(device);
	memory->free = memory->total - memory->reserved - memory->used;
	return NVML_SUCCESS;
}

struct memory_limits {
	const char *cgroup;
	uint64_t soft, hard;
	uint64_t used; // only in the form that is read
};

static result check_limits(struct device device, const char *cgroup)
{
	REQUIRE(emu->config.driver >= 615 && !in_mig_mode(device), NVML_NOT_SUPPORTED);
	REQUIRE(cgroup && strlen(cgroup) < sizeof emu->cgroup_limits[0].path, NVML_INVALID_ARGUMENT);
	return access(cgroup, F_OK) ? NVML_OPERATING_SYSTEM : NVML_SUCCESS;
}

// find_limit also forgets the limits of cgroups that are gone. An empty path finds a free slot.
static struct cgroup_limit *find_limit(int minor, const char *cgroup)
{
	for (int i = 0; i < MAX_CGROUP_LIMITS; i++) {
		struct cgroup_limit *limit = &emu->cgroup_limits[i];
		if (limit->path[0] && access(limit->path, F_OK))
			limit->path[0] = 0;
		if (!strcmp(limit->path, cgroup) && (!cgroup[0] || limit->minor == minor))
			return limit;
	}
	return NULL;
}

NVML nvmlDeviceSetMemoryLimits_v1(void *handle, const struct memory_limits *wanted)
{
	ENTER_DEVICE(handle, wanted);
	TRY(check_limits(device, wanted->cgroup));
	REQUIRE(privileged(), NVML_NO_PERMISSION);
	bool fits = wanted->hard <= memory_total(device) || wanted->hard == UINT64_MAX;
	REQUIRE(fits && wanted->soft <= wanted->hard, NVML_INVALID_ARGUMENT);
	struct cgroup_limit *limit = find_limit(device.minor, wanted->cgroup);
	if (!limit)
		limit = find_limit(device.minor, "");
	REQUIRE(limit, NVML_MEMORY);
	*limit = (struct cgroup_limit){.minor = device.minor, .soft = wanted->soft, .hard = wanted->hard};
	strcpy(limit->path, wanted->cgroup);
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetMemoryLimits_v1(void *handle, struct memory_limits *found)
{
	ENTER_DEVICE(handle, found);
	TRY(check_limits(device, found->cgroup));
	const struct cgroup_limit *limit = find_limit(device.minor, found->cgroup);
	REQUIRE(limit, NVML_NOT_FOUND);
	*found = (struct memory_limits){found->cgroup, limit->soft, limit->hard, memory_used_in_cgroup(limit)};
	return NVML_SUCCESS;
}

// Monitoring tools ask for these, and take a missing symbol worse than a refusal.
#define UNSUPPORTED(name) \
	NVML name(void) { return NVML_NOT_SUPPORTED; }

UNSUPPORTED(nvmlDeviceGetFanSpeed)
UNSUPPORTED(nvmlDeviceGetSerial)
UNSUPPORTED(nvmlDeviceGetClockInfo)
UNSUPPORTED(nvmlDeviceGetSamples)
UNSUPPORTED(nvmlDeviceGetEncoderUtilization)
UNSUPPORTED(nvmlDeviceGetDecoderUtilization)
UNSUPPORTED(nvmlDeviceGetPersistenceMode)
UNSUPPORTED(nvmlDeviceSetMigMode)
