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

struct page *page;
struct slot *slot;
atomic_bool dying;

static pthread_mutex_t attach_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool tried;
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

static struct flock slot_lock(int index) { return (struct flock){.l_type = F_WRLCK, .l_start = index, .l_len = 1}; }

bool slot_is_live(int index)
{
	struct flock lock = slot_lock(index);
	return &page->slots[index] == slot || fcntl(file, F_GETLK, &lock) || lock.l_type != F_UNLCK;
}

// The agent watches the file's attributes. Going by path is safe even if the program has reused our descriptor.
void ring_agent(void) { utimensat(AT_FDCWD, path, NULL, 0); }

// The agent takes the process off its MPS server first, so that its neighbours survive.
static void terminate(int number)
{
	if (slot) {
		uint64_t alive = 0, deadline = clock_ns() + ACKNOWLEDGE_WAIT;
		dying = true;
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
	if (page)
		munmap(page, sizeof *page);
	page = NULL;
	slot = NULL;
	tried = dying = false;
	gate_waiters = 0;
	pthread_mutex_init(&attach_lock, NULL);
	streams_after_fork();
	bursts_after_fork();
	ledger_after_fork();
	pools_after_fork();
}

static struct slot *claim_slot(struct page *mapped)
{
	for (int i = 0; i < SLOTS; i++) {
		struct flock lock = slot_lock(i);
		if (fcntl(file, F_SETLK, &lock))
			continue;
		struct slot *claimed = &mapped->slots[i];
		claimed->bytes = claimed->has_context = claimed->dying = 0;
		claimed->sampled_at = clock_ns();
		return claimed;
	}
	return NULL;
}

// open_page returns what is wrong, or NULL.
static const char *open_page(void)
{
	file = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
	if (file < 0)
		return strerror(errno);
	if (lseek(file, 0, SEEK_END) < (off_t)sizeof *page)
		return "it is too short";
	struct page *mapped = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	if (mapped == MAP_FAILED)
		return strerror(errno);
	if (mapped->magic != PAGE_MAGIC)
		return "it is damaged, or from another version of cotenant";
	slot = claim_slot(mapped);
	if (!slot)
		return "the job already has 64 CUDA processes";
	page = mapped;
	page->attached = 1;
	return NULL;
}

static void join_job(void)
{
	static bool watching_forks;
	const char *variable = getenv("COTENANT_METER");
	if (!variable || !*variable)
		return;
	if (!watching_forks)
		watching_forks = !pthread_atfork(NULL, NULL, after_fork);
	snprintf(path, sizeof path, "%s", variable);
	const char *problem = open_page();
	if (problem) {
		say("GPU limits are not in force in process %d: cannot use %s: %s", getpid(), path, problem);
		return;
	}
	if (!sampler_start())
		say("GPU time is not metered or limited in process %d: cannot start a thread", getpid());
	if (page->terminate_on_signal) {
		catch_if_default(SIGTERM);
		catch_if_default(SIGINT);
	}
}

// attach tells whether there is a page, and looks for it on the first call.
bool attach(void)
{
	if (!PEEK(tried)) {
		pthread_mutex_lock(&attach_lock);
		if (!tried)
			join_job();
		tried = true;
		pthread_mutex_unlock(&attach_lock);
	}
	return page != NULL;
}

// Attaching after the driver has started puts our exit handler ahead of the driver's.
EXPORT CUresult cuInit(unsigned flags)
{
	CUresult result = REAL(cuInit)(flags);
	if (result == CUDA_SUCCESS)
		attach();
	return result;
}
