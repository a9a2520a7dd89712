// Contexts, and each thread's stack of them. A context's struct is never freed, so a stale handle is safe.
#include <stdlib.h>

#include "cuda.h"

enum { STACK_DEPTH = 32, LIMITS = 16, STACK_LIMIT = 0, DEFAULT_STACK = 1024, LARGEST_STACK = 512 * 1024 };

static struct cuda_context primaries[MAX_GPUS];
static size_t limits[LIMITS] = {DEFAULT_STACK, MIB, 8 * MIB}; // stack, printf buffer, malloc heap
static __thread struct cuda_context *current __attribute__((tls_model("initial-exec"))); // read at every launch
static __thread struct cuda_context *below[STACK_DEPTH];
static __thread int depth;

static CUresult check_context(const struct cuda_context *context)
{
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED);
	REQUIRE(context && context->magic == CONTEXT_MAGIC, CUDA_ERROR_INVALID_CONTEXT);
	return context->shared ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult context_current(struct cuda_context **context)
{
	*context = current;
	TRY(check_context(*context));
	return self->error;
}

// start and stop need the heap's lock, which also guards the counts of primary contexts.
static CUresult start(struct cuda_context *context, int ordinal)
{
	LOCKED_FRESH();
	TRY(self->error);
	struct context *shared;
	TRY(context_open(self, ordinal, &shared));
	*context = (struct cuda_context){
		.magic = CONTEXT_MAGIC,
		.ordinal = ordinal,
		.retained = context->retained,
		.flags = context->flags,
		.shared = shared,
		.legacy = {.magic = STREAM_MAGIC, .context = context},
		.calls_end = &context->calls,
	};
	return CUDA_SUCCESS;
}

static void stop(struct cuda_context *context)
{
	if (!context->shared)
		return;
	heap_free_context(context);
	LOCKED();
	for (struct stream *stream = context->streams; stream; stream = stream->next)
		stream->magic = 0;
	for (struct event *event = context->events; event; event = event->next)
		event->magic = 0;
	context_close(context->shared);
	context->shared = NULL;
	self->holdings[context->ordinal].bytes -= emu->config.settings.context_bytes + context->stack_bytes + context->module_bytes;
}

static CUresult synchronize(struct cuda_context *context)
{
	TRY(check_context(context));
	LOCKED();
	TRY(capture_check_context(context));
	return await(context, context->shared->issued);
}

API(cuCtxPushCurrent, _v2, 4000, struct cuda_context *context)
{
	TRY(check_context(context));
	REQUIRE(depth < STACK_DEPTH, CUDA_ERROR_OUT_OF_MEMORY);
	below[depth++] = current;
	current = context;
	return CUDA_SUCCESS;
}

API(cuCtxPopCurrent, _v2, 4000, struct cuda_context **popped)
{
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED);
	REQUIRE(current, CUDA_ERROR_INVALID_CONTEXT);
	if (popped)
		*popped = current;
	current = depth ? below[--depth] : NULL;
	return CUDA_SUCCESS;
}

API(cuCtxSetCurrent, , 4000, struct cuda_context *context)
{
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED);
	REQUIRE(!context || context->magic == CONTEXT_MAGIC, CUDA_ERROR_INVALID_CONTEXT);
	if (!context && current)
		return cuCtxPopCurrent_v2(NULL);
	current = context;
	return CUDA_SUCCESS;
}

API(cuCtxGetCurrent, , 4000, struct cuda_context **context)
{
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED);
	VALID(context);
	*context = current;
	return CUDA_SUCCESS;
}

API(cuCtxCreate, _v2, 3020, struct cuda_context **created, unsigned flags, int ordinal)
{
	TRY(check_device(ordinal));
	VALID(created);
	struct cuda_context *context = calloc(1, sizeof *context);
	REQUIRE(context, CUDA_ERROR_OUT_OF_MEMORY);
	context->flags = flags;
	HEAP_LOCKED();
	CUresult result = start(context, ordinal);
	if (result) {
		free(context);
		return result;
	}
	*created = context;
	return cuCtxPushCurrent_v2(context);
}

API(cuCtxCreate, _v3, 11040, struct cuda_context **created, UNUSED void *affinity, UNUSED int count, unsigned flags, int ordinal)
{
	return cuCtxCreate_v2(created, flags, ordinal);
}

API(cuCtxCreate, _v4, 12050, struct cuda_context **created, UNUSED void *parameters, unsigned flags, int ordinal)
{
	return cuCtxCreate_v2(created, flags, ordinal);
}

