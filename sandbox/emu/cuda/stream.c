// Streams, and waiting for the GPU.
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "cuda.h"

#define SPIN_NS (60 * US)	  // the end of a wait is spun, since a sleeper wakes about this late
#define LONGEST_SLEEP_NS (10 * MS) // a neighbour's death or fault is seen within this time
#define GATE_POLL_NS (30 * US)

uint64_t thread_id(void)
{
	static atomic_ulong threads;
	static __thread uint64_t id;
	return id ? id : (id = ++threads);
}

static void sleep_until(uint64_t time)
{
	int slack = prctl(PR_GET_TIMERSLACK);
	prctl(PR_SET_TIMERSLACK, 1);
	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){time / SECOND, time % SECOND}, NULL);
	prctl(PR_SET_TIMERSLACK, slack);
}

// pause_for lets go of the lock for no longer than the command still needs.
static void pause_for(const struct context *shared, uint64_t number)
{
	uint64_t now = emu->now, finish = queue_earliest_finish(shared, number);
	const struct command *head = queue_at(shared, shared->done + 1);
	bool gated = head->kind == GATE || (collective_start(head) > now && finish < now + SPIN_NS);
	emu_unlock();
	if (gated)
		sleep_until(now + GATE_POLL_NS);
	else if (finish > now + SPIN_NS)
		sleep_until(MIN(finish - SPIN_NS, now + LONGEST_SLEEP_NS));
	else
		while (emu_clock() < finish)
			;
	emu_lock();
}

