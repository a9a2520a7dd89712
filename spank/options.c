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
};

#define OPTION_COUNT ((int)(sizeof options / sizeof *options))

static char *values[OPTION_COUNT];

static const char *key_of(int option)
{
	return options[option].name + strlen(PREFIX);
}

static int remember(int option, const char *value, int remote)
{
	(void)remote;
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

/* The variable is COTENANT_MODE for --gpu-mode. The prolog sees it with SPANK_ in front. */
static void name_prolog_variable(char name[VARIABLE_MAX], const char *prefix, int option)
{
	snprintf(name, VARIABLE_MAX, "%sCOTENANT_%s", prefix, key_of(option));
	for (char *letter = name; *letter; letter++) /* toupper would follow the user's locale */
		if (*letter >= 'a' && *letter <= 'z')
			*letter += 'A' - 'a';
}

void options_pass_to_prolog(spank_t spank)
{
	for (int i = 0; i < OPTION_COUNT; i++) {
		char name[VARIABLE_MAX];

		if (!values[i])
			continue;
		name_prolog_variable(name, "", i);
		spank_job_control_setenv(spank, name, values[i], 1);
	}
}

/* Slurm leaves the options in the job's environment, where a plain sbatch would ask for them again. */
void options_hide_from_task(spank_t spank)
{
	for (int i = 0; i < OPTION_COUNT; i++) {
		char name[VARIABLE_MAX];

		if (!values[i])
			continue;
		snprintf(name, sizeof name, "SLURM_SPANK__SLURM_SPANK_OPTION_cotenant_gpu_%s", key_of(i));
		spank_unsetenv(spank, name);
		name_prolog_variable(name, "SLURM_SPANK_", i);
		spank_unsetenv(spank, name);
	}
}
