/* What a client takes from its environment, and must not: that of the job inside which it runs. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "plugin.h"

#define NAME_MAX_BYTES 256
#define PER_NODE "SLURM_MEM_PER_NODE"
#define PER_GPU "SLURM_MEM_PER_GPU"

static const char *find_variable(const char *prefix)
{
	for (char **entry = environ; entry && *entry; entry++)
		if (strncmp(*entry, prefix, strlen(prefix)) == 0 && strcspn(*entry, "=") < NAME_MAX_BYTES && strchr(*entry, '='))
			return *entry;
	return NULL;
}

static bool forget_all(const char *prefix)
{
	bool found = false;

	for (const char *entry; (entry = find_variable(prefix)); found = true) {
		char name[NAME_MAX_BYTES] = "";

		memcpy(name, entry, strcspn(entry, "="));
		unsetenv(name);
	}
	return found;
}

bool shows_share(void)
{
	return getenv("SLURM_SHARDS_ON_NODE") || getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") || getenv("COTENANT_VARIABLES");
}

/*
 * Slurm sets one of these for each job and passes the others on, and srun fails if it finds two. A share's
 * memory is for each node, where its parent's or its child's may be for each CPU.
 */
void forget_parent_memory(void)
{
	forget_all("SLURM_MEM_PER_");
}

void forget_parent_request(void)
{
	bool ours = shows_share();

	if (!getenv("SLURM_JOB_ID"))
		return;
	ours |= forget_all("SLURM_SPANK_" OPTION_VARIABLE);
	ours |= forget_all("SLURM_SPANK_COTENANT_");
	forget_all(OPTION_VARIABLE);
	unsetenv(SHARE_GROUPS);
	unsetenv("SLURM_SHARDS_ON_NODE");
	if (ours)
		forget_parent_memory();
}

static bool components_differ_in_memory(int components)
{
	int per_node = 0;

	for (int i = 0; i < components; i++) {
		char name[NAME_MAX_BYTES];

		snprintf(name, sizeof name, PER_NODE "_HET_GROUP_%d", i);
		per_node += getenv(name) != NULL;
	}
	return per_node > 0 && per_node < components;
}

/* srun hands one component's variables on to the next. A step that is told no memory gets its own component's. */
void keep_components_apart(void)
{
	if (!getenv("SLURM_HET_SIZE"))
		return;
	unsetenv("SLURM_SHARDS_ON_NODE");
	if (components_differ_in_memory(atoi(getenv("SLURM_HET_SIZE"))))
		forget_parent_memory();
}

/* Mends only what srun would otherwise refuse as "mutually exclusive". */
void keep_one_kind_of_memory(void)
{
	for (char **entry = environ; entry && *entry; entry++) {
		char twin[NAME_MAX_BYTES];

		if (strncmp(*entry, PER_NODE, strlen(PER_NODE)) != 0)
			continue;
		const char *suffix = *entry + strlen(PER_NODE);

		snprintf(twin, sizeof twin, PER_GPU "%.*s", (int)strcspn(suffix, "="), suffix);
		if (getenv(twin)) { /* the filter made the one from the other */
			unsetenv(twin);
			keep_one_kind_of_memory();
			return;
		}
	}
}
