// MIG GPU instances: profiles, placements, and their life cycle.
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "mig.h"

enum { PROFILE_CONSTANTS = 18, MEMORY_SLICES = 8 };

bool change_begin(uint64_t delay_ns)
{
	emu_lock();
	bool due = emu->faults.kill_countdown > 0 && --emu->faults.kill_countdown == 0;
	bool after = emu->faults.kill_after;
	emu_unlock();
	if (due && !after)
		kill(getpid(), SIGKILL);
	if (delay_ns)
		emu_sleep(delay_ns);
	return due;
}

result change_end(result outcome, bool die)
{
	if (die)
		kill(getpid(), SIGKILL);
	return outcome;
}

result destroy_allowed(void)
{
	REQUIRE(privileged(), NVML_NO_PERMISSION);
	int refusals = emu->faults.destroy_in_use;
	if (refusals > 0)
		emu->faults.destroy_in_use--;
	return refusals ? NVML_IN_USE : NVML_SUCCESS;
}

result instance_minor(const struct gpu_instance *instance, int *minor)
{
	for (*minor = 0; *minor < (int)emu->config.gpu_count; ++*minor)
		for (int i = 0; i < MAX_INSTANCES; i++)
			if (instance == &emu->gpus[*minor].instances[i] && instance->live)
				return emu->gpus[*minor].lost ? NVML_GPU_IS_LOST : NVML_SUCCESS;
	return NVML_INVALID_ARGUMENT;
}

struct gpu_instance *instance_by_id(int minor, unsigned id)
{
	struct gpu_instance *instances = emu->gpus[minor].instances;
	for (int i = 0; i < MAX_INSTANCES; i++)
		if (instances[i].live && instances[i].id == id)
			return &instances[i];
	return NULL;
}

NVML nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending)
{
	ENTER_GPU(handle, current && pending);
	REQUIRE(emu->config.profile_count, NVML_NOT_SUPPORTED);
	*current = *pending = in_mig_mode(device);
	return NVML_SUCCESS;
}

struct profile_info {
	unsigned id, peer_to_peer, slices, instances, sms, copy_engines, decoders, encoders, jpegs, ofas;
	uint64_t memory_mib;
};

struct profile_info_v2 {
	unsigned version, id, peer_to_peer, slices, instances, sms, copy_engines, decoders, encoders, jpegs, ofas;
	uint64_t memory_mib;
	char name[96];
};

struct profile_info_v3 {
	unsigned version, id, slices, instances, sms, copy_engines, decoders, encoders, jpegs, ofas;
	uint64_t memory_mib;
	char name[96];
	unsigned capabilities;
};

// PROFILE_FIELDS fills what the three versions share. Only a whole GPU or a +me profile has media engines.
#define PROFILE_FIELDS(p) \
	.id = p->id, .slices = p->compute_slices, .instances = p->max_count, .sms = p->sms, \
	.copy_engines = p->compute_slices, .decoders = p->memory_slices / 2 + !!strchr(p->name, '+'), \
	.jpegs = !p->id || strchr(p->name, '+'), .ofas = !p->id || strchr(p->name, '+'), .memory_mib = p->memory_mib

static result profile_by_constant(struct device device, unsigned constant, const struct profile **profile)
{
	REQUIRE(in_mig_mode(device), NVML_NOT_SUPPORTED);
	REQUIRE(constant < PROFILE_CONSTANTS, NVML_INVALID_ARGUMENT);
	for (*profile = emu->config.profiles; *profile < emu->config.profiles + emu->config.profile_count; ++*profile)
		if ((*profile)->constant == constant)
			return NVML_SUCCESS;
	return NVML_NOT_SUPPORTED;
}

static result profile_by_id(struct device device, unsigned id, const struct profile **profile)
{
	REQUIRE(in_mig_mode(device), NVML_NOT_SUPPORTED);
	REQUIRE(privileged(), NVML_NO_PERMISSION);
	for (*profile = emu->config.profiles; *profile < emu->config.profiles + emu->config.profile_count; ++*profile)
		if ((*profile)->id == id)
			return NVML_SUCCESS;
	return NVML_INVALID_ARGUMENT;
}

