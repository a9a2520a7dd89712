// The wrappers for the life of contexts, whose end takes streams and memory with it.
#include "interposer.h"

enum { DEVICES = 64, NOT_PRIMARY = -1 };

static CUcontext _Atomic primary[DEVICES]; // those that are charged for
static atomic_int retained[DEVICES];
static pthread_mutex_t primary_lock = PTHREAD_MUTEX_INITIALIZER, contexts_lock = PTHREAD_MUTEX_INITIALIZER;

void contexts_after_fork(void)
{
	pthread_mutex_init(&primary_lock, NULL);
	pthread_mutex_init(&contexts_lock, NULL);
	for (int i = 0; i < DEVICES; i++) {
		primary[i] = NULL;
		retained[i] = 0;
	}
}

static CUresult switched(CUresult result)
{
	streams_context_changed();
	return result;
}

CUresult cuCtxSetCurrent(CUcontext context) { return switched(REAL(cuCtxSetCurrent)(context)); }
EXPORT CUresult cuCtxPushCurrent_v2(CUcontext context) { return switched(REAL(cuCtxPushCurrent_v2)(context)); }
EXPORT CUresult cuCtxPopCurrent_v2(CUcontext *context) { return switched(REAL(cuCtxPopCurrent_v2)(context)); }

// before_creation takes contexts_lock, unless it refuses.
static bool before_creation(void)
{
	pthread_mutex_lock(&contexts_lock);
	if (attach() ? ledger_open_context() : !locked_out())
		return true;
	pthread_mutex_unlock(&contexts_lock);
	return false;
}

EXPORT CUresult cuCtxDestroy_v2(CUcontext context);
EXPORT CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device);

// The program may ask at once how much is free, and size itself by the answer.
static void notice_memory_given_back(void)
{
	if (page && annex->excess)
		await_measurement();
}

// Only the driver knows a context's size, and the program may fill its share straight away.
static bool new_context_fits(void)
{
	await_measurement();
	return !page->overdraft || pools_make_room(page->overdraft) || ledger_refuse(ledger_job_total(page));
}

// after_creation undoes a context that has taken the neighbours' memory. primary_of is NOT_PRIMARY, or its device.
static CUresult after_creation(CUresult result, CUcontext *context, CUdevice primary_of)
{
	if (page && result != CUDA_SUCCESS) {
		ledger_close_context();
	} else if (page && !new_context_fits()) {
		if (primary_of == NOT_PRIMARY)
			REAL(cuCtxDestroy_v2)(*context);
		else
			REAL(cuDevicePrimaryCtxRelease_v2)(primary_of);
		*context = NULL;
		ledger_close_context();
		notice_memory_given_back();
		result = CUDA_ERROR_OUT_OF_MEMORY;
	}
	pthread_mutex_unlock(&contexts_lock);
	return switched(result);
}

#define CREATE(name, parameters, arguments)                                                                            \
	EXPORT CUresult name parameters                                                                                \
	{                                                                                                              \
		if (!seat_allows(device))                                                                              \
			return CUDA_ERROR_INVALID_DEVICE;                                                              \
		if (!before_creation())                                                                                \
			return CUDA_ERROR_OUT_OF_MEMORY;                                                               \
		return after_creation(RECLAIMING(device, 0, REAL(name) arguments), context, NOT_PRIMARY);              \
	}

CREATE(cuCtxCreate_v2, (CUcontext * context, unsigned flags, CUdevice device), (context, flags, device))
CREATE(cuCtxCreate_v3, (CUcontext * context, void *affinities, int count, unsigned flags, CUdevice device),
       (context, affinities, count, flags, device))
CREATE(cuCtxCreate_v4, (CUcontext * context, void *options, unsigned flags, CUdevice device),
       (context, options, flags, device))

