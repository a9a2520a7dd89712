/* One step's way through slurmstepd. The agent is asked only about a job that has, or should have, a grant. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <slurm/slurm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../agent/confine/step/confine.h"
#include "plugin.h"

#define GO_HALF "libcotenant_step.so"
#define DIR_MAX 512

/* These bound a call to an agent that hangs. A job whose limits do not depend on the answer gets the brief one. */
#define TIMEOUT_MS 5000
#define BRIEF_TIMEOUT_MS 500
/* An agent that waits for a guest to leave says so within two seconds. */
#define GUESTS_TIMEOUT_MS 3000
/* A job that failed and may grow is requeued while its step waits, which takes several calls to slurmctld. */
#define GROWTH_TIMEOUT_MS 45000

static struct {
	uint32_t job_id;
	bool batch;
	bool gathers; /* it is the step that a batch step runs to wait for room on every node */
	char run_dir[DIR_MAX];
	char note[PATH_MAX]; /* where the agent learns of this step */
	const char *grant;   /* records, or NULL for a job that we leave alone */
	const char *answer;  /* the agent's first, as records */
	char failure[1024];  /* why there is no grant though there should be one */
	pid_t daemon;        /* with contain_spank, later callbacks run in its children */
	uint32_t tasks_forked, tasks_exited;
	bool failed, signalled;
	bool waits; /* for room, so that its grant comes after the fork */
} step;

static bool job_has_variable(spank_t spank, const char *name)
{
	char value[2];

	return spank_getenv(spank, name, value, sizeof value) != ESPANK_ENV_NOEXIST;
}

static bool job_has_file(const char *name)
{
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%s/jobs/%u/%s", step.run_dir, step.job_id, name);
	return access(path, F_OK) == 0;
}

