// What the parts of cuDNN share.
#ifndef EMU_CUDNN_H
#define EMU_CUDNN_H

#include <stdlib.h>

#include "standin.h"

// The errors' numbers changed with version 9, so they come from functions.
#define DNN EXPORT int
int dnn_failure(void);
int dnn_run(const struct handle *handle, uint64_t ns);

enum { MAX_DIMENSIONS = 8 };

struct tensor {
	int type, dimensions, sizes[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];
};

size_t element_size(int type);
enum precision precision_of(int type);
DNN cudnnSetTensorNdDescriptor(struct tensor *tensor, int type, int dimensions, const int *sizes, const int *strides);

#define DESCRIPTOR(kind, size) \
	DNN cudnnCreate##kind##Descriptor(void **descriptor) { return descriptor_new(descriptor, size) ? 0 : dnn_failure(); } \
	DNN cudnnDestroy##kind##Descriptor(void *descriptor) \
	{ \
		free(descriptor); \
		return 0; \
	}

#endif
