// Which devices a process can see, and what they are called.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "emu.h"

static int try_device_file(const char *prefix, int number, int mode)
{
	char path[PATH_MAX + 64];
	snprintf(path, sizeof path, "%s/dev/%s%d", emu_root, prefix, number);
	return access(path, mode) ? errno : 0;
}

// gpu_permitted asks the devices cgroup, which answers access(2) with EPERM.
bool gpu_permitted(int minor) { return try_device_file("nvidia", minor, R_OK | W_OK) != EPERM; }

int gpu_minor_at(unsigned index)
{
	for (unsigned minor = 0; minor < emu->config.gpu_count; minor++)
		if (emu->config.gpus[minor].index == index)
			return minor;
	return NONE;
}

uint8_t gpu_pci_bus(int minor) { return 7 + 8 * emu->config.gpus[minor].index; }

static const struct compute_instance *compute_of(struct device device)
{
	return &emu->gpus[device.minor].compute[device.compute];
}

static const struct gpu_instance *parent_of(struct device device)
{
	return &emu->gpus[device.minor].instances[compute_of(device)->parent];
}

// The driver keeps a folder in /proc for each GPU instance.
void capability_dir(int minor, unsigned instance_id, bool exists)
{
	char path[PATH_MAX + 64];
	snprintf(path, sizeof path, "%s/proc/driver/nvidia/capabilities/gpu%d/mig/gi%u", emu_root, minor, instance_id);
	rmdir(path);
	if (exists)
		mkdir(path, 0555);
}

// may_monitor tells whether the caller may see a device's memory and processes. For a GPU in MIG mode that
// takes the monitor capability. The driver would let root through, but jobs in a sandbox often run as root.
bool may_monitor(struct device device)
{
	enum { MONITOR_MINOR = 2 };
	return device.compute != NONE || !emu->config.gpus[device.minor].mig ||
	       try_device_file("mig-monitor", MONITOR_MINOR, R_OK) != EPERM;
}

// capability_access returns 0 if the caller may open both of a MIG device's files, else an errno.
// The numbering is that of mig-minors in root.go.
int capability_access(struct device device)
{
	int first = 3 + 135 * device.minor + 9 * parent_of(device)->id;
	int error = try_device_file("nvidia-caps/nvidia-cap", first, R_OK);
	return error ? error : try_device_file("nvidia-caps/nvidia-cap", first + 1 + compute_of(device)->id, R_OK);
}

const char *device_uuid(struct device device)
{
	return device.compute == NONE ? emu->config.gpus[device.minor].uuid : compute_of(device)->uuid;
}

const struct profile *device_profile(struct device device) { return &emu->config.profiles[parent_of(device)->profile]; }

unsigned device_sms(struct device device) { return device.compute == NONE ? emu->config.sms : compute_of(device)->sms; }

void device_name(struct device device, char *name, size_t size)
{
	if (device.compute == NONE)
		snprintf(name, size, "%s", emu->config.name);
	else
		snprintf(name, size, "%s MIG %s", emu->config.name, device_profile(device)->name);
}

static bool usable(struct device device)
{
	if (emu->gpus[device.minor].lost || (device.compute == NONE) == emu->config.gpus[device.minor].mig)
		return false;
	if (device.compute != NONE && (!compute_of(device)->live || capability_access(device)))
		return false;
	return gpu_permitted(device.minor);
}

static bool starts_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

static bool is_named(struct device device, const char *name)
{
	const char *gpu_uuid = emu->config.gpus[device.minor].uuid;
	if (strlen(name) > 4 && (starts_with(device_uuid(device), name) || starts_with(gpu_uuid, name)))
		return true;
	if (device.compute == NONE)
		return false;
	char old_form[96];
	snprintf(old_form, sizeof old_form, "MIG-%s/%u/%u", gpu_uuid, parent_of(device)->id, compute_of(device)->id);
	return !strcmp(old_form, name);
}

// device_ordinal finds a device by its number in the list, or by its UUID or the start of it.
int device_ordinal(const struct holding *devices, int count, const char *name)
{
	char *end;
	long number = strtol(name, &end, 10);
	if (end != name && !*end)
		return number >= 0 && number < count ? number : NONE;
	for (int i = 0; i < count; i++)
		if (is_named(devices[i].device, name))
			return i;
	return NONE;
}

// list_usable lists devices in PCI order, or in the server's. Only the first usable instance of a
// GPU has a number, so the others come last. It returns how many have one.
static int list_usable(const struct process *server, struct holding *all, int *count)
{
	struct holding unnumbered[MAX_GPUS * MAX_INSTANCES];
	int numbered = 0, others = 0;
	for (int i = 0; server && i < server->device_count; i++)
		if (usable(server->holdings[i].device))
			all[numbered++] = server->holdings[i];
	for (unsigned index = 0; !server && index < emu->config.gpu_count; index++) {
		int before = numbered;
		for (int compute = NONE; compute < MAX_INSTANCES; compute++) {
			struct holding holding = {.device = {gpu_minor_at(index), compute}};
			if (!usable(holding.device))
				continue;
			if (numbered == before)
				all[numbered++] = holding;
			else
				unnumbered[others++] = holding;
		}
	}
	memcpy(all + numbered, unnumbered, others * sizeof *all);
	*count = numbered + others;
	return numbered;
}

// devices_visible applies the cgroup, the MPS server's choice and CUDA_VISIBLE_DEVICES, in that
// order. Each holding starts empty, with the server's limit.
int devices_visible(const struct process *server, struct holding *visible)
{
	struct holding all[MAX_GPUS * MAX_INSTANCES];
	int total, numbered = list_usable(server, all, &total);
	for (int i = 0; i < total; i++)
		all[i].bytes = 0;
	const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
	if (!wanted) {
		memcpy(visible, all, numbered * sizeof *all);
		return numbered;
	}

	char names[1024], *rest = names;
	snprintf(names, sizeof names, "%s", wanted);
	int count = 0;
	// As in CUDA, the list ends at the first name that means nothing.
	for (char *name; count < MAX_GPUS && (name = strsep(&rest, ","));) {
		int found = device_ordinal(all, strchr(name, '-') ? total : numbered, name);
		if (found == NONE || device_ordinal(visible, count, device_uuid(all[found].device)) != NONE)
			break;
		visible[count++] = all[found];
	}
	return count;
}
