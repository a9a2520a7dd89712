// cuFFT, as PyTorch uses it. A transform is taken for one pass over its data for each dimension.
#include "standin.h"

enum status { FFT_SUCCESS, FFT_INVALID_PLAN, FFT_ALLOC_FAILED, FFT_EXEC_FAILED = 6 };
#define FFT EXPORT enum status

// A plan's handle is its place here. PyTorch caches up to 4,096.
static struct plan {
	atomic_bool taken;
	void *stream;
	double bytes;
} plans[8192];

#define PLAN(handle) \
	if ((handle) >= COUNT(plans) || !plans[handle].taken) \
		return FFT_INVALID_PLAN; \
	struct plan *plan = &plans[handle]

FFT cufftCreate(unsigned *handle)
{
	for (*handle = 1; *handle < COUNT(plans); ++*handle)
		if (!atomic_exchange(&plans[*handle].taken, true))
			return FFT_SUCCESS;
	return FFT_ALLOC_FAILED;
}

FFT cufftDestroy(unsigned handle)
{
	PLAN(handle);
	plan->stream = NULL;
	plan->taken = false;
	return FFT_SUCCESS;
}

FFT cufftSetStream(unsigned handle, void *stream)
{
	PLAN(handle);
	plan->stream = stream;
	return FFT_SUCCESS;
}

ACCEPTED(cufftSetAutoAllocation)
ACCEPTED(cufftSetWorkArea)

#define LAYOUT(name) UNUSED int64_t *name##_sizes, UNUSED int64_t name##_stride, UNUSED int64_t name##_distance, UNUSED int name##_type

FFT cufftXtMakePlanMany(unsigned handle, int rank, const int64_t *sizes, LAYOUT(input), LAYOUT(output), int64_t batch, size_t *workspace)
{
	PLAN(handle);
	plan->bytes = 2.0 * sizeof(float) * rank * batch;
	for (int i = 0; i < rank; i++)
		plan->bytes *= sizes[i];
	*workspace = 0;
	return FFT_SUCCESS;
}

FFT cufftXtExec(unsigned handle)
{
	PLAN(handle);
	return occupy(plan->stream, length_of_pass(plan->bytes)) ? FFT_EXEC_FAILED : FFT_SUCCESS;
}
