// Ways of reaching the driver and NVML. Each command is for a job with a cap of 1 GiB.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "probe.h"

extern const char plugin_file[], plugin_file_end[];
__asm__(".pushsection .rodata\n"
	"plugin_file: .incbin \"" PLUGIN "\"\n"
	"plugin_file_end:\n"
	".popsection");

static void *from_plugin(int flags, const char *name)
{
	char path[32];
	ssize_t size = plugin_file_end - plugin_file;
	int file = syscall(SYS_memfd_create, "plugin", 0); // glibc 2.17 has no function for it
	if (file < 0 || write(file, plugin_file, size) != size)
		die("cannot make a file in memory: %m");
	snprintf(path, sizeof path, "/proc/self/fd/%d", file);
	void *plugin = dlopen(path, RTLD_NOW | flags);
	if (!plugin)
		die("%s", dlerror());
	return dlsym(plugin, name);
}

void lazy_stub(void)
{
	int (*start)(void) = from_plugin(RTLD_LOCAL, "plugin_start");
	equal("cuInit, called by a library that has a stub of that name", start(), 0);
	open_gpu();
	int (*allocate)(size_t) = from_plugin(RTLD_LOCAL, "plugin_allocate");
	equal("its allocation past the cap", allocate(PAST_THE_CAP), OUT_OF_MEMORY);
}

void deep_bind(void)
{
	int (*allocate)(size_t) = from_plugin(RTLD_DEEPBIND, "plugin_allocate");
	equal("allocation within the cap, by a library that is bound deeply", allocate(64 * MIB), 0);
	equal("its allocation past the cap", allocate(PAST_THE_CAP), OUT_OF_MEMORY);
}

void total(void)
{
	size_t bytes;
	CALL(cuDeviceTotalMem, &bytes, 0);
	equal("MiB from cuDeviceTotalMem", bytes / MIB, CAP_MIB);
}

static void *from_nvml(const char *name)
{
	void *function = dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), name);
	if (!function)
		die("NVML has no %s", name);
	return function;
}

// nvml_view allows for a context, which NVML counts and CUDA's figures leave out.
void nvml_view(void)
{
	enum { HELD_MIB = 256, CONTEXT_MIB = 1024 };
	int (*start)(void) = from_nvml("nvmlInit_v2");
	int (*find)(const char *, void **) = from_nvml("nvmlDeviceGetHandleByUUID");
	int (*ask)(void *, void *) = from_nvml("nvmlDeviceGetMemoryInfo"), (*ask_v2)(void *, void *) = from_nvml("nvmlDeviceGetMemoryInfo_v2");
	struct {
		uint64_t total, free, used;
	} memory;
	struct {
		unsigned version;
		uint64_t total, reserved, free, used;
	} memory_v2 = {.version = sizeof memory_v2 | 2 << 24};
	void *device;
	uint64_t buffer;
	CALL(cuMemAlloc, &buffer, HELD_MIB * MIB);
	equal("NVML's errors", start() || find(getenv("CUDA_VISIBLE_DEVICES"), &device) || ask(device, &memory) || ask_v2(device, &memory_v2), 0);
	between("MiB in all", memory.total / MIB, CAP_MIB, CAP_MIB + CONTEXT_MIB);
	between("MiB in all, by version 2", memory_v2.total / MIB, CAP_MIB, CAP_MIB + CONTEXT_MIB);
	between("MiB used", memory.used / MIB, HELD_MIB, HELD_MIB + CONTEXT_MIB);
	between("MiB free, by version 2", memory_v2.free / MIB, 1, CAP_MIB - HELD_MIB);
}
