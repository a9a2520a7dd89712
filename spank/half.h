/* What the plugin's C half asks of the agent or of its cgo half, and the form of the answer. */
#ifndef COTENANT_HALF_H
#define COTENANT_HALF_H

#include <stdint.h>

/*
 * The cgo half's entry. request is the JSON of a step_start or step_end call, and answered says whether the agent
 * replied when the C half made that call. It returns records.
 */
#define AWAIT_GRANT "cotenant_await_grant"
typedef char *await_grant_fn(const char *run_dir, const char *node, const char *request, int answered);

/*
 * The first release's C half passes this to cotenant_wait_for_grant instead. A site that built that
 * half for its own Slurm may still run it, so the layout never changes.
 */
struct step_request {
	const char *run_dir;
	const char *node;
	uint32_t job_id;
	int batch;
	const char *share;
	const char *mode;
	const char *limit;
	const char *interposer;
	int grow;
};

/*
 * An answer is a list of strings, one after another, ended by an empty one. Each starts with a
 * letter for its kind. A forked child can read that without entering Go. agent/api/records.go writes it.
 */
enum record_kind {
	RECORD_GRANT = 'g', /* the answer is a grant, if only one that changes nothing */
	RECORD_MODE = 'm',
	RECORD_REFUSAL = 'r',
	RECORD_MESSAGE = 's',
	RECORD_ENV = 'e', /* NAME=VALUE */
	RECORD_DEFAULT = 'f', /* the same, unless the user has set NAME */
	RECORD_PRELOAD = 'p',
	RECORD_DEVICE = 'd',
	RECORD_NUMBERED = 'n',
	RECORD_OTHER_DEVICE = 'o',
	RECORD_CPU = 'c',
	RECORD_WAITING = 'w', /* instead of an answer: the GPU has no room yet, or slurmctld is away, and this says which */
	RECORD_GATHER = 'a',  /* a word of the command that waits until every node has room */
};

#endif
