// emuctl is the Go package's way into a machine's state: it boots the machine, injects faults and
// reports the truth as JSON. Its arguments come from that package, which checks them.
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../core/emu.h"

static int fail(const char *message)
{
	fprintf(stderr, "emuctl: %s\n", message);
	return 1;
}

static int boot(void)
{
	struct config config;
	if (fread(&config, sizeof config, 1, stdin) != 1 || getchar() != EOF)
		return fail("the description of the machine has the wrong size: run make");
	return emu_boot("/proc/self/exe", &config) ? 0 : fail(strerror(errno));
}

static void begin_item(FILE *out)
{
	fputc(ftell(out) > 1 ? ',' : ' ', out);
}

static void list_instance(FILE *out, int minor, unsigned slot)
{
	const struct gpu *gpu = &emu->gpus[minor];
	const struct gpu_instance *instance = &gpu->instances[slot];
	const struct profile *profile = &emu->config.profiles[instance->profile];
	begin_item(out);
	fprintf(out, "{\"GPU\":\"%s\",\"Minor\":%d,\"ID\":%u,\"Profile\":\"%s\",\"Start\":%u,\"Size\":%u,\"UUIDs\":[",
		emu->config.gpus[minor].uuid, minor, instance->id, profile->name, instance->start, profile->memory_slices);
	int listed = 0;
	for (int i = 0; i < MAX_INSTANCES; i++)
		if (gpu->compute[i].live && gpu->compute[i].parent == slot)
			fprintf(out, "%s\"%s\"", listed++ ? "," : "", gpu->compute[i].uuid);
	fputs("]}", out);
}

static void list_instances(FILE *out)
{
	for (unsigned minor = 0; minor < emu->config.gpu_count; minor++)
		for (unsigned slot = 0; slot < MAX_INSTANCES; slot++)
			if (emu->gpus[minor].instances[slot].live)
				list_instance(out, minor, slot);
}

static void list_usage(FILE *out)
{
	for (int i = 0; i < MAX_ACCOUNTS; i++) {
		const struct account *account = &emu->accounts[(emu->next_account + i) % MAX_ACCOUNTS];
		if (!account->pid)
			continue;
		begin_item(out);
		fprintf(out, "{\"PID\":%d,\"GPU\":\"%s\",\"Live\":%s,\"Kernels\":%" PRIu64, account->pid,
			emu->config.gpus[account->minor].uuid, account->open ? "true" : "false", account->kernels);
		fprintf(out, ",\"Busy\":%.0f,\"Work\":%.0f,\"Spin\":%.0f,\"At\":%" PRIu64 "}", account->busy_ns,
			account->work_ns, account->spin_ns, emu->now - emu->booted_at);
	}
}

// report writes to memory first: a slow reader must not hold up the machine.
static int report(void (*list)(FILE *))
{
	char *text;
	size_t size;
	FILE *out = open_memstream(&text, &size);
	if (!out)
		return fail(strerror(errno));
	fputc('[', out);
	emu_lock_fresh();
	list(out);
	emu_unlock();
	fclose(out);
	printf("%s]\n", text);
	return 0;
}

static void lose(int minor)
{
	emu->gpus[minor].lost = true;
	for (int i = 0; i < emu->context_end; i++) {
		const struct context *context = &emu->contexts[i];
		if (context->live && context->device.minor == minor)
			process_fail(&emu->processes[context->process], CUDA_ERROR_LAUNCH_FAILED);
	}
}

static int set_mig_mode(int minor, bool on)
{
	if (on && !emu->config.profile_count)
		return fail("this model has no MIG mode");
	if (memory_used((struct device){minor, NONE}))
		return fail("the GPU is in use");
	struct gpu *gpu = &emu->gpus[minor];
	for (int i = 0; i < MAX_INSTANCES; i++) {
		capability_dir(minor, gpu->instances[i].id, false);
		gpu->instances[i].live = gpu->compute[i].live = false;
	}
	emu->config.gpus[minor].mig = on;
	return 0;
}

static int mark_graphics(int pid, bool only)
{
	for (int slot = 0; pid && slot < emu->process_end; slot++) {
		if (emu->processes[slot].pid == pid) {
			emu->processes[slot].draws = true;
			emu->processes[slot].only_draws = only;
			return 0;
		}
	}
	return fail("that process has not called cuInit");
}

static bool is_running(int pid)
{
	char path[32], line[512] = "";
	snprintf(path, sizeof path, "/proc/%d/stat", pid);
	FILE *file = fopen(path, "re");
	if (!file)
		return false;
	const char *name_end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
	fclose(file);
	return name_end && !strchr("TtZX", name_end[2]);
}

// freeze runs under the lock, so the process cannot be holding it when it stops.
static int freeze(int pid)
{
	if (kill(pid, SIGSTOP))
		return fail(strerror(errno));
	for (int waited = 0; waited < 5000 && is_running(pid); waited++)
		emu_sleep(MS);
	return 0;
}

static int inject(const char *fault, const char *first, const char *second)
{
	LOCKED_FRESH();
	struct faults *faults = &emu->faults;
	if (!strcmp(fault, "unsafe-kill")) {
		faults->unsafe_kill = !strcmp(first, "true");
	} else if (!strcmp(fault, "destroy-in-use")) {
		faults->destroy_in_use = atoi(first);
	} else if (!strcmp(fault, "mig-delay")) {
		faults->create_ns = atoll(first);
		faults->destroy_ns = atoll(second);
	} else if (!strcmp(fault, "kill-at")) {
		faults->kill_countdown = atoi(first);
		faults->kill_after = !strcmp(second, "true");
	} else if (!strcmp(fault, "hang")) {
		faults->hung_minor = second[0] ? atoi(second) : NONE;
		snprintf(faults->hung_call, sizeof faults->hung_call, "%s", first);
	} else if (!strcmp(fault, "lose") && (unsigned)atoi(first) < emu->config.gpu_count) {
		lose(atoi(first));
	} else if (!strcmp(fault, "mig-mode") && (unsigned)atoi(first) < emu->config.gpu_count) {
		return set_mig_mode(atoi(first), !strcmp(second, "true"));
	} else if (!strcmp(fault, "graphics")) {
		return mark_graphics(atoi(first), !strcmp(second, "true"));
	} else if (!strcmp(fault, "freeze") && atoi(first) > 0) {
		return freeze(atoi(first));
	} else {
		return fail("unknown command or bad argument");
	}
	return 0;
}

int main(int argc, char **argv)
{
	if (argc < 2)
		return fail("this program serves the Go package emu; see docs/emulator.md");
	if (!strcmp(argv[1], "boot"))
		return boot();
	if (!emu_attach("/proc/self/exe"))
		return fail("no machine of this build in the folder above mine");
	if (!strcmp(argv[1], "instances"))
		return report(list_instances);
	if (!strcmp(argv[1], "usage"))
		return report(list_usage);
	return inject(argv[1], argc > 2 ? argv[2] : "", argc > 3 ? argv[3] : "");
}
