// Which calls of one thread are held up while another thread waits for the GPU.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "probe.h"

#define KERNEL (200 * MS)

static void *other_stream, *event;

static void query_stream(void) { driver.cuStreamQuery(LEGACY_STREAM); }
static void query_event(void) { driver.cuEventQuery(event); }
static void launch_beside(void) { launch(other_stream, US); }

struct action {
	const char *name;
	void (*run)(void);
};

static void *time_call(void *argument)
{
	static uint64_t took;
	const struct action *call = argument;
	CALL(cuCtxSetCurrent, driver.context);
	usleep(KERNEL / 4 / US); // by then the other thread waits
	uint64_t began = now();
	call->run();
	took = now() - began;
	return &took;
}

// A call that is held up takes the 150 ms that are left of the kernel.
void blocking(void)
{
	struct action waits[] = {{"a pageable copy", copy_to_host}, {"a synchronisation", synchronize}};
	struct action calls[] = {{"stream query", query_stream}, {"event query", query_event}, {"launch", launch_beside}};
	CALL(cuStreamCreate, &other_stream, NON_BLOCKING);
	CALL(cuEventCreate, &event, 0);
	launch_beside();
	copy_to_host();
	for (size_t i = 0; i < COUNT(waits) * COUNT(calls); i++) {
		struct action *wait = &waits[i / COUNT(calls)], *call = &calls[i % COUNT(calls)];
		pthread_t thread;
		void *took;
		char name[64];
		synchronize();
		launch(NULL, KERNEL);
		CALL(cuEventRecord, event, NULL);
		if (pthread_create(&thread, NULL, time_call, call))
			die("cannot start a thread");
		wait->run();
		pthread_join(thread, &took);
		snprintf(name, sizeof name, "%s during %s", call->name, wait->name);
		figure(name, (double)*(uint64_t *)took / MS, "ms");
	}
}
