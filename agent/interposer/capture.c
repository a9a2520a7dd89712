// The wrappers for graph capture, during which most questions to the driver would spoil the capture,
// and for the end of a stream.
#include <stdlib.h>

#include "interposer.h"

atomic_int captures;

// A capture belongs to the stream on which it began. Others may join it and end, as NCCL's do.
static struct origin {
	CUstream stream;
	struct origin *next;
} *origins; // under streams_lock

bool is_capturing(CUstream stream)
{
	int status = 0;
	return stream != CU_STREAM_LEGACY && REAL(cuStreamIsCapturing)(stream, &status) == CUDA_SUCCESS && status;
}

// Taking the lock waits out any question that we are putting to the driver.
static bool before_capture(CUstream stream)
{
	struct origin *origin = malloc(sizeof *origin);
	if (!origin)
		return false;
	pthread_mutex_lock(&streams_lock);
	if (!captures)
		streams_mark(NULL);
	*origin = (struct origin){stream, origins};
	origins = origin;
	captures++;
	pthread_mutex_unlock(&streams_lock);
	return true;
}

static void capture_ended(CUstream stream)
{
	pthread_mutex_lock(&streams_lock);
	struct origin **link = &origins;
	while (*link && (*link)->stream != stream)
		link = &(*link)->next;
	struct origin *origin = *link;
	if (origin) {
		*link = origin->next;
		captures--;
	}
	pthread_mutex_unlock(&streams_lock);
	free(origin);
}

void capture_after_fork(void)
{
	captures = 0;
	origins = NULL;
}

#define BEGIN_CAPTURE(name, fallback)                                                                                  \
	EXPORT CUresult name(CUstream stream, ANY_PARAMETERS)                                                          \
	{                                                                                                              \
		if (!before_capture(or_default(stream, fallback)))                                                     \
			return CUDA_ERROR_OUT_OF_MEMORY;                                                               \
		CUresult result = REAL(name)(stream, ANY_ARGUMENTS);                                                   \
		if (result != CUDA_SUCCESS)                                                                            \
			capture_ended(or_default(stream, fallback));                                                   \
		return result;                                                                                         \
	}

// A capture that was invalidated ends with an error, and a call from the wrong thread ends none.
#define END_CAPTURE(name, fallback)                                                                                    \
	EXPORT CUresult name(CUstream stream, void *graph)                                                             \
	{                                                                                                              \
		bool was_capturing = is_capturing(or_default(stream, fallback));                                       \
		CUresult result = REAL(name)(stream, graph);                                                           \
		if (result == CUDA_SUCCESS || (was_capturing && !is_capturing(or_default(stream, fallback))))          \
			capture_ended(or_default(stream, fallback));                                                   \
		return result;                                                                                         \
	}

#define BOTH_FORMS(wrapper, name) wrapper(name, CU_STREAM_LEGACY) wrapper(name##_ptsz, CU_STREAM_PER_THREAD)

BOTH_FORMS(BEGIN_CAPTURE, cuStreamBeginCapture)
BOTH_FORMS(BEGIN_CAPTURE, cuStreamBeginCapture_v2)
BOTH_FORMS(BEGIN_CAPTURE, cuStreamBeginCaptureToGraph)
BOTH_FORMS(BEGIN_CAPTURE, cuStreamBeginCaptureToCig)
BOTH_FORMS(END_CAPTURE, cuStreamEndCapture)
BOTH_FORMS(END_CAPTURE, cuStreamEndCaptureToCig)

static CUresult destroy_stream(CUresult (*destroy)(CUstream), CUstream stream)
{
	if (stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
		return destroy(stream);
	pthread_mutex_lock(&streams_lock);
	streams_forget_stream(stream);
	pthread_mutex_unlock(&streams_lock);
	bool was_capturing = captures && is_capturing(stream);
	CUresult result = destroy(stream);
	if (was_capturing && result == CUDA_SUCCESS)
		capture_ended(stream);
	return result;
}

EXPORT CUresult cuStreamDestroy(CUstream stream) { return destroy_stream(REAL(cuStreamDestroy), stream); }
EXPORT CUresult cuStreamDestroy_v2(CUstream stream) { return destroy_stream(REAL(cuStreamDestroy_v2), stream); }
