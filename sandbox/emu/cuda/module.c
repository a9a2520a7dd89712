// Modules and their functions.
#include <unistd.h>

#include "cuda.h"

uint64_t launch_length(UNUSED void *function, UNUSED uint64_t threads, void **parameters, void **extra)
{
	return kernel_length(parameters, extra);
}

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
