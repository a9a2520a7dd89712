// cuDNN's handle and tensors, and the layers that are one pass over a tensor.
#include "cudnn.h"

#include <stdio.h>
#include <string.h>

int dnn_failure(void) { return standin_cudnn_version[0] < 9 ? 8 : 5000; }
int dnn_run(const struct handle *handle, uint64_t ns) { return occupy(handle->stream, ns) ? dnn_failure() : 0; }

size_t element_size(int type)
{
	enum { FLOAT, DOUBLE, HALF, BFLOAT16 = 9 };
	return type == DOUBLE ? 8 : type == FLOAT ? 4 : type == HALF || type == BFLOAT16 ? 2 : 1;
}

// Frameworks let cuDNN use TF32 by default.
enum precision precision_of(int type) { return element_size(type) == 8 ? FULL_PRECISION : element_size(type) == 4 ? TENSOR_FLOAT : HALF_PRECISION; }

EXPORT const char *cudnnGetErrorString(int status)
{
	return !status ? "CUDNN_STATUS_SUCCESS" : status == dnn_failure() ? "CUDNN_STATUS_EXECUTION_FAILED" : "CUDNN_STATUS_NOT_SUPPORTED";
}

EXPORT void cudnnGetLastErrorString(char *text, size_t size) { snprintf(text, size, "%s", ""); }

ACCEPTED(cudnnGraphVersionCheck)
ACCEPTED(cudnnOpsVersionCheck)
ACCEPTED(cudnnCnnVersionCheck)
ACCEPTED(cudnnAdvVersionCheck)
ACCEPTED(cudnnOpsInferVersionCheck)
ACCEPTED(cudnnOpsTrainVersionCheck)
ACCEPTED(cudnnCnnInferVersionCheck)
ACCEPTED(cudnnCnnTrainVersionCheck)
ACCEPTED(cudnnAdvInferVersionCheck)
ACCEPTED(cudnnAdvTrainVersionCheck)

DNN cudnnCreate(struct handle **handle) { return handle_new(handle) ? 0 : dnn_failure(); }

DNN cudnnDestroy(struct handle *handle)
{
	free(handle);
	return 0;
}

DNN cudnnSetStream(struct handle *handle, void *stream)
{
	handle->stream = stream;
	return 0;
}

DNN cudnnGetStream(const struct handle *handle, void **stream)
{
	*stream = handle->stream;
	return 0;
}

DESCRIPTOR(Tensor, sizeof(struct tensor))

DNN cudnnSetTensorNdDescriptor(struct tensor *tensor, int type, int dimensions, const int *sizes, const int *strides)
{
	if (dimensions < 0 || dimensions > MAX_DIMENSIONS)
		return dnn_failure();
	*tensor = (struct tensor){.type = type, .dimensions = dimensions};
	memcpy(tensor->sizes, sizes, dimensions * sizeof *sizes);
	memcpy(tensor->strides, strides, dimensions * sizeof *strides);
	return 0;
}

DNN cudnnSetTensor4dDescriptor(struct tensor *tensor, UNUSED int format, int type, int n, int c, int h, int w)
{
	return cudnnSetTensorNdDescriptor(tensor, type, 4, (int[]){n, c, h, w}, (int[]){c * h * w, h * w, w, 1});
}

DNN cudnnGetTensorNdDescriptor(const struct tensor *tensor, int room, int *type, int *dimensions, int *sizes, int *strides)
{
	*type = tensor->type;
	*dimensions = tensor->dimensions;
	for (int i = 0; i < room && i < tensor->dimensions; i++)
		sizes[i] = tensor->sizes[i], strides[i] = tensor->strides[i];
	return 0;
}