NVML nvmlDeviceGetGpuInstanceProfileInfo(void *handle, unsigned constant, struct profile_info *info)
{
	ENTER_GPU(handle, info);
	const struct profile *profile;
	TRY(profile_by_constant(device, constant, &profile));
	*info = (struct profile_info){PROFILE_FIELDS(profile)};
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetGpuInstanceProfileInfoV(void *handle, unsigned constant, void *info)
{
	ENTER_GPU(handle, info);
	const struct profile *profile;
	TRY(profile_by_constant(device, constant, &profile));
	struct profile_info_v2 *v2 = info;
	struct profile_info_v3 *v3 = info;
	unsigned version = v2->version;
	if (version == STRUCT_VERSION(*v2, 2)) {
		*v2 = (struct profile_info_v2){.version = version, PROFILE_FIELDS(profile)};
		snprintf(v2->name, sizeof v2->name, "MIG %s", profile->name);
		return NVML_SUCCESS;
	}
	REQUIRE(version == STRUCT_VERSION(*v3, 3), NVML_VERSION_MISMATCH);
	*v3 = (struct profile_info_v3){.version = version, PROFILE_FIELDS(profile)};
	snprintf(v3->name, sizeof v3->name, "MIG %s", profile->name);
	return NVML_SUCCESS;
}

// Occupied placements are listed too.
NVML nvmlDeviceGetGpuInstancePossiblePlacements_v2(void *handle, unsigned id, struct placement *list, unsigned *count)
{
	ENTER_GPU(handle, count);
	const struct profile *profile;
	TRY(profile_by_id(device, id, &profile));
	*count = 0;
	for (unsigned start = 0; start < MEMORY_SLICES; start++) {
		if (!(profile->starts >> start & 1))
			continue;
		if (list)
			list[*count] = (struct placement){start, profile->memory_slices};
		++*count;
	}
	return NVML_SUCCESS;
}

// free_starts has a bit for each place where an instance of the profile could be made now.
static unsigned free_starts(int minor, const struct profile *profile)
{
	unsigned occupied = 0, starts = 0;
	for (int i = 0; i < MAX_INSTANCES; i++) {
		const struct gpu_instance *instance = &emu->gpus[minor].instances[i];
		if (!instance->live)
			continue;
		occupied |= span_bits(instance->start, profile_of(instance)->memory_slices);
		if (strchr(profile->name, '+') && strchr(profile_of(instance)->name, '+'))
			return 0;
	}
	for (unsigned start = 0; start < MEMORY_SLICES; start++)
		if (!(occupied & span_bits(start, profile->memory_slices)))
			starts |= 1u << start;
	return starts & profile->starts;
}

NVML nvmlDeviceGetGpuInstanceRemainingCapacity(void *handle, unsigned id, unsigned *count)
{
	ENTER_GPU(handle, count);
	const struct profile *profile;
	TRY(profile_by_id(device, id, &profile));
	*count = MIN((unsigned)__builtin_popcount(free_starts(device.minor, profile)), profile->max_count);
	return NVML_SUCCESS;
}

// Each size has its own range of ids, as on an A100: 0, then 1 and 2, 3 to 6, 7 to 14.
static unsigned free_id(int minor, const struct profile *profile)
{
	unsigned whole = emu->config.profiles[emu->config.profile_count - 1].memory_slices;
	unsigned id = whole / profile->memory_slices - 1;
	while (instance_by_id(minor, id))
		id++;
	return id;
}

static result create(void *handle, unsigned id, const struct placement *placement, struct gpu_instance **created)
{
	ENTER_GPU(handle, created);
	const struct profile *profile;
	TRY(profile_by_id(device, id, &profile));
	unsigned starts = free_starts(device.minor, profile);
	if (placement) {
		REQUIRE(placement->start < MEMORY_SLICES && profile->starts >> placement->start & 1, NVML_INVALID_ARGUMENT);
		REQUIRE(placement->size == profile->memory_slices, NVML_INVALID_ARGUMENT);
		starts &= 1u << placement->start;
	}
	REQUIRE(starts, NVML_INSUFFICIENT_RESOURCES);

	struct gpu_instance *instance = emu->gpus[device.minor].instances;
	while (instance->live)
		instance++;
	*instance = (struct gpu_instance){
		.live = true,
		.id = free_id(device.minor, profile),
		.profile = profile - emu->config.profiles,
		.start = __builtin_ctz(starts),
	};
	capability_dir(device.minor, instance->id, true);
	*created = instance;
	return NVML_SUCCESS;
}

NVML nvmlDeviceCreateGpuInstance(void *handle, unsigned id, struct gpu_instance **created)
{
	CHANGE(handle, emu->faults.create_ns, create(handle, id, NULL, created));
}

NVML nvmlDeviceCreateGpuInstanceWithPlacement(void *handle, unsigned id, const struct placement *placement,
					      struct gpu_instance **created)
{
	CHANGE(handle, emu->faults.create_ns, placement ? create(handle, id, placement, created) : NVML_INVALID_ARGUMENT);
}

static result destroy(struct gpu_instance *instance)
{
	ENTER_INSTANCE(instance, true);
	TRY(destroy_allowed());
	for (int compute = 0; compute < MAX_INSTANCES; compute++)
		REQUIRE(!holds(instance, minor, compute), NVML_IN_USE);
	instance->live = false;
	capability_dir(minor, instance->id, false);
	return NVML_SUCCESS;
}

NVML nvmlGpuInstanceDestroy(struct gpu_instance *instance) { CHANGE(instance, emu->faults.destroy_ns, destroy(instance)); }

NVML nvmlDeviceGetGpuInstances(void *handle, unsigned id, struct gpu_instance **list, unsigned *count)
{
	ENTER_GPU(handle, list && count);
	const struct profile *profile;
	TRY(profile_by_id(device, id, &profile));
	*count = 0;
	for (int i = 0; i < MAX_INSTANCES; i++) {
		struct gpu_instance *instance = &emu->gpus[device.minor].instances[i];
		if (instance->live && profile_of(instance) == profile)
			list[(*count)++] = instance;
	}
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetGpuInstanceById(void *handle, unsigned id, struct gpu_instance **instance)
{
	ENTER_GPU(handle, instance);
	REQUIRE(in_mig_mode(device), NVML_NOT_SUPPORTED);
	REQUIRE(privileged(), NVML_NO_PERMISSION);
	*instance = instance_by_id(device.minor, id);
	return *instance ? NVML_SUCCESS : NVML_NOT_FOUND;
}

struct instance_info {
	void *device;
	unsigned id, profile_id;
	struct placement placement;
};

NVML nvmlGpuInstanceGetInfo(const struct gpu_instance *instance, struct instance_info *info)
{
	ENTER_INSTANCE(instance, info);
	const struct profile *profile = profile_of(instance);
	*info = (struct instance_info){
		handle_of((struct device){minor, NONE}), instance->id, profile->id, {instance->start, profile->memory_slices}};
	return NVML_SUCCESS;
}
