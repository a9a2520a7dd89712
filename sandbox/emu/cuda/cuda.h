// The emulated CUDA driver. Contexts, streams, events and graphs are guarded by the machine's lock.
// Allocations have a lock of their own, which is taken first.
#ifndef EMU_CUDA_H
#define EMU_CUDA_H

#include <stdatomic.h>

#include "../core/emu.h"

#define TRY(call) \
	do { \
		CUresult tried = (call); \
		if (tried) \
			return tried; \
	} while (0)

#define REQUIRE(condition, error) TRY((condition) ? CUDA_SUCCESS : (error))
#define VALID(condition) REQUIRE(condition, CUDA_ERROR_INVALID_VALUE)

// The linker gathers these into the table that cuGetProcAddress searches.
struct entry_point {
	const char *name;
	int since; // the CUDA version that brought this signature
	bool per_thread;
	void *function;
};

#define ENTRY(name, symbol, since, per_thread, parameters) \
	EXPORT CUresult symbol parameters; \
	static const struct entry_point entry_##symbol __attribute__((used, section("entries"), aligned(8))) = { \
		#name, since, per_thread, symbol}; \
	CUresult symbol parameters

// API opens the definition of the exported function name##suffix.
#define API(name, suffix, since, ...) ENTRY(name, name##suffix, since, false, (__VA_ARGS__))

