/*
 * Slurm's own options, inside sbatch, salloc and srun. A cli_filter plugin could reach them too, but it
 * must be rebuilt for every bug-fix release, and its Lua form cannot unset an option. So we call what
 * that plugin calls: functions that take options by name, and have been the same from 22.05 to 26.05.
 */
#ifndef COTENANT_CLI_H
#define COTENANT_CLI_H

#include <stdbool.h>

/* Returns false if this Slurm does not offer its options. The others then see none, and change nothing. */
bool cli_open(void);
const char *cli_get(const char *name); /* NULL unless the option is set */
long cli_het_group(void);              /* the component that srun is reading the options for */
long cli_number(const char *name);     /* 0 unless it is set */
void cli_set(const char *name, const char *value);
void cli_set_number(const char *name, long value);
void cli_reset(const char *name);

/* A list of GRES, as in "gres:gpu:a100:1,gres:nvme:2", taken apart. */
#define GRES_MAX 1024
struct gres_list {
	int gpus;            /* the most that an entry asks for */
	bool has_share;      /* shard or mps */
	char shares[GRES_MAX], others[GRES_MAX]; /* their entries, in the form of --gres */
};
struct gres_list gres_read(const char *text);
void gres_append(char *list, const char *prefix, const char *entry);

/* What the options ask for of whole GPUs. */
enum gpu_request { NO_GPU, ONE_GPU_A_NODE, SEVERAL_GPUS };
enum gpu_request cli_gpus(void);
int cli_gpus_per_socket(void);

/* Unsets every option that asks for GPUs or counts per GPU, but for --gres. */
void cli_drop_gpus(long nodes);

#endif
