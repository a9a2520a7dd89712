// A process's place on its job's page, from the first CUDA call to fork or a fatal signal.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "interposer.h"

#define ACKNOWLEDGE_WAIT (3 * SECOND)
#define MEASUREMENT_WAIT (250 * MILLISECOND)

struct page *page;
struct slot *slot;
struct annex *annex;
atomic_bool dying;

static pthread_mutex_t attach_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool tried, joined;
static struct page *mapped;
static char path[PATH_MAX];
static int file = -1;

void say(const char *format, ...)
{
	char text[PATH_MAX];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	dprintf(STDERR_FILENO, "cotenant: %s\n", text);
}

const char *page_path(void) { return path; }

static struct flock slot_lock(int index) { return (struct flock){.l_type = F_WRLCK, .l_start = index, .l_len = 1}; }

bool slot_is_live(int index)
{
	struct flock lock = slot_lock(index);
	return &mapped->slots[index] == slot || fcntl(file, F_GETLK, &lock) || lock.l_type != F_UNLCK;
}

// The agent watches the file's attributes. Going by path is safe even if the program has reused our descriptor.
void ring_agent(void) { utimensat(AT_FDCWD, path, NULL, 0); }

// await_measurement has the agent ask the driver what the process really holds. Reading the file is the request.
void await_measurement(void)
{
	char byte;
	// A request that is still open means that the agent is away.
	if (!page->measures_on_request || !page->memory_limit || atomic_exchange(&annex->unmeasured, 1))
		return;
	if (pread(file, &byte, 1, 0) == 1)
		futex_wait(&annex->unmeasured, 1, MEASUREMENT_WAIT);
}

// The agent takes the process off its MPS server first, so that its neighbours survive.
static void terminate(int number)
{
	if (slot) {
		uint64_t alive = 0, deadline = clock_ns() + ACKNOWLEDGE_WAIT;
		dying = always_checked = true;
		atomic_compare_exchange_strong(&slot->dying, &alive, DYING);
		ring_agent();
		while (slot->dying != ACKNOWLEDGED && clock_ns() < deadline)
			sleep_ns(2 * MILLISECOND);
	}
	signal(number, SIG_DFL);
	raise(number);
	_exit(128 + number); // a container's first process cannot die of its own signal
}

static void catch_if_default(int number)
{
	struct sigaction action;
	if (sigaction(number, NULL, &action) || action.sa_handler != SIG_DFL)
		return;
	action = (struct sigaction){.sa_handler = terminate, .sa_flags = SA_NODEFER};
	sigaction(number, &action, NULL);
}

// A child inherits neither the slot's lock nor the sampler, so it starts afresh.
static void after_fork(void)
{
	if (mapped)
		munmap(mapped, sizeof *mapped);
	page = mapped = NULL;
	slot = NULL;
	annex = NULL;
	tried = joined = dying = announcing = false;
	pthread_mutex_init(&attach_lock, NULL);
	gate_after_fork();
	queue_after_fork();
	stuck_after_fork();
	streams_after_fork();
	capture_after_fork();
	bursts_after_fork();
	ledger_after_fork();
	blocks_after_fork();
	contexts_after_fork();
	pools_after_fork();
}

// map_page returns what is wrong, or NULL.
static const char *map_page(void)
{
	file = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
	if (file < 0)
		return strerror(errno);
	off_t length = lseek(file, 0, SEEK_END);
	if (length < (off_t)offsetof(struct page, slots[FIRST_RELEASE_SLOTS]))
		return "it is too short";
	struct page *found = mmap(NULL, sizeof *found, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (found == MAP_FAILED)
		return strerror(errno);
	if (found->magic != PAGE_MAGIC)
		return "it is damaged, or from another version of cotenant";
	// An agent that has not been restarted since an upgrade makes shorter pages.
	int error = length < (off_t)sizeof *found ? posix_fallocate(file, 0, sizeof *found) : 0;
	if (error)
		return strerror(error);
	mapped = found;
	return NULL;
}

// A program may clear its environment before it first uses the GPU.
__attribute__((constructor)) static void note_path(void)
{
	const char *variable = getenv("COTENANT_METER");
	if (variable)
		snprintf(path, sizeof path, "%s", variable);
}

static void find_page(void)
{
	// This is what pthread_atfork calls, but weak, since musl lacks it.
	extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));
	static bool watching_forks;
	note_path();
	if (!*path)
		return;
	if (!watching_forks && __register_atfork)
		watching_forks = !__register_atfork(NULL, NULL, after_fork, NULL);
	const char *problem = map_page();
	if (problem)
		say("GPU limits are not in force in process %d: cannot use %s: %s", getpid(), path, problem);
}

// job_page is for reading the job's state, which needs no slot. It looks for the page on the first call.
struct page *job_page(void)
{
	if (!PEEK(tried)) {
		pthread_mutex_lock(&attach_lock);
		if (!tried)
			find_page();
		tried = true;
		pthread_mutex_unlock(&attach_lock);
	}
	return mapped;
}

static bool claim_slot(void)
{
	for (int i = 0; i < SLOTS; i++) {
		struct flock lock = slot_lock(i);
		if (fcntl(file, F_SETLK, &lock))
			continue;
		slot = &mapped->slots[i];
		annex = &mapped->annexes[i];
		slot->bytes = slot->has_context = slot->dying = 0;
		annex->most_bytes = annex->changes = annex->excess = annex->turn = annex->waiting_since = annex->stuck_at = 0;
		annex->unmeasured = 0;
		annex->in_use = 1;
		mapped->idle_cards[i] = CAN_LEND;
		slot->sampled_at = clock_ns();
		raise_to(&mapped->slots_used, i + 1);
		return true;
	}
	return false;
}

static void join_job(void)
{
	if (!claim_slot())
		return;
	page = mapped;
	page->attached = 1;
	if (!sampler_start())
		say("GPU time is not metered or limited in process %d: cannot start a thread", getpid());
	if (page->terminate_on_signal) {
		catch_if_default(SIGTERM);
		catch_if_default(SIGINT);
	}
}

// attach tells whether the process has a slot, and claims one if need be. That waits for its first
// context, since a program may have any number of workers that only look at the GPU.
bool attach(void)
{
	if (PEEK(joined))
		return true;
	if (!job_page())
		return false;
	pthread_mutex_lock(&attach_lock);
	if (!page)
		join_job();
	joined = page != NULL;
	pthread_mutex_unlock(&attach_lock);
	return page != NULL;
}

// locked_out follows an attach that failed. It tells whether the job has limits that the process would escape.
bool locked_out(void)
{
	static atomic_flag said;
	if (!mapped || !mapped->memory_limit)
		return false;
	if (!atomic_flag_test_and_set(&said))
		say("process %d cannot use the GPU: the job already has %d processes that do, which is the most "
		    "that can be held to its limits. Start fewer at once.", getpid(), SLOTS);
	return true;
}

EXPORT CUresult cuInit(unsigned flags)
{
	CUresult result = seat_init(REAL(cuInit), flags);
	if (result == CUDA_SUCCESS && job_page())
		mapped->attached = 1;
	return result;
}
