// cuBLASLt, which describes a product's matrices and options before it asks for it.
#include <stdlib.h>
#include <string.h>

#include "cublas.h"

// A matrix's layout, or a product's options, by attribute. None of those that callers read is over 8 bytes.
struct description {
	uint64_t values[64];
};

enum { TYPE, ROWS = 2, COLUMNS, PITCH, BATCH };
enum { COMPUTE_TYPE, SCALE_TYPE, TRANSPOSE_A = 3, EPILOGUE = 7 };

struct suggestion {
	uint64_t algorithm[8];
	size_t workspace;
	blas_status status;
	float waves;
	int reserved[4];
};

static blas_status created(bool success) { return success ? BLAS_SUCCESS : BLAS_ALLOC_FAILED; }

#define DESTROY(name) \
	BLAS name(void *descriptor) \
	{ \
		free(descriptor); \
		return BLAS_SUCCESS; \
	}

DESTROY(cublasLtDestroy)
DESTROY(cublasLtMatrixLayoutDestroy)
DESTROY(cublasLtMatmulDescDestroy)
DESTROY(cublasLtMatmulPreferenceDestroy)

BLAS cublasLtCreate(struct handle **handle) { return handle_new(handle) ? BLAS_SUCCESS : BLAS_NOT_INITIALIZED; }
BLAS cublasLtMatmulPreferenceCreate(void **preference) { return created(descriptor_new(preference, 1)); }
ACCEPTED(cublasLtMatmulPreferenceSetAttribute)

static blas_status describe(struct description **description, struct description wanted)
{
	if (descriptor_new(description, sizeof wanted))
		**description = wanted;
	return created(*description);
}

BLAS cublasLtMatrixLayoutCreate(struct description **layout, unsigned type, uint64_t rows, uint64_t columns, int64_t pitch)
{
	return describe(layout, (struct description){{[TYPE] = type, [ROWS] = rows, [COLUMNS] = columns, [PITCH] = pitch, [BATCH] = 1}});
}

BLAS cublasLtMatmulDescCreate(struct description **operation, unsigned compute_type, unsigned scale_type)
{
	return describe(operation, (struct description){{[COMPUTE_TYPE] = compute_type, [SCALE_TYPE] = scale_type, [EPILOGUE] = 1}});
}

static blas_status move(void *to, const void *from, size_t size, unsigned attribute, size_t *moved)
{
	if (attribute >= COUNT((struct description){0}.values) || size > sizeof(uint64_t))
		return BLAS_NOT_SUPPORTED;
	memcpy(to, from, size);
	if (moved)
		*moved = size;
	return BLAS_SUCCESS;
}

#define ATTRIBUTES(kind) \
	BLAS cublasLt##kind##SetAttribute(struct description *d, unsigned attribute, const void *value, size_t size) \
	{ \
		return move(d->values + attribute, value, size, attribute, NULL); \
	} \
	BLAS cublasLt##kind##GetAttribute(const struct description *d, unsigned attribute, void *value, size_t size, size_t *written) \
	{ \
		return move(value, d->values + attribute, size, attribute, written); \
	}

ATTRIBUTES(MatrixLayout)
ATTRIBUTES(MatmulDesc)

BLAS cublasLtMatmulAlgoGetHeuristic(UNUSED void *handle, UNUSED void *operation, UNUSED void *a, UNUSED void *b, UNUSED void *c,
				    UNUSED void *d, UNUSED void *preference, int wanted, struct suggestion *suggestions, int *count)
{
	*count = wanted > 0;
	if (*count)
		suggestions[0] = (struct suggestion){.waves = 1};
	return BLAS_SUCCESS;
}

#define MATRIX(name) UNUSED const void *name##_data, UNUSED const struct description *name

BLAS cublasLtMatmul(UNUSED void *handle, const struct description *operation, UNUSED const void *alpha, MATRIX(a), MATRIX(b),
		    UNUSED const void *beta, MATRIX(c), MATRIX(d), UNUSED const void *algorithm, UNUSED void *workspace,
		    UNUSED size_t workspace_size, void *stream)
{
	enum { FAST_TF32 = 77 };
	double depth = a->values[operation->values[TRANSPOSE_A] ? ROWS : COLUMNS];
	double products = depth * d->values[ROWS] * d->values[COLUMNS] * d->values[BATCH];
	return multiply(stream, products, a->values[TYPE], operation->values[COMPUTE_TYPE] == FAST_TF32);
}
