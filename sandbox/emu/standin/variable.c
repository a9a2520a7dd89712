// The __device__ and __constant__ variables of a program. Each gets memory on a device when it is first used there.
#include <pthread.h>
#include <stdlib.h>

#include "standin.h"

enum { ERROR_INVALID_SYMBOL = 13 };

static struct variable {
	const void *symbol;
	size_t size;
	void *on_device[MAX_DEVICES];
	struct variable *next;
} *variables;

static pthread_mutex_t variables_mutex = PTHREAD_MUTEX_INITIALIZER;

EXPORT void __cudaRegisterVar(UNUSED void *binary, const void *symbol, UNUSED char *address, UNUSED const char *name,
			      UNUSED int external, size_t size)
{
	struct variable *variable = malloc(sizeof *variable);
	if (!variable)
		return;
	pthread_mutex_lock(&variables_mutex);
	*variable = (struct variable){.symbol = symbol, .size = size, .next = variables};
	variables = variable;
	pthread_mutex_unlock(&variables_mutex);
}

static CUresult locate(char **address, const void *symbol)
{
	struct variable *variable = variables;
	while (variable && variable->symbol != symbol)
		variable = variable->next;
	if (!variable)
		return (CUresult)ERROR_INVALID_SYMBOL;
	void **on_device = &variable->on_device[context_device()];
	CUresult result = *on_device ? CUDA_SUCCESS : cudaMalloc(on_device, variable->size);
	*address = *on_device;
	return result;
}

RUNTIME cudaGetSymbolAddress(char **address, const void *symbol)
{
	pthread_mutex_lock(&variables_mutex);
	CUresult result = context_enter() ?: locate(address, symbol);
	pthread_mutex_unlock(&variables_mutex);
	return noted(result);
}

RUNTIME cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset, enum direction direction)
{
	char *address;
	return cudaGetSymbolAddress(&address, symbol) ?: cudaMemcpy(address + offset, from, size, direction);
}

RUNTIME cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size, size_t offset, enum direction direction)
{
	char *address;
	return cudaGetSymbolAddress(&address, symbol) ?: cudaMemcpy(to, address + offset, size, direction);
}
