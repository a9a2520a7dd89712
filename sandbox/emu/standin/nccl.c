// NCCL for a group of one rank, in which every collective is a copy. A share is one GPU, and NCCL itself
// refuses two ranks on one GPU.
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum status { NCCL_SUCCESS, NCCL_CUDA_ERROR, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE };
#define NCCL EXPORT enum status

struct unique_id {
	char bytes[128];
};

EXPORT const char *ncclGetErrorString(enum status status)
{
	return status == NCCL_SUCCESS ? "no error" : status == NCCL_CUDA_ERROR ? "unhandled cuda error" : "not emulated";
}

EXPORT const char *ncclGetLastError(void) { return ""; }

NCCL ncclGetUniqueId(struct unique_id *id)
{
	memset(id, 0, sizeof *id);
	return NCCL_SUCCESS;
}

NCCL ncclCommInitRank(struct handle **group, int ranks)
{
	if (ranks == 1)
		return handle_new(group) ? NCCL_SUCCESS : NCCL_CUDA_ERROR;
	standin_refuse("NCCL with several ranks (Gloo works)");
	return NCCL_INVALID_USAGE;
}

NCCL ncclCommInitRankConfig(struct handle **group, int ranks) { return ncclCommInitRank(group, ranks); }
NCCL ncclCommInitRankScalable(struct handle **group, int ranks) { return ncclCommInitRank(group, ranks); }
NCCL ncclCommInitAll(struct handle **groups, int ranks) { return ncclCommInitRank(groups, ranks); }

NCCL ncclCommSplit(UNUSED void *parent, int colour, UNUSED int key, struct handle **group)
{
	*group = NULL;
	return colour < 0 ? NCCL_SUCCESS : ncclCommInitRank(group, 1);
}

NCCL ncclCommDestroy(struct handle *group)
{
	free(group);
	return NCCL_SUCCESS;
}

NCCL ncclCommAbort(struct handle *group) { return ncclCommDestroy(group); }
ACCEPTED(ncclCommFinalize)
ACCEPTED(ncclGroupStart)
ACCEPTED(ncclGroupEnd)

#define ANSWER(name, value) \
	NCCL name(UNUSED void *group, int *answer) \
	{ \
		*answer = value; \
		return NCCL_SUCCESS; \
	}

ANSWER(ncclCommCount, 1)
ANSWER(ncclCommUserRank, 0)
ANSWER(ncclCommGetAsyncError, NCCL_SUCCESS)

static enum status copy(const void *from, void *to, size_t count, unsigned type, void *stream)
{
	static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
	if (type >= COUNT(sizes))
		return NCCL_INVALID_ARGUMENT;
	return from != to && cudaMemcpyAsync(to, from, count * sizes[type], DEVICE_TO_DEVICE, stream) ? NCCL_CUDA_ERROR : NCCL_SUCCESS;
}

#define COLLECTIVE(name, ...) \
	NCCL name(const void *from, void *to, size_t count, unsigned type, __VA_ARGS__, void *stream) \
	{ \
		return copy(from, to, count, type, stream); \
	}

COLLECTIVE(ncclAllGather, UNUSED void *group)
COLLECTIVE(ncclAlltoAll, UNUSED void *group)
COLLECTIVE(ncclAllReduce, UNUSED int operation, UNUSED void *group)
COLLECTIVE(ncclBroadcast, UNUSED int root, UNUSED void *group)
COLLECTIVE(ncclReduce, UNUSED int operation, UNUSED int root, UNUSED void *group)
COLLECTIVE(ncclReduceScatter, UNUSED int operation, UNUSED void *group)
ACCEPTED(ncclBcast) // in place
