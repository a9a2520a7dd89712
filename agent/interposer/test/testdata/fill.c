// Takes GPU memory until it is refused, and prints the MiB that it got. It is built as a program (MAIN)
// or a library, and reaches the driver by linking, through dlsym (LOOKUP, and NEXT for RTLD_NEXT), through a stub
// of its own (STUB) or through a table of pointers that the loader fills (TABLE).
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(uint64_t *pointer, size_t bytes);

#ifdef NEXT
#define FOUND(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#else
#define FOUND(name) ((__typeof__(&name))dlsym(dlopen(getenv("DRIVER") ?: "libcuda.so.1", RTLD_NOW), #name))
#endif

#ifdef LOOKUP
#define CALL FOUND
#elif defined TABLE
#define ENTRY(name) __typeof__(&name) const volatile table_##name = name
ENTRY(cuInit);
ENTRY(cuDevicePrimaryCtxRetain);
ENTRY(cuCtxSetCurrent);
ENTRY(cuMemAlloc_v2);
#define CALL(name) table_##name
#else
#define CALL(name) name
#endif

#ifdef STUB
int cuInit(unsigned flags) { return FOUND(cuInit)(flags); }
int cuDevicePrimaryCtxRetain(void **context, int device) { return FOUND(cuDevicePrimaryCtxRetain)(context, device); }
int cuCtxSetCurrent(void *context) { return FOUND(cuCtxSetCurrent)(context); }
int cuMemAlloc_v2(uint64_t *pointer, size_t bytes) { return FOUND(cuMemAlloc_v2)(pointer, bytes); }
#endif

int fill(void)
{
	void *context;
	uint64_t pointer;
	int mib = 0, error = CALL(cuInit)(0);
	if (error || CALL(cuDevicePrimaryCtxRetain)(&context, 0) || CALL(cuCtxSetCurrent)(context))
		return printf("no GPU: %d\n", error), 1;
	while (!CALL(cuMemAlloc_v2)(&pointer, 256 << 20))
		mib += 256;
	return printf("got %d MiB\n", mib), 0;
}

#ifdef MAIN
int main(void) { return fill(); }
#endif
