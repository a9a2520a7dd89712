// Kernels and host functions. No device code runs: a kernel is only a length of time.
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

#define FAULTING_KERNEL UINT64_MAX
#define LONGEST_KERNEL_NS (UINT64_C(1) << 50) // 13 days; keeps a full queue's sum within 64 bits

#define COLLECTIVE_MARK 0xC0		      // in the top byte, like the next; see kernels.go
#define SMALL_MARK 0xC1
#define PROXY_POLL_NS (100 * US)
#define PROXY_LINGER_NS (10 * MS)

struct host_call {
	uint64_t number; // of its gate in the queue
	void (*function)(void *);
	void *argument;
	struct host_call *next;
};

// run_host_calls is a thread that lives while its context has host functions queued.
static void *run_host_calls(void *argument)
{
	struct cuda_context *context = argument;
	LOCKED();
	const struct context *shared = context->shared;
	struct host_call *call;
	while (shared && (call = context->calls)) {
		if (!await(context, call->number - 1)) {
			emu_unlock();
			call->function(call->argument);
			emu_lock();
		}
		if (context->calls != call || !context->shared)
			return NULL; // the context was destroyed meanwhile
		if (shared->done + 1 == call->number)
			queue_open_gate(context->shared);
		context->calls = call->next;
		free(call);
	}
	context->calls_end = &context->calls;
	return NULL;
}

static bool start_thread(void *(*function)(void *), struct cuda_context *context)
{
	sigset_t all, before;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_t thread;
	bool started = !pthread_create(&thread, NULL, function, context) && !pthread_detach(thread);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return started;
}

