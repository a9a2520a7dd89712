#ifndef COTENANT_PLUGIN_H
#define COTENANT_PLUGIN_H

#include <slurm/spank.h>
#include <stdbool.h>
#include <stdio.h>

#include "half.h"

/* options.c: the --gpu-* options. */
void options_register(spank_t spank);
bool option_given(const char *key); /* as in "share" */
void options_put_json(FILE *json);
void options_pass_to_prolog(spank_t spank);
void options_hide_from_task(spank_t spank);

/* call.c: one call to the agent. The caller frees what these return, which is NULL after a failure. */
struct call {
	const char *op;
	uint32_t job_id;
	bool batch, failed;
	int pid;
};
char *format_request(struct call call);
char *call_agent(const char *run_dir, struct call call, int timeout_ms); /* returns records */

/* step.c: the callbacks in slurmstepd. */
void step_start(spank_t spank, const char *run_dir);
void step_task_forked(spank_t spank);
int step_task_init(spank_t spank);
void step_task_exited(spank_t spank);

/* task.c: what runs in the forked child. */
const char *record_find(const char *records, enum record_kind kind);
const char *record_next(const char *value, enum record_kind kind);
void say(const char *text);
void task_forget_parent_job(spank_t spank);
bool task_apply(spank_t spank, const char *grant);

#endif
