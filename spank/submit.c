/*
 * What sbatch, salloc and srun do so that a share can stand in for a GPU. The submit filter decides who
 * gets one. This only keeps the client, and a job's steps, from insisting on the GPU that was named.
 */
#define SLURM_BACKWARD_COMPAT /* from 26.05, slurm_load_job takes a bare id only with this */
#include <slurm/slurm.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "plugin.h"

/* A later Slurm that lacks these must still load us. */
#pragma weak slurm_load_job
#pragma weak slurm_free_job_info_msg

/* The filter reads these variables: see cotenant_request.lua. */
static void tell_filter(spank_t spank, const char *key, const char *value)
{
	char name[64];

	snprintf(name, sizeof name, "COTENANT_CLIENT_%s", key);
	if (*value)
		spank_job_control_setenv(spank, name, value, 1);
	else
		spank_job_control_unsetenv(spank, name);
}

static void tell_of_option(spank_t spank, const char *field, const char *option)
{
	char text[GRES_MAX] = "";

	if (cli_get(option))
		gres_append(text, "gres:gpu:", cli_get(option));
	tell_filter(spank, field, text);
}

/* Slurm shows memory as in "4G", and its requests count MiB. */
static long read_mib(const char *text)
{
	static const char units[] = "GTP";
	char *unit;
	long number = strtol(text, &unit, 10);

	return *unit && strchr(units, *unit) ? number << 10 * (strchr(units, *unit) - units + 1) : number;
}

static bool binds_tasks_to_gpus(void)
{
	const char *any = cli_get("tres-bind");

	return cli_get("gpu-bind") || (any && strstr(any, "gpu:") && !strchr(any, '+'));
}

/* With one GPU there is nothing to choose, and Slurm would bind the tasks of a share to none. */
static void drop_binding(void)
{
	if (!binds_tasks_to_gpus())
		return;
	cli_reset("gpu-bind");
	cli_reset("tres-bind");
}

/*
 * srun makes its step from the same options as its job, and no plugin runs in between. A step that names
 * no GRES takes the job's. So the request travels beside the options, and the filter puts it back.
 */
static void set_gpu_aside(spank_t spank)
{
	struct gres_list gres = gres_read(cli_get("gres"));
	char per_node[GRES_MAX] = "", memory[GRES_MAX] = "";

	if (cli_get("gres") && strcasecmp(cli_get("gres"), "none") != 0)
		gres_append(per_node, "", cli_get("gres"));
	if (cli_get("gpus-per-node"))
		gres_append(per_node, "gres:gpu:", cli_get("gpus-per-node"));
	if (cli_get("mem-per-gpu"))
		snprintf(memory, sizeof memory, "gres:gpu:%ld", read_mib(cli_get("mem-per-gpu")));
	tell_filter(spank, "TRES_PER_NODE", per_node);
	tell_filter(spank, "MEM_PER_TRES", memory);
	tell_of_option(spank, "CPUS_PER_TRES", "cpus-per-gpu");
	tell_of_option(spank, "TRES_PER_JOB", "gpus");
	tell_of_option(spank, "TRES_PER_TASK", "gpus-per-task");
	if (!cli_get("gpus-per-task") && gres_read(cli_get("tres-per-task")).gpus)
		tell_filter(spank, "TRES_PER_TASK", strstr(cli_get("tres-per-task"), "gres"));
	else if (cli_gpus() == ONE_GPU_A_NODE && !gres.gpus && !cli_get("gpus") && !cli_get("gpus-per-node") && !cli_get("gpus-per-task"))
		tell_filter(spank, "TRES_PER_JOB", "gres:gpu:1"); /* --ntasks-per-gpu implies it */
	if (cli_get("gpus-per-task") && !cli_get("ntasks"))
		cli_set_number("ntasks", cli_number("nodes") ? cli_number("nodes") : 1);
	cli_drop_gpus(cli_number("nodes"));
	drop_binding();
	cli_reset("gres");
}

/* Slurm refuses options that count per GPU unless a whole one is asked for. Beside a share, they count once. */
static void count_once(void)
{
	long cpus = cli_number("cpus-per-gpu"), nodes = cli_number("nodes") ? cli_number("nodes") : 1;

	if (!cpus && !cli_get("mem-per-gpu") && !cli_get("ntasks-per-gpu"))
		return;
	if (cli_get("mem-per-gpu"))
		cli_set("mem", cli_get("mem-per-gpu"));
	cli_drop_gpus(nodes);
	long tasks = cli_number("ntasks-per-node") ? cli_number("ntasks-per-node") : (cli_number("ntasks") + nodes - 1) / nodes;

	if (cpus && cpus % (tasks ? tasks : 1) == 0 && !cli_get("cpus-per-task"))
		cli_set_number("cpus-per-task", cpus / (tasks ? tasks : 1));
	if (cpus > cli_number("mincpus"))
		cli_set_number("mincpus", cpus);
}

