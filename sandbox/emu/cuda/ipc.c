// Memory and events shared between processes. The other process gets an address and an event of its own:
// the memory stays on its maker's account, and neither data nor progress crosses over.
#include "cuda.h"

enum { IPC_MAGIC = 0xC0DA1C, EVENT_FLAGS = 6 }; // between processes, without timing

struct ipc_handle {
	uint64_t magic, size, unused[6];
};

CUresult cuEventCreate(struct event **event, unsigned flags);

API(cuIpcGetMemHandle, , 4010, struct ipc_handle *handle, uint64_t address)
{
	CURRENT(context);
	HEAP_LOCKED();
	const struct allocation *allocation = heap_find(address);
	VALID(handle && allocation && allocation->kind == PLAIN);
	*handle = (struct ipc_handle){.magic = IPC_MAGIC, .size = allocation->size};
	return CUDA_SUCCESS;
}

API(cuIpcOpenMemHandle, _v2, 11000, uint64_t *address, struct ipc_handle handle, UNUSED unsigned flags)
{
	CURRENT(context);
	VALID(address && handle.magic == IPC_MAGIC && handle.size);
	HEAP_LOCKED();
	return heap_add((struct allocation){.size = handle.size, .ordinal = context->ordinal, .context = context}, address);
}

API(cuIpcCloseMemHandle, , 4010, uint64_t address) { return memory_free(address); }

API(cuIpcGetEventHandle, , 4010, struct ipc_handle *handle, const struct event *event)
{
	VALID(handle && event && event->magic == EVENT_MAGIC && (event->flags & EVENT_FLAGS) == EVENT_FLAGS);
	*handle = (struct ipc_handle){.magic = IPC_MAGIC};
	return CUDA_SUCCESS;
}

API(cuIpcOpenEventHandle, , 4010, struct event **event, struct ipc_handle handle)
{
	VALID(handle.magic == IPC_MAGIC);
	return cuEventCreate(event, EVENT_FLAGS);
}