API(cuCtxDestroy, _v2, 4000, struct cuda_context *context)
{
	TRY(check_context(context));
	REQUIRE(context != &primaries[context->ordinal], CUDA_ERROR_INVALID_CONTEXT);
	synchronize(context);
	HEAP_LOCKED();
	stop(context);
	return context == current ? cuCtxPopCurrent_v2(NULL) : CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxRetain, , 7000, struct cuda_context **context, int ordinal)
{
	TRY(check_device(ordinal));
	VALID(context);
	HEAP_LOCKED();
	struct cuda_context *primary = &primaries[ordinal];
	if (!primary->shared)
		TRY(start(primary, ordinal));
	primary->retained++;
	*context = primary;
	return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxRelease, _v2, 11000, int ordinal)
{
	TRY(check_device(ordinal));
	struct cuda_context *primary = &primaries[ordinal];
	if (primary->retained == 1)
		synchronize(primary);
	HEAP_LOCKED();
	REQUIRE(primary->retained, CUDA_ERROR_INVALID_CONTEXT);
	if (--primary->retained == 0)
		stop(primary);
	return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxReset, _v2, 11000, int ordinal)
{
	TRY(check_device(ordinal));
	synchronize(&primaries[ordinal]);
	HEAP_LOCKED();
	stop(&primaries[ordinal]);
	return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxSetFlags, _v2, 11000, int ordinal, unsigned flags)
{
	TRY(check_device(ordinal));
	primaries[ordinal].flags = flags;
	return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxRelease, , 7000, int ordinal) { return cuDevicePrimaryCtxRelease_v2(ordinal); }
API(cuDevicePrimaryCtxReset, , 7000, int ordinal) { return cuDevicePrimaryCtxReset_v2(ordinal); }

API(cuDevicePrimaryCtxGetState, , 7000, int ordinal, unsigned *flags, int *active)
{
	TRY(check_device(ordinal));
	VALID(flags && active);
	*flags = primaries[ordinal].flags;
	*active = primaries[ordinal].shared != NULL;
	return CUDA_SUCCESS;
}

API(cuCtxGetDevice, _v2, 13000, int *ordinal, struct cuda_context *context)
{
	context = context ? context : current;
	TRY(check_context(context));
	VALID(ordinal);
	*ordinal = context->ordinal;
	return CUDA_SUCCESS;
}

API(cuCtxGetDevice, , 2000, int *ordinal) { return cuCtxGetDevice_v2(ordinal, NULL); }

API(cuCtxSynchronize, _v2, 13000, struct cuda_context *context)
{
	TRY(synchronize(context ? context : current));
	pools_trim();
	return CUDA_SUCCESS;
}

API(cuCtxSynchronize, , 2000, void) { return cuCtxSynchronize_v2(NULL); }

API(cuCtxGetFlags, , 7000, unsigned *flags)
{
	CURRENT(context);
	VALID(flags);
	*flags = context->flags;
	return CUDA_SUCCESS;
}

API(cuCtxGetApiVersion, , 3020, struct cuda_context *context, unsigned *version)
{
	TRY(check_context(context ? context : current));
	VALID(version);
	*version = 3020;
	return CUDA_SUCCESS;
}

// Each thread that the device can hold has a stack. Those of the default size are part of the context's memory.
static CUresult resize_stacks(struct cuda_context *context, size_t size)
{
	enum { THREADS_PER_SM = 2048 };
	VALID(size <= LARGEST_STACK);
	LOCKED_FRESH();
	uint64_t bytes = (MAX(size, DEFAULT_STACK) - DEFAULT_STACK) * THREADS_PER_SM * device_sms(context->shared->device);
	if (bytes > context->stack_bytes)
		REQUIRE(memory_charge(self, context->ordinal, bytes - context->stack_bytes), CUDA_ERROR_OUT_OF_MEMORY);
	else
		self->holdings[context->ordinal].bytes -= context->stack_bytes - bytes;
	context->stack_bytes = bytes;
	return CUDA_SUCCESS;
}

CUresult module_take_memory(struct cuda_context *context)
{
	LOCKED_FRESH();
	REQUIRE(memory_charge(self, context->ordinal, emu->config.settings.module_bytes), CUDA_ERROR_OUT_OF_MEMORY);
	context->module_bytes += emu->config.settings.module_bytes;
	return CUDA_SUCCESS;
}

// A module is taken to be the current context's.
void module_give_back_memory(void)
{
	if (check_context(current))
		return;
	LOCKED();
	uint64_t bytes = MIN(current->module_bytes, emu->config.settings.module_bytes);
	current->module_bytes -= bytes;
	self->holdings[current->ordinal].bytes -= bytes;
}

API(cuCtxSetLimit, , 3010, unsigned limit, size_t value)
{
	CURRENT(context);
	VALID(limit < LIMITS);
	if (limit == STACK_LIMIT)
		TRY(resize_stacks(context, value));
	limits[limit] = value;
	return CUDA_SUCCESS;
}

API(cuCtxGetLimit, , 3010, size_t *value, unsigned limit)
{
	CURRENT(context);
	VALID(value && limit < LIMITS);
	*value = limits[limit];
	return CUDA_SUCCESS;
}

API(cuCtxGetStreamPriorityRange, , 5050, int *least, int *greatest)
{
	CURRENT(context);
	if (least)
		*least = 0;
	if (greatest)
		*greatest = -5;
	return CUDA_SUCCESS;
}
