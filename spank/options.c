/* The --gpu-* options. They are only carried here: the submit filter and the agent judge them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

#define PREFIX "gpu-"
#define VARIABLE_MAX 128

/*
 * An option's key is its name without the prefix: one word in lower case. share.Options has a field
 * with that JSON name, which is a bool if the option takes no value.
 */
static struct spank_option options[] = {
	{.name = "gpu-share", .arginfo = "25%|10G|auto",
	 .usage = "Part of one GPU on each node: a percentage, the GPU memory needed, or what earlier runs used."},
	{.name = "gpu-mode", .arginfo = "auto|mps|mig|timeslice", .usage = "How the GPU share is enforced."},
	{.name = "gpu-limit", .arginfo = "60%",
	 .usage = "Ceiling on GPU compute. Default: the share under MPS, 100% under time slices."},
	{.name = "gpu-grow", .usage = "Restart the batch job with a larger share if it outgrows its GPU memory."},
	{.name = "gpu-interposer", .arginfo = "on|off",
	 .usage = "Whether cotenant's CUDA library is preloaded, if the site lets jobs choose."},
	{.name = "gpu-guest", .arginfo = "10G",
	 .usage = "Run in a GPU's idle time, with this much of its free memory. The job is requeued when the GPU's owner needs the room."},
	{.name = "gpu-alone", .usage = "Keep guests off the job's GPUs, as for a benchmark, if the site allows that."},
};

#define OPTION_COUNT ((int)(sizeof options / sizeof *options))

static char *values[OPTION_COUNT];
static char *inherited[OPTION_COUNT]; /* what a client's environment held at its start */
static bool passed_on;                /* a client has finished with the first component */

static const char *key_of(int option)
{
	return options[option].name + strlen(PREFIX);
}

static void name_variable(char name[VARIABLE_MAX], const char *prefix, int option)
{
	snprintf(name, VARIABLE_MAX, "%s" OPTION_VARIABLE "%s", prefix, key_of(option));
}

static int remember(int option, const char *value, int remote)
{
	char name[VARIABLE_MAX];

	(void)remote;
	name_variable(name, "SLURM_SPANK_", option);
	/* sbatch and salloc export one component's options, and then read them as the next one's. */
	if (passed_on && value && value == getenv(name) && !(value = inherited[option]))
		return 0;
	free(values[option]);
	values[option] = strdup(options[option].has_arg && value ? value : "yes");
	return 0;
}

void options_register(spank_t spank)
{
	for (int i = 0; i < OPTION_COUNT; i++) {
		options[i].has_arg = options[i].arginfo != NULL;
		options[i].val = i;
		options[i].cb = remember;
		spank_option_register(spank, &options[i]);
	}
}

bool option_given(const char *key)
{
	for (int i = 0; i < OPTION_COUNT; i++)
		if (strcmp(key_of(i), key) == 0)
			return values[i] != NULL;
	return false;
}

static void put_json_string(FILE *json, const char *text)
{
	fputc('"', json);
	for (const unsigned char *letter = (const unsigned char *)text; *letter; letter++)
		if (*letter < ' ' || *letter == '"' || *letter == '\\')
			fprintf(json, "\\u%04x", *letter);
		else
			fputc(*letter, json);
	fputc('"', json);
}

void options_put_json(FILE *json)
{
	const char *separator = "";

	fputc('{', json);
	for (int i = 0; i < OPTION_COUNT; i++) {
		if (!values[i])
			continue;
		fprintf(json, "%s\"%s\":", separator, key_of(i));
		if (options[i].has_arg)
			put_json_string(json, values[i]);
		else
			fputs("true", json);
		separator = ",";
	}
	fputc('}', json);
}

static void to_upper(char *name)
{
	for (char *letter = name; *letter; letter++) /* toupper would follow the user's locale */
		if (*letter >= 'a' && *letter <= 'z')
			*letter += 'A' - 'a';
}

/* The variable is COTENANT_MODE for --gpu-mode. The prolog sees it with SPANK_ in front. */
static void name_prolog_variable(char name[VARIABLE_MAX], const char *prefix, int option)
{
	snprintf(name, VARIABLE_MAX, "%sCOTENANT_%s", prefix, key_of(option));
	to_upper(name);
}