/* With another cluster's filter, or a clock to set in the step, nothing may be set aside. */
static bool policy_may_apply(void)
{
	const char *nodes = cli_get("nodes");
	const char *named = cli_get("nodelist");
	bool one_node = (!nodes || strcmp(nodes, "1") == 0) && !(named && strpbrk(named, ",[/"));

	return (one_node || cli_get("gpus")) && !cli_get("clusters") && !cli_get("gpu-freq");
}

static void prepare_job(spank_t spank, struct client client)
{
	struct gres_list gres = gres_read(cli_get("gres"));
	enum gpu_request gpus = cli_gpus();
	bool own_share = option_given("share") || gres.has_share, steps_cope = client.command != SRUN;

	if (gpus != NO_GPU || own_share)
		forget_parent_memory();
	if (own_share && (gpus == NO_GPU || !(gres.gpus || cli_get("gpus") || cli_get("gpus-per-node") || cli_get("gpus-per-task")))) {
		count_once();
		gpus = cli_gpus();
	}
	if (client.command == SRUN && !gres.has_share && gpus != SEVERAL_GPUS &&
	    (own_share ? gpus != NO_GPU || gres.others[0] : gpus != NO_GPU && client.has_policies && policy_may_apply())) {
		set_gpu_aside(spank);
		steps_cope = true;
		if (client.component == 0 && !own_share)
			setenv(GPU_SET_ASIDE, "1", 1);
	}
	if (client.command == SBATCH && gpus == ONE_GPU_A_NODE) /* Lua is not shown it */
		tell_filter(spank, "DEADLINE", cli_get("deadline") ? "yes" : "");
	if (client.component > 0) /* all components have one environment */
		unsetenv(GPU_SET_ASIDE);
	if (gpus == ONE_GPU_A_NODE && (client.command != SBATCH || client.component > 0)) /* a script says the same */
		tell_filter(spank, "STEPS", steps_cope ? "any" : "whole");
}

/* On its node, a job that has whole GPUs shows it. That spares slurmctld a question for each of its steps. */
static bool is_plainly_whole(void)
{
	const char *own = getenv("SLURM_JOB_ID");

	return own && atol(own) == cli_number("jobid") && getenv("SLURM_GPUS_ON_NODE") && !getenv("SLURM_HET_SIZE") && !shows_share();
}

/* Only slurmctld knows what an allocation holds. Returns its GRES for each node, and sets the count of those. */
static struct gres_list ask_for_job(long *nodes)
{
	uint32_t id = (uint32_t)cli_number("jobid"), group = (uint32_t)cli_het_group();
	struct gres_list held = {0};
	job_info_msg_t *jobs;

	if (plugin_is_stale()) { /* it cannot read the answer, and is here only because the step shows a share */
		*nodes = getenv("SLURM_JOB_NUM_NODES") ? atol(getenv("SLURM_JOB_NUM_NODES")) : 1;
		return gres_read("shard");
	}
	if (slurm_load_job(&jobs, id, SHOW_ALL) != SLURM_SUCCESS)
		return held;
	for (uint32_t i = 0; i < jobs->record_count; i++) {
		const job_info_t *job = &jobs->job_array[i];

		if (job->het_job_id == id ? job->het_job_offset == group : job->job_id == id) {
			held = gres_read(job->tres_per_node);
			*nodes = job->num_nodes;
		}
	}
	slurm_free_job_info_msg(jobs);
	return held;
}

/* In a job with a share, a step that asks for one GPU gets that share. */
static void prepare_step(void)
{
	enum gpu_request gpus = cli_gpus();
	bool counts_per_gpu = cli_get("cpus-per-gpu") || cli_get("mem-per-gpu") || cli_get("ntasks-per-gpu") || cli_get("ntasks-per-tres");
	long nodes = 1;

	if ((gpus == NO_GPU && !counts_per_gpu && !binds_tasks_to_gpus()) || is_plainly_whole())
		return;
	struct gres_list held = ask_for_job(&nodes), asked = gres_read(cli_get("gres"));

	if (held.has_share && cli_gpus_per_socket() == 1) { /* the job has one on the node */
		cli_reset("gpus-per-socket");
		gpus = cli_gpus();
	}
	/* A step that asks for more would be refused in a job with one GPU too. */
	if (!held.has_share || (gpus == SEVERAL_GPUS && !(cli_get("ntasks-per-gpu") && nodes > 1)))
		return;
	cli_drop_gpus(cli_number("nodes") ? cli_number("nodes") : nodes);
	cli_reset("gpu-freq");
	drop_binding();
	if (asked.others[0] && strcasecmp(asked.others, "none") != 0 && gpus != NO_GPU) {
		gres_append(asked.others, "", held.shares);
		cli_set("gres", asked.others);
	} else if (asked.gpus) {
		cli_reset("gres");
	}
}

void submit_prepare(spank_t spank, struct client client)
{
	bool is_step = client.command == SRUN && getenv("SLURM_JOB_ID");

	if (plugin_is_stale() && !option_given("share") && !(is_step && shows_share())) {
		if (!is_step)
			tell_filter(spank, "STEPS", "whole");
		return;
	}
	if (!cli_open())
		return;
	if (client.command == SRUN && cli_get("jobid"))
		prepare_step();
	else
		prepare_job(spank, client);
}