CUresult await(struct cuda_context *context, uint64_t number)
{
	while (context->shared && context->shared->done < MIN(number, context->shared->issued))
		pause_for(context->shared, MIN(number, context->shared->issued));
	return context->shared ? (CUresult)self->error : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult stream_new(struct cuda_context *context, struct stream wanted, struct stream **stream)
{
	*stream = malloc(sizeof **stream);
	REQUIRE(*stream, CUDA_ERROR_OUT_OF_MEMORY);
	wanted.magic = STREAM_MAGIC;
	wanted.context = context;
	wanted.next = context->streams;
	**stream = wanted;
	context->streams = *stream;
	return CUDA_SUCCESS;
}

// wait_if_locked lets go of the machine's lock to wait, so after true the caller checks its handle again.
bool wait_if_locked(struct cuda_context *context)
{
	if (!context->locked)
		return false;
	emu_unlock();
	syscall(SYS_futex, &context->locked, FUTEX_WAIT_PRIVATE, true, NULL);
	emu_lock();
	return true;
}

static CUresult look_up(struct stream *handle, struct stream **stream)
{
	if (handle != LEGACY_STREAM && handle != PER_THREAD_STREAM) {
		REQUIRE(handle && handle->magic == STREAM_MAGIC, CUDA_ERROR_INVALID_HANDLE);
		*stream = handle;
		return self->error;
	}
	CURRENT(context);
	*stream = &context->legacy;
	if (handle == LEGACY_STREAM)
		return CUDA_SUCCESS;
	for (*stream = context->streams; *stream; *stream = (*stream)->next)
		if ((*stream)->thread == thread_id())
			return CUDA_SUCCESS;
	return stream_new(context, (struct stream){.thread = thread_id()}, stream);
}

CUresult stream_find(struct stream *handle, struct stream **stream)
{
	do
		TRY(look_up(handle, stream));
	while (wait_if_locked((*stream)->context));
	return CUDA_SUCCESS;
}

// stream_position is the command that the stream's next work must follow. The legacy stream and
// the blocking streams wait for each other.
uint64_t stream_position(const struct stream *stream)
{
	const struct cuda_context *context = stream->context;
	if (stream == &context->legacy)
		return context->last_blocking;
	return stream->flags & NON_BLOCKING ? stream->last : MAX(stream->last, context->legacy.last);
}

void stream_follow(struct stream *stream, uint64_t number)
{
	stream->last = MAX(stream->last, number);
	if (!(stream->flags & NON_BLOCKING))
		stream->context->last_blocking = MAX(stream->context->last_blocking, number);
}

static CUresult await_room(struct cuda_context *context)
{
	TRY(await(context, 0));
	while (context->shared->issued - context->shared->done >= QUEUE_DEPTH)
		TRY(await(context, context->shared->done + 1));
	return CUDA_SUCCESS;
}

// enqueue needs the lock, and lets go of it while the queue is full.
CUresult enqueue(struct stream *stream, enum command_kind kind, uint64_t ns)
{
	struct cuda_context *context = stream->context;
	TRY(await_room(context));
	// Events take their timestamps before the slots that hold them are used again.
	if (context->shared->issued % (QUEUE_DEPTH / 2) == 0)
		events_resolve(context);
	stream_follow(stream, queue_push(context->shared, kind, ns));
	return CUDA_SUCCESS;
}

// ready_at is the point in the queue's work at which all that a stream waits for has ended.
static uint64_t ready_at(const struct stream *stream)
{
	const struct context *shared = stream->context->shared;
	uint64_t position = stream_position(stream), now = queue_at(shared, shared->done)->queued_ns + shared->progress;
	if (position <= shared->done)
		return now;
	return MAX(now, position == stream->last_small ? stream->small_end : queue_at(shared, position)->queued_ns);
}

// A small kernel runs beside those of other streams, so it lengthens the queue only by as much as it outlasts them.
CUresult enqueue_small(struct stream *stream, uint64_t ns)
{
	struct cuda_context *context = stream->context;
	TRY(await_room(context));
	const struct context *shared = context->shared;
	uint64_t tail = queue_at(shared, shared->issued)->queued_ns;
	if (context->last_small != shared->issued)
		context->overlap_from = tail;
	uint64_t end = MAX(context->overlap_from, ready_at(stream)) + ns;
	TRY(enqueue(stream, RUN, MAX(end, tail) - tail));
	context->last_small = stream->last_small = shared->issued;
	stream->small_end = end;
	return CUDA_SUCCESS;
}

API(cuStreamCreateWithPriority, , 5050, struct stream **stream, unsigned flags, int priority)
{
	CURRENT(context);
	VALID(stream && flags <= NON_BLOCKING);
	LOCKED();
	return stream_new(context, (struct stream){.flags = flags, .priority = priority}, stream);
}

API(cuStreamCreate, , 2000, struct stream **stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }

API(cuStreamDestroy, _v2, 4000, struct stream *handle)
{
	REQUIRE(handle != LEGACY_STREAM && handle != PER_THREAD_STREAM, CUDA_ERROR_INVALID_HANDLE);
	ON_STREAM(handle);
	struct stream **link = &stream->context->streams;
	while (*link != stream)
		link = &(*link)->next;
	*link = stream->next;
	explicit_bzero(stream, sizeof *stream);
	free(stream);
	return CUDA_SUCCESS;
}

static uint64_t own_last(const struct stream *stream)
{
	return stream == &stream->context->legacy ? stream_position(stream) : stream->last;
}

static CUresult query(struct stream *handle)
{
	ON_STREAM(handle);
	TRY(capture_check_wait(stream));
	TRY(capture_check_unsafe_call());
	return stream->context->shared->done >= own_last(stream) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult stream_synchronize(struct stream *handle)
{
	ON_STREAM(handle);
	TRY(capture_check_wait(stream));
	TRY(capture_check_unsafe_call());
	return await(stream->context, own_last(stream));
}

// stream_drain_locked waits as a pageable copy does: other threads' calls on the context's streams
// and events wait with it.
CUresult stream_drain_locked(struct stream *handle)
{
	ON_STREAM(handle);
	TRY(capture_check_wait(stream));
	TRY(capture_check_unsafe_call());
	struct cuda_context *context = stream->context;
	context->locked = emu->config.settings.copy_lock;
	CUresult result = await(context, own_last(stream));
	context->locked = false;
	syscall(SYS_futex, &context->locked, FUTEX_WAKE_PRIVATE, INT_MAX);
	return result;
}

static CUresult synchronize(struct stream *handle)
{
	TRY(stream_synchronize(handle));
	pools_trim();
	return CUDA_SUCCESS;
}

static CUresult get_flags(struct stream *handle, unsigned *flags)
{
	ON_STREAM(handle);
	VALID(flags);
	*flags = stream->flags;
	return CUDA_SUCCESS;
}

static CUresult get_priority(struct stream *handle, int *priority)
{
	ON_STREAM(handle);
	VALID(priority);
	*priority = stream->priority;
	return CUDA_SUCCESS;
}

static CUresult get_context(struct stream *handle, struct cuda_context **context, void **green_context)
{
	ON_STREAM(handle);
	VALID(context);
	*context = stream->context;
	if (green_context)
		*green_context = NULL;
	return CUDA_SUCCESS;
}

CUresult stream_device(struct stream *handle, int *ordinal)
{
	ON_STREAM(handle);
	VALID(ordinal);
	*ordinal = stream->context->ordinal;
	return CUDA_SUCCESS;
}

TWINS(cuStreamQuery, , _ptsz, 2000, (struct stream *s), query(STREAM(s)))
TWINS(cuStreamSynchronize, , _ptsz, 2000, (struct stream *s), synchronize(STREAM(s)))
TWINS(cuStreamGetFlags, , _ptsz, 5050, (struct stream *s, unsigned *flags), get_flags(STREAM(s), flags))
TWINS(cuStreamGetPriority, , _ptsz, 5050, (struct stream *s, int *priority), get_priority(STREAM(s), priority))
TWINS(cuStreamGetDevice, , _ptsz, 12080, (struct stream *s, int *ordinal), stream_device(STREAM(s), ordinal))
TWINS(cuStreamGetCtx, , _ptsz, 9020, (struct stream *s, struct cuda_context **context), get_context(STREAM(s), context, NULL))
TWINS(cuStreamGetCtx, _v2, _ptsz, 12050, (struct stream *s, struct cuda_context **context, void **green_context),
      get_context(STREAM(s), context, green_context))
