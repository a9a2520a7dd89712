#include "cli.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
	void *options; /* NULL if anything is missing */
	bool (*is_set)(void *options, const char *name);
	char *(*get)(void *options, const char *name);
	int (*set)(void *options, const char *name, const char *value, bool early);
	bool (*reset)(void *options, const char *name);
} slurm;

bool cli_open(void)
{
	slurm.is_set = dlsym(RTLD_DEFAULT, "slurm_option_isset");
	slurm.get = dlsym(RTLD_DEFAULT, "slurm_option_get");
	slurm.set = dlsym(RTLD_DEFAULT, "slurm_option_set");
	slurm.reset = dlsym(RTLD_DEFAULT, "slurm_option_reset");
	slurm.options = slurm.is_set && slurm.get && slurm.set && slurm.reset ? dlsym(RTLD_DEFAULT, "opt") : NULL;
	return slurm.options != NULL;
}

/* The few bytes are Slurm's to free, and stay until the command exits. */
const char *cli_get(const char *name)
{
	return slurm.options && slurm.is_set(slurm.options, name) ? slurm.get(slurm.options, name) : NULL;
}

long cli_number(const char *name)
{
	const char *value = cli_get(name);

	return value ? atol(value) : 0;
}

/* srun gives this option a value for each component, without marking it as set. */
long cli_het_group(void)
{
	const char *group = slurm.options ? slurm.get(slurm.options, "het-group") : NULL;

	return group ? atol(group) : 0;
}

void cli_set(const char *name, const char *value)
{
	if (!*value)
		cli_reset(name);
	else if (slurm.options)
		slurm.set(slurm.options, name, value, false);
}

void cli_set_number(const char *name, long value)
{
	char text[24];

	snprintf(text, sizeof text, "%ld", value);
	cli_set(name, text);
}

void cli_reset(const char *name)
{
	if (slurm.options)
		slurm.reset(slurm.options, name);
}

void gres_append(char *list, const char *prefix, const char *entry)
{
	size_t used = strlen(list);

	snprintf(list + used, GRES_MAX - used, "%s%s%s", used ? "," : "", prefix, entry);
}

static bool is_named(const char *entry, const char *name)
{
	return strcspn(entry, ":=") == strlen(name) && strncmp(entry, name, strlen(name)) == 0;
}

/* Reads the count of "2", "a100:2" or "a100". Any count above one reads as 2. */
static int count_of(const char *text)
{
	const char *last = text + strlen(text);
	char *unit;

	while (last > text && last[-1] != ':' && last[-1] != '=')
		last--;
	long count = strtol(last, &unit, 10);

	if (!isdigit((unsigned char)*last) || strlen(unit) > 1)
		return 1; /* a type, such as 2080ti */
	return count > 1 || *unit ? 2 : (int)count;
}

struct gres_list gres_read(const char *text)
{
	struct gres_list list = {0};
	char copy[GRES_MAX], *rest;

	if (snprintf(copy, sizeof copy, "%s", text ? text : "") >= GRES_MAX)
		return (struct gres_list){.gpus = 2}; /* so that nobody rewrites it */
	for (char *entry = strtok_r(copy, ",", &rest); entry; entry = strtok_r(NULL, ",", &rest)) {
		const char *bare = strncmp(entry, "gres:", 5) == 0 || strncmp(entry, "gres/", 5) == 0 ? entry + 5 : entry;

		if (is_named(bare, "gpu"))
			list.gpus += count_of(bare);
		else if (is_named(bare, "shard") || is_named(bare, "mps"))
			gres_append(list.shares, "", bare);
		else
			gres_append(list.others, "", bare);
	}
	list.has_share = list.shares[0];
	return list;
}

static int gpus_in(const char *name)
{
	const char *value = cli_get(name);

	return !value ? 0 : strchr(value, ',') ? 2 : count_of(value);
}

int cli_gpus_per_socket(void)
{
	return gpus_in("gpus-per-socket");
}

enum gpu_request cli_gpus(void)
{
	bool per_task = gpus_in("gpus-per-task") || gres_read(cli_get("tres-per-task")).gpus;
	int counts[] = {gres_read(cli_get("gres")).gpus, gpus_in("gpus"), gpus_in("gpus-per-node"), gpus_in("gpus-per-task"),
			gres_read(cli_get("tres-per-task")).gpus, 2 * gpus_in("gpus-per-socket")};
	long tasks = cli_number("ntasks"), per_gpu = cli_number("ntasks-per-gpu"), nodes = cli_number("nodes");
	int most = 0;

	for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
		most = counts[i] > most ? counts[i] : most;
	if (!most && per_gpu && tasks)
		most = tasks > per_gpu ? 2 : 1;
	if (most > 1 || (per_task && (tasks > (nodes ? nodes : 1) || cli_number("ntasks-per-node") > 1)))
		return SEVERAL_GPUS;
	return most ? ONE_GPU_A_NODE : NO_GPU;
}

void cli_drop_gpus(long nodes)
{
	static const char *const names[] = {
		"gpus", "gpus-per-node", "gpus-per-task", "cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "ntasks-per-tres",
	};
	struct gres_list per_task = gres_read(cli_get("tres-per-task"));
	long tasks = cli_number("ntasks-per-gpu") ? cli_number("ntasks-per-gpu") : cli_number("ntasks-per-tres");

	if (tasks && !cli_get("ntasks"))
		cli_set_number("ntasks", tasks * (nodes ? nodes : 1));
	/* From Slurm 23.11, --gpus-per-task is copied into --tres-per-task, and implies a binding. */
	if (per_task.gpus || cli_get("gpus-per-task")) {
		char kept[GRES_MAX] = "";

		if (cli_get("cpus-per-task"))
			gres_append(kept, "cpu=", cli_get("cpus-per-task"));
		cli_set("tres-per-task", kept);
		cli_reset("tres-bind");
	}
	for (size_t i = 0; i < sizeof names / sizeof *names; i++)
		cli_reset(names[i]);
}
