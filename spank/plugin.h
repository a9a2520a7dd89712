#ifndef COTENANT_PLUGIN_H
#define COTENANT_PLUGIN_H

#include <slurm/spank.h>
#include <stdbool.h>

#include "half.h"

/* options.c: the --gpu-* options. */
enum option { OPTION_SHARE, OPTION_MODE, OPTION_LIMIT, OPTION_GROW, OPTION_INTERPOSER, OPTION_COUNT };
void options_register(spank_t spank);
const char *option_value(enum option option); /* NULL if it was not given */
void options_pass_to_prolog(spank_t spank);
void options_hide_from_task(spank_t spank);

/* call.c: one call to the agent. It returns records for the caller to free, or NULL if none came. */
struct call {
	const char *op;
	int pid, failed;
};
char *call_agent(const struct step_request *step, struct call call);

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
