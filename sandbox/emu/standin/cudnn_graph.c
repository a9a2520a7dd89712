// cuDNN's graph interface, through which frameworks run convolutions and attention. A descriptor keeps only what
// the length depends on, and hands it on: from tensors to operations, their graph, its one engine and the plan.
#include "cudnn.h"

enum attribute {
	HEURISTICS_GRAPH = 201, HEURISTICS_RESULTS = 202,
	CONFIG_ENGINE = 300, CONFIG_WORKSPACE = 303, CONFIG_SHARED_MEMORY = 304,
	PLAN_CONFIG = 401, PLAN_WORKSPACE = 402,
	FORWARD_FILTER = 703, FORWARD_OUTPUT = 705, BACKWARD_DATA_FILTER = 709, BACKWARD_DATA_OUTPUT = 711,
	BACKWARD_FILTER_FILTER = 715, BACKWARD_FILTER_OUTPUT = 717,
	GRAPH_OPERATIONS = 801, GRAPH_ENGINE_COUNT = 802,
	TENSOR_TYPE = 901, TENSOR_SIZES = 902,
	ENGINE_GRAPH = 1300, ENGINE_INDEX = 1301,
	MATMUL_LEFT = 1520, MATMUL_OUTPUT = 1522,
};

struct descriptor {
	int type;
	double elements, first_size, last_size; // of a tensor
	double outputs, depth;			// of an operation: each output is a sum of `depth` products
	uint64_t ns;				// of a graph, and all that is made from it
};

DNN cudnnBackendCreateDescriptor(UNUSED int kind, struct descriptor **descriptor)
{
	return descriptor_new(descriptor, sizeof **descriptor) ? 0 : dnn_failure();
}

DNN cudnnBackendDestroyDescriptor(struct descriptor *descriptor)
{
	free(descriptor);
	return 0;
}

ACCEPTED(cudnnBackendFinalize)

static void set_sizes(struct descriptor *tensor, const int64_t *sizes, int64_t count)
{
	tensor->elements = 1;
	for (int64_t i = 0; i < count; i++)
		tensor->elements *= sizes[i];
	tensor->first_size = sizes[0];
	tensor->last_size = sizes[count - 1];
}

DNN cudnnBackendSetAttribute(struct descriptor *d, enum attribute attribute, UNUSED int type, int64_t count, const void *values)
{
	const struct descriptor *const *parts = values;
	if (count < 1)
		return 0;
	switch (attribute) {
	case TENSOR_TYPE:
		d->type = *(const int *)values;
		break;
	case TENSOR_SIZES:
		set_sizes(d, values, count);
		break;
	case FORWARD_FILTER:
	case BACKWARD_DATA_FILTER:
	case BACKWARD_FILTER_FILTER:
	case MATMUL_LEFT:
		d->type = parts[0]->type;
		d->depth = attribute == MATMUL_LEFT ? parts[0]->last_size : parts[0]->elements / parts[0]->first_size;
		break;
	case FORWARD_OUTPUT:
	case BACKWARD_DATA_OUTPUT:
	case BACKWARD_FILTER_OUTPUT:
	case MATMUL_OUTPUT:
		d->outputs = parts[0]->elements;
		break;
	case GRAPH_OPERATIONS:
		for (int64_t i = 0; i < count; i++)
			d->ns += length_of_products(parts[i]->outputs * parts[i]->depth, precision_of(parts[i]->type));
		break;
	case HEURISTICS_GRAPH:
	case ENGINE_GRAPH:
	case CONFIG_ENGINE:
	case PLAN_CONFIG:
		d->ns = parts[0]->ns;
		break;
	default:
		break;
	}
	return 0;
}

// Every list that is not named here, such as an engine's notes and knobs, is empty.
DNN cudnnBackendGetAttribute(const struct descriptor *d, enum attribute attribute, UNUSED int type, int64_t room, int64_t *count,
			     void *values)
{
	bool wanted = room > 0 && values, single = true;
	switch (attribute) {
	case HEURISTICS_RESULTS:
	case CONFIG_ENGINE:
	case PLAN_CONFIG:
		if (wanted)
			(*(struct descriptor **)values)->ns = d->ns;
		break;
	case GRAPH_ENGINE_COUNT:
	case ENGINE_INDEX:
	case CONFIG_WORKSPACE:
	case PLAN_WORKSPACE:
		if (wanted)
			*(int64_t *)values = attribute == GRAPH_ENGINE_COUNT;
		break;
	case CONFIG_SHARED_MEMORY:
		if (wanted)
			*(int32_t *)values = 0;
		break;
	default:
		single = false;
	}
	if (count)
		*count = single;
	return 0;
}

DNN cudnnBackendExecute(const struct handle *handle, const struct descriptor *plan) { return dnn_run(handle, plan->ns); }