// A gate holds back the commands behind it until the function has returned.
static CUresult enqueue_host_call(struct stream *stream, const struct work *work)
{
	struct cuda_context *context = stream->context;
	TRY(enqueue(stream, GATE, 0));
	struct host_call *call = malloc(sizeof *call);
	if (!call || (!context->calls && !start_thread(run_host_calls, context))) {
		free(call);
		process_fail(self, CUDA_ERROR_OUT_OF_MEMORY);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	*call = (struct host_call){context->shared->issued, work->function, work->argument, NULL};
	*context->calls_end = call;
	context->calls_end = &call->next;
	return CUDA_SUCCESS;
}

// Nothing happens on a machine while nobody looks, but a rank's peers must learn that it has started.
// So a thread keeps looking while collectives are queued, much like NCCL's proxy thread.
static void *run_proxy(void *argument)
{
	struct cuda_context *context = argument;
	LOCKED();
	for (uint64_t needed_at = emu->now; context->shared && emu->now < needed_at + PROXY_LINGER_NS;) {
		emu_unlock();
		emu_sleep(PROXY_POLL_NS);
		emu_lock();
		if (context->shared && context->shared->done < context->last_collective)
			needed_at = emu->now;
	}
	context->has_proxy = false;
	return NULL;
}

static CUresult enqueue_collective(struct stream *stream, uint64_t code)
{
	struct cuda_context *context = stream->context;
	struct rank rank = {.ranks = code >> 48, .group = code >> 32, .after = stream_position(stream)};
	VALID(rank.ranks);
	TRY(enqueue(stream, RUN, (uint32_t)code));
	context->last_collective = context->shared->issued;
	collective_join(context->shared, rank);
	context->has_proxy = context->has_proxy || start_thread(run_proxy, context);
	return context->has_proxy ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult queue_work(struct stream *handle, const struct work *work, bool *captured)
{
	ON_STREAM(handle);
	TRY(capture_check_legacy(stream));
	*captured = stream->capture;
	if (stream->capture)
		return capture_add(stream->capture, work);
	if (work->kind == HOST_CALL)
		return enqueue_host_call(stream, work);
	if (work->ns == FAULTING_KERNEL)
		return enqueue(stream, FAULT, 0);
	if (work->ns >> 56 == COLLECTIVE_MARK)
		return enqueue_collective(stream, work->ns);
	if (work->ns >> 56 == SMALL_MARK)
		return enqueue_small(stream, work->ns % LONGEST_KERNEL_NS);
	return work->ns ? enqueue(stream, RUN, MIN(work->ns, LONGEST_KERNEL_NS)) : CUDA_SUCCESS;
}

// Data moves at once, since no kernel reads or writes it.
CUresult submit(struct stream *handle, const struct work *work)
{
	bool captured;
	TRY(queue_work(handle, work, &captured));
	return work->kind == TRANSFER && !captured ? transfer_run(&work->transfer) : CUDA_SUCCESS;
}

CUresult submit_nothing(struct stream *handle) { return submit(handle, &(struct work){.kind = KERNEL}); }

uint64_t kernel_length(void **parameters, void **extra)
{
	enum { BUFFER_POINTER = 1 };
	const void *first = parameters ? parameters[0] : NULL;
	for (; extra && extra[0]; extra += 2)
		if (extra[0] == (void *)BUFFER_POINTER)
			first = extra[1];
	uint64_t ns = 0;
	if (first)
		memcpy(&ns, first, sizeof ns);
	return ns;
}

static CUresult launch(void *function, uint64_t threads, struct stream *handle, void **parameters, void **extra)
{
	CURRENT(context);
	REQUIRE(function, CUDA_ERROR_INVALID_HANDLE);
	VALID(threads);
	uint64_t ns = launch_length(function, threads, parameters, extra);
	// This path takes no lock and writes nothing, so that it can show what an interposer costs.
	if (!ns && !captures_open && !context->locked)
		return CUDA_SUCCESS;
	return submit(handle, &(struct work){.kind = KERNEL, .ns = ns});
}

#define LAUNCH_PARAMETERS \
	void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, \
		unsigned block_z, UNUSED unsigned shared_bytes, struct stream *s, void **parameters
#define THREADS ((uint64_t)grid_x * grid_y * grid_z * block_x * block_y * block_z)

struct launch_config {
	unsigned grid[3], block[3], shared_bytes;
	struct stream *stream;
};

static uint64_t volume(const unsigned size[3]) { return (uint64_t)size[0] * size[1] * size[2]; }

TWINS(cuLaunchKernel, , _ptsz, 4000, (LAUNCH_PARAMETERS, void **extra), launch(function, THREADS, STREAM(s), parameters, extra))
TWINS(cuLaunchCooperativeKernel, , _ptsz, 9000, (LAUNCH_PARAMETERS), launch(function, THREADS, STREAM(s), parameters, NULL))
TWINS(cuLaunchKernelEx, , _ptsz, 11060, (const struct launch_config *config, void *function, void **parameters, void **extra),
      config ? launch(function, volume(config->grid) * volume(config->block), STREAM(config->stream), parameters, extra)
	     : CUDA_ERROR_INVALID_VALUE)

static CUresult launch_host(struct stream *handle, void (*function)(void *), void *argument)
{
	VALID(function);
	return submit(handle, &(struct work){.kind = HOST_CALL, .function = function, .argument = argument});
}

TWINS(cuLaunchHostFunc, , _ptsz, 10000, (struct stream *s, void (*function)(void *), void *argument),
      launch_host(STREAM(s), function, argument))
TWINS(cuLaunchHostFunc, _v2, _ptsz, 13010, (struct stream *s, void (*function)(void *), void *argument, UNUSED unsigned mode),
      launch_host(STREAM(s), function, argument))

struct callback {
	void (*function)(struct stream *, CUresult, void *);
	struct stream *stream;
	void *argument;
};

static void run_callback(void *argument)
{
	struct callback *callback = argument;
	callback->function(callback->stream, CUDA_SUCCESS, callback->argument);
	free(callback);
}

static CUresult check_not_capturing(struct stream *handle)
{
	ON_STREAM(handle);
	return capture_check_wait(stream);
}

static CUresult add_callback(struct stream *handle, struct callback wanted)
{
	VALID(wanted.function);
	TRY(check_not_capturing(handle));
	struct callback *callback = malloc(sizeof *callback);
	REQUIRE(callback, CUDA_ERROR_OUT_OF_MEMORY);
	*callback = wanted;
	CUresult result = launch_host(handle, run_callback, callback);
	if (result)
		free(callback);
	return result;
}

TWINS(cuStreamAddCallback, , _ptsz, 5000,
      (struct stream *s, void (*function)(struct stream *, CUresult, void *), void *argument, UNUSED unsigned flags),
      add_callback(STREAM(s), (struct callback){function, s, argument}))
