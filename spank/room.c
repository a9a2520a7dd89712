/*
 * A step whose GPU has no room for it. Slurm can neither signal nor suspend a step whose tasks are not
 * forked yet, and srun gives up on one. So the tasks are forked and wait in task_init, while a thread
 * of slurmstepd asks the agent for them.
 */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "plugin.h"

#define TIMEOUT_MS 5000
#define POLL_US 20000
#define RETRY_US 200000
/* A wait that is shorter than this is not worth a line in the job's output. */
#define QUIET_US 1000000
#define WORDS_MAX 32
#define GATHER_TRIES 3
/* A step that failed may have been ended with its job, whose signal is then on its way. This outlasts the waiting room's askedWithin too. */
#define GATHER_PAUSE_S 7

/* The tasks read this. slurmstepd never does, since they run as the job's user. */
struct handover {
	atomic_bool ready;
	char grant[REPLY_MAX];
};

static struct {
	struct handover *shared;
	const char *run_dir;
	struct call call;
	const char *message;
	atomic_int task;
	atomic_bool abandoned;
	char *_Atomic grant;
} room;

/* Only the agent can open an instance to a task that is in its cgroup already. */
static bool let_task_in(const char *grant)
{
	struct call call = {.op = "task_start", .job_id = room.call.job_id, .pid = room.task};

	if (!record_find(grant, RECORD_MODE) || record_find(grant, RECORD_REFUSAL))
		return true;
	char *answer = call_agent(room.run_dir, call, TIMEOUT_MS);
	bool answered = answer != NULL;

	free(answer);
	return answered;
}

static size_t records_length(const char *records)
{
	const char *end = records;

	while (*end)
		end += strlen(end) + 1;
	return end - records + 1;
}

/* It outlasts an agent that is down: the job has done nothing yet, so it loses nothing by waiting. */
static void *ask_for_tasks(void *unused)
{
	while (!room.task && !room.abandoned)
		usleep(POLL_US);
	while (!room.abandoned) {
		char *answer = call_agent(room.run_dir, room.call, TIMEOUT_MS);

		if (record_find(answer, RECORD_GRANT) && let_task_in(answer)) {
			room.grant = answer;
			memcpy(room.shared->grant, answer, records_length(answer));
			room.shared->ready = true;
			break;
		}
		if (!record_find(answer, RECORD_WAITING))
			usleep(RETRY_US);
		free(answer);
	}
	return unused;
}

bool room_begin_wait(const char *run_dir, struct call call, const char *message)
{
	struct handover *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	sigset_t all, before;
	pthread_t thread;
	Dl_info self;

	/* Slurm unloads its plugins at the step's end, when the thread may be in a call still. */
	if (shared == MAP_FAILED || !dladdr(&room, &self) || !dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE))
		return false;
	room.shared = shared, room.run_dir = run_dir, room.call = call, room.message = message;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	if (pthread_create(&thread, NULL, ask_for_tasks, NULL) == 0)
		pthread_detach(thread);
	else
		room.shared = NULL;
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return room.shared != NULL;
}

void room_task_forked(pid_t task)
{
	room.task = task;
}

struct signals {
	sighandler_t first, second;
	sigset_t mask;
};

/*
 * From Slurm 24.11, a task still has slurmstepd's handlers and mask at this point, and would not hear scancel.
 * SIGUSR1 and SIGUSR2 warn a program that is not running yet, as with sbatch --signal, and must not end it.
 */
static struct signals hear_only_fatal_signals(void)
{
	static const int fatal[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};
	struct signals before = {.first = signal(SIGUSR1, SIG_IGN), .second = signal(SIGUSR2, SIG_IGN)};
	sigset_t heard;

	sigemptyset(&heard);
	for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++) {
		signal(fatal[i], SIG_DFL);
		sigaddset(&heard, fatal[i]);
	}
	sigprocmask(SIG_UNBLOCK, &heard, &before.mask);
	prctl(PR_SET_NAME, "cotenant-wait"); /* proctrack/linuxproc signals no process that has slurmstepd's name */
	return before;
}

static void restore_signals(const struct signals *before)
{
	sigprocmask(SIG_SETMASK, &before->mask, NULL);
	signal(SIGUSR1, before->first);
	signal(SIGUSR2, before->second);
}

static bool succeeds(char *const command[])
{
	pid_t child;
	int status = -1;

	if (posix_spawn(&child, command[0], NULL, NULL, command, environ) != 0)
		return false;
	while (waitpid(child, &status, 0) < 0 && errno == EINTR)
		;
	return status == 0;
}

/* The script is held until the step has run, which is why any of the job's nodes may send the job back to the queue. */
void room_gather(const char *records)
{
	char *command[WORDS_MAX + 1] = {0};
	size_t words = 0;
	int tries = 0;

	for (const char *word = record_find(records, RECORD_GATHER); word && words < WORDS_MAX; word = record_next(word, RECORD_GATHER))
		command[words++] = (char *)word;
	if (!words)
		return;
	struct signals before = hear_only_fatal_signals();

	for (; tries < GATHER_TRIES && !succeeds(command); tries++)
		sleep(GATHER_PAUSE_S);
	if (tries == GATHER_TRIES)
		say("the script begins without knowing that every node has room for the job's MIG instance. Its first srun may wait.");
	restore_signals(&before);
}

const char *room_await_grant(bool speaks)
{
	struct signals before = hear_only_fatal_signals();
	pid_t daemon = getppid();

	for (long waited = 0; !room.shared->ready && getppid() == daemon; waited += POLL_US) {
		if (speaks && waited == QUIET_US)
			say(room.message);
		usleep(POLL_US);
	}
	restore_signals(&before);
	return room.shared->ready ? room.shared->grant : NULL;
}

const char *room_end_wait(void)
{
	room.abandoned = true;
	return room.grant;
}
