// cuDNN's recurrent layers. Frameworks ask where each weight lies in one buffer, and keep their parameters there.
#include "cudnn.h"

struct rnn {
	int type, gates, directions, layers;
	int input, hidden, output; // the output is narrower than the hidden state if it is projected
};

struct sequences {
	double steps; // of all sequences together
};

DESCRIPTOR(RNN, sizeof(struct rnn))
DESCRIPTOR(RNNData, sizeof(struct sequences))

DNN cudnnSetRNNDescriptor_v8(struct rnn *rnn, UNUSED int algorithm, int cell, UNUSED int biases, int both_ways, UNUSED int input_mode,
			     int type, UNUSED int precision, UNUSED int math, int input, int hidden, int output, int layers)
{
	enum { LSTM = 2, GRU = 3 };
	*rnn = (struct rnn){type, cell == LSTM ? 4 : cell == GRU ? 3 : 1, both_ways ? 2 : 1, layers, input, hidden, output ?: hidden};
	return 0;
}

DNN cudnnSetRNNDataDescriptor(struct sequences *sequences, UNUSED int type, UNUSED int layout, int length, int batch)
{
	sequences->steps = (double)length * batch;
	return 0;
}

// A layer here is one direction of one of the network's. It has a matrix for each gate's input, one for each
// gate's state and perhaps a projection, in that order, and then a bias for each matrix but the projection.
static int columns_of(const struct rnn *rnn, int layer, int matrix)
{
	int input = layer < rnn->directions ? rnn->input : rnn->output * rnn->directions;
	return matrix < rnn->gates ? input : matrix < 2 * rnn->gates ? rnn->output : rnn->hidden;
}

static int rows_of(const struct rnn *rnn, int matrix)
{
	return matrix < 2 * rnn->gates ? rnn->hidden : rnn->output < rnn->hidden ? rnn->output : 0;
}

static size_t weights_before(const struct rnn *rnn, int layer, int matrix)
{
	size_t count = 0;
	for (int m = 0; m < matrix; m++)
		count += (size_t)rows_of(rnn, m) * columns_of(rnn, layer, m);
	return count;
}

static size_t matrices_of(const struct rnn *rnn, int layer) { return weights_before(rnn, layer, 2 * rnn->gates + 1); }

static size_t start_of(const struct rnn *rnn, int layer)
{
	size_t count = 0;
	for (int l = 0; l < layer; l++)
		count += matrices_of(rnn, l) + 2 * rnn->gates * rnn->hidden;
	return count;
}

static size_t all_weights(const struct rnn *rnn) { return start_of(rnn, rnn->layers * rnn->directions); }

DNN cudnnGetRNNWeightSpaceSize(UNUSED void *handle, const struct rnn *rnn, size_t *size)
{
	*size = all_weights(rnn) * element_size(rnn->type);
	return 0;
}

static void place(struct tensor *tensor, char **address, char *at, int type, int rows, int columns)
{
	if (tensor)
		cudnnSetTensorNdDescriptor(tensor, type, rows ? 3 : 0, (int[]){1, rows, columns}, (int[]){rows * columns, columns, 1});
	if (address)
		*address = rows ? at : NULL;
}

DNN cudnnGetRNNWeightParams(UNUSED void *handle, const struct rnn *rnn, int layer, UNUSED size_t size, char *weights, int matrix,
			    struct tensor *matrix_tensor, char **matrix_address, struct tensor *bias_tensor, char **bias_address)
{
	size_t unit = element_size(rnn->type);
	char *start = weights + start_of(rnn, layer) * unit;
	place(matrix_tensor, matrix_address, start + weights_before(rnn, layer, matrix) * unit, rnn->type, rows_of(rnn, matrix),
	      columns_of(rnn, layer, matrix));
	place(bias_tensor, bias_address, start + (matrices_of(rnn, layer) + (size_t)matrix * rnn->hidden) * unit, rnn->type,
	      matrix < 2 * rnn->gates ? rnn->hidden : 0, 1);
	return 0;
}

// Training keeps every gate's value at every step for the backward pass.
DNN cudnnGetRNNTempSpaceSizes(UNUSED void *handle, const struct rnn *rnn, int training, const struct sequences *x, size_t *workspace,
			      size_t *reserve)
{
	*workspace = x->steps * rnn->gates * rnn->hidden * element_size(rnn->type);
	if (reserve)
		*reserve = training ? *workspace * rnn->layers * rnn->directions : 0;
	return 0;
}

static int run(const struct handle *handle, const struct rnn *rnn, const struct sequences *sequences)
{
	return dnn_run(handle, length_of_products(sequences->steps * all_weights(rnn), precision_of(rnn->type)));
}

#define NETWORK const struct handle *handle, const struct rnn *rnn
#define SEQUENCES UNUSED const int *lengths, const struct sequences *sequences

DNN cudnnRNNForward(NETWORK, UNUSED int training, SEQUENCES) { return run(handle, rnn, sequences); }
DNN cudnnRNNBackwardData_v8(NETWORK, SEQUENCES) { return run(handle, rnn, sequences); }
DNN cudnnRNNBackwardWeights_v8(NETWORK, UNUSED int accumulate, SEQUENCES) { return run(handle, rnn, sequences); }
