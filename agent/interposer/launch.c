// The wrappers for launches and syncs.
#include "interposer.h"

// The usual launch reads a few words that rarely change, and writes one that is its thread's own.
static inline bool may_go_at_once(struct lane *lane, CUstream stream)
{
	if (!lane || lane->stream != stream || !PEEK(lane->live) || !PEEK(burst_is_open) || PEEK(captures) ||
	    PEEK(always_checked))
		return false;
	uint32_t gate = PEEK(page->gate);
	bool paced = (gate & GATE_PACE) || PEEK(always_paced);
	return !(gate & GATE_HOLD) && (!paced || PEEK(lane->launched) < PEEK(lane->allowed));
}

// During a capture, events are the only safe way to follow the launches that really run.
static void mark_during_capture(struct lane *lane)
{
	pthread_mutex_lock(&streams_lock);
	lane_mark(lane);
	pthread_mutex_unlock(&streams_lock);
}

// Counting after the call means that whoever sees the count can ask the driver about the launch.
static inline CUresult after_launch(struct lane *lane, CUresult result)
{
	if (lane && result == CUDA_SUCCESS) {
		POKE(lane->launched, PEEK(lane->launched) + 1);
		if (PEEK(captures))
			mark_during_capture(lane);
	} else if (lane) {
		POKE(lane->allowed, 0);
	}
	return result;
}

#define LAUNCH(name, parameters, arguments, stream, fallback)                                                          \
	EXPORT CUresult name parameters                                                                                \
	{                                                                                                              \
		struct lane *lane = last_lane;                                                                         \
		CUstream target = or_default(stream, fallback);                                                        \
		if (may_go_at_once(lane, target))                                                                      \
			return after_launch(lane, REAL(name) arguments);                                               \
		if (!gate_pass(target, &lane))                                                                         \
			return CUDA_ERROR_OUT_OF_MEMORY;                                                               \
		return after_launch(lane, RECLAIMING(CURRENT_DEVICE, 0, REAL(name) arguments));                        \
	}

#define LAUNCHES(name, parameters, arguments, stream)                                                                  \
	LAUNCH(name, parameters, arguments, stream, CU_STREAM_LEGACY)                                                  \
	LAUNCH(name##_ptsz, parameters, arguments, stream, CU_STREAM_PER_THREAD)

#define KERNEL_PARAMETERS                                                                                              \
	void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,                  \
		unsigned shared, CUstream stream, void **values
#define KERNEL_ARGUMENTS function, gx, gy, gz, bx, by, bz, shared, stream, values

LAUNCHES(cuLaunchKernel, (KERNEL_PARAMETERS, void **extra), (KERNEL_ARGUMENTS, extra), stream)
LAUNCHES(cuLaunchCooperativeKernel, (KERNEL_PARAMETERS), (KERNEL_ARGUMENTS), stream)
LAUNCHES(cuLaunchKernelEx, (const struct launch_config *config, void *function, void **values, void **extra),
	 (config, function, values, extra), config ? config->stream : NULL)
LAUNCHES(cuGraphLaunch, (void *graph, CUstream stream), (graph, stream), stream)
LAUNCH(cuLaunch, (void *function), (function), NULL, CU_STREAM_LEGACY)
LAUNCH(cuLaunchGrid, (void *function, int width, int height), (function, width, height), NULL, CU_STREAM_LEGACY)
LAUNCH(cuLaunchGridAsync, (void *function, int width, int height, CUstream stream), (function, width, height, stream),
       stream, CU_STREAM_LEGACY)
LAUNCH(cuLaunchCooperativeKernelMultiDevice, (void *list, unsigned count, unsigned flags), (list, count, flags), NULL,
       CU_STREAM_LEGACY)

// For a query, only success says that something has finished.
static CUresult after_sync(CUresult result)
{
	if (result == CUDA_SUCCESS && page) {
		burst_settle();
		pools_after_sync();
	}
	return result;
}

#define SYNC(name, parameters, arguments)                                                                              \
	EXPORT CUresult name parameters { return after_sync(REAL(name) arguments); }

// The usual sync covers the stream of the thread's last launch, which saves asking the driver about it.
static CUresult after_sync_of(CUstream stream, CUresult result)
{
	struct lane *lane = last_lane;
	if (result == CUDA_SUCCESS && lane && (!stream || stream == lane->stream))
		raise_to(&lane->finished, lane->launched);
	return after_sync(result);
}

#define STREAM_SYNC(name, fallback)                                                                                    \
	EXPORT CUresult name(CUstream stream) { return after_sync_of(or_default(stream, fallback), REAL(name)(stream)); }

EXPORT CUresult cuCtxSynchronize(void) { return after_sync_of(NULL, REAL(cuCtxSynchronize)()); }

SYNC(cuCtxSynchronize_v2, (CUcontext context), (context))
STREAM_SYNC(cuStreamSynchronize, CU_STREAM_LEGACY)
STREAM_SYNC(cuStreamSynchronize_ptsz, CU_STREAM_PER_THREAD)
STREAM_SYNC(cuStreamQuery, CU_STREAM_LEGACY)
STREAM_SYNC(cuStreamQuery_ptsz, CU_STREAM_PER_THREAD)
SYNC(cuEventSynchronize, (CUevent event), (event))
SYNC(cuEventQuery, (CUevent event), (event))

// To pageable memory this copy blocks, and some programs have no other sync.
SYNC(cuMemcpyDtoHAsync_v2, (uintptr_t a, ANY_PARAMETERS), (a, ANY_ARGUMENTS))
SYNC(cuMemcpyDtoHAsync_v2_ptsz, (uintptr_t a, ANY_PARAMETERS), (a, ANY_ARGUMENTS))

#define COPY(name)                                                                                                     \
	SYNC(name, (uintptr_t a, ANY_PARAMETERS), (a, ANY_ARGUMENTS))                                                  \
	SYNC(name##_ptds, (uintptr_t a, ANY_PARAMETERS), (a, ANY_ARGUMENTS))

COPY(cuMemcpy)
COPY(cuMemcpyPeer)
COPY(cuMemcpy3DPeer)
COPY(cuMemcpyHtoD_v2)
COPY(cuMemcpyDtoH_v2)
COPY(cuMemcpyDtoD_v2)
COPY(cuMemcpyHtoA_v2)
COPY(cuMemcpyAtoH_v2)
COPY(cuMemcpyAtoD_v2)
COPY(cuMemcpyDtoA_v2)
COPY(cuMemcpyAtoA_v2)
COPY(cuMemcpy2D_v2)
COPY(cuMemcpy2DUnaligned_v2)
COPY(cuMemcpy3D_v2)
