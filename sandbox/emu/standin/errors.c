// Each thread's last error, the errors' words, and the message for a call that has no stand-in.
#include <stdio.h>

#include "standin.h"

static __thread CUresult last_error;

CUresult noted(CUresult result)
{
	if (result && result != CUDA_ERROR_NOT_READY)
		last_error = result;
	return result;
}

void standin_refuse(const char *what)
{
	fprintf(stderr, "cotenant: the emulated GPU has no stand-in for %s. Run this part on the CPU or on a real GPU.\n", what);
}

RUNTIME cudaPeekAtLastError(void) { return last_error; }

RUNTIME cudaGetLastError(void)
{
	CUresult error = last_error;
	last_error = CUDA_SUCCESS;
	return error;
}

#define AS_ROW(name, value, text) {value, #name, text},
static const struct error {
	int number;
	const char *name, *text;
} errors[] = {
	{0, "cudaSuccess", "no error"},
	{1, "cudaErrorInvalidValue", "invalid argument"},
	{2, "cudaErrorMemoryAllocation", "out of memory"},
	{9, "cudaErrorInvalidConfiguration", "invalid configuration argument"},
	{13, "cudaErrorInvalidSymbol", "invalid device symbol"},
	{35, "cudaErrorInsufficientDriver", "no driver was found: the emulated one is only inside a sandbox's jobs"},
	CUDA_RESULTS(AS_ROW) // the driver's names serve for the rest
};

static const struct error *describe(int number)
{
	static const struct error unknown = {0, "unrecognized error code", "unrecognized error code"};
	for (size_t i = 0; i < COUNT(errors); i++)
		if (errors[i].number == number)
			return &errors[i];
	return &unknown;
}

EXPORT const char *cudaGetErrorName(int error) { return describe(error)->name; }
EXPORT const char *cudaGetErrorString(int error) { return describe(error)->text; }
