/*
 * The SPANK callbacks. Only task_init may fail: an error from any other callback in slurmstepd
 * drains the node. So the others remember what went wrong and return 0.
 */
#include <errno.h>
#include <string.h>

#include "plugin.h"

static struct client client;

/* Reads "NAME=VALUE" from our line in plugstack.conf. */
static const char *argument(int argc, char **argv, const char *name, const char *otherwise)
{
	for (int i = 0; i < argc; i++)
		if (strncmp(argv[i], name, strlen(name)) == 0)
			return argv[i] + strlen(name);
	return otherwise;
}

static void start_client(int argc, char **argv)
{
	client.command = spank_context() == S_CTX_LOCAL ? SRUN : strstr(program_invocation_short_name, "salloc") ? SALLOC : SBATCH;
	client.has_policies = strcmp(argument(argc, argv, "policies=", "off"), "on") == 0;
	if (client.command == SRUN) {
		keep_components_apart();
		keep_one_kind_of_memory();
	} else {
		forget_parent_request();
	}
	options_read_twins(client);
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	if (spank_context() != S_CTX_SLURMD && spank_context() != S_CTX_JOB_SCRIPT)
		options_register(spank);
	if (spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR)
		start_client(argc, argv);
	return 0;
}

/* A client calls this once for each component of its job. */
int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
	if (spank_context() == S_CTX_REMOTE) {
		step_start(spank, argument(argc, argv, "run_dir=", "/run/cotenant"));
		return 0;
	}
	submit_prepare(spank, client);
	options_pass_on(spank, client);
	client.component++;
	return 0;
}

int slurm_spank_task_post_fork(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	step_task_forked(spank);
	return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	return step_task_init(spank);
}

int slurm_spank_exit(spank_t spank, int argc, char **argv)
{
	(void)spank, (void)argc, (void)argv;
	escort_end();
	return 0;
}

int slurm_spank_task_exit(spank_t spank, int argc, char **argv)
{
	(void)argc, (void)argv;
	step_task_exited(spank);
	return 0;
}
