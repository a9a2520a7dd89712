// The interposer meters a job's use of the GPU, caps its memory and makes it wait for its turn.
// It does next to nothing before the first CUDA call, and no wait of its own is without a time limit, but a guest's for its turn.
#ifndef INTERPOSER_H
#define INTERPOSER_H

#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "compat.h"
#include "driver.h"
#include "page.h"

#pragma GCC visibility push(hidden)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(value, low, high) MIN(MAX(value, low), high)
#define PEEK(place) atomic_load_explicit(&(place), memory_order_acquire)
#define POKE(place, value) atomic_store_explicit(&(place), value, memory_order_release)

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)

static inline uint64_t clock_ns(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * SECOND + now.tv_nsec;
}

static inline struct timespec as_timespec(uint64_t ns) { return (struct timespec){ns / SECOND, ns % SECOND}; }

static inline void sleep_ns(uint64_t ns)
{
	struct timespec length = as_timespec(ns);
	nanosleep(&length, NULL);
}

// raise_to makes a word at least value, and returns what it was.
static inline uint64_t raise_to(word *place, uint64_t value)
{
	uint64_t old = *place;
	while (old < value && !atomic_compare_exchange_weak(place, &old, value))
		;
	return old;
}

// futex_wait also serves as a sleep that no thread can be cancelled in.
static inline void futex_wait(_Atomic uint32_t *place, uint32_t seen, uint64_t ns)
{
	struct timespec timeout = as_timespec(ns);
	syscall(SYS_futex, place, FUTEX_WAIT, seen, &timeout, NULL, 0);
}

static inline void futex_wake(_Atomic uint32_t *place)
{
	++*place;
	syscall(SYS_futex, place, FUTEX_WAKE, 1, NULL, NULL, 0);
}

// loader.c, resolve.c and rebind.c
typedef void *dlsym_function(void *, const char *);
typedef void *dlopen_function(const char *, int);
dlsym_function *real_dlsym(void);
dlopen_function *real_dlopen(void);
void *stand_in_for(const char *name);
int entry_named(const char *name);
void *wrapper_of(enum function entry);
void *open_if_loaded(const char *file);
void *look_up_wrapped(void *handle, const char *name);
void rebind(void *handle);
void rebind_afresh(void);
void rebind_variables(void);

// attach.c
extern struct page *page; // NULL until the process has a slot
extern struct slot *slot;
extern struct annex *annex;
extern atomic_bool dying;
struct page *job_page(void);
const char *page_path(void);
bool attach(void);
bool locked_out(void);
bool slot_is_live(int index);
void ring_agent(void);
void await_measurement(void);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

static inline int slots_used(const struct page *job) { return MIN(job->slots_used, SLOTS); }
static inline bool slot_is_fresh(int index, uint64_t now) { return page->slots[index].sampled_at + STALE_NS >= now; }

// streams.c. A lane is one thread's use of one stream, so that launching threads share no writes.
enum { MARKERS = 4 };

struct lane {
	CUstream stream;
	CUcontext context;
	atomic_bool live; // false once its stream is gone, though its work may still run
	word launched;	  // written by the lane's thread alone
	word allowed;	  // how far that may go without asking: see queue.c
	word finished;	  // launches known to be done
	atomic_uint cards; // its context's GPU, as cards_of gives it; 0 until that is needed

	// The rest is under streams_lock.
	uint64_t allowed_from; // launched, when it last asked
	uint64_t excused;      // launches that no longer count as queued
	uint64_t moved_at, moved_to, patience; // see stuck.c: when finished last changed, to what, and for how long it may not
	struct marker {
		CUevent event;
		uint64_t launched; // what is done once the event is
	} markers[MARKERS];
	unsigned oldest_marker, marker_count;
	struct thread *thread;
	struct lane *_Atomic next, *next_of_thread;
};

#define EACH_LANE(lane) for (struct lane *lane = PEEK(lanes); lane; lane = PEEK(lane->next))

extern __thread struct lane *last_lane;
extern struct lane *_Atomic lanes;
extern pthread_mutex_t streams_lock; // held while we use a stream or event that the program did not just pass us
struct lane *lane_for(CUstream stream);
void lane_mark(struct lane *lane);
bool lane_poll(struct lane *lane);
bool streams_poll(bool may_switch_context);
bool streams_unfinished(void);
uint64_t streams_launched(void);
void streams_mark(CUstream stream);
void streams_forget_stream(CUstream stream);
void streams_forget_context(CUcontext context);
void streams_context_changed(void);
void streams_after_fork(void);

// capture.c
extern atomic_int captures;
bool is_capturing(CUstream stream);
void capture_after_fork(void);

// bursts.c
extern atomic_bool burst_is_open;
void burst_open(uint64_t held_ns);
void burst_close(uint64_t at);
void burst_settle(void);
uint64_t burst_time(uint64_t now);
void bursts_after_fork(void);

