// A library like fill.c, which keeps the driver's functions in variables of the same names.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

int (*cuInit)(unsigned flags);
int (*cuDevicePrimaryCtxRetain)(void **context, int device);
int (*cuCtxSetCurrent)(void *context);
int (*cuMemAlloc_v2)(uint64_t *pointer, size_t bytes);

static void *volatile places[] = {&cuMemAlloc_v2};

int fill(void)
{
	void *context, *driver = dlopen("libcuda.so.1", RTLD_NOW);
	uint64_t pointer;
	int mib = 0;

	cuInit = dlsym(driver, "cuInit");
	cuDevicePrimaryCtxRetain = dlsym(driver, "cuDevicePrimaryCtxRetain");
	cuCtxSetCurrent = dlsym(driver, "cuCtxSetCurrent");
	*(void **)places[0] = dlsym(driver, "cuMemAlloc_v2");
	if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
		return puts("no GPU"), 1;
	while (!cuMemAlloc_v2(&pointer, 256 << 20))
		mib += 256;
	return printf("got %d MiB\n", mib), 0;
}
