// Calls that PyTorch and JAX look up. PyTorch asserts that they exist when it words an out-of-memory error.
#include <stdio.h>
#include <stdlib.h>

#include "nvml.h"

NVML nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **handle)
{
	unsigned domain, bus, slot;
	ENTER(bus_id && handle && sscanf(bus_id, "%x:%x:%x", &domain, &bus, &slot) == 3);
	for (int minor = 0; minor < (int)emu->config.gpu_count; minor++) {
		if (domain || slot || bus != gpu_pci_bus(minor) || !gpu_permitted(minor))
			continue;
		struct device device = {minor, NONE};
		*handle = handle_of(device);
		return device_from_handle(*handle, &device);
	}
	return NVML_NOT_FOUND;
}

struct process_v1 {
	unsigned pid;
	uint64_t bytes;
};

struct process_v2 {
	struct process_v1 first;
	unsigned gpu_instance, compute_instance;
};

result nvmlDeviceGetComputeRunningProcesses_v2(void *handle, unsigned *count, struct process_v2 *list);

NVML nvmlDeviceGetComputeRunningProcesses(void *handle, unsigned *count, struct process_v1 *list)
{
	REQUIRE(count, NVML_INVALID_ARGUMENT);
	struct process_v2 *wide = list ? calloc(*count + 1, sizeof *wide) : NULL;
	REQUIRE(wide || !list, NVML_MEMORY);
	result listed = nvmlDeviceGetComputeRunningProcesses_v2(handle, count, wide);
	for (unsigned i = 0; !listed && i < *count; i++)
		list[i] = wide[i].first;
	free(wide);
	return listed;
}

NVML nvmlDeviceGetCurrPcieLinkGeneration(void *handle, unsigned *generation)
{
	ENTER_DEVICE(handle, generation);
	*generation = emu->config.capability < 80 ? 3 : emu->config.capability < 90 ? 4 : 5;
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetCurrPcieLinkWidth(void *handle, unsigned *lanes)
{
	ENTER_DEVICE(handle, lanes);
	*lanes = 16;
	return NVML_SUCCESS;
}

// The emulated GPUs have no NVLink.
NVML nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
NVML nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }
NVML nvmlDeviceGetNvLinkCapability(void) { return NVML_NOT_SUPPORTED; }
NVML nvmlDeviceGetNvLinkState(void) { return NVML_NOT_SUPPORTED; }
NVML nvmlDeviceGetGpuFabricInfoV(void) { return NVML_NOT_SUPPORTED; }
