// A library that the probe carries, and loads in two ways that have hidden a preloaded library, or the driver.
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

static void *from_driver(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

// A lazy stub, as TensorFlow has: the library exports the driver's name, and loads the driver at the first call.
int cuInit(unsigned flags)
{
	int (*real)(unsigned) = from_driver("cuInit");
	return real ? real(flags) : -1;
}

// The call goes through the loader's table, where a preloaded cuInit comes before the stub.
int plugin_start(void) { return cuInit(0); }

int plugin_allocate(size_t bytes)
{
	uint64_t buffer;
	int (*allocate)(uint64_t *, size_t) = from_driver("cuMemAlloc_v2");
	return allocate ? allocate(&buffer, bytes) : -1;
}
