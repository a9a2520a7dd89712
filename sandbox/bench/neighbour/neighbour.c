// A CUDA program for the emulated GPU, in any of the shapes of sim.Neighbour. It runs until it is killed.
// Its arguments are the fields of struct shape, in order, as numbers.
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuCtxSynchronize(void);
int cuModuleLoadData(void **, const void *);
int cuModuleGetFunction(void **, void *, const char *);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
int cuMemAlloc_v2(uint64_t *, size_t);
int cuMemcpyDtoHAsync_v2(void *, uint64_t, size_t, void *);
int cuStreamCreate(void **, unsigned);
int cuStreamDestroy_v2(void *);
int cuStreamSynchronize(void *);
int cuStreamBeginCapture_v2(void *, int);
int cuStreamEndCapture(void *, void **);
int cuGraphInstantiateWithFlags(void **, void *, unsigned long long);
int cuGraphLaunch(void *, void *);

enum { MOST_THREADS = 64, MOST_STREAMS = 64, NON_BLOCKING = 1, RELAXED = 2 };

static struct shape {
	uint64_t processes, threads, streams, kernel_ns, graph, sync_every, gap_ns, blocking_copy, temp_streams, lifetime_ns;
	uint64_t collective, collective_every; // the argument of a kernel that waits for other ranks, and how often it comes
} shape;

static void *context, *kernel;
static uint64_t buffer, born_at;

static void check(int result)
{
	if (result) {
		fprintf(stderr, "neighbour: CUDA error %d\n", result);
		_exit(1);
	}
}

static uint64_t now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

static void launch(void *stream, uint64_t argument)
{
	check(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&argument}, NULL));
}

static void *make_graph(void *stream)
{
	void *graph, *executable;
	check(cuStreamBeginCapture_v2(stream, RELAXED));
	for (uint64_t i = 0; i < shape.graph; i++)
		launch(stream, shape.kernel_ns);
	check(cuStreamEndCapture(stream, &graph));
	check(cuGraphInstantiateWithFlags(&executable, graph, 0));
	return executable;
}

static void wait_for(void *stream)
{
	char pageable[8];
	if (shape.blocking_copy)
		check(cuMemcpyDtoHAsync_v2(pageable, buffer, sizeof pageable, stream));
	else
		check(cuStreamSynchronize(stream));
	if (shape.gap_ns)
		usleep(shape.gap_ns / 1000);
}

static void *run_thread(void *unused)
{
	void *streams[MOST_STREAMS];
	check(cuCtxSetCurrent(context));
	for (uint64_t i = 0; i < shape.streams; i++)
		check(cuStreamCreate(&streams[i], NON_BLOCKING));
	void *graph = shape.graph ? make_graph(streams[0]) : NULL;
	for (uint64_t count = 1; !shape.lifetime_ns || now() - born_at < shape.lifetime_ns; count++) {
		void *stream = streams[count % shape.streams];
		if (shape.temp_streams)
			check(cuStreamCreate(&stream, NON_BLOCKING));
		if (graph)
			check(cuGraphLaunch(graph, stream));
		else
			launch(stream, shape.kernel_ns);
		if (shape.collective && count % shape.collective_every == 0)
			launch(stream, shape.collective);
		if (shape.sync_every && count % shape.sync_every == 0)
			wait_for(stream);
		if (shape.temp_streams)
			check(cuStreamDestroy_v2(stream));
	}
	return unused;
}

static void run_process(void)
{
	void *module;
	pthread_t threads[MOST_THREADS];
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	check(cuInit(0));
	check(cuDevicePrimaryCtxRetain(&context, 0));
	check(cuCtxSetCurrent(context));
	check(cuModuleLoadData(&module, "neighbour"));
	check(cuModuleGetFunction(&kernel, module, "run"));
	check(cuMemAlloc_v2(&buffer, 64));
	born_at = now();
	for (uint64_t i = 0; i < shape.threads; i++)
		check(pthread_create(&threads[i], NULL, run_thread, NULL));
	for (uint64_t i = 0; i < shape.threads; i++)
		pthread_join(threads[i], NULL);
	check(cuCtxSynchronize());
	exit(0);
}

int main(int count, char **arguments)
{
	uint64_t *fields = (uint64_t *)&shape;
	bool complete = count - 1 == sizeof shape / sizeof *fields;
	for (int i = 1; complete && i < count; i++)
		fields[i - 1] = strtoull(arguments[i], NULL, 0);
	if (!complete || shape.threads > MOST_THREADS || !shape.streams || shape.streams > MOST_STREAMS) {
		fputs("neighbour: give a number for each field of its struct shape\n", stderr);
		return 2;
	}
	for (uint64_t running = 0;; running--) {
		for (; running < shape.processes; running++)
			if (!fork())
				run_process();
		int status;
		if (wait(&status) < 0 || status)
			return 1;
	}
}
