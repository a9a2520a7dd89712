// Graphs. Nodes run in the order in which they were added, which honours any dependencies.
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

#define CHECK_GRAPH(graph) VALID(graph && graph->magic == GRAPH_MAGIC)

struct graph *graph_new(void)
{
	struct graph *graph = calloc(1, sizeof *graph);
	if (graph)
		graph->magic = GRAPH_MAGIC;
	return graph;
}

CUresult graph_add(struct graph *graph, const struct work *work)
{
	bool full = (graph->count & (graph->count - 1)) == 0; // room doubles at each power of two
	if (full) {
		struct work *nodes = reallocarray(graph->nodes, MAX(1, 2 * graph->count), sizeof *nodes);
		REQUIRE(nodes, CUDA_ERROR_OUT_OF_MEMORY);
		graph->nodes = nodes;
	}
	graph->nodes[graph->count++] = *work;
	return CUDA_SUCCESS;
}

void graph_free(struct graph *graph)
{
	free(graph->nodes);
	explicit_bzero(graph, sizeof *graph);
	free(graph);
}

API(cuGraphCreate, , 10000, struct graph **graph, unsigned flags)
{
	VALID(graph && !flags);
	*graph = graph_new();
	return *graph ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

API(cuGraphDestroy, , 10000, struct graph *graph)
{
	CHECK_GRAPH(graph);
	graph_free(graph);
	return CUDA_SUCCESS;
}

API(cuGraphExecDestroy, , 10000, struct graph *executable) { return cuGraphDestroy(executable); }

// A node's handle is its position, from 1.
static CUresult add_node(uintptr_t *node, struct graph *graph, struct work work)
{
	CHECK_GRAPH(graph);
	VALID(node);
	TRY(graph_add(graph, &work));
	*node = graph->count;
	return CUDA_SUCCESS;
}

struct kernel_node {
	void *function;
	unsigned grid[3], block[3], shared_bytes;
	void **parameters, **extra;
};

struct host_node {
	void (*function)(void *);
	void *argument;
};

#define NODE_PARAMETERS uintptr_t *node, struct graph *graph, UNUSED const void *dependencies, UNUSED size_t count

static struct work kernel_work(const struct kernel_node *k)
{
	uint64_t threads = (uint64_t)k->grid[0] * k->grid[1] * k->grid[2] * k->block[0] * k->block[1] * k->block[2];
	return (struct work){.kind = KERNEL, .ns = launch_length(k->function, threads, k->parameters, k->extra)};
}

API(cuGraphAddKernelNode, , 10000, NODE_PARAMETERS, const struct kernel_node *kernel)
{
	VALID(kernel);
	return add_node(node, graph, kernel_work(kernel));
}

API(cuGraphAddKernelNode, _v2, 12000, NODE_PARAMETERS, const struct kernel_node *kernel)
{
	return cuGraphAddKernelNode(node, graph, dependencies, count, kernel);
}

API(cuGraphAddHostNode, , 10000, NODE_PARAMETERS, const struct host_node *host)
{
	VALID(host && host->function);
	return add_node(node, graph, (struct work){.kind = HOST_CALL, .function = host->function, .argument = host->argument});
}

API(cuGraphAddEmptyNode, , 10000, NODE_PARAMETERS) { return add_node(node, graph, (struct work){.kind = KERNEL}); }

// Copies and memsets that are added by hand move no data.
API(cuGraphAddMemcpyNode, , 10000, NODE_PARAMETERS) { return cuGraphAddEmptyNode(node, graph, dependencies, count); }
API(cuGraphAddMemsetNode, , 10000, NODE_PARAMETERS) { return cuGraphAddEmptyNode(node, graph, dependencies, count); }

// A child's nodes follow an empty one, which stands for it.
API(cuGraphAddChildGraphNode, , 10000, NODE_PARAMETERS, const struct graph *child)
{
	CHECK_GRAPH(child);
	VALID(child != graph);
	TRY(cuGraphAddEmptyNode(node, graph, dependencies, count));
	for (size_t i = 0; i < child->count; i++)
		TRY(graph_add(graph, &child->nodes[i]));
	return CUDA_SUCCESS;
}

struct any_node {
	enum { KERNEL_NODE, COPY_NODE, MEMSET_NODE, HOST_NODE, CHILD_NODE, EMPTY_NODE } kind;
	int reserved[3];
	union {
		struct kernel_node kernel;
		struct host_node host;
		struct graph *child;
	};
};

API(cuGraphAddNode, _v2, 12030, uintptr_t *node, struct graph *graph, const void *dependencies, UNUSED const void *edges, size_t count,
    const struct any_node *any)
{
	VALID(any);
	if (any->kind == KERNEL_NODE)
		return cuGraphAddKernelNode(node, graph, dependencies, count, &any->kernel);
	if (any->kind == HOST_NODE)
		return cuGraphAddHostNode(node, graph, dependencies, count, &any->host);
	if (any->kind == CHILD_NODE)
		return cuGraphAddChildGraphNode(node, graph, dependencies, count, any->child);
	return any->kind <= EMPTY_NODE ? cuGraphAddEmptyNode(node, graph, dependencies, count) : CUDA_ERROR_NOT_SUPPORTED;
}

// A handle does not tell its node's kind. XLA asks only to choose a kind of edge, and edges are ignored.
API(cuGraphNodeGetType, , 10000, uintptr_t node, int *kind)
{
	VALID(node && kind);
	*kind = KERNEL_NODE;
	return CUDA_SUCCESS;
}

static CUresult replace(struct graph *executable, size_t from, const struct work *nodes, size_t count)
{
	CHECK_GRAPH(executable);
	VALID(from <= executable->count && count <= executable->count - from);
	for (size_t i = 0; i < count; i++)
		executable->nodes[from + i] = nodes[i];
	return CUDA_SUCCESS;
}

#define NODE_OF_EXECUTABLE struct graph *executable, uintptr_t node

API(cuGraphExecKernelNodeSetParams, _v2, 12000, NODE_OF_EXECUTABLE, const struct kernel_node *kernel)
{
	VALID(kernel);
	struct work work = kernel_work(kernel);
	return replace(executable, node - 1, &work, 1);
}

API(cuGraphExecChildGraphNodeSetParams, , 11010, NODE_OF_EXECUTABLE, const struct graph *child)
{
	CHECK_GRAPH(child);
	return replace(executable, node, child->nodes, child->count);
}

API(cuGraphExecMemcpyNodeSetParams, , 10020, NODE_OF_EXECUTABLE) { return replace(executable, node, NULL, 0); }
API(cuGraphExecMemsetNodeSetParams, , 10020, NODE_OF_EXECUTABLE) { return replace(executable, node, NULL, 0); }
API(cuGraphKernelNodeSetAttribute, , 11000, uintptr_t node) { return node ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
API(cuDeviceGraphMemTrim, , 11040, int ordinal) { return check_device(ordinal); }

API(cuGraphGetNodes, , 10000, struct graph *graph, uintptr_t *nodes, size_t *count)
{
	CHECK_GRAPH(graph);
	VALID(count);
	*count = nodes ? MIN(*count, graph->count) : graph->count;
	for (size_t i = 0; nodes && i < *count; i++)
		nodes[i] = i + 1;
	return CUDA_SUCCESS;
}

API(cuGraphClone, , 10000, struct graph **clone, struct graph *graph)
{
	CHECK_GRAPH(graph);
	TRY(cuGraphCreate(clone, 0));
	for (size_t i = 0; i < graph->count; i++)
		TRY(graph_add(*clone, &graph->nodes[i]));
	return CUDA_SUCCESS;
}

API(cuGraphInstantiateWithFlags, , 11040, struct graph **executable, struct graph *graph, UNUSED uint64_t flags)
{
	CURRENT(context);
	return cuGraphClone(executable, graph);
}

API(cuGraphInstantiate, , 10000, struct graph **executable, struct graph *graph)
{
	return cuGraphInstantiateWithFlags(executable, graph, 0);
}

API(cuGraphInstantiate, _v2, 11000, struct graph **executable, struct graph *graph)
{
	return cuGraphInstantiateWithFlags(executable, graph, 0);
}

static CUresult launch(struct graph *executable, struct stream *handle)
{
	CHECK_GRAPH(executable);
	for (size_t i = 0; i < executable->count; i++) {
		// A graph owns no memory here, so a copy's buffer is gone if the capture allocated and freed it.
		CUresult result = submit(handle, &executable->nodes[i]);
		if (result != CUDA_ERROR_INVALID_VALUE || executable->nodes[i].kind != TRANSFER)
			TRY(result);
	}
	return CUDA_SUCCESS;
}

TWINS(cuGraphLaunch, , _ptsz, 10000, (struct graph *executable, struct stream *s), launch(executable, STREAM(s)))
TWINS(cuGraphUpload, , _ptsz, 11010, (UNUSED struct graph *executable, struct stream *s), submit_nothing(STREAM(s)))
