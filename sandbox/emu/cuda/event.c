// Events. Their timestamps are the GPU's: when the work before them ended, not when anybody looked.
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

enum { DISABLE_TIMING = 2, ALL_FLAGS = 7 };

#define CHECK_EVENT(event) REQUIRE(event && event->magic == EVENT_MAGIC, CUDA_ERROR_INVALID_HANDLE)

#define ON_EVENT(event) \
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED); \
	LOCKED(); \
	do \
		CHECK_EVENT(event); \
	while (wait_if_locked(event->context))

static bool happened(struct event *event)
{
	const struct context *shared = event->context->shared;
	if (event->after && event->after <= shared->done) {
		event->at = MAX(event->at, queue_at(shared, event->after)->finished_at);
		event->after = 0;
	}
	return !event->after;
}

void events_resolve(struct cuda_context *context)
{
	for (struct event *event = context->events; event; event = event->next)
		happened(event);
}

API(cuEventCreate, , 2000, struct event **event, unsigned flags)
{
	CURRENT(context);
	VALID(event && flags <= ALL_FLAGS);
	*event = malloc(sizeof **event);
	REQUIRE(*event, CUDA_ERROR_OUT_OF_MEMORY);
	LOCKED();
	**event = (struct event){.magic = EVENT_MAGIC, .context = context, .next = context->events, .flags = flags};
	context->events = *event;
	return CUDA_SUCCESS;
}

API(cuEventDestroy, _v2, 4000, struct event *event)
{
	ON_EVENT(event);
	struct event **link = &event->context->events;
	while (*link != event)
		link = &(*link)->next;
	*link = event->next;
	explicit_bzero(event, sizeof *event);
	free(event);
	return CUDA_SUCCESS;
}

static CUresult record(struct event *event, struct stream *handle)
{
	ON_STREAM(handle);
	CHECK_EVENT(event);
	REQUIRE(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
	TRY(capture_check_legacy(stream));
	event->capture = capture_id(stream->capture);
	if (event->capture)
		return CUDA_SUCCESS;
	// Even an empty context needs its turn on the GPU to write a timestamp.
	const struct context *shared = stream->context->shared;
	if (shared->done == shared->issued)
		TRY(enqueue(stream, MARK, 0));
	uint64_t position = stream_position(stream);
	stream_follow(stream, position);
	event->after = position > shared->done ? position : 0;
	event->at = emu->now;
	return CUDA_SUCCESS;
}

TWINS(cuEventRecord, , _ptsz, 2000, (struct event *event, struct stream *s), record(event, STREAM(s)))
TWINS(cuEventRecordWithFlags, , _ptsz, 11010, (struct event *event, struct stream *s, UNUSED unsigned flags),
      record(event, STREAM(s)))

static CUresult check_observable(const struct event *event)
{
	TRY(self->error);
	TRY(capture_check_event(event->capture));
	return capture_check_unsafe_call();
}

API(cuEventQuery, , 2000, struct event *event)
{
	ON_EVENT(event);
	TRY(check_observable(event));
	return happened(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

static CUresult synchronize(struct event *event)
{
	ON_EVENT(event);
	TRY(check_observable(event));
	return await(event->context, event->after);
}

API(cuEventSynchronize, , 2000, struct event *event)
{
	TRY(synchronize(event));
	pools_trim();
	return CUDA_SUCCESS;
}

API(cuEventElapsedTime, _v2, 12080, float *milliseconds, struct event *start, struct event *end)
{
	ON_EVENT(start);
	CHECK_EVENT(end);
	VALID(milliseconds);
	TRY(self->error);
	TRY(capture_check_event(start->capture ? start->capture : end->capture));
	REQUIRE(start->at && end->at && !((start->flags | end->flags) & DISABLE_TIMING), CUDA_ERROR_INVALID_HANDLE);
	REQUIRE(happened(start) && happened(end), CUDA_ERROR_NOT_READY);
	*milliseconds = (double)(int64_t)(end->at - start->at) / MS;
	return CUDA_SUCCESS;
}

API(cuEventElapsedTime, , 2000, float *milliseconds, struct event *start, struct event *end)
{
	return cuEventElapsedTime_v2(milliseconds, start, end);
}

static CUresult wait_event(struct stream *handle, struct event *event)
{
	ON_STREAM(handle);
	CHECK_EVENT(event);
	TRY(capture_check_legacy(stream));
	if (event->capture || stream->capture)
		return event->capture || event->at ? capture_join(stream, event->capture) : CUDA_SUCCESS;
	// Queues cannot wait for each other, so the caller waits for another context's event.
	if (event->context != stream->context)
		return await(event->context, event->after);
	stream_follow(stream, event->after);
	return CUDA_SUCCESS;
}

TWINS(cuStreamWaitEvent, , _ptsz, 3020, (struct stream *s, struct event *event, UNUSED unsigned flags),
      wait_event(STREAM(s), event))
