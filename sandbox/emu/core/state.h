// The state that all processes on one emulated machine share through a mapped file.
// Totals are summed when asked for, never stored, so a process killed halfway through an
// update cannot leave them wrong.
#ifndef EMU_STATE_H
#define EMU_STATE_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#define MIB (UINT64_C(1) << 20)
#define US UINT64_C(1000)
#define MS (1000 * US)
#define SECOND (1000 * MS)

#define SLICE_NS (2 * MS)
#define TICK_NS (100 * MS) // NVML's sampling period
#define SERVER_BYTES (30 * MIB)

enum {
	MAX_GPUS = 16,
	MAX_PROFILES = 8,
	MAX_INSTANCES = 7,
	MAX_PROCESSES = 4096,
	MAX_CONTEXTS = 4096,
	MAX_ACCOUNTS = 2 * MAX_CONTEXTS,
	MAX_CGROUP_LIMITS = 128,
	MAX_VICTIMS = 64,
	MAX_CPUS = 1024,
	QUEUE_DEPTH = 1024,
	QUEUE_SLOTS = 2 * QUEUE_DEPTH, // finished commands stay a while, for their timestamps
	METER_TICKS = 32,
	UUID_SIZE = 48,
	NONE = -1,
};

// struct config and its parts mirror config.go, which writes them.
struct profile {
	uint32_t constant, id, compute_slices, memory_slices;
	uint32_t starts; // a bit for each legal first memory slice
	uint32_t max_count, sms, memory_mib;
	char name[32];
};

struct gpu_config {
	char uuid[UUID_SIZE];
	uint64_t near_cpus[MAX_CPUS / 64];
	uint32_t index, mig;
};

struct settings {
	uint64_t switch_ns, context_bytes, module_bytes;
	uint32_t copy_lock, host_pids;
};

struct config {
	char name[64], driver_version[32];
	uint32_t driver, cuda_version, owner, gpu_count;
	uint32_t memory_mib, reserved_mib, sms, capability; // capability 80 is 8.0
	uint32_t idle_watts, limit_watts, pci_id, profile_count;
	uint32_t driver_release, unused; // 535.54.03 has driver 535 and release 54
	struct profile profiles[MAX_PROFILES];
	struct gpu_config gpus[MAX_GPUS]; // by minor
	struct settings settings;
};

// A meter sums nanoseconds, in all and for each recent tick.
struct meter {
	double total;
	struct {
		uint64_t tick;
		double ns;
	} recent[METER_TICKS];
};

// An engine runs one tenant at a time: a context, or all clients of one MPS server.
struct engine {
	uint64_t now, switch_end, slice_end;
	int tenant; // 0 before the first
	struct meter busy;
};

struct gpu_instance {
	bool live;
	uint32_t id, profile, start; // profile indexes config.profiles
};

struct compute_instance {
	bool live;
	uint32_t parent; // indexes gpu.instances
	uint32_t id, profile_id, start, slices, sms;
	char uuid[UUID_SIZE];
	struct engine engine;
	double load_ns;
};

struct gpu {
	bool lost;
	int compute_mode;
	struct engine engine;
	struct meter load; // busy time, weighted by the share of SMs at work
	struct gpu_instance instances[MAX_INSTANCES];
	struct compute_instance compute[MAX_INSTANCES];
};

// A device is a whole GPU or one of its compute instances.
struct device {
	int minor, compute; // compute is NONE for a whole GPU
};

// A holding is what one process has on one device.
struct holding {
	struct device device;
	uint64_t bytes;
	uint64_t limit; // from MPS, 0 for none; a server's is for its future clients
};

struct process {
	int pid; // 0 for a free slot
	uint32_t uid;
	bool inner_pid; // pid is that of its own namespace, until a process of the host looks it up
	uint64_t shm_device; // of its /dev/shm, through which MPS clients talk to their server
	int error;	// sticky CUresult
	int server;	// slot of its MPS server, or NONE
	double percent; // of threads; a server's is for its future clients
	bool is_server, exiting;
	bool draws, only_draws; // NVML lists it as a graphics process too, or instead
	int faulted_by; // a server in FAULT: the client to blame
	bool fault_logged;
	int victim_count, victims[MAX_VICTIMS]; // pids, kept since they may exit before the log is written
	int device_count;
	struct holding holdings[MAX_GPUS]; // by CUDA ordinal
};

enum command_kind { RUN, MARK, GATE, FAULT };

// A rank makes a kernel one of a collective: it spins until the others have started too.
struct rank {
	uint8_t ranks; // 0 for an ordinary kernel
	uint16_t group;
	uint32_t round; // from 1, once it has started
	uint64_t after; // the command before it in its stream
};

struct command {
	enum command_kind kind;
	struct rank rank;
	uint64_t ns;
	uint64_t queued_ns; // sum of ns up to and including this command
	uint64_t finished_at;
};

// Commands are numbered from 1; those after done, up to issued, are queued.
struct context {
	bool live;
	int process, account;
	struct device device;
	uint64_t issued, done;
	uint64_t rank_running; // the number of the latest rank that has run
	double progress; // nanoseconds of the first queued command already run
	struct meter busy;
};

// An account is a context's true use. It outlives the context.
struct account {
	bool open;
	int pid, minor;
	uint64_t kernels;
	double busy_ns, work_ns, spin_ns;
};

struct cgroup_limit {
	char path[512]; // empty for a free slot
	int minor;
	uint64_t soft, hard;
};

struct faults {
	bool unsafe_kill;
	int destroy_in_use; // refusals left; negative for ever
	uint64_t create_ns, destroy_ns;
	int kill_countdown;
	bool kill_after;
	char hung_call[64];
	int hung_minor; // NONE for calls of any kind
};

struct state {
	uint64_t size; // of this struct: tells a build that does not match
	struct config config;
	pthread_mutex_t mutex;
	uint64_t now, booted_at, reaped_at;
	uint64_t epoch_ns; // wall clock minus monotonic clock
	uint64_t pid_namespace;
	int process_end, context_end, next_account;
	struct faults faults;
	struct gpu gpus[MAX_GPUS];
	struct process processes[MAX_PROCESSES];
	pthread_mutex_t lifelines[MAX_PROCESSES];
	uint64_t working[MAX_CONTEXTS / 64]; // a bit for each context that may have commands queued
	struct context contexts[MAX_CONTEXTS];
	struct account accounts[MAX_ACCOUNTS];
	struct cgroup_limit cgroup_limits[MAX_CGROUP_LIMITS];
};

// The queues follow the state in its file. They are large, so a process maps only the blocks that it needs.
enum { BLOCK_QUEUES = 16, QUEUE_BLOCKS = MAX_CONTEXTS / BLOCK_QUEUES };

struct queue_block {
	struct command queues[BLOCK_QUEUES][QUEUE_SLOTS];
};

#endif
