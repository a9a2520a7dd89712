// Modules, kernels and host functions. No device code runs: a kernel is only a length of time.
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cuda.h"

#define FAULTING_KERNEL UINT64_MAX
#define LONGEST_KERNEL_NS (UINT64_C(1) << 50) // 13 days; keeps a full queue's sum within 64 bits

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

static bool start_host_thread(struct cuda_context *context)
{
	sigset_t all, before;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_t thread;
	bool started = !pthread_create(&thread, NULL, run_host_calls, context) && !pthread_detach(thread);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return started;
}

// A gate holds back the commands behind it until the function has returned.
static CUresult enqueue_host_call(struct stream *stream, const struct work *work)
{
	struct cuda_context *context = stream->context;
	TRY(enqueue(stream, GATE, 0));
	struct host_call *call = malloc(sizeof *call);
	if (!call || (!context->calls && !start_host_thread(context))) {
		free(call);
		process_fail(self, CUDA_ERROR_OUT_OF_MEMORY);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	*call = (struct host_call){context->shared->issued, work->function, work->argument, NULL};
	*context->calls_end = call;
	context->calls_end = &call->next;
	return CUDA_SUCCESS;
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

static CUresult launch(void *function, bool sized, struct stream *handle, void **parameters, void **extra)
{
	CURRENT(context);
	REQUIRE(function, CUDA_ERROR_INVALID_HANDLE);
	VALID(sized);
	uint64_t ns = kernel_length(parameters, extra);
	// This path takes no lock and writes nothing, so that it can show what an interposer costs.
	if (!ns && !captures_open && !context->locked)
		return CUDA_SUCCESS;
	return submit(handle, &(struct work){.kind = KERNEL, .ns = ns});
}

#define LAUNCH_PARAMETERS \
	void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, \
		unsigned block_z, UNUSED unsigned shared_bytes, struct stream *s, void **parameters
#define SIZED (grid_x && grid_y && grid_z && block_x && block_y && block_z)

struct launch_config {
	unsigned grid[3], block[3], shared_bytes;
	struct stream *stream;
};

TWINS(cuLaunchKernel, , _ptsz, 4000, (LAUNCH_PARAMETERS, void **extra), launch(function, SIZED, STREAM(s), parameters, extra))
TWINS(cuLaunchCooperativeKernel, , _ptsz, 9000, (LAUNCH_PARAMETERS), launch(function, SIZED, STREAM(s), parameters, NULL))
TWINS(cuLaunchKernelEx, , _ptsz, 11060, (const struct launch_config *config, void *function, void **parameters, void **extra),
      config ? launch(function, config->grid[0] && config->block[0], STREAM(config->stream), parameters, extra)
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

// Modules and functions hold nothing, but callers may tell them apart by handle.
static CUresult new_handle(uintptr_t *handle, const void *source)
{
	static atomic_uintptr_t last = 0x10000;
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED);
	VALID(handle && source);
	*handle = last += 16;
	return CUDA_SUCCESS;
}

API(cuModuleLoadData, , 2000, uintptr_t *module, const void *image)
{
	CURRENT(context);
	return new_handle(module, image);
}

API(cuModuleLoad, , 2000, uintptr_t *module, const char *path)
{
	TRY(cuModuleLoadData(module, path));
	return access(path, R_OK) ? CUDA_ERROR_FILE_NOT_FOUND : CUDA_SUCCESS;
}

API(cuModuleLoadDataEx, , 2010, uintptr_t *module, const void *image) { return cuModuleLoadData(module, image); }
API(cuModuleLoadFatBinary, , 2000, uintptr_t *module, const void *image) { return cuModuleLoadData(module, image); }
API(cuLibraryLoadData, , 12000, uintptr_t *library, const void *image) { return new_handle(library, image); }
API(cuLibraryGetModule, , 12000, uintptr_t *module, void *library) { return new_handle(module, library); }
API(cuKernelGetFunction, , 12000, uintptr_t *function, void *kernel) { return new_handle(function, kernel); }
API(cuModuleUnload, , 2000, void *module) { return module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE; }
API(cuLibraryUnload, , 12000, void *library) { return cuModuleUnload(library); }
API(cuFuncSetAttribute, , 9000, void *function) { return function ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE; }
API(cuFuncSetCacheConfig, , 3000, void *function) { return cuFuncSetAttribute(function); }

API(cuModuleGetFunction, , 2000, uintptr_t *function, void *module, const char *name)
{
	REQUIRE(module, CUDA_ERROR_INVALID_HANDLE);
	return new_handle(function, name);
}

API(cuLibraryGetKernel, , 12000, uintptr_t *kernel, void *library, const char *name)
{
	return cuModuleGetFunction(kernel, library, name);
}

API(cuFuncGetAttribute, , 2020, int *value, int attribute, void *function)
{
	enum { MAX_THREADS_PER_BLOCK = 0 };
	VALID(value && function);
	*value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0;
	return CUDA_SUCCESS;
}

API(cuOccupancyMaxActiveBlocksPerMultiprocessor, , 6050, int *blocks, void *function, int block_size)
{
	VALID(blocks && function && block_size > 0);
	*blocks = MIN(32, 2048 / block_size);
	return CUDA_SUCCESS;
}