/* Slurm sets these variables for a share. Any job can inherit them, so they are only a reason to ask. */
static bool seems_to_hold_share(spank_t spank)
{
	if (job_has_variable(spank, "SLURM_SHARDS_ON_NODE"))
		return true;
	return job_has_variable(spank, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") &&
	       (job_has_file(".") || job_has_variable(spank, "GPU_DEVICE_ORDINAL"));
}

static bool is_guest(void)
{
	return option_given("guest") || job_has_file("guest") || job_has_file("lease");
}

/* A guest may be on the job's GPU, and Slurm 22.05 can skip the prolog that tells the agent of the job. */
static bool may_meet_guests(spank_t spank)
{
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%s/guests", step.run_dir);
	return (job_has_variable(spank, "SLURM_JOB_GPUS") || job_has_variable(spank, "SLURM_STEP_GPUS") || seems_to_hold_share(spank)) &&
	       access(path, F_OK) == 0;
}

/* Several slurmd on one host tell their nodes apart by COTENANT_NODE, which no job can set for slurmstepd. */
static const char *node_name(void)
{
	const char *node = getenv("COTENANT_NODE");

	return node ? node : "";
}

static void set_run_dir(const char *pattern)
{
	const char *mark = strstr(pattern, "%n");

	if (mark)
		snprintf(step.run_dir, sizeof step.run_dir, "%.*s%s%s", (int)(mark - pattern), pattern, node_name(), mark + 2);
	else
		snprintf(step.run_dir, sizeof step.run_dir, "%s", pattern);
}

static struct call new_call(const char *op, int pid)
{
	return (struct call){.op = op, .job_id = step.job_id, .batch = step.batch, .gather = step.gathers, .failed = step.failed, .pid = pid};
}

static void *load_go_half(void)
{
	char path[PATH_MAX];
	Dl_info self;

	if (!dladdr(&step, &self) || !realpath(self.dli_fname, path) || strlen(path) + sizeof GO_HALF > sizeof path)
		return NULL;
	strcpy(strrchr(path, '/') + 1, GO_HALF);
	return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

/* The cgo half waits for an agent that is busy or down, and applies on_agent_down. */
static const char *wait_for_grant(struct call call, bool answered)
{
	void *half = load_go_half();
	await_grant_fn *await_grant = half ? dlsym(half, AWAIT_GRANT) : NULL;

	if (await_grant) {
		char *request = format_request(call);
		const char *grant = await_grant(step.run_dir, node_name(), request, answered);

		free(request);
		return grant;
	}
	const char *cause = dlerror();

	snprintf(step.failure, sizeof step.failure,
		 "the agent gave no grant at once, and %s, which waits for it, cannot be loaded from beside the plugin (%s). Tell your admin.",
		 GO_HALF, cause ? cause : "no such file");
	return NULL;
}

static bool in_mode(const char *mode)
{
	const char *granted = record_find(step.grant, RECORD_MODE);

	return granted && strcmp(granted, mode) == 0;
}

static void start_guest(spank_t spank)
{
	bool refused = step.failure[0] || record_find(step.grant, RECORD_REFUSAL);

	if (!refused && !in_mode("guest"))
		snprintf(step.failure, sizeof step.failure, "--gpu-guest was given, but Slurm allocated no guest's GRES. It is an option for "
			 "a new job, and needs cotenant's submit filter in the site's job_submit.lua. Ask your admin to run `cotenant doctor`.");
	else if (!escort_begin(spank, step.run_dir, step.job_id, step.batch, !refused) && !refused)
		snprintf(step.failure, sizeof step.failure, "slurmstepd cannot start the thread that watches a guest.");
}

void step_start(spank_t spank, const char *run_dir)
{
	uint32_t step_id = 0;

	spank_get_item(spank, S_JOB_ID, &step.job_id);
	spank_get_item(spank, S_JOB_STEPID, &step_id);
	options_keep_to_component(spank, step.job_id);
	set_run_dir(run_dir);
	step.daemon = getpid();
	step.batch = step_id == SLURM_BATCH_SCRIPT;
	if (step_id == SLURM_EXTERN_CONT)
		return;
	bool guest = is_guest(), limited = guest || seems_to_hold_share(spank), expects_grant = limited || job_has_file("grant");
	bool among_guests = !guest && may_meet_guests(spank);

	if (!expects_grant && !among_guests)
		return;

	step.gathers = !step.batch && job_has_variable(spank, GATHER_STEP);
	struct call call = new_call("step_start", 0);
	char *answer = call_agent(step.run_dir, call, limited ? TIMEOUT_MS : among_guests ? GUESTS_TIMEOUT_MS : BRIEF_TIMEOUT_MS);
	const char *outcome = answer;
	bool settled = record_find(answer, RECORD_GRANT) || record_find(answer, RECORD_WAITING);

	if (!settled && (expects_grant || answer)) {
		outcome = wait_for_grant(call, answer != NULL);
		free(answer);
	}
	const char *no_room = record_find(outcome, RECORD_WAITING);

	step.answer = outcome;
	if (!no_room)
		step.grant = outcome;
	else if (!(step.waits = room_begin_wait(step.run_dir, call, no_room)))
		snprintf(step.failure, sizeof step.failure, "the job's GPU has no room, and slurmstepd cannot start a thread to wait for it.");
	if (guest)
		start_guest(spank);
	else if (among_guests && !settled && !no_room && (!record_find(step.grant, RECORD_MODE) || in_mode("unenforced")))
		escort_clear_node(step.run_dir); /* nothing would make them yield to this job */
}

/* Only a job with a GPU has a folder, so for any other this costs one failed open. */
static void note_step(pid_t task)
{
	char text[8192];

	snprintf(step.note, sizeof step.note, "%s/jobs/%u/steps/%d", step.run_dir, step.job_id, step.daemon);
	int note = open(step.note, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	if (note < 0) {
		step.note[0] = '\0';
		return;
	}
	snprintf(text, sizeof text, "/proc/%d/cgroup", task ? task : getpid());
	int cgroups = open(text, O_RDONLY | O_CLOEXEC);
	ssize_t length = cgroups < 0 ? 0 : read(cgroups, text, sizeof text);

	if (length > 0 && write(note, text, length) != length)
		slurm_info("cotenant: cannot write %s", step.note);
	if (cgroups >= 0)
		close(cgroups);
	close(note);
}

void step_task_forked(spank_t spank)
{
	char rules[PATH_MAX], why[512];
	pid_t task = 0;

	spank_get_item(spank, S_TASK_PID, &task); /* the extern step has none */
	escort_task_forked(task);
	if (step.tasks_forked++)
		return;
	note_step(task);
	snprintf(rules, sizeof rules, "%s/confine", step.run_dir);
	if (cotenant_confine(rules, step.job_id, task, why, sizeof why) != 0)
		slurm_info("cotenant: job %u is not kept from other jobs' MIG instances: %s", step.job_id, why);
	if (in_mode("mig") && task) /* the agent opens the instance to the task's cgroup */
		free(call_agent(step.run_dir, new_call("task_start", task), TIMEOUT_MS));
	if (step.waits)
		room_task_forked(task);
}

int step_task_init(spank_t spank)
{
	int task = 0;

	spank_get_item(spank, S_TASK_ID, &task);
	room_gather(step.answer);
	if (step.waits && !(step.grant = room_await_grant(step.gathers || task == 0)))
		return -1;

	const char *refusal = step.failure[0] ? step.failure : record_find(step.grant, RECORD_REFUSAL);
	bool holds_share = record_find(step.grant, RECORD_MODE) || (step.grant && seems_to_hold_share(spank));

	if (!refusal && option_given("share") && !holds_share)
		refusal = "--gpu-share was given, but Slurm allocated no share. It is an option for a new job, and needs "
			  "cotenant's submit filter in the site's job_submit.lua. Use --gres=shard:N, or ask your admin.";
	if (!refusal && job_has_variable(spank, GPU_SET_ASIDE) && !holds_share && !job_has_variable(spank, "SLURM_STEP_GPUS"))
		refusal = "the job asked for a GPU, but got none. plugstack.conf has policies=on, which needs this release's submit "
			  "filter in the site's job_submit.lua. Use sbatch or salloc, and ask your admin to run `cotenant doctor`.";
	spank_unsetenv(spank, GPU_SET_ASIDE);
	/* Slurm 22.05 takes the guests' GRES for a network card, and gives it to a job with --exclusive too. */
	if (in_mode("guest") || (SLURM_VERSION_MAJOR(SLURM_VERSION_NUMBER) < 23 && may_meet_guests(spank)))
		spank_unsetenv(spank, "OMPI_MCA_btl_openib_if_include");
	if (!refusal) {
		options_hide_from_task(spank);
		task_forget_parent_job(spank);
		if (step.grant && !task_apply(spank, step.grant))
			refusal = "cannot set the job's GPU limits in its environment. Is LD_PRELOAD very long?";
	}
	const char *message = refusal ? refusal : record_find(step.grant, RECORD_MESSAGE);

	if (message && (step.gathers ? refusal != NULL : task == 0))
		say(message);
	return refusal ? -1 : 0;
}

static int step_end_timeout(void)
{
	if (in_mode("whole") || in_mode("observed")) /* only the closing lines are at stake */
		return BRIEF_TIMEOUT_MS;
	return step.batch && ((step.failed && option_given("grow")) || job_has_file("restartable")) ? GROWTH_TIMEOUT_MS : TIMEOUT_MS;
}

/* Slurm is about to kill whatever the step left running, and the job's output is still open. */
void step_task_exited(spank_t spank)
{
	int status = 0;

	spank_get_item(spank, S_TASK_EXIT_STATUS, &status);
	step.failed |= status != 0;
	step.signalled |= WIFSIGNALED(status);
	if (++step.tasks_exited < step.tasks_forked)
		return;
	if (step.waits)
		step.grant = room_end_wait();
	bool sent_away = escort_tasks_exited(); /* an owner may be waiting, so a hung agent must not hold the step up */

	if (!sent_away && record_find(step.grant, RECORD_MODE) && !record_find(step.grant, RECORD_REFUSAL) && !step.gathers) {
		char *answer = call_agent(step.run_dir, new_call("step_end", step.daemon), step_end_timeout());

		/*
		 * The job may have to start again, and the step could not report its end without slurmctld either.
		 * One that was signalled may have been cancelled, and Slurm drains the node over such a step if it lingers.
		 */
		while (record_find(answer, RECORD_WAITING) && !step.signalled) {
			free(answer);
			sleep(1);
			answer = call_agent(step.run_dir, new_call("step_end", step.daemon), step_end_timeout());
		}
		const char *lines = answer;

		if (!answer && step.batch && getpid() == step.daemon && job_has_file("restartable"))
			lines = wait_for_grant(new_call("step_end", step.daemon), false);
		for (const char *line = record_find(lines, RECORD_MESSAGE); line; line = record_next(line, RECORD_MESSAGE))
			say(line);
		free(answer);
	}
	if (step.note[0])
		unlink(step.note);
}
