// Starting and stopping NVML, and finding devices.
#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "nvml.h"

static atomic_int sessions;

// Every handle of a GPU and its instances points into that GPU's struct.
static bool hangs(const char *function, const void *handle)
{
	const char *hung = emu->faults.hung_call;
	int minor = emu->faults.hung_minor;
	if (!hung[0] || strncmp(function, hung, strlen(hung)))
		return false;
	return minor == NONE || (uintptr_t)handle - (uintptr_t)&emu->gpus[minor] < sizeof(struct gpu);
}

result nvml_enter_on(const char *function, const void *handle)
{
	REQUIRE(sessions > 0, NVML_UNINITIALIZED);
	while (hangs(function, handle) && !emu_removed())
		emu_sleep(5 * MS);
	return NVML_SUCCESS;
}

bool privileged(void) { return geteuid() == 0 || geteuid() == emu->config.owner; }

result copy_text(char *buffer, unsigned size, const char *text)
{
	REQUIRE(strlen(text) < size, NVML_INSUFFICIENT_SIZE);
	strcpy(buffer, text);
	return NVML_SUCCESS;
}

void *handle_of(struct device device)
{
	struct gpu *gpu = &emu->gpus[device.minor];
	return device.compute == NONE ? (void *)gpu : &gpu->compute[device.compute];
}

static bool exists(struct device device)
{
	return device.compute == NONE || emu->gpus[device.minor].compute[device.compute].live;
}

// each_device steps through the GPUs and their MIG devices. Start with {0, NONE - 1}.
static bool each_device(struct device *device)
{
	do {
		if (++device->compute == MAX_INSTANCES)
			*device = (struct device){device->minor + 1, NONE};
	} while (device->minor < (int)emu->config.gpu_count && !exists(*device));
	return device->minor < (int)emu->config.gpu_count;
}

static result reachable(int minor) { return emu->gpus[minor].lost ? NVML_GPU_IS_LOST : NVML_SUCCESS; }

result device_from_handle(const void *handle, struct device *device)
{
	for (*device = (struct device){0, NONE - 1}; each_device(device);)
		if (handle_of(*device) == handle)
			return reachable(device->minor);
	return NVML_INVALID_ARGUMENT;
}

static int note_copy(struct dl_phdr_info *library, UNUSED size_t size, void *newest)
{
	if (strstr(library->dlpi_name, "/lib/libnvidia-ml.so.1"))
		*(const char **)newest = library->dlpi_name;
	return 0;
}

// A Go program stays bound to the first copy of this library that it loads. So that its tests can
// use one machine after another, that copy serves the machine of the copy loaded last.
NVML nvmlInit_v2(void)
{
	static pthread_mutex_t attaching = PTHREAD_MUTEX_INITIALIZER;
	Dl_info self;
	REQUIRE(dladdr(&sessions, &self), NVML_DRIVER_NOT_LOADED);
	const char *newest = self.dli_fname;
	dl_iterate_phdr(note_copy, &newest);
	pthread_mutex_lock(&attaching);
	bool attached = emu_attach(newest);
	pthread_mutex_unlock(&attaching);
	REQUIRE(attached, NVML_DRIVER_NOT_LOADED);
	sessions++;
	return nvml_enter(__func__);
}

NVML nvmlInit(void) { return nvmlInit_v2(); }
NVML nvmlInitWithFlags(UNUSED unsigned flags) { return nvmlInit_v2(); }

NVML nvmlShutdown(void)
{
	TRY(nvml_enter(__func__));
	sessions--;
	return NVML_SUCCESS;
}

EXPORT const char *nvmlErrorString(result error)
{
#define AS_CASE(name, value, text) \
	case name: \
		return text;
	switch (error) {
		NVML_RESULTS(AS_CASE)
	}
	return "Unknown Error";
}

NVML nvmlSystemGetDriverVersion(char *version, unsigned size)
{
	ENTER(version);
	return copy_text(version, size, emu->config.driver_version);
}

NVML nvmlSystemGetNVMLVersion(char *version, unsigned size)
{
	ENTER(version);
	char text[64];
	snprintf(text, sizeof text, "%u.%s", emu->config.cuda_version / 1000, emu->config.driver_version);
	return copy_text(version, size, text);
}

NVML nvmlSystemGetCudaDriverVersion(int *version)
{
	ENTER(version);
	*version = emu->config.cuda_version;
	return NVML_SUCCESS;
}

NVML nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }

// permitted_minors lists the GPUs that the caller's cgroup leaves it, in NVML's order.
static unsigned permitted_minors(int minors[MAX_GPUS])
{
	unsigned count = 0;
	for (unsigned index = 0; index < emu->config.gpu_count; index++)
		if (gpu_permitted(gpu_minor_at(index)))
			minors[count++] = gpu_minor_at(index);
	return count;
}

NVML nvmlDeviceGetCount_v2(unsigned *count)
{
	ENTER(count);
	int minors[MAX_GPUS];
	*count = permitted_minors(minors);
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }

NVML nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle)
{
	ENTER(handle);
	int minors[MAX_GPUS];
	REQUIRE(index < permitted_minors(minors), NVML_INVALID_ARGUMENT);
	*handle = handle_of((struct device){minors[index], NONE});
	return reachable(minors[index]);
}

NVML nvmlDeviceGetHandleByIndex(unsigned index, void **handle) { return nvmlDeviceGetHandleByIndex_v2(index, handle); }

NVML nvmlDeviceGetHandleByUUID(const char *uuid, void **handle)
{
	ENTER(uuid && handle);
	for (struct device device = {0, NONE - 1}; each_device(&device);) {
		if (strcmp(device_uuid(device), uuid) || !gpu_permitted(device.minor))
			continue;
		*handle = handle_of(device);
		return reachable(device.minor);
	}
	return NVML_NOT_FOUND;
}

NVML nvmlDeviceGetIndex(void *handle, unsigned *index)
{
	ENTER_DEVICE(handle, index);
	int minors[MAX_GPUS];
	unsigned count = permitted_minors(minors);
	for (*index = 0; *index < count && minors[*index] != device.minor;)
		++*index;
	if (device.compute != NONE)
		*index = device.compute;
	return NVML_SUCCESS;
}
