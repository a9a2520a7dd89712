// Which streams may have unfinished work, and how much of it is done.
#include <stdlib.h>

#include "interposer.h"

enum {
	USUAL_LANES = 64, // a thread gets more only while all of these have unfinished work
	LONGEST_POLL = 16, // lanes with unfinished work that are asked about at a time
};

// Neither threads' records nor lanes are ever freed. Those of an ended thread, whose work may still
// run, pass to the next new one.
struct thread {
	struct thread *next;
	atomic_bool taken;
	CUcontext context; // NULL when it has to be asked for
	struct lane *lanes;
	unsigned lane_count;
};

__thread struct lane *last_lane;
struct lane *_Atomic lanes;
pthread_mutex_t streams_lock = PTHREAD_MUTEX_INITIALIZER;

static __thread struct thread *self;
static struct thread *threads;
static struct lane *newest_lane;
static pthread_key_t thread_end;

#define EACH_OWN_LANE(lane) for (struct lane *lane = self->lanes; lane; lane = lane->next_of_thread)

static void leave(void *thread)
{
	// The next thread's default stream is another one.
	for (struct lane *lane = ((struct thread *)thread)->lanes; lane; lane = lane->next_of_thread)
		if (lane->stream == CU_STREAM_PER_THREAD)
			lane->stream = CU_STREAM_LEGACY;
	self = NULL;
	last_lane = NULL;
	((struct thread *)thread)->taken = false;
}

static void create_key(void) { pthread_key_create(&thread_end, leave); }

static struct thread *enter(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, create_key);
	pthread_mutex_lock(&streams_lock);
	struct thread *thread = threads;
	while (thread && thread->taken)
		thread = thread->next;
	if (!thread && (thread = calloc(1, sizeof *thread))) {
		thread->next = threads;
		threads = thread;
	}
	if (thread) {
		thread->taken = true;
		thread->context = NULL;
		pthread_setspecific(thread_end, thread);
	}
	pthread_mutex_unlock(&streams_lock);
	return thread;
}

static bool is_unfinished(struct lane *lane) { return PEEK(lane->finished) < PEEK(lane->launched); }

static void drop_events(struct lane *lane)
{
	for (struct marker *marker = lane->markers; marker < lane->markers + MARKERS; marker++) {
		if (marker->event)
			REAL(cuEventDestroy_v2)(marker->event);
		marker->event = NULL;
	}
	lane->marker_count = 0;
}

static struct lane *spare_lane(void)
{
	EACH_OWN_LANE(lane)
		if (!is_unfinished(lane) && (!lane->live || self->lane_count >= USUAL_LANES))
			return lane;
	struct lane *lane = calloc(1, sizeof *lane);
	if (!lane)
		return NULL;
	lane->thread = self;
	lane->next_of_thread = self->lanes;
	self->lanes = lane;
	self->lane_count++;
	POKE(*(newest_lane ? &newest_lane->next : &lanes), lane);
	return newest_lane = lane;
}

// lane_for takes the lock only when a thread first uses a stream.
struct lane *lane_for(CUstream stream)
{
	if (!self && !(self = enter()))
		return NULL;
	if (!self->context)
		REAL(cuCtxGetCurrent)(&self->context);
	EACH_OWN_LANE(lane)
		if (lane->stream == stream && lane->context == self->context && PEEK(lane->live))
			return last_lane = lane;

	pthread_mutex_lock(&streams_lock);
	struct lane *lane = spare_lane();
	if (lane) {
		if (lane->context != self->context)
			drop_events(lane);
		lane->stream = stream;
		lane->context = self->context;
		lane->allowed = lane->cards = 0;
		lane->live = true;
	}
	pthread_mutex_unlock(&streams_lock);
	return last_lane = lane;
}

void streams_context_changed(void)
{
	last_lane = NULL;
	if (self)
		self->context = NULL;
}

// streams_unfinished tells, without asking the driver, whether any launch is not yet known to be done.
bool streams_unfinished(void)
{
	EACH_LANE(lane)
		if (is_unfinished(lane))
			return true;
	return false;
}

uint64_t streams_launched(void)
{
	uint64_t total = 0;
	EACH_LANE(lane)
		total += lane->launched;
	return total;
}

// The functions below need streams_lock. Those that are given a lane need its context to be current.

static struct marker *marker_at(struct lane *lane, unsigned age)
{
	return &lane->markers[(lane->oldest_marker + age) % MARKERS];
}

static uint64_t last_marked(struct lane *lane)
{
	return lane->marker_count ? marker_at(lane, lane->marker_count - 1)->launched : 0;
}

