// MIG compute instances, and the MIG devices that they appear as. One handle serves as both.
#include <stdio.h>

#include "mig.h"

// A compute profile's id equals its constant. These are the slices of each; 0 is not supported.
static const unsigned slices_of[] = {1, 2, 3, 4, 7, 0, 0, 0, 0};

#define ENTER_COMPUTE(handle, valid) \
	ENTER_DEVICE(handle, valid); \
	REQUIRE(device.compute != NONE, NVML_INVALID_ARGUMENT); \
	struct compute_instance *compute = handle

bool holds(const struct gpu_instance *instance, int minor, int compute)
{
	const struct gpu *gpu = &emu->gpus[minor];
	return gpu->compute[compute].live && &gpu->instances[gpu->compute[compute].parent] == instance;
}

static struct gpu_instance *parent_of(struct device device)
{
	struct gpu *gpu = &emu->gpus[device.minor];
	return &gpu->instances[gpu->compute[device.compute].parent];
}

static result check_profile(const struct gpu_instance *instance, unsigned id)
{
	REQUIRE(id < COUNT(slices_of), NVML_INVALID_ARGUMENT);
	return slices_of[id] && slices_of[id] <= profile_of(instance)->compute_slices ? NVML_SUCCESS : NVML_NOT_SUPPORTED;
}

static unsigned sms_of(const struct gpu_instance *instance, unsigned id)
{
	return profile_of(instance)->sms * slices_of[id] / profile_of(instance)->compute_slices;
}

struct profile_info {
	unsigned id, slices, instances, sms, copy_engines, decoders, encoders, jpegs, ofas;
};

NVML nvmlGpuInstanceGetComputeInstanceProfileInfo(const struct gpu_instance *instance, unsigned id, unsigned engines,
						  struct profile_info *info)
{
	ENTER_INSTANCE(instance, engines == 0 && info);
	TRY(check_profile(instance, id));
	unsigned slices = profile_of(instance)->compute_slices;
	*info = (struct profile_info){id, slices_of[id], slices / slices_of[id], sms_of(instance, id), slices, 0, 0, 0, 0};
	return NVML_SUCCESS;
}

struct profile_info_v2 {
	unsigned version;
	struct profile_info info;
	char name[96];
};

NVML nvmlGpuInstanceGetComputeInstanceProfileInfoV(const struct gpu_instance *instance, unsigned id, unsigned engines,
						   struct profile_info_v2 *v2)
{
	REQUIRE(v2, NVML_INVALID_ARGUMENT);
	TRY(nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, id, engines, &v2->info));
	if (v2->info.instances == 1 && v2->info.slices == profile_of(instance)->compute_slices)
		snprintf(v2->name, sizeof v2->name, "MIG %s", profile_of(instance)->name);
	else
		snprintf(v2->name, sizeof v2->name, "MIG %uc.%s", v2->info.slices, profile_of(instance)->name);
	return NVML_SUCCESS;
}

// As with NVIDIA's driver, whoever makes an instance in the same place of the same GPU gets the same UUID.
static void set_uuid(struct compute_instance *compute, int minor, const struct gpu_instance *instance)
{
	char place[UUID_SIZE + 40];
	snprintf(place, sizeof place, "%u %u %u %s", instance->start, profile_of(instance)->memory_slices, compute->start,
		 emu->config.gpus[minor].uuid);
	uint16_t r[8];
	uint64_t hash = 0;
	for (size_t i = 0; i < COUNT(r); i++) {
		for (const char *letter = place; *letter; letter++)
			hash = (hash ^ *letter) * UINT64_C(0x100000001b3);
		r[i] = hash >> 40;
	}
	snprintf(compute->uuid, UUID_SIZE, "MIG-%04x%04x-%04x-%04x-%04x-%04x%04x%04x", r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7]);
}

static result create(const struct gpu_instance *instance, unsigned id, struct compute_instance **created)
{
	ENTER_INSTANCE(instance, created);
	REQUIRE(privileged(), NVML_NO_PERMISSION);
	TRY(check_profile(instance, id));
	struct gpu *gpu = &emu->gpus[minor];
	unsigned occupied = 0, ids = 0, start = 0, slices = slices_of[id];
	for (int i = 0; i < MAX_INSTANCES; i++) {
		if (!holds(instance, minor, i))
			continue;
		occupied |= span_bits(gpu->compute[i].start, gpu->compute[i].slices);
		ids |= 1u << gpu->compute[i].id;
	}
	while (occupied & span_bits(start, slices))
		start++;
	REQUIRE(start + slices <= profile_of(instance)->compute_slices, NVML_INSUFFICIENT_RESOURCES);

	struct compute_instance *compute = gpu->compute;
	while (compute->live)
		compute++;
	*compute = (struct compute_instance){
		.parent = instance - gpu->instances,
		.id = __builtin_ctz(~ids),
		.profile_id = id,
		.start = start,
		.slices = slices,
		.sms = sms_of(instance, id),
	};
	set_uuid(compute, minor, instance);
	compute->live = true;
	*created = compute;
	return NVML_SUCCESS;
}

