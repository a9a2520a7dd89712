// cuBLAS. A product occupies the GPU for as long as its arithmetic would take.
#include "cublas.h"

#include <stdlib.h>
#include <string.h>

enum { TENSOR_FLOAT_MATH = 3, HOST_POINTERS = 0 };

// All other types have 16 bits or fewer, or are integers, which tensor cores multiply as fast.
blas_status multiply(void *stream, double products, enum data_type type, bool tensor_float)
{
	bool single = type == REAL_32 || type == COMPLEX_32, wide = single || type == REAL_64 || type == COMPLEX_64;
	enum precision precision = !wide ? HALF_PRECISION : single && tensor_float ? TENSOR_FLOAT : FULL_PRECISION;
	return occupy(stream, length_of_products(products, precision)) ? BLAS_EXECUTION_FAILED : BLAS_SUCCESS;
}

EXPORT const char *cublasGetStatusString(blas_status status)
{
	return status == BLAS_SUCCESS ? "success" : status == BLAS_NOT_SUPPORTED ? "not emulated" : "the stand-in for cuBLAS failed";
}

EXPORT const char *cublasGetStatusName(blas_status status) { return cublasGetStatusString(status); }

BLAS cublasCreate_v2(struct handle **handle) { return handle_new(handle) ? BLAS_SUCCESS : BLAS_NOT_INITIALIZED; }

BLAS cublasDestroy_v2(struct handle *handle)
{
	free(handle);
	return BLAS_SUCCESS;
}

#define SETTING(name, type, field) \
	BLAS cublasSet##name(struct handle *handle, type value) \
	{ \
		handle->field = value; \
		return BLAS_SUCCESS; \
	} \
	BLAS cublasGet##name(const struct handle *handle, type *value) \
	{ \
		*value = handle->field; \
		return BLAS_SUCCESS; \
	}

SETTING(Stream_v2, void *, stream)
SETTING(MathMode, int, math_mode)
SETTING(PointerMode_v2, int, pointer_mode)
ACCEPTED(cublasSetWorkspace_v2)
ACCEPTED(cublasSetAtomicsMode)

static blas_status product(const struct handle *handle, int m, int n, int k, int batch, enum data_type type)
{
	return multiply(handle->stream, (double)m * n * k * batch, type, (handle->math_mode & TENSOR_FLOAT_MATH) == TENSOR_FLOAT_MATH);
}

static blas_status pass(const struct handle *handle, double bytes)
{
	return occupy(handle->stream, length_of_pass(bytes)) ? BLAS_EXECUTION_FAILED : BLAS_SUCCESS;
}

// A caller that wants the result on the host is given zero.
static blas_status dot(const struct handle *handle, int n, void *result, size_t size)
{
	if (handle->pointer_mode == HOST_POINTERS)
		memset(result, 0, size);
	return pass(handle, (double)n * size);
}

#define SIZES const struct handle *handle, UNUSED int transpose_a, UNUSED int transpose_b, int m, int n, int k, UNUSED const void *alpha
#define MATRIX(name) UNUSED const void *name, UNUSED int name##_pitch
#define TYPED_MATRIX(name) UNUSED const void *name, UNUSED enum data_type name##_type, UNUSED int name##_pitch
#define STRIDE(name) UNUSED int64_t name##_stride
#define BETA UNUSED const void *beta

#define PRODUCTS(letter, type) \
	BLAS cublas##letter##gemmBatched(SIZES, MATRIX(a), MATRIX(b), BETA, MATRIX(c), int batch) \
	{ \
		return product(handle, m, n, k, batch, type); \
	} \
	BLAS cublas##letter##gemmStridedBatched(SIZES, MATRIX(a), STRIDE(a), MATRIX(b), STRIDE(b), BETA, MATRIX(c), STRIDE(c), \
						int batch) \
	{ \
		return product(handle, m, n, k, batch, type); \
	} \
	BLAS cublas##letter##gemm_v2(SIZES) { return product(handle, m, n, k, 1, type); } \
	BLAS cublas##letter##trsm_v2(const struct handle *handle, UNUSED int side, UNUSED int triangle, UNUSED int transpose, \
				     UNUSED int diagonal, int m, int n) \
	{ \
		return product(handle, m, m, n, 1, type); \
	} \
	BLAS cublas##letter##gemv_v2(const struct handle *handle, UNUSED int transpose, int m, int n) { return pass(handle, 2.0 * m * n); }

PRODUCTS(S, REAL_32)
PRODUCTS(D, REAL_64)
PRODUCTS(C, COMPLEX_32)
PRODUCTS(Z, COMPLEX_64)

BLAS cublasGemmEx(SIZES, TYPED_MATRIX(a)) { return product(handle, m, n, k, 1, a_type); }
BLAS cublasSgemmEx(SIZES, TYPED_MATRIX(a)) { return product(handle, m, n, k, 1, a_type); }

BLAS cublasGemmBatchedEx(SIZES, TYPED_MATRIX(a), TYPED_MATRIX(b), BETA, TYPED_MATRIX(c), int batch)
{
	return product(handle, m, n, k, batch, a_type);
}

BLAS cublasGemmStridedBatchedEx(SIZES, TYPED_MATRIX(a), STRIDE(a), TYPED_MATRIX(b), STRIDE(b), BETA, TYPED_MATRIX(c), STRIDE(c),
				int batch)
{
	return product(handle, m, n, k, batch, a_type);
}

#define DOT(name, size) \
	BLAS name(const struct handle *handle, int n, MATRIX(x), MATRIX(y), void *result) { return dot(handle, n, result, size); }

DOT(cublasSdot_v2, 4)
DOT(cublasDdot_v2, 8)
DOT(cublasCdotu_v2, 8)
DOT(cublasCdotc_v2, 8)
DOT(cublasZdotu_v2, 16)
DOT(cublasZdotc_v2, 16)

// Frameworks use this form for their 16-bit types.
BLAS cublasDotEx(const struct handle *handle, int n, TYPED_MATRIX(x), TYPED_MATRIX(y), void *result) { return dot(handle, n, result, 2); }
