// Utilisation, power and processes. Memory traffic is not modelled: it reads as a fixed part of the load.
#include <stdlib.h>
#include <string.h>

#include "nvml.h"

#define TRAFFIC_PER_LOAD 0.4
#define PEAK_OF_POWER_LIMIT 0.9

enum { RECENT_TICKS = 2 };

static unsigned as_percent(double share) { return MIN(100, share * 100 + 0.5); }
static double recent_load(struct device device) { return meter_share(&emu->gpus[device.minor].load, RECENT_TICKS); }
static double load_watts(void) { return PEAK_OF_POWER_LIMIT * emu->config.limit_watts - emu->config.idle_watts; }

struct utilization {
	unsigned gpu, memory;
};

NVML nvmlDeviceGetUtilizationRates(void *handle, struct utilization *rates)
{
	ENTER_DEVICE(handle, rates);
	REQUIRE(!in_mig_mode(device), NVML_NOT_SUPPORTED);
	rates->gpu = as_percent(meter_share(&engine_of(device)->busy, RECENT_TICKS));
	rates->memory = as_percent(TRAFFIC_PER_LOAD * recent_load(device));
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetPowerUsage(void *handle, unsigned *milliwatts)
{
	ENTER_GPU(handle, milliwatts);
	*milliwatts = 1000 * (emu->config.idle_watts + load_watts() * recent_load(device));
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetEnforcedPowerLimit(void *handle, unsigned *milliwatts)
{
	ENTER_GPU(handle, milliwatts);
	*milliwatts = 1000 * emu->config.limit_watts;
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetPowerManagementLimit(void *handle, unsigned *milliwatts)
{
	return nvmlDeviceGetEnforcedPowerLimit(handle, milliwatts);
}

NVML nvmlDeviceGetTotalEnergyConsumption(void *handle, uint64_t *millijoules)
{
	ENTER_GPU(handle, millijoules);
	double idle = (double)emu->config.idle_watts * (emu->now - emu->booted_at);
	*millijoules = (idle + load_watts() * emu->gpus[device.minor].load.total) / MS;
	return NVML_SUCCESS;
}

NVML nvmlDeviceGetTemperature(void *handle, int sensor, unsigned *celsius)
{
	ENTER_GPU(handle, sensor == 0 && celsius);
	*celsius = 32 + 40 * recent_load(device);
	return NVML_SUCCESS;
}

struct process_info {
	unsigned pid;
	uint64_t bytes;
	unsigned gpu_instance, compute_instance;
};

// counted applies NVML's rule for lists: too small a buffer gets the size that is needed.
static result counted(unsigned found, unsigned *count, const void *buffer)
{
	bool fits = !found || (buffer && found <= *count);
	*count = found;
	return fits ? NVML_SUCCESS : NVML_INSUFFICIENT_SIZE;
}

static struct process_info describe(const struct process *process, const struct holding *holding)
{
	struct process_info info = {process->pid, holding->bytes, NO_INSTANCE, NO_INSTANCE};
	if (holding->device.compute != NONE) {
		const struct gpu *gpu = &emu->gpus[holding->device.minor];
		const struct compute_instance *compute = &gpu->compute[holding->device.compute];
		info.gpu_instance = gpu->instances[compute->parent].id;
		info.compute_instance = compute->id;
	}
	return info;
}

enum kind { COMPUTE, MPS_CLIENT, GRAPHICS };

static bool is_of_kind(const struct process *process, enum kind kind)
{
	if (kind == GRAPHICS)
		return process->draws;
	return !process->only_draws && (process->server != NONE) == (kind == MPS_CLIENT);
}

// The first releases of driver 535 added a field to each entry without giving the call a new name.
static size_t entry_size_v3(void)
{
	bool wide = emu->config.driver == 535 && emu->config.driver_release < 98;
	return sizeof(struct process_info) + (wide ? sizeof(uint64_t) : 0);
}

static result list_processes(struct device device, enum kind kind, unsigned *count, void *list, size_t entry_size)
{
	REQUIRE(may_monitor(device), NVML_NO_PERMISSION);
	unsigned found = 0;
	for (int i = 0; i < emu->process_end; i++) {
		const struct process *process = &emu->processes[i];
		if (!process->pid || !is_of_kind(process, kind))
			continue;
		for (int ordinal = 0; ordinal < process->device_count; ordinal++) {
			const struct holding *holding = &process->holdings[ordinal];
			bool here = device.compute == NONE || device.compute == holding->device.compute;
			if (!holding->bytes || holding->device.minor != device.minor || !here)
				continue;
			if (list && found < *count) {
				struct process_info *entry = memset((char *)list + found * entry_size, 0, entry_size);
				*entry = describe(process, holding);
			}
			found++;
		}
	}
	return counted(found, count, list);
}

#define LISTER(name, kind, entry_size) \
	NVML name(void *handle, unsigned *count, void *list) \
	{ \
		ENTER_DEVICE(handle, count); \
		return list_processes(device, kind, count, list, entry_size); \
	}

#define PROCESS_LIST(name, kind) \
	LISTER(name##_v2, kind, sizeof(struct process_info)) \
	LISTER(name##_v3, kind, entry_size_v3())

PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses, COMPUTE)
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses, MPS_CLIENT)
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses, GRAPHICS)

struct process_sample {
	unsigned pid;
	uint64_t at_us;
	unsigned sm, memory, encoder, decoder;
};

static uint64_t tick_end_us(uint64_t ticks_ago)
{
	return ((emu->now / TICK_NS - ticks_ago) * TICK_NS + emu->epoch_ns) / US;
}

static double process_share(int slot, struct device device, uint64_t ticks)
{
	double share = 0;
	for (int i = 0; i < emu->context_end; i++)
		if (context_on(&emu->contexts[i], device) && emu->contexts[i].process == slot)
			share += meter_share(&emu->contexts[i].busy, ticks);
	return share;
}

// Each process gets one sample, its mean since last_seen_us (over the last second if that is 0).
NVML nvmlDeviceGetProcessUtilization(void *handle, struct process_sample *list, unsigned *count, uint64_t last_seen_us)
{
	ENTER_DEVICE(handle, count);
	REQUIRE(!in_mig_mode(device), NVML_NOT_SUPPORTED);
	uint64_t ticks = 0, most = last_seen_us ? METER_TICKS - 2 : SECOND / TICK_NS;
	while (ticks < most && tick_end_us(ticks) > last_seen_us)
		ticks++;
	REQUIRE(ticks, NVML_NOT_FOUND);

	unsigned found = 0;
	for (int slot = 0; slot < emu->process_end; slot++) {
		const struct process *process = &emu->processes[slot];
		double share = process->pid && process->server == NONE ? process_share(slot, device, ticks) : 0;
		if (share <= 0)
			continue;
		if (list && found < *count)
			list[found] = (struct process_sample){
				process->pid, tick_end_us(0), as_percent(share), as_percent(TRAFFIC_PER_LOAD * share), 0, 0};
		found++;
	}
	REQUIRE(found, NVML_NOT_FOUND);
	// Like NVIDIA's, the size asked for is that of the buffer of samples, so it holds for the next call.
	return counted(list ? found : MAX(256, 2 * found), count, list);
}

struct gpm_sample {
	uint64_t at;
	double busy_ns, load_ns; // load as a share of the sampled device's own SMs
};

struct gpm_support {
	unsigned version, supported;
};

struct gpm_request {
	unsigned version, count;
	const struct gpm_sample *first, *second;
	struct gpm_metric {
		unsigned id;
		result status;
		double value;
		const char *short_name, *long_name, *unit;
	} metrics[];
};

static bool has_gpm(void) { return emu->config.capability >= 90; }

NVML nvmlGpmQueryDeviceSupport(void *handle, struct gpm_support *support)
{
	ENTER_DEVICE(handle, support);
	support->supported = has_gpm();
	return NVML_SUCCESS;
}

NVML nvmlGpmSampleAlloc(struct gpm_sample **sample)
{
	REQUIRE(sample, NVML_INVALID_ARGUMENT);
	*sample = calloc(1, sizeof **sample);
	return *sample ? NVML_SUCCESS : NVML_MEMORY;
}

NVML nvmlGpmSampleFree(struct gpm_sample *sample)
{
	REQUIRE(sample, NVML_INVALID_ARGUMENT);
	free(sample);
	return NVML_SUCCESS;
}

NVML nvmlGpmSampleGet(void *handle, struct gpm_sample *sample)
{
	ENTER_GPU(handle, sample);
	REQUIRE(has_gpm(), NVML_NOT_SUPPORTED);
	double load = emu->gpus[device.minor].load.total;
	*sample = (struct gpm_sample){emu->now, in_mig_mode(device) ? load : engine_of(device)->busy.total, load};
	return NVML_SUCCESS;
}

NVML nvmlGpmMigSampleGet(void *handle, unsigned instance_id, struct gpm_sample *sample)
{
	ENTER_GPU(handle, sample);
	REQUIRE(has_gpm() && in_mig_mode(device), NVML_NOT_SUPPORTED);
	const struct gpu *gpu = &emu->gpus[device.minor];
	const struct gpu_instance *instance = instance_by_id(device.minor, instance_id);
	REQUIRE(instance, NVML_INVALID_ARGUMENT);
	double sms = emu->config.profiles[instance->profile].sms;
	*sample = (struct gpm_sample){.at = emu->now};
	for (int i = 0; i < MAX_INSTANCES; i++) {
		const struct compute_instance *compute = &gpu->compute[i];
		if (!compute->live || &gpu->instances[compute->parent] != instance)
			continue;
		sample->busy_ns += compute->engine.busy.total * compute->sms / sms;
		sample->load_ns += compute->load_ns * emu->config.sms / sms;
	}
	return NVML_SUCCESS;
}

NVML nvmlGpmMetricsGet(struct gpm_request *request)
{
	enum { BUSY = 1, SM_USE = 2, MEMORY_BANDWIDTH = 10 };
	ENTER(request && request->first && request->second);
	REQUIRE(request->version == 1, NVML_VERSION_MISMATCH);
	const struct gpm_sample *first = request->first, *second = request->second;
	REQUIRE(first->at && second->at > first->at, NVML_INVALID_ARGUMENT);
	double span = second->at - first->at;
	double busy = 100 * MAX(0, second->busy_ns - first->busy_ns) / span;
	double load = 100 * MAX(0, second->load_ns - first->load_ns) / span;
	for (unsigned i = 0; i < request->count; i++) {
		struct gpm_metric *metric = &request->metrics[i];
		*metric = (struct gpm_metric){metric->id, NVML_SUCCESS, 0, "", "", "%"};
		if (metric->id == BUSY)
			metric->value = busy;
		else if (metric->id == SM_USE)
			metric->value = load;
		else if (metric->id == MEMORY_BANDWIDTH)
			metric->value = TRAFFIC_PER_LOAD * load;
		else
			metric->status = NVML_NOT_SUPPORTED;
	}
	return NVML_SUCCESS;
}
