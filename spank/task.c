/* Applies a grant to one task. This runs in the forked child, as the job's user, and never enters Go. */
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../agent/interposer/preload.h"
#include "plugin.h"

#define VALUE_MAX 16384
#define CPUS_MAX 8192

/* The variables that a grant set, so that a job submitted from inside this one can drop them. */
#define SET_BY_US "COTENANT_VARIABLES"
#define PRELOADED_BY_US "COTENANT_PRELOAD"
/* With a name after it, the value that we gave to a variable which is the user's to change. */
#define DEFAULT_OF "COTENANT_DEFAULT_"
#define NAMES_MAX 1024

const char *record_find(const char *records, enum record_kind kind)
{
	for (; records && *records; records += strlen(records) + 1)
		if (*records == (char)kind)
			return records + 1;
	return NULL;
}

const char *record_next(const char *value, enum record_kind kind)
{
	return record_find(value + strlen(value) + 1, kind);
}

/* slurm_error would put "slurmstepd: error:" in front. */
void say(const char *text)
{
	dprintf(STDERR_FILENO, "cotenant: %s\n", text);
}

static void drop_preload(spank_t spank, const char *library)
{
	char preload[VALUE_MAX], kept[VALUE_MAX] = "", *rest;

	if (spank_getenv(spank, "LD_PRELOAD", preload, sizeof preload) != ESPANK_SUCCESS)
		return;
	for (char *entry = strtok_r(preload, ": ", &rest); entry; entry = strtok_r(NULL, ": ", &rest))
		if (strcmp(entry, library) != 0)
			strcat(*kept ? strcat(kept, ":") : kept, entry);
	if (*kept)
		spank_setenv(spank, "LD_PRELOAD", kept, 1);
	else
		spank_unsetenv(spank, "LD_PRELOAD");
}

static void drop_unless_changed(spank_t spank, const char *name)
{
	char record[sizeof DEFAULT_OF + NAMES_MAX], given[VALUE_MAX], now[VALUE_MAX];

	snprintf(record, sizeof record, DEFAULT_OF "%.*s", NAMES_MAX, name);
	if (spank_getenv(spank, record, given, sizeof given) != ESPANK_SUCCESS ||
	    (spank_getenv(spank, name, now, sizeof now) == ESPANK_SUCCESS && strcmp(now, given) == 0))
		spank_unsetenv(spank, name);
	spank_unsetenv(spank, record);
}

/* Slurm hands the submitter's environment on, with the limits of the job or node that it came from. */
void task_forget_parent_job(spank_t spank)
{
	char value[VALUE_MAX], *rest;

	if (spank_getenv(spank, SET_BY_US, value, sizeof value) != ESPANK_SUCCESS)
		return;
	for (char *name = strtok_r(value, " ", &rest); name; name = strtok_r(NULL, " ", &rest))
		drop_unless_changed(spank, name);
	spank_unsetenv(spank, SET_BY_US);
	if (spank_getenv(spank, PRELOADED_BY_US, value, sizeof value) == ESPANK_SUCCESS)
		drop_preload(spank, value);
	spank_unsetenv(spank, PRELOADED_BY_US);
}

static bool set(spank_t spank, const char *name, const char *value)
{
	return spank_setenv(spank, name, value, 1) == ESPANK_SUCCESS;
}

static bool set_variables(spank_t spank, const char *grant)
{
	char names[NAMES_MAX] = "";

	for (const char *record = grant; *record; record += strlen(record) + 1) {
		const char *entry = record + 1;
		size_t used = strlen(names), length = strcspn(entry, "=");
		char own[2], default_name[sizeof DEFAULT_OF + NAMES_MAX];

		if (*record != RECORD_ENV && *record != RECORD_DEFAULT)
			continue;
		if (used + length + 2 > sizeof names)
			return false;
		memcpy(names + used, entry, length);
		if (*record == RECORD_DEFAULT && spank_getenv(spank, names + used, own, sizeof own) != ESPANK_ENV_NOEXIST) {
			memset(names + used, 0, length);
			continue;
		}
		snprintf(default_name, sizeof default_name, DEFAULT_OF "%s", names + used);
		if (!set(spank, names + used, entry + length + 1) ||
		    (*record == RECORD_DEFAULT && !set(spank, default_name, entry + length + 1)))
			return false;
		strcat(names, " ");
	}
	return !*names || set(spank, SET_BY_US, names);
}

static bool set_preload(spank_t spank, const char *library)
{
	char own[VALUE_MAX] = "", both[2 * VALUE_MAX];

	if (strlen(library) >= VALUE_MAX || spank_getenv(spank, "LD_PRELOAD", own, sizeof own) == ESPANK_NOSPACE)
		return false;
	preload_arrange(both, own, library);
	return set(spank, "LD_PRELOAD", both) && set(spank, PRELOADED_BY_US, library);
}

/* access() asks the devices cgroup without opening, and so waking, a GPU. */
static bool sees_only_its_gpu(const char *grant)
{
	for (const char *file = record_find(grant, RECORD_OTHER_DEVICE); file; file = record_next(file, RECORD_OTHER_DEVICE))
		if (access(file, R_OK) == 0 || errno != EPERM)
			return false;
	return record_find(grant, RECORD_NUMBERED) != NULL;
}

/* Binding only ever narrows: a task that Slurm has bound more tightly, or elsewhere, stays as it is. */
static void bind_cpus(const char *grant)
{
	cpu_set_t chosen[CPUS_MAX / CPU_SETSIZE] = {0}, current[CPUS_MAX / CPU_SETSIZE];
	const char *cpu = record_find(grant, RECORD_CPU);

	if (!cpu || sched_getaffinity(0, sizeof current, current) != 0)
		return;
	for (; cpu; cpu = record_next(cpu, RECORD_CPU)) {
		if (!CPU_ISSET_S((size_t)atoi(cpu), sizeof current, current))
			return;
		CPU_SET_S((size_t)atoi(cpu), sizeof chosen, chosen);
	}
	if (sched_setaffinity(0, sizeof chosen, chosen) != 0)
		say("the task could not be bound to the job's cores, and may use others.");
}

bool task_apply(spank_t spank, const char *grant)
{
	const char *library = record_find(grant, RECORD_PRELOAD), *device = record_find(grant, RECORD_DEVICE);

	bind_cpus(grant);
	return set_variables(spank, grant) && (!library || set_preload(spank, library)) &&
	       (!device || set(spank, "CUDA_VISIBLE_DEVICES", sees_only_its_gpu(grant) ? "0" : device));
}