// sampler.c and publish.c
bool sampler_start(void);
void sampler_wake(void);
int pending_processes(void);
void publish_time(uint64_t now);
bool publish(uint64_t now, bool pending, bool wanting);
void publish_wanting(void);

// gate.c
#define LONE_QUOTA SECOND // the agent's sign that the job has no neighbour and no limit

extern atomic_int gate_waiters;
extern atomic_bool always_paced, always_checked;
uint32_t gate_state(uint64_t now);
bool gate_pass(CUstream stream, struct lane **lane);
void gate_after_fork(void);

// queue.c
enum obstacle { NO_OBSTACLE, HOLD, LINE, WINDOW, REST, TURN };

enum obstacle queue_admit(struct lane *lane, uint32_t gate, bool first_in_line, uint64_t now);
void queue_review(uint64_t now);
void queue_after_fork(void);

// stuck.c
bool job_is_coupled(uint64_t now);
bool job_may_be_coupled(void);
bool job_is_stuck(uint64_t now);
void stuck_note_admission(struct lane *lane, bool is_rescue);
unsigned stuck_review(uint64_t now, bool progressed, bool counted, bool excused);
void stuck_after_fork(void);

// turns.c
enum { WHOLE_TURN = 1000 };

bool turn_take(uint64_t part, uint64_t now);
void turn_release(uint64_t now);
void turn_stop_waiting(void);

// ledger.c and blocks.c
#define GRANULE (UINT64_C(2) << 20) // the driver takes the GPU's memory in pieces of this size

enum kind { POINTER, ARRAY, HANDLE, MAPPING };

struct block {
	enum kind kind;
	uint64_t id;
	uint64_t bytes;
	CUcontext context; // whose end frees it, if any
	unsigned references;
	uint64_t handle, length; // of a mapping
	struct block *previous, *next;
};

bool ledger_reserve(uint64_t bytes);
void ledger_release(uint64_t bytes);
void ledger_begin_change(void);
void ledger_end_change(void);
void ledger_adjust(int64_t bytes);
uint64_t ledger_job_total(const struct page *job);
uint64_t ledger_room(const struct page *job);
bool ledger_is_within(uint64_t overdraft);
bool ledger_refuse(uint64_t needed);
bool ledger_open_context(void);
void ledger_close_context(void);
void ledger_add(struct block block);
bool ledger_retain(enum kind kind, uint64_t id);
struct block ledger_take(enum kind kind, uint64_t id);
void ledger_drop_context(CUcontext context);
void ledger_after_fork(void);
void blocks_after_fork(void);
CUresult finish_allocation(CUresult result, struct block block);
CUresult finish_free(CUresult result, struct block block);

// lending.c
enum { CURRENT_DEVICE = -1, ANY_DEVICE = -2, EVERY_CARD = (1 << CARDS) - 1 };

extern atomic_bool announcing;
unsigned card_with(const struct page *job, const unsigned char uuid[16]);
unsigned cards_of(const struct page *job, CUdevice device);
void lending_announce(struct lane *lane);
void lending_publish(uint64_t now);
bool lending_is_on(const struct page *job);

static inline int card_count(const struct page *job) { return MIN(job->card_count, CARDS); }

#define EACH_CARD(job, card, mask)                                                                                     \
	for (__auto_type card = (job)->cards; card < (job)->cards + card_count(job); card++)                           \
		if ((mask) >> (card - (job)->cards) & 1)

// seat.c
CUresult seat_init(CUresult (*init)(unsigned), unsigned flags);
bool seat_allows(CUdevice device);

// reclaim.c
struct reclaim {
	CUdevice device;
	uint64_t bytes; // 0 if unknown
	uint64_t since;
	bool is_last;
};

bool reclaim_retry(struct reclaim *wait);
void reclaim_headroom(void);
void reclaim_all(void);
void reclaim_await_figures(struct page *job);
uint64_t reclaimable(const struct page *job, unsigned cards);

// RECLAIMING makes a call to the driver, and makes it again for as long as it may lack only a guest's memory.
#define RECLAIMING(on_device, size, call)                                                                              \
	({                                                                                                             \
		struct reclaim wait = {.device = on_device, .bytes = size};                                            \
		CUresult outcome;                                                                                      \
		while ((outcome = call) == CUDA_ERROR_OUT_OF_MEMORY && reclaim_retry(&wait))                           \
			;                                                                                              \
		outcome;                                                                                               \
	})

// contexts.c
void contexts_after_fork(void);

// pools.c
void pools_recount(void);
void pools_trim(void);
void pools_drain(void);
bool pools_make_room(uint64_t overdraft);
void pools_after_sync(void);
void pools_after_fork(void);

#pragma GCC visibility pop

#endif
