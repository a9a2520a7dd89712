#ifndef COTENANT_PLUGIN_H
#define COTENANT_PLUGIN_H

#include <slurm/spank.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

#include "half.h"

/* Slurm names an option's variable so, and then by its key. Clients read it with SLURM_SPANK_ in front. */
#define OPTION_VARIABLE "_SLURM_SPANK_OPTION_cotenant_gpu_"
/* Says which components of a heterogeneous job asked for --gpu-share, as in ",0,2,". */
#define SHARE_GROUPS "COTENANT_SHARE_GROUPS"
/* Says that srun left it to the submit filter to ask for its GPU. */
#define GPU_SET_ASIDE "COTENANT_GPU_SET_ASIDE"
/* Marks the step by which a batch job waits for room on all its nodes. */
#define GATHER_STEP "COTENANT_GATHER"

/* The program that submits a job, as it reads one component's options. */
struct client {
	enum { SBATCH, SALLOC, SRUN } command;
	int component;
	bool has_policies; /* plugstack.conf says that the filter may turn one GPU into a share */
};

/* options.c: the --gpu-* options. */
void options_register(spank_t spank);
void options_read_twins(struct client client);
bool option_given(const char *key); /* as in "share" */
void options_put_json(FILE *json);
void options_pass_on(spank_t spank, struct client client);
void options_keep_to_component(spank_t spank, uint32_t job_id);
void options_hide_from_task(spank_t spank);

/* release.c: whether the plugin was built for another release of Slurm than the one that runs it. */
bool plugin_is_stale(void);

/* submit.c: a job's or a step's request for one GPU. */
void submit_prepare(spank_t spank, struct client client);

/* inherit.c: the environment of a client that runs inside a job. */
bool shows_share(void);
void forget_parent_request(void);
void forget_parent_memory(void);
void keep_components_apart(void);
void keep_one_kind_of_memory(void);

/* call.c: one call to the agent. The caller frees what these return, which is NULL after a failure. */
#define REPLY_MAX (256 * 1024)
struct call {
	const char *op;
	uint32_t job_id;
	bool batch, gather, failed;
	int pid;
};
char *format_request(struct call call);
char *call_agent(const char *run_dir, struct call call, int timeout_ms); /* returns records */

/* step.c: the callbacks in slurmstepd. */
void step_start(spank_t spank, const char *run_dir);
void step_task_forked(spank_t spank);
int step_task_init(spank_t spank);
void step_task_exited(spank_t spank);

/* room.c: a step that waits for room. Only room_gather and room_await_grant run in the forked child. */
bool room_begin_wait(const char *run_dir, struct call call, const char *message);
void room_task_forked(pid_t task);
void room_gather(const char *records);
const char *room_await_grant(bool speaks); /* returns NULL if slurmstepd has died */
const char *room_end_wait(void);           /* returns the grant, if one came */

/* escort.c: how a guest is sent away. A job that is no guest needs only the last, when no agent can send them. */
bool escort_begin(spank_t spank, const char *run_dir, uint32_t job_id, bool batch, bool runs);
void escort_task_forked(pid_t task);
bool escort_tasks_exited(void); /* returns whether the job is leaving */
void escort_end(void);
void escort_clear_node(const char *run_dir); /* returns once the node's guests have gone */

/* task.c: what runs in the forked child. */
const char *record_find(const char *records, enum record_kind kind);
const char *record_next(const char *value, enum record_kind kind);
void say(const char *text);
void task_forget_parent_job(spank_t spank);
bool task_apply(spank_t spank, const char *grant);

#endif