NVML nvmlGpuInstanceCreateComputeInstance(const struct gpu_instance *instance, unsigned id, struct compute_instance **created)
{
	CHANGE(instance, 0, create(instance, id, created));
}

// A process holds a device open from cuInit on, with or without a context.
static bool is_open(struct device device)
{
	for (int i = 0; i < emu->process_end; i++) {
		const struct process *process = &emu->processes[i];
		for (int ordinal = 0; process->pid && ordinal < process->device_count; ordinal++)
			if (handle_of(process->holdings[ordinal].device) == handle_of(device))
				return true;
	}
	return false;
}

static result destroy(void *handle)
{
	ENTER_COMPUTE(handle, true);
	TRY(destroy_allowed());
	REQUIRE(!is_open(device), NVML_IN_USE);
	compute->live = false;
	return NVML_SUCCESS;
}

NVML nvmlComputeInstanceDestroy(void *handle) { CHANGE(handle, 0, destroy(handle)); }

NVML nvmlGpuInstanceGetComputeInstances(const struct gpu_instance *instance, unsigned id, void **list, unsigned *count)
{
	ENTER_INSTANCE(instance, list && count);
	TRY(check_profile(instance, id));
	*count = 0;
	for (int i = 0; i < MAX_INSTANCES; i++)
		if (holds(instance, minor, i) && emu->gpus[minor].compute[i].profile_id == id)
			list[(*count)++] = &emu->gpus[minor].compute[i];
	return NVML_SUCCESS;
}

NVML nvmlGpuInstanceGetComputeInstanceById(const struct gpu_instance *instance, unsigned id, void **handle)
{
	ENTER_INSTANCE(instance, handle);
	for (int i = 0; i < MAX_INSTANCES; i++) {
		if (holds(instance, minor, i) && emu->gpus[minor].compute[i].id == id) {
			*handle = &emu->gpus[minor].compute[i];
			return NVML_SUCCESS;
		}
	}
	return NVML_NOT_FOUND;
}

struct compute_info {
	void *device, *instance;
	unsigned id, profile_id;
	struct placement placement;
};

// The device is the parent GPU, as NVIDIA documents it.
NVML nvmlComputeInstanceGetInfo_v2(void *handle, struct compute_info *info)
{
	ENTER_COMPUTE(handle, info);
	*info = (struct compute_info){
		&emu->gpus[device.minor], parent_of(device), compute->id, compute->profile_id, {compute->start, compute->slices}};
	return NVML_SUCCESS;
}

static unsigned most_devices(void) { return emu->config.profiles[0].max_count; }

NVML nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count)
{
	ENTER_GPU(handle, count);
	*count = most_devices();
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, void **found)
{
	ENTER_GPU(handle, found);
	REQUIRE(in_mig_mode(device), NVML_NOT_SUPPORTED);
	REQUIRE(index < most_devices(), NVML_INVALID_ARGUMENT);
	device.compute = index;
	REQUIRE(emu->gpus[device.minor].compute[index].live, NVML_NOT_FOUND);
	REQUIRE(privileged() || !capability_access(device), NVML_NOT_FOUND);
	*found = handle_of(device);
	return NVML_SUCCESS;
}

NVML nvmlDeviceIsMigDeviceHandle(void *handle, unsigned *is_mig)
{
	ENTER_DEVICE(handle, is_mig);
	*is_mig = device.compute != NONE;
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetDeviceHandleFromMigDeviceHandle(void *handle, void **parent)
{
	ENTER_DEVICE(handle, parent);
	REQUIRE(device.compute != NONE, NVML_INVALID_ARGUMENT);
	*parent = &emu->gpus[device.minor];
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetGpuInstanceId(void *handle, unsigned *id)
{
	ENTER_DEVICE(handle, id);
	REQUIRE(device.compute != NONE, NVML_NOT_SUPPORTED);
	*id = parent_of(device)->id;
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetComputeInstanceId(void *handle, unsigned *id)
{
	ENTER_DEVICE(handle, id);
	REQUIRE(device.compute != NONE, NVML_NOT_SUPPORTED);
	*id = emu->gpus[device.minor].compute[device.compute].id;
	return NVML_SUCCESS;
}

struct attributes {
	unsigned sms, copy_engines, decoders, encoders, jpegs, ofas, instance_slices, compute_slices;
	uint64_t memory_mib;
};

NVML nvmlDeviceGetAttributes_v2(void *handle, struct attributes *attributes)
{
	ENTER_COMPUTE(handle, attributes);
	const struct profile *profile = device_profile(device);
	*attributes = (struct attributes){
		.sms = compute->sms,
		.copy_engines = profile->compute_slices,
		.instance_slices = profile->compute_slices,
		.compute_slices = compute->slices,
		.memory_mib = profile->memory_mib,
	};
	return NVML_SUCCESS;
}