static const char *twin_of(const char *prefix, int option)
{
	char name[VARIABLE_MAX];

	snprintf(name, sizeof name, "%s_GPU_%s", prefix, key_of(option));
	to_upper(name);
	const char *value = getenv(name);

	return value && *value ? value : NULL;
}

/*
 * SBATCH_GPU_SHARE and the like become the variable that Slurm itself reads, and so rank as its own do:
 * above a script's lines, and below the command line.
 */
void options_read_twins(struct client client)
{
	static const char *const prefixes[] = {[SBATCH] = "SBATCH", [SALLOC] = "SALLOC", [SRUN] = "SRUN"};
	bool is_step = client.command == SRUN && getenv("SLURM_JOB_ID");

	for (int i = 0; i < OPTION_COUNT; i++) {
		const char *value = is_step ? NULL : twin_of(prefixes[client.command], i);
		char name[VARIABLE_MAX];

		if (!value && !is_step && client.command == SRUN)
			value = twin_of("SLURM", i);
		name_variable(name, "SLURM_SPANK_", i);
		if (value && options[i].has_arg)
			setenv(name, value, 1);
		inherited[i] = getenv(name) ? strdup(getenv(name)) : NULL;
	}
}

static void note_share_group(int component)
{
	static char groups[1024] = ",";
	size_t used = strlen(groups);

	if (option_given("share"))
		snprintf(groups + used, sizeof groups - used, "%d,", component);
	if (component > 0 && groups[1])
		setenv(SHARE_GROUPS, groups, 1);
}

/* Slurm resets its own options for each component of a heterogeneous job, but hands ours on. This undoes that. */
void options_pass_on(spank_t spank, struct client client)
{
	note_share_group(client.component);
	for (int i = 0; i < OPTION_COUNT; i++) {
		char for_filter[VARIABLE_MAX], for_prolog[VARIABLE_MAX];

		name_variable(for_filter, "", i);
		name_prolog_variable(for_prolog, "", i);
		if (values[i]) {
			spank_job_control_setenv(spank, for_filter, values[i], 1);
			spank_job_control_setenv(spank, for_prolog, values[i], 1);
		} else if (client.component > 0) {
			spank_job_control_unsetenv(spank, for_filter);
			spank_job_control_unsetenv(spank, for_prolog);
		}
		free(values[i]);
		values[i] = NULL;
	}
	passed_on = true;
}

static bool component_asked_for_share(spank_t spank, char *groups, uint32_t job_id)
{
	char *rest, name[VARIABLE_MAX], id[16];

	for (char *group = strtok_r(groups, ",", &rest); group; group = strtok_r(NULL, ",", &rest)) {
		snprintf(name, sizeof name, "SLURM_JOB_ID_HET_GROUP_%.8s", group);
		if (spank_getenv(spank, name, id, sizeof id) == ESPANK_SUCCESS && strtoul(id, NULL, 10) == job_id)
			return true;
	}
	return false;
}

/* srun sends the same options to every component. The agent has each one's own from the filter. */
void options_keep_to_component(spank_t spank, uint32_t job_id)
{
	char groups[1024];

	if (spank_getenv(spank, SHARE_GROUPS, groups, sizeof groups) != ESPANK_SUCCESS)
		return;
	bool asked = component_asked_for_share(spank, groups, job_id);

	options_hide_from_task(spank);
	for (int i = 0; i < OPTION_COUNT; i++) {
		free(values[i]);
		values[i] = asked && strcmp(key_of(i), "share") == 0 ? strdup("auto") : NULL; /* of any size */
	}
}

/* Slurm leaves the options in the job's environment, where a plain sbatch would ask for them again. */
void options_hide_from_task(spank_t spank)
{
	for (int i = 0; i < OPTION_COUNT; i++) {
		char name[VARIABLE_MAX];

		if (!values[i])
			continue;
		name_variable(name, "SLURM_SPANK_", i);
		spank_unsetenv(spank, name);
		name_prolog_variable(name, "SLURM_SPANK_", i);
		spank_unsetenv(spank, name);
	}
}