// A device's primary context is charged once, however many threads retain it at the same time.
EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	if (!seat_allows(device))
		return CUDA_ERROR_INVALID_DEVICE;
	if ((unsigned)device >= DEVICES)
		return REAL(cuDevicePrimaryCtxRetain)(context, device);
	CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
	pthread_mutex_lock(&primary_lock);
	if (primary[device])
		result = REAL(cuDevicePrimaryCtxRetain)(context, device);
	else if (before_creation())
		result = after_creation(RECLAIMING(device, 0, REAL(cuDevicePrimaryCtxRetain)(context, device)), context, device);
	if (result == CUDA_SUCCESS && page) {
		primary[device] = *context;
		retained[device]++;
	}
	pthread_mutex_unlock(&primary_lock);
	return result;
}

// A larger stack or heap for kernels takes memory at once, in amounts that only the driver knows.
EXPORT CUresult cuCtxSetLimit(int limit, size_t value)
{
	size_t before;
	bool changes = page && REAL(cuCtxGetLimit)(&before, limit) == CUDA_SUCCESS && value != before;
	CUresult result = RECLAIMING(CURRENT_DEVICE, 0, REAL(cuCtxSetLimit)(limit, value));
	if (result != CUDA_SUCCESS || !changes)
		return result;
	if (value < before) {
		notice_memory_given_back();
		return result;
	}
	uint64_t excess = annex->excess;
	await_measurement();
	if (annex->excess <= excess || pools_make_room(0))
		return result;
	ledger_refuse(ledger_job_total(page));
	REAL(cuCtxSetLimit)(limit, before);
	await_measurement();
	return CUDA_ERROR_OUT_OF_MEMORY;
}

static void forget_streams(CUcontext context)
{
	pthread_mutex_lock(&streams_lock);
	streams_forget_context(context);
	pthread_mutex_unlock(&streams_lock);
}

static void context_ended(CUcontext context)
{
	pthread_mutex_lock(&contexts_lock);
	ledger_drop_context(context);
	ledger_close_context();
	notice_memory_given_back();
	pthread_mutex_unlock(&contexts_lock);
}

static CUresult destroy(CUresult (*real)(CUcontext), CUcontext context)
{
	if (!page || !context)
		return real(context);
	forget_streams(context);
	CUresult result = real(context);
	if (result == CUDA_SUCCESS)
		context_ended(context);
	return switched(result);
}

EXPORT CUresult cuCtxDestroy(CUcontext context) { return destroy(REAL(cuCtxDestroy), context); }
EXPORT CUresult cuCtxDestroy_v2(CUcontext context) { return destroy(REAL(cuCtxDestroy_v2), context); }
EXPORT CUresult cuCtxDetach(CUcontext context) { return destroy(REAL(cuCtxDetach), context); }

// A green context's streams cannot be told from others. Lanes come back with their next launch.
EXPORT CUresult cuGreenCtxDestroy(void *context)
{
	forget_streams(NULL);
	return switched(REAL(cuGreenCtxDestroy)(context));
}

// Libraries retain and release the primary context in passing. Only the last release ends it.
static CUresult end_primary(CUresult (*real)(CUdevice), CUdevice device, bool reset)
{
	CUcontext context = (unsigned)device < DEVICES ? primary[device] : NULL;
	if (!page || !context)
		return real(device);
	if (reset || --retained[device] <= 0)
		forget_streams(context);
	CUresult result = real(device);
	if (result != CUDA_SUCCESS)
		return result;
	unsigned flags;
	int active = 0;
	// A context that was reset is still retained, and comes back when it is next used.
	if (reset && retained[device] > 0)
		ledger_drop_context(context);
	else if (REAL(cuDevicePrimaryCtxGetState)(device, &flags, &active) == CUDA_SUCCESS && !active &&
		 atomic_exchange(&primary[device], NULL))
		context_ended(context);
	return result;
}

#define END_PRIMARY(name, reset)                                                                                       \
	EXPORT CUresult name(CUdevice device) { return end_primary(REAL(name), device, reset); }

END_PRIMARY(cuDevicePrimaryCtxRelease, false)
END_PRIMARY(cuDevicePrimaryCtxRelease_v2, false)
END_PRIMARY(cuDevicePrimaryCtxReset, true)
END_PRIMARY(cuDevicePrimaryCtxReset_v2, true)
