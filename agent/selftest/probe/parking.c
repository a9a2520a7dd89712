// Both sides of the driver's checkpoint interface: a process that holds data, and one that parks it.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "probe.h"

enum { WORDS = 32, STRIDE = 16 << 20 };

static void read_back(uint64_t buffer, size_t words[WORDS])
{
	launch(NULL, US);
	for (size_t i = 0; i < WORDS; i++)
		CALL(cuMemcpyDtoH, &words[i], buffer + i * STRIDE, sizeof *words);
}

// hold keeps a pattern on the GPU. For each line of input it runs a kernel, and must read what it read at first.
void hold(void)
{
	size_t first[WORDS] = {0};
	uint64_t buffer;
	CALL(cuMemAlloc, &buffer, WORDS * STRIDE);
	for (size_t i = 0; i < WORDS; i++)
		CALL(cuMemcpyHtoD, buffer + i * STRIDE, &(size_t){~i}, sizeof i);
	read_back(buffer, first);
	printf("{\"phase\":\"ready\",\"bytes\":%d}\n", WORDS * STRIDE);
	while (await_line()) {
		size_t later[WORDS] = {0};
		read_back(buffer, later);
		if (memcmp(first, later, sizeof first))
			die("the data has changed");
		puts("{\"phase\":\"sound\"}");
	}
}

// park reads lines such as "Lock 1234", and makes that call. It has no context of its own.
void park(void)
{
	enum { LOCK_TIMEOUT_MS = 5000 };
	char verb[16], name[64];
	int pid;
	if (!dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL))
		die("no CUDA driver: %s", dlerror());
	int (*init)(unsigned) = dlsym(RTLD_DEFAULT, "cuInit"), (*get_state)(int, int *) = dlsym(RTLD_DEFAULT, "cuCheckpointProcessGetState");
	if (!get_state)
		die("the driver has no checkpoint interface, which came with driver 570");
	succeed("cuInit", init(0)); // a restore needs this, or persistence mode
	puts("{\"phase\":\"ready\"}");
	while (scanf("%15s %d", verb, &pid) == 2) {
		unsigned arguments[16] = {strcmp(verb, "Lock") ? 0 : LOCK_TIMEOUT_MS};
		snprintf(name, sizeof name, "cuCheckpointProcess%s", verb);
		int (*call)(int, void *) = dlsym(RTLD_DEFAULT, name), state = -1;
		if (!call)
			die("the driver has no %s", name);
		uint64_t began = now();
		int result = call(pid, arguments);
		double ns = now() - began;
		get_state(pid, &state);
		printf("{\"phase\":\"%s\",\"result\":%d,\"state\":%d,\"ns\":%.0f}\n", verb, result, state, ns);
	}
}
