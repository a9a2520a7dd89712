// The command line, and the driver, found as the CUDA runtime finds it.
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "probe.h"

// spin runs for as many nanoseconds as its argument says. The GPU's clock goes on while another
// context has its turn, so no step of it counts for more than 4 us. The top byte is for the emulator.
static const char spin_ptx[] = ".version 6.0\n"
			       ".target sm_60\n"
			       ".address_size 64\n"
			       ".visible .entry spin(.param .u64 ns)\n"
			       "{\n"
			       "	.reg .pred %p;\n"
			       "	.reg .s64 %left, %before, %after, %step;\n"
			       "	ld.param.u64 %left, [ns];\n"
			       "	and.b64 %left, %left, 0x00FFFFFFFFFFFFFF;\n"
			       "	mov.u64 %before, %globaltimer;\n"
			       "SPIN:\n"
			       "	mov.u64 %after, %globaltimer;\n"
			       "	sub.s64 %step, %after, %before;\n"
			       "	min.u64 %step, %step, 4000;\n"
			       "	mov.u64 %before, %after;\n"
			       "	sub.s64 %left, %left, %step;\n"
			       "	setp.gt.s64 %p, %left, 0;\n"
			       "	@%p bra SPIN;\n"
			       "	ret;\n"
			       "}\n";

struct driver driver;
static void *spin;

void die(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	putchar('\n');
	exit(1);
}

void succeed(const char *function, int result)
{
	if (result)
		die("%s gave CUDA error %d", function, result);
}

void launch(void *stream, uint64_t ns)
{
	void *parameters[] = {&ns};
	CALL(cuLaunchKernel, spin, 1, 1, 1, 32, 1, 1, 0, stream, parameters, NULL);
}

void synchronize(void) { CALL(cuCtxSynchronize); }

// copy_to_host waits as tensor.cpu() does: in a copy to pageable memory.
void copy_to_host(void)
{
	static uint64_t buffer;
	char page[4096];
	if (!buffer)
		CALL(cuMemAlloc, &buffer, sizeof page);
	CALL(cuMemcpyDtoH, page, buffer, sizeof page);
}

bool await_line(void)
{
	char line[32];
	return fgets(line, sizeof line, stdin);
}

void figure(const char *name, double value, const char *unit)
{
	printf("{\"phase\":\"figure\",\"name\":\"%s\",\"value\":%.3f,\"unit\":\"%s\"}\n", name, value, unit);
}

uint64_t elapsed_ns(void *start, void *end)
{
	float ms;
	CALL(cuEventSynchronize, end);
	CALL(cuEventElapsedTime, &ms, start, end);
	return ms * (double)MS;
}

uint64_t now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 * MS + time.tv_nsec;
}

static void *resolve(const char *name)
{
	void *function = NULL;
	int status;
	if (driver.get_address(name, &function, 12000, 0, &status) || !function)
		die("the driver has no %s", name);
	return function;
}

void open_gpu(void)
{
	if (!(driver.library = dlopen("libcuda.so.1", RTLD_NOW)))
		die("no CUDA driver: %s", dlerror());
	if (!(driver.get_address = dlsym(driver.library, "cuGetProcAddress_v2")))
		die("the driver is older than CUDA 12: version 525 or later is needed");
#define AS_LOOKUP(name, ...) driver.name = resolve(#name);
	FUNCTIONS(AS_LOOKUP)
	void *module;
	CALL(cuInit, 0);
	CALL(cuDevicePrimaryCtxRetain, &driver.context, 0);
	CALL(cuCtxSetCurrent, driver.context);
	CALL(cuModuleLoadData, &module, spin_ptx);
	CALL(cuModuleGetFunction, &spin, module, "spin");
}

#define COMMAND(name) {#name, name, true}
static const struct {
	const char *name;
	void (*run)(void);
	bool needs_context;
} commands[] = {
	COMMAND(lookups), COMMAND(streams), COMMAND(graphs), COMMAND(forks), COMMAND(capture_events), COMMAND(orphan_events),
	COMMAND(pools), COMMAND(mappings), COMMAND(allocators), COMMAND(launches), COMMAND(turns), COMMAND(blocking),
	COMMAND(rounding), COMMAND(granules), COMMAND(fill_odd), COMMAND(fill_pool), COMMAND(total), COMMAND(nvml_view),
	COMMAND(deep_bind), COMMAND(hold), {"lazy_stub", lazy_stub, false}, {"park", park, false},
};

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	if (argc >= 5 && !strcmp(argv[1], "load")) {
		open_gpu();
		load(atoll(argv[2]), atoll(argv[3]), atoll(argv[4]), argc > 5 ? argv[5] : "");
		return 0;
	}
	for (size_t i = 0; argc == 2 && i < COUNT(commands); i++) {
		if (!strcmp(argv[1], commands[i].name)) {
			if (commands[i].needs_context)
				open_gpu();
			commands[i].run();
			return 0;
		}
	}
	die("this program serves cotenant selftest: run that");
}
