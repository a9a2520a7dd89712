// Small calls that PyTorch, TensorFlow and JAX look up, and that belong to no larger part of the driver.
#include "cuda.h"

// Unlike cuPointerGetAttribute, this takes any address, and gives zeros for one that CUDA does not know.
API(cuPointerGetAttributes, , 7000, unsigned count, const int *attributes, void **values, uint64_t address)
{
	enum { MEMORY_TYPE = 2, IS_MANAGED = 8, ORDINAL = 9 };
	enum { HOST_MEMORY = 1, DEVICE_MEMORY };
	TRY(check_device(0));
	VALID(attributes && values);
	bool pinned = host_pinned(address);
	HEAP_LOCKED();
	const struct allocation *allocation = heap_find(address);
	for (unsigned i = 0; i < count; i++) {
		int *value = values[i];
		if (attributes[i] == MEMORY_TYPE)
			*value = allocation ? DEVICE_MEMORY : pinned ? HOST_MEMORY : 0;
		else if (attributes[i] == IS_MANAGED)
			*value = allocation && allocation->kind == MANAGED;
		else if (attributes[i] == ORDINAL)
			*value = allocation ? allocation->ordinal : 0;
		else
			return CUDA_ERROR_NOT_SUPPORTED;
	}
	return CUDA_SUCCESS;
}

static CUresult get_id(struct stream *handle, uint64_t *id)
{
	ON_STREAM(handle);
	VALID(id);
	*id = (uintptr_t)stream;
	return CUDA_SUCCESS;
}

static CUresult write_value(struct stream *handle, uint64_t address, uint32_t value)
{
	struct transfer word = {.to = address, .width = sizeof value, .height = 1, .pattern = value, .pattern_size = sizeof value};
	return submit(handle, &(struct work){.kind = TRANSFER, .transfer = word});
}

TWINS(cuStreamGetId, , _ptsz, 12000, (struct stream *s, uint64_t *id), get_id(STREAM(s), id))
TWINS(cuStreamWriteValue32, _v2, _ptsz, 11070, (struct stream *s, uint64_t address, uint32_t value), write_value(STREAM(s), address, value))

API(cuDevicePrimaryCtxSetFlags, , 7000, int ordinal, unsigned flags)
{
	CUresult cuDevicePrimaryCtxSetFlags_v2(int, unsigned);
	return cuDevicePrimaryCtxSetFlags_v2(ordinal, flags);
}
