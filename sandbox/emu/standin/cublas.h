// What cuBLAS and cuBLASLt share.
#ifndef EMU_CUBLAS_H
#define EMU_CUBLAS_H

#include "standin.h"

typedef enum { BLAS_SUCCESS, BLAS_NOT_INITIALIZED, BLAS_ALLOC_FAILED = 3, BLAS_EXECUTION_FAILED = 13, BLAS_NOT_SUPPORTED = 15 } blas_status;
#define BLAS EXPORT blas_status

enum data_type { REAL_32 = 0, REAL_64 = 1, COMPLEX_32 = 4, COMPLEX_64 = 5 };

blas_status multiply(void *stream, double products, enum data_type type, bool tensor_float);

#endif
