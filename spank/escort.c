/*
 * A guest's way out. A thread in each of its slurmstepd waits for the agent's order to leave, or for the agent
 * to stop renewing its lease. It then has the job requeued, and ends the step. slurmstepd is root's and
 * outside the job's reach, so this holds with no agent and whatever the job does. agent/jobdir/guest.go has the files.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "plugin.h"

#pragma weak slurm_requeue2
#pragma weak slurm_free_job_array_resp

#define POLL_MS 25
#define LEASE_MS 3000 /* jobdir.GuestTimeout */
/* A requeue makes Slurm warn the job's tasks. If that has not come about by then, we do. */
#define OWN_WARNING_MS 1000
/* Their programs are warned a little later, so that a script does not go on to its next line. */
#define PROGRAMS_LATER_MS 250
#define TIME_TO_DIE_MS 7000
#define TASKS_MAX 1024
#define UNWATCHED "unwatched this guest job is sent away, since the agent on its node did not answer."

struct order {
	long grace_ms;
	char message[512];
};

/* With contain_spank, callbacks run in children of slurmstepd. */
struct progress {
	atomic_int tasks[TASKS_MAX], task_count;
	atomic_long kill_at; /* 0 until the job is to leave */
	atomic_bool told, leaving, ended;
};

static struct {
	struct progress *shared; /* NULL for a job that is no guest */
	char folder[PATH_MAX - 32];
	bool is_batch_job, speaks;
	char name[32]; /* as scontrol takes it; empty unless this step is the one that requeues the job */
} escort;

static long now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static char *path_in(char path[PATH_MAX], const char *folder, const char *name)
{
	snprintf(path, PATH_MAX, "%.*s/%s", PATH_MAX - 32, folder, name);
	return path;
}

static bool read_text(const char *folder, const char *name, char *text, size_t size)
{
	char path[PATH_MAX];
	int file = open(path_in(path, folder, name), O_RDONLY | O_CLOEXEC);
	ssize_t length = file < 0 ? 0 : read(file, text, size - 1);

	if (file >= 0)
		close(file);
	text[length > 0 ? length : 0] = '\0';
	return length > 0;
}

static bool read_order(struct order *order)
{
	char text[sizeof order->message];

	return read_text(escort.folder, "leave", text, sizeof text) &&
	       sscanf(text, "%ld %*s %511[^\n]", &order->grace_ms, order->message) == 2;
}

static long grace_of(const char *folder)
{
	char text[32];

	return read_text(folder, "lease", text, sizeof text) ? atol(text) : 0;
}