// These describe options, on which no length depends.
DESCRIPTOR(Activation, 1)
DESCRIPTOR(Convolution, 1)
DESCRIPTOR(CTCLoss, 1)
DESCRIPTOR(Dropout, 1)
DESCRIPTOR(Filter, 1)
DESCRIPTOR(Pooling, 1)
DESCRIPTOR(SpatialTransformer, 1)
ACCEPTED(cudnnSetActivationDescriptor)
ACCEPTED(cudnnSetConvolutionGroupCount)
ACCEPTED(cudnnSetConvolutionMathType)
ACCEPTED(cudnnSetConvolutionNdDescriptor)
ACCEPTED(cudnnSetCTCLossDescriptorEx)
ACCEPTED(cudnnSetCTCLossDescriptor_v9)
ACCEPTED(cudnnSetDropoutDescriptor)
ACCEPTED(cudnnRestoreDropoutDescriptor)
ACCEPTED(cudnnSetFilterNdDescriptor)
ACCEPTED(cudnnSetPooling2dDescriptor)
ACCEPTED(cudnnSetPoolingNdDescriptor)
ACCEPTED(cudnnSetSpatialTransformerNdDescriptor)

static int pass(const struct handle *handle, const struct tensor *tensor)
{
	double bytes = element_size(tensor->type);
	for (int i = 0; i < tensor->dimensions; i++)
		bytes *= tensor->sizes[i];
	return dnn_run(handle, length_of_pass(bytes));
}

// LAYER defines a call that is a pass over the tensor x. Pointers that come before x are skipped by name.
#define LAYER(name, ...) \
	DNN name(const struct handle *handle, __VA_ARGS__, const struct tensor *x) { return pass(handle, x); }
#define SKIP(name) UNUSED const void *name
#define MODE UNUSED int mode
#define FUSED UNUSED int fused_operations

LAYER(cudnnBatchNormalizationForwardInference, MODE, SKIP(alpha), SKIP(beta))
LAYER(cudnnBatchNormalizationForwardTraining, MODE, SKIP(alpha), SKIP(beta))
LAYER(cudnnBatchNormalizationForwardTrainingEx, MODE, FUSED, SKIP(alpha), SKIP(beta))
LAYER(cudnnBatchNormalizationBackward, MODE, SKIP(alpha), SKIP(beta), SKIP(scale_alpha), SKIP(scale_beta))
LAYER(cudnnBatchNormalizationBackwardEx, MODE, FUSED, SKIP(alpha), SKIP(beta), SKIP(scale_alpha), SKIP(scale_beta))
LAYER(cudnnActivationForward, SKIP(activation), SKIP(alpha))
LAYER(cudnnPoolingForward, SKIP(pooling), SKIP(alpha))
LAYER(cudnnPoolingBackward, SKIP(pooling), SKIP(alpha))
LAYER(cudnnSpatialTfSamplerForward, SKIP(transformer), SKIP(alpha))
LAYER(cudnnSpatialTfSamplerBackward, SKIP(transformer), SKIP(alpha))
LAYER(cudnnCTCLoss_v8, MODE, SKIP(loss))
DNN cudnnCTCLoss(const struct handle *handle, const struct tensor *x) { return pass(handle, x); }
DNN cudnnSpatialTfGridGeneratorForward(const struct handle *handle) { return dnn_run(handle, SHORTEST_KERNEL_NS); }
DNN cudnnSpatialTfGridGeneratorBackward(const struct handle *handle) { return dnn_run(handle, SHORTEST_KERNEL_NS); }

// SPACE defines a call that asks how much scratch memory a layer needs.
#define SPACE(name, bytes, ...) \
	DNN name(__VA_ARGS__, size_t *size) \
	{ \
		*size = bytes; \
		return 0; \
	}

SPACE(cudnnDropoutGetStatesSize, 1 << 20, SKIP(handle))
SPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, 0, SKIP(handle), MODE, FUSED, SKIP(activation), SKIP(x))
SPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, 0, SKIP(handle), MODE, FUSED, SKIP(x), SKIP(z), SKIP(y),
      SKIP(statistics), SKIP(activation))
SPACE(cudnnGetBatchNormalizationBackwardExWorkspaceSize, 0, SKIP(handle), MODE, FUSED, SKIP(x), SKIP(y), SKIP(dy), SKIP(dz), SKIP(dx),
      SKIP(statistics), SKIP(activation))
SPACE(cudnnGetCTCLossWorkspaceSize, 0, SKIP(handle), SKIP(x), SKIP(dx), SKIP(labels), SKIP(label_lengths), SKIP(lengths), MODE, SKIP(loss))
SPACE(cudnnGetCTCLossWorkspaceSize_v8, 0, SKIP(handle), MODE, SKIP(loss), SKIP(x), SKIP(dx))
