// What the libraries have in common: handles, descriptors and version numbers.
#include <stdlib.h>

#include "standin.h"

int standin_cudart_version[3] = {12, 9, 0}, standin_cublas_version[3] = {12, 9, 0}, standin_cublasLt_version[3] = {12, 9, 0};
int standin_cudnn_version[3] = {9, 10, 0}, standin_cufft_version[3] = {11, 4, 0}, standin_nccl_version[3] = {2, 27, 0};

bool descriptor_new(void *descriptor, size_t size) { return (*(void **)descriptor = calloc(1, size)); }

bool handle_new(struct handle **handle) { return !context_enter() && descriptor_new(handle, sizeof **handle); }

#define VERSION_PARTS(function, version) \
	EXPORT int function(unsigned part, int *value) \
	{ \
		*value = part < COUNT(version) ? version[part] : 0; \
		return 0; \
	}

VERSION_PARTS(cublasGetProperty, standin_cublas_version)
VERSION_PARTS(cublasLtGetProperty, standin_cublasLt_version)
VERSION_PARTS(cudnnGetProperty, standin_cudnn_version)
VERSION_PARTS(cufftGetProperty, standin_cufft_version)

static int joined(const int version[3], int major_unit) { return version[0] * major_unit + version[1] * 100 + version[2]; }

EXPORT size_t cublasLtGetVersion(void) { return joined(standin_cublasLt_version, 10000); }
EXPORT size_t cudnnGetVersion(void) { return joined(standin_cudnn_version, standin_cudnn_version[0] < 9 ? 1000 : 10000); }
EXPORT size_t cudnnGetCudartVersion(void) { return standin_cudart_version[0] * 1000 + standin_cudart_version[1] * 10; }

EXPORT int cublasGetVersion_v2(UNUSED struct handle *handle, int *version)
{
	*version = joined(standin_cublas_version, 10000);
	return 0;
}

EXPORT int cufftGetVersion(int *version)
{
	*version = joined(standin_cufft_version, 1000);
	return 0;
}

EXPORT int ncclGetVersion(int *version)
{
	*version = joined(standin_nccl_version, 10000);
	return 0;
}