// Another thread's default stream has no name.
static bool is_nameable(struct lane *lane) { return lane->stream != CU_STREAM_PER_THREAD || lane->thread == self; }

// lane_mark records an event behind the lane's launches, by which to tell when they are done.
void lane_mark(struct lane *lane)
{
	uint64_t launched = lane->launched;
	if (launched <= MAX(lane->finished, last_marked(lane)))
		return;
	if (lane->marker_count == MARKERS) // the newest one stands for both
		lane->marker_count--;
	struct marker *marker = marker_at(lane, lane->marker_count);
	if (!marker->event && REAL(cuEventCreate)(&marker->event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS)
		return;
	if (REAL(cuEventRecord)(marker->event, lane->stream) == CUDA_SUCCESS) {
		marker->launched = launched;
		lane->marker_count++;
	}
}

static bool marked_work_is_pending(struct lane *lane)
{
	for (; lane->marker_count; lane->marker_count--, lane->oldest_marker++) {
		struct marker *marker = marker_at(lane, 0);
		if (marker->launched > lane->finished && REAL(cuEventQuery)(marker->event) == CUDA_ERROR_NOT_READY)
			return true;
		raise_to(&lane->finished, marker->launched);
	}
	return false;
}

// A stream may join a capture at any moment, and asking about it then would spoil the capture. Events that
// were recorded outside the capture are safe for a thread in relaxed mode. What they do not cover is unknown.
static bool poll_during_capture(struct lane *lane)
{
	int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	bool pending = false, joined = lane->live && is_nameable(lane) && is_capturing(lane->stream);
	if (!joined && REAL(cuThreadExchangeStreamCaptureMode)(&mode) == CUDA_SUCCESS) {
		pending = marked_work_is_pending(lane);
		REAL(cuThreadExchangeStreamCaptureMode)(&mode);
	}
	if (!pending)
		lane->excused = lane->launched;
	return pending;
}

// lane_poll brings the lane's finished count up to date, and tells whether work is left.
bool lane_poll(struct lane *lane)
{
	uint64_t launched = lane->launched;
	if (launched <= lane->finished)
		return false;
	if (captures)
		return poll_during_capture(lane);
	if (marked_work_is_pending(lane))
		return true;
	// The legacy stream is ordered after other threads' default streams.
	if (lane->live && launched > lane->finished &&
	    REAL(cuStreamQuery)(is_nameable(lane) ? lane->stream : CU_STREAM_LEGACY) == CUDA_ERROR_NOT_READY)
		return true;
	raise_to(&lane->finished, launched);
	return false;
}

// streams_poll tells whether any launch is unfinished. The program's own threads must keep their
// context, so for them a lane of another context counts as pending until the sampler has looked.
bool streams_poll(bool may_switch_context)
{
	CUcontext current = NULL;
	int pending = 0;
	if (!may_switch_context)
		REAL(cuCtxGetCurrent)(&current);
	EACH_LANE(lane) {
		if (pending == LONGEST_POLL || !is_unfinished(lane))
			continue;
		if (may_switch_context && lane->context != current)
			REAL(cuCtxSetCurrent)(current = lane->context);
		pending += lane->context != current || lane_poll(lane);
	}
	if (may_switch_context && current)
		REAL(cuCtxSetCurrent)(NULL);
	return pending > 0;
}

// streams_mark marks the unfinished work on a stream of the current context. NULL stands for any.
void streams_mark(CUstream stream)
{
	CUcontext current = NULL;
	EACH_LANE(lane) {
		if (!lane->live || !is_unfinished(lane) || (stream && lane->stream != stream) || !is_nameable(lane))
			continue;
		if (!current)
			REAL(cuCtxGetCurrent)(&current);
		if (lane->context == current && (captures ? !is_capturing(lane->stream) : lane_poll(lane)))
			lane_mark(lane);
	}
}

// streams_forget_stream precedes the end of a stream. Its work goes on, and is followed by its last marker.
void streams_forget_stream(CUstream stream)
{
	streams_mark(stream);
	EACH_LANE(lane) {
		if (lane->stream == stream) {
			lane->live = false;
			lane->allowed = 0;
		}
	}
}

// streams_forget_context precedes the end of a context, and of its work. NULL stands for any.
void streams_forget_context(CUcontext context)
{
	EACH_LANE(lane) {
		if (!context || lane->context == context) {
			lane->live = false;
			lane->allowed = 0;
			raise_to(&lane->finished, lane->launched);
			drop_events(lane);
		}
	}
}

void streams_after_fork(void)
{
	pthread_mutex_init(&streams_lock, NULL);
	threads = self = NULL;
	lanes = newest_lane = last_lane = NULL;
}
