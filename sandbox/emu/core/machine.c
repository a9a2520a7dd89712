// The state file, its lock, and the test of whether a process still lives.
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "emu.h"

#define REAP_PERIOD_NS (5 * MS)
#define STATE_BLOCKS (sizeof(struct state) / sizeof(struct queue_block) + 1)
#define FILE_SIZE ((off_t)((STATE_BLOCKS + QUEUE_BLOCKS) * sizeof(struct queue_block)))

struct state *emu;
char emu_root[PATH_MAX];
static int state_fd = -1;
static struct queue_block *queue_blocks[QUEUE_BLOCKS];

static uint64_t read_clock(clockid_t clock)
{
	struct timespec now;
	clock_gettime(clock, &now);
	return now.tv_sec * SECOND + now.tv_nsec;
}

uint64_t emu_clock(void) { return read_clock(CLOCK_MONOTONIC); }

void emu_sleep(uint64_t ns)
{
	struct timespec left = {ns / SECOND, ns % SECOND};
	while (nanosleep(&left, &left) && errno == EINTR)
		;
}

static bool is_mapped(const char *path)
{
	struct stat wanted, mapped;
	return emu && !stat(path, &wanted) && !fstat(state_fd, &mapped) && wanted.st_dev == mapped.st_dev &&
	       wanted.st_ino == mapped.st_ino;
}

static bool map_state(const char *file, int create_flags)
{
	char resolved[PATH_MAX], path[PATH_MAX + 8];
	if (!realpath(file, resolved))
		return false;
	const char *root = dirname(dirname(resolved));
	snprintf(path, sizeof path, "%s/state", root);
	if (is_mapped(path))
		return true;

	int fd = open(path, O_RDWR | O_CLOEXEC | create_flags, 0666);
	if (fd < 0)
		return false;
	bool ready = !create_flags || (!fchmod(fd, 0666) && !ftruncate(fd, FILE_SIZE));
	void *mapping = MAP_FAILED;
	if (ready && lseek(fd, 0, SEEK_END) == FILE_SIZE)
		mapping = mmap(NULL, sizeof *emu, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (mapping == MAP_FAILED) {
		close(fd);
		return false;
	}
	// An earlier machine's mapping stays, since NVML handles point into it.
	if (state_fd >= 0)
		close(state_fd);
	state_fd = fd;
	emu = mapping;
	memset(queue_blocks, 0, sizeof queue_blocks);
	strcpy(emu_root, root);
	return true;
}

bool emu_attach(const char *file) { return map_state(file, 0) && emu->size == sizeof *emu; }

// emu_map serves callers that have no way to fail.
void *emu_map(int fd, size_t size, uint64_t offset)
{
	void *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
	if (mapping == MAP_FAILED) {
		perror("the emulated driver cannot map its state");
		abort();
	}
	return mapping;
}

struct command *emu_queue(int context_slot)
{
	int number = context_slot / BLOCK_QUEUES;
	struct queue_block **block = &queue_blocks[number];
	if (!*block)
		*block = emu_map(state_fd, sizeof **block, (STATE_BLOCKS + number) * sizeof **block);
	return (*block)->queues[context_slot % BLOCK_QUEUES];
}

static uint64_t pid_namespace(void)
{
	struct stat link;
	return stat("/proc/self/ns/pid", &link) ? 0 : link.st_ino;
}

// The host's process ids are those of the namespace in which the machine was made.
bool emu_on_host(void) { return pid_namespace() == emu->pid_namespace; }

static void init_shared_mutex(pthread_mutex_t *mutex)
{
	pthread_mutexattr_t attributes;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(mutex, &attributes);
}

bool emu_boot(const char *file, const struct config *config)
{
	if (!map_state(file, O_CREAT | O_EXCL))
		return false;
	init_shared_mutex(&emu->mutex);
	emu->pid_namespace = pid_namespace();
	emu->config = *config;
	emu->booted_at = emu_clock();
	emu->epoch_ns = read_clock(CLOCK_REALTIME) - emu->booted_at;
	emu->size = sizeof *emu;
	return true;
}

bool emu_removed(void)
{
	char path[PATH_MAX + 8];
	snprintf(path, sizeof path, "%s/state", emu_root);
	return !is_mapped(path);
}

static void lock(uint64_t reap_period)
{
	if (pthread_mutex_lock(&emu->mutex) == EOWNERDEAD)
		pthread_mutex_consistent(&emu->mutex);
	emu->now = emu_clock();
	// The dead go first, so that their queues do not run on through a time when nobody looked.
	if (emu->now - emu->reaped_at >= reap_period) {
		emu->reaped_at = emu->now;
		process_reap();
	}
	engines_advance();
}

void emu_lock(void) { lock(REAP_PERIOD_NS); }
void emu_lock_fresh(void) { lock(0); }
void emu_unlock(void) { pthread_mutex_unlock(&emu->mutex); }

// A process holds a record lock on the byte numbered like its slot. The kernel drops that lock at
// exit and exec and does not pass it to children, so zombies, forks and reused pids mislead nobody.
static struct flock slot_byte(int slot)
{
	return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
}

// Asking for a record lock takes longer the more there are. So the thread that claims a slot also
// holds a robust mutex, which the kernel marks when that thread ends. Only then need anybody ask.
bool emu_claim_slot(int slot)
{
	struct flock byte = slot_byte(slot);
	if (fcntl(state_fd, F_SETLK, &byte))
		return false;
	init_shared_mutex(&emu->lifelines[slot]);
	return !pthread_mutex_lock(&emu->lifelines[slot]);
}

void emu_release_slot(int slot)
{
	pthread_mutex_unlock(&emu->lifelines[slot]);
	struct flock byte = slot_byte(slot);
	byte.l_type = F_UNLCK;
	fcntl(state_fd, F_SETLK, &byte);
}

bool emu_slot_alive(int slot)
{
	if (!(__atomic_load_n(&emu->lifelines[slot].__data.__lock, __ATOMIC_RELAXED) & FUTEX_OWNER_DIED))
		return true;
	struct flock byte = slot_byte(slot);
	// Unlike F_GETLK, this also sees the caller's own lock.
	if (!fcntl(state_fd, F_OFD_GETLK, &byte))
		return byte.l_type != F_UNLCK;
	if (emu->processes[slot].pid == getpid())
		return true;
	return fcntl(state_fd, F_GETLK, &byte) || byte.l_type != F_UNLCK;
}

// emu_slot_pid is the id by which the caller's namespace knows another process, or 0.
int emu_slot_pid(int slot)
{
	struct flock byte = slot_byte(slot);
	return fcntl(state_fd, F_GETLK, &byte) || byte.l_type == F_UNLCK ? 0 : byte.l_pid;
}