// TWINS defines a function and its per-thread form. In `call`, per_thread tells them apart.
#define TWINS(name, suffix, twin, since, parameters, call) \
	ENTRY(name, name##suffix, since, false, parameters) \
	{ \
		const bool per_thread = false; \
		return call; \
	} \
	ENTRY(name, name##suffix##twin, since, true, parameters) \
	{ \
		const bool per_thread = true; \
		return call; \
	}

// In TWINS, this spells out which default stream a null handle means.
#define LEGACY_STREAM ((struct stream *)1)
#define PER_THREAD_STREAM ((struct stream *)2)
#define STREAM(handle) ((handle) ? (handle) : DEFAULT_STREAM)
#define DEFAULT_STREAM (per_thread ? PER_THREAD_STREAM : LEGACY_STREAM)

enum magic { CONTEXT_MAGIC = 0xC0DA01, STREAM_MAGIC, EVENT_MAGIC, GRAPH_MAGIC, POOL_MAGIC, PHYSICAL_MAGIC };

// All of a context's streams feed one queue. A stream is just its place in that queue.
struct stream {
	enum magic magic;
	struct cuda_context *context;
	struct stream *next;
	unsigned flags;
	int priority;
	uint64_t thread; // of a per-thread default stream, else 0
	uint64_t last;	 // number of its latest command
	uint64_t last_small, small_end; // its latest small kernel, and where in the queue's work that really ends
	struct capture *capture;
};

struct event {
	enum magic magic;
	struct cuda_context *context;
	struct event *next;
	unsigned flags;
	uint64_t after;	  // the command that it waits for; 0 once it has happened
	uint64_t at;	  // 0 if never recorded
	uint64_t capture; // id of the capture that it was last recorded in, or 0
};

struct cuda_context {
	enum magic magic;
	int ordinal, retained;
	unsigned flags;
	struct context *shared; // NULL when destroyed
	struct stream legacy, *streams;
	struct event *events;
	uint64_t last_blocking; // the latest command that the legacy stream waits for
	struct host_call *calls, **calls_end;
	uint64_t last_small, overlap_from; // small kernels overlap from the end of the last command of another kind
	uint64_t stack_bytes, module_bytes; // device memory beyond the context's own
	uint64_t last_collective;
	bool has_proxy;
	atomic_int locked; // by a copy that waits; see stream_drain_locked
};

// Work is anything that a stream does, now or as a node of a graph.
struct work {
	enum { KERNEL, HOST_CALL, TRANSFER } kind;
	uint64_t ns;
	void (*function)(void *);
	void *argument;
	struct transfer {
		uint64_t to, from;
		size_t width, height, to_pitch, from_pitch;
		uint32_t pattern;
		unsigned pattern_size; // 0 for a copy
	} transfer;
};

struct graph {
	enum magic magic;
	size_t count;
	struct work *nodes;
};

// device.c
extern struct process *self; // NULL before cuInit, and in a child forked after it
CUresult check_device(int ordinal);

// context.c
CUresult context_current(struct cuda_context **context);
CUresult module_take_memory(struct cuda_context *context); // these two take the lock
void module_give_back_memory(void);

#define CURRENT(name) \
	struct cuda_context *name; \
	TRY(context_current(&name))

// stream.c. All but thread_id and the last three need the lock.
enum { NON_BLOCKING = 1 };
uint64_t thread_id(void);
bool wait_if_locked(struct cuda_context *context);
CUresult stream_find(struct stream *handle, struct stream **stream);
CUresult await(struct cuda_context *context, uint64_t number);
CUresult enqueue(struct stream *stream, enum command_kind kind, uint64_t ns);
CUresult enqueue_small(struct stream *stream, uint64_t ns);
uint64_t stream_position(const struct stream *stream);
void stream_follow(struct stream *stream, uint64_t number);
CUresult stream_synchronize(struct stream *handle);
CUresult stream_drain_locked(struct stream *handle);
CUresult stream_device(struct stream *handle, int *ordinal);

// ON_STREAM takes the lock and declares `stream`.
#define ON_STREAM(handle) \
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED); \
	LOCKED(); \
	struct stream *stream; \
	TRY(stream_find(handle, &stream))

// event.c
void events_resolve(struct cuda_context *context);

// launch.c
CUresult submit(struct stream *handle, const struct work *work);
CUresult submit_nothing(struct stream *handle);
uint64_t kernel_length(void **parameters, void **extra);

// module.c
uint64_t launch_length(void *function, uint64_t threads, void **parameters, void **extra);

// capture.c. All but captures_open need the lock.
extern atomic_int captures_open;
CUresult capture_add(struct capture *capture, const struct work *work);
CUresult capture_check_unsafe_call(void);
CUresult capture_check_legacy(struct stream *stream);
CUresult capture_check_wait(struct stream *stream);
CUresult capture_check_context(struct cuda_context *context);
CUresult capture_check_event(uint64_t id);
CUresult capture_join(struct stream *stream, uint64_t id);
uint64_t capture_id(const struct capture *capture);

// graph.c
struct graph *graph_new(void);
CUresult graph_add(struct graph *graph, const struct work *work);
void graph_free(struct graph *graph);

// heap.c
struct allocation {
	uint64_t address, size;
	uint64_t charged; // against the device
	int ordinal;
	enum { PLAIN, MANAGED, POOLED, MAPPED } kind;
	struct cuda_context *context; // which frees it when destroyed, or NULL
	void *owner;		      // its pool or physical handle
	char *data;		      // made at the first copy
	struct allocation *next, **link;
};

extern pthread_mutex_t heap_mutex;
static inline void heap_unlock_at_exit(UNUSED int *guard) { pthread_mutex_unlock(&heap_mutex); }
#define HEAP_LOCKED() __attribute__((cleanup(heap_unlock_at_exit))) int heap_guard = pthread_mutex_lock(&heap_mutex)

// The properties of a pool and of physical memory both begin like this.
struct placement_properties {
	int type, handle_types, location, ordinal;
};
enum { ON_DEVICE = 1 };

#define LARGEST_REQUEST (UINT64_C(1) << 48)
#define PAGE (2 * MIB)
static inline uint64_t round_up(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

// These need the heap's lock and not the machine's.
CUresult device_take(int ordinal, uint64_t bytes);
void device_give_back(int ordinal, uint64_t bytes);
uint64_t heap_reserve(uint64_t size);
CUresult heap_add(struct allocation wanted, uint64_t *address);
struct allocation *heap_find(uint64_t address);
void heap_remove(struct allocation *allocation);
void heap_free_context(struct cuda_context *context);
void pool_return(struct allocation *allocation);

// These take the locks themselves.
CUresult memory_free(uint64_t address);
CUresult transfer_run(const struct transfer *transfer);
void pools_trim(void);
char *host_pages(size_t size);
bool is_host_address(uint64_t address);

// pinned.c takes its own lock.
bool host_pinned(uint64_t address);

// memory.c
CUresult check_request(const void *result, size_t size);

#endif