/* The first order stands. */
static void order_unwatched(const char *folder)
{
	char path[PATH_MAX];
	int file = open(path_in(path, folder, "leave"), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	if (file >= 0) {
		dprintf(file, "%ld %s", grace_of(folder), UNWATCHED);
		close(file);
	}
}

static bool is_requeued(void)
{
	char path[PATH_MAX];

	return access(path_in(path, escort.folder, "requeued"), F_OK) == 0;
}

/* slurm_requeue2 reports any call that got no answer as an unexpected message. */
static bool slurm_is_away(int error)
{
	return error == SLURM_UNEXPECTED_MSG_ERROR ||
	       (error >= SLURM_COMMUNICATIONS_CONNECTION_ERROR && error <= SLURM_COMMUNICATIONS_SHUTDOWN_ERROR) ||
	       (error >= SLURMCTLD_COMMUNICATIONS_CONNECTION_ERROR && error <= SLURMCTLD_COMMUNICATIONS_SHUTDOWN_ERROR) ||
	       error == SLURM_PROTOCOL_SOCKET_IMPL_TIMEOUT || error == SLURM_PROTOCOL_SOCKET_ZERO_BYTES_SENT ||
	       error == ESLURM_IN_STANDBY_MODE || error == EAGAIN || error == ECONNREFUSED;
}

/* JOB_RUNNING leaves a job that has been cancelled as it is. The step could not report its end without slurmctld either. */
static void *requeue(void *unused)
{
	char path[PATH_MAX];

	while (!is_requeued() && slurm_requeue2) {
		job_array_resp_msg_t *answers = NULL;
		int error = slurm_requeue2(escort.name, JOB_RUNNING, &answers) == SLURM_SUCCESS ? 0 : errno;

		if (answers)
			slurm_free_job_array_resp(answers);
		if (!error) {
			close(open(path_in(path, escort.folder, "requeued"), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
		} else if (slurm_is_away(error)) {
			sleep(1);
			continue;
		} else if (error != ESLURM_JOB_PENDING) {
			slurm_info("cotenant: guest job %s was not requeued: %s", escort.name, slurm_strerror(error));
		}
		break;
	}
	return unused;
}

/*
 * Slurm puts a step's tasks in the first one's process group, but a task may start its own.
 * One that has gone with its group is forgotten, before another process can get its id.
 */
static bool signal_tasks(int number)
{
	bool reached = false;

	for (int i = 0; i < escort.shared->task_count; i++) {
		pid_t task = escort.shared->tasks[i];

		if (task && kill(-task, number) == 0)
			reached = true;
		else if (task && kill(task, 0) != 0)
			escort.shared->tasks[i] = 0;
	}
	return reached;
}

/* srun would answer the warning by killing its step, which has an escort of its own. */
static bool is_srun(const char *process)
{
	char name[32];

	return read_text(process, "comm", name, sizeof name) && strcmp(name, "srun\n") == 0;
}

/* Slurm warns only the tasks themselves, and a shell passes nothing on. */
static void warn_programs(bool tasks_too)
{
	glob_t all;

	for (int i = 0; tasks_too && i < escort.shared->task_count; i++)
		if (escort.shared->tasks[i])
			kill(escort.shared->tasks[i], SIGTERM);
	if (glob("/proc/[0-9]*", GLOB_NOSORT, NULL, &all) != 0)
		return;
	for (size_t p = 0; p < all.gl_pathc; p++) {
		pid_t pid = atoi(strrchr(all.gl_pathv[p], '/') + 1), group = getpgid(pid);
		bool in_step = false, is_task = false;

		for (int i = 0; i < escort.shared->task_count; i++) {
			in_step |= group > 0 && group == escort.shared->tasks[i];
			is_task |= pid == escort.shared->tasks[i];
		}
		if (in_step && !is_task && !is_srun(all.gl_pathv[p]))
			kill(pid, SIGTERM);
	}
	globfree(&all);
}

static bool start_thread(void *(*run)(void *))
{
	sigset_t all, before;
	pthread_t thread;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	bool started = pthread_create(&thread, NULL, run, NULL) == 0;

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return started && pthread_detach(thread) == 0;
}

/* Only a change of the lease's time counts, so that setting the clock ends no job. */
static void await_order(struct order *order)
{
	struct timespec seen = {0};
	char path[PATH_MAX];

	for (long unrenewed = 0; !escort.shared->ended && !read_order(order); unrenewed += POLL_MS) {
		struct stat lease;

		if (stat(path_in(path, escort.folder, "lease"), &lease) == 0 && memcmp(&lease.st_mtim, &seen, sizeof seen))
			seen = lease.st_mtim, unrenewed = 0;
		if (unrenewed >= LEASE_MS) {
			order_unwatched(escort.folder);
			if (!read_order(order)) /* the folder is full, or gone */
				*order = (struct order){grace_of(escort.folder), "this guest job is sent away, since its lease has run out."};
			return;
		}
		signal_tasks(0);
		usleep(POLL_MS * 1000);
	}
}

static void tell(const struct order *order)
{
	if (escort.speaks && !atomic_exchange(&escort.shared->told, true))
		say(order->message);
}

static void *see_off(void *unused)
{
	struct order order;

	while (!escort.shared->task_count && !escort.shared->ended)
		usleep(POLL_MS * 1000);
	await_order(&order);
	if (escort.shared->ended)
		return unused;
	long warn_at = now_ms() + (escort.is_batch_job ? OWN_WARNING_MS : 0);

	escort.shared->kill_at = now_ms() + order.grace_ms;
	tell(&order);
	if (escort.name[0])
		start_thread(requeue);
	for (bool warned = false; !escort.shared->ended; usleep(POLL_MS * 1000)) {
		bool requeued = is_requeued();

		if (requeued && warn_at > now_ms() + PROGRAMS_LATER_MS)
			warn_at = now_ms() + PROGRAMS_LATER_MS;
		signal_tasks(now_ms() >= escort.shared->kill_at ? SIGKILL : 0);
		if (!warned && (warned = now_ms() >= warn_at))
			warn_programs(!requeued);
	}
	return unused;
}

static void name_job(spank_t spank, uint32_t job_id)
{
	uint32_t array = 0, task = NO_VAL;

	spank_get_item(spank, S_JOB_ARRAY_ID, &array);
	spank_get_item(spank, S_JOB_ARRAY_TASK_ID, &task);
	if (array && task != NO_VAL) /* the raw id of an array's last task names them all */
		snprintf(escort.name, sizeof escort.name, "%u_%u", array, task);
	else
		snprintf(escort.name, sizeof escort.name, "%u", job_id);
}

bool escort_begin(spank_t spank, const char *run_dir, uint32_t job_id, bool batch, bool runs)
{
	struct progress *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	char path[PATH_MAX];
	Dl_info self;

	/* Slurm unloads its plugins at the step's end, when a thread may be running still. */
	if (shared == MAP_FAILED || !dladdr(&escort, &self) || !dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE))
		return false;
	escort.shared = shared;
	snprintf(escort.folder, sizeof escort.folder, "%s/jobs/%u", run_dir, job_id);
	if (batch) {
		name_job(spank, job_id);
		close(open(path_in(path, escort.folder, "script"), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
	}
	escort.is_batch_job = access(path_in(path, escort.folder, "script"), F_OK) == 0;
	escort.speaks = runs && (batch || !escort.is_batch_job);
	return !runs || start_thread(see_off);
}

void escort_task_forked(pid_t task)
{
	if (escort.shared && task > 0 && escort.shared->task_count < TASKS_MAX) {
		escort.shared->tasks[escort.shared->task_count] = task;
		escort.shared->task_count++;
	}
}

/* Slurm kills a step once its tasks have exited. A script dies of the warning at once, and its programs must still get their grace. */
bool escort_tasks_exited(void)
{
	struct order order;

	if (!escort.shared)
		return false;
	bool ordered = read_order(&order), leaving = ordered || escort.shared->kill_at;

	if (ordered)
		tell(&order);
	while (now_ms() < escort.shared->kill_at && signal_tasks(0))
		usleep(POLL_MS * 1000);
	if (leaving)
		signal_tasks(SIGKILL);
	escort.shared->leaving = leaving;
	escort.shared->ended = true;
	return leaving;
}

/* This comes before the step reports its end, so a guest is never lost, even if its script ends first. */
void escort_end(void)
{
	if (escort.shared && escort.name[0] && escort.shared->leaving)
		requeue(NULL);
}

void escort_clear_node(const char *run_dir)
{
	char pattern[PATH_MAX];
	glob_t leases;

	if (glob(path_in(pattern, run_dir, "jobs/*/lease"), 0, NULL, &leases) != 0)
		return;
	long deadline = 0;

	for (size_t i = 0; i < leases.gl_pathc; i++) {
		*strrchr(leases.gl_pathv[i], '/') = '\0';
		order_unwatched(leases.gl_pathv[i]);
		long gone_at = now_ms() + grace_of(leases.gl_pathv[i]) + TIME_TO_DIE_MS;

		deadline = gone_at > deadline ? gone_at : deadline;
	}
	for (size_t i = 0; i < leases.gl_pathc; i++) /* its epilog removes its folder */
		while (access(leases.gl_pathv[i], F_OK) == 0 && now_ms() < deadline)
			usleep(POLL_MS * 1000);
	globfree(&leases);
}
