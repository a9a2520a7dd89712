// The runtime's streams, events and graphs, whose handles are the driver's.
#include "standin.h"

RUNTIME cudaStreamCreate(void **stream) { return IN_CONTEXT(cuStreamCreate, stream, 0); }
RUNTIME cudaStreamCreateWithFlags(void **stream, unsigned flags) { return IN_CONTEXT(cuStreamCreate, stream, flags); }

RUNTIME cudaStreamCreateWithPriority(void **stream, unsigned flags, int priority)
{
	return IN_CONTEXT(cuStreamCreateWithPriority, stream, flags, priority);
}

RUNTIME cudaStreamDestroy(void *stream) { return STARTED(cuStreamDestroy, stream); }
RUNTIME cudaStreamQuery(void *stream) { return IN_CONTEXT(cuStreamQuery, stream); }
RUNTIME cudaStreamSynchronize(void *stream) { return IN_CONTEXT(cuStreamSynchronize, stream); }
RUNTIME cudaStreamGetFlags(void *stream, unsigned *flags) { return IN_CONTEXT(cuStreamGetFlags, stream, flags); }
RUNTIME cudaStreamGetPriority(void *stream, int *priority) { return IN_CONTEXT(cuStreamGetPriority, stream, priority); }
RUNTIME cudaStreamGetId(void *stream, uint64_t *id) { return IN_CONTEXT(cuStreamGetId, stream, id); }
RUNTIME cudaStreamWaitEvent(void *stream, void *event, unsigned flags) { return IN_CONTEXT(cuStreamWaitEvent, stream, event, flags); }
RUNTIME cudaLaunchHostFunc(void *stream, void *function, void *argument) { return IN_CONTEXT(cuLaunchHostFunc, stream, function, argument); }

RUNTIME cudaStreamAddCallback(void *stream, void *function, void *argument, unsigned flags)
{
	return IN_CONTEXT(cuStreamAddCallback, stream, function, argument, flags);
}

RUNTIME cudaEventCreate(void **event) { return IN_CONTEXT(cuEventCreate, event, 0); }
RUNTIME cudaEventCreateWithFlags(void **event, unsigned flags) { return IN_CONTEXT(cuEventCreate, event, flags); }
RUNTIME cudaEventDestroy(void *event) { return STARTED(cuEventDestroy, event); }
RUNTIME cudaEventRecord(void *event, void *stream) { return IN_CONTEXT(cuEventRecord, event, stream); }
RUNTIME cudaEventQuery(void *event) { return STARTED(cuEventQuery, event); }
RUNTIME cudaEventSynchronize(void *event) { return STARTED(cuEventSynchronize, event); }
RUNTIME cudaEventElapsedTime(float *ms, void *start, void *end) { return STARTED(cuEventElapsedTime, ms, start, end); }

RUNTIME cudaEventRecordWithFlags(void *event, void *stream, unsigned flags)
{
	return IN_CONTEXT(cuEventRecordWithFlags, event, stream, flags);
}

RUNTIME cudaThreadExchangeStreamCaptureMode(int *mode) { return STARTED(cuThreadExchangeStreamCaptureMode, mode); }
RUNTIME cudaStreamBeginCapture(void *stream, int mode) { return IN_CONTEXT(cuStreamBeginCapture, stream, mode); }
RUNTIME cudaStreamEndCapture(void *stream, void **graph) { return IN_CONTEXT(cuStreamEndCapture, stream, graph); }
RUNTIME cudaStreamIsCapturing(void *stream, int *status) { return IN_CONTEXT(cuStreamIsCapturing, stream, status); }

RUNTIME cudaStreamGetCaptureInfo_v2(void *stream, int *status, uint64_t *id, void **graph, void *nodes, size_t *count)
{
	return IN_CONTEXT(cuStreamGetCaptureInfo, stream, status, id, graph, nodes, count);
}

RUNTIME cudaStreamGetCaptureInfo(void *stream, int *status, uint64_t *id)
{
	return cudaStreamGetCaptureInfo_v2(stream, status, id, NULL, NULL, NULL);
}

RUNTIME cudaGraphInstantiateWithFlags(void **executable, void *graph, uint64_t flags)
{
	return IN_CONTEXT(cuGraphInstantiateWithFlags, executable, graph, flags);
}

// CUDA 11 and 12 disagree about the parameters that follow.
RUNTIME cudaGraphInstantiate(void **executable, void *graph) { return cudaGraphInstantiateWithFlags(executable, graph, 0); }

RUNTIME cudaGraphLaunch(void *executable, void *stream)
{
	contents_note_kernel();
	return IN_CONTEXT(cuGraphLaunch, executable, stream);
}

RUNTIME cudaGraphCreate(void **graph, unsigned flags) { return STARTED(cuGraphCreate, graph, flags); }
RUNTIME cudaGraphClone(void **clone, void *graph) { return STARTED(cuGraphClone, clone, graph); }
RUNTIME cudaGraphGetNodes(void *graph, void **nodes, size_t *count) { return STARTED(cuGraphGetNodes, graph, nodes, count); }
RUNTIME cudaGraphUpload(void *executable, void *stream) { return IN_CONTEXT(cuGraphUpload, executable, stream); }
RUNTIME cudaGraphDestroy(void *graph) { return STARTED(cuGraphDestroy, graph); }
RUNTIME cudaGraphExecDestroy(void *executable) { return STARTED(cuGraphExecDestroy, executable); }
