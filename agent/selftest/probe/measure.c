// Measurements. Each gives a median or a total, so that one stall of the host does not decide it.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "probe.h"

static int ascending(const void *left, const void *right)
{
	double a = *(const double *)left, b = *(const double *)right;
	return (a > b) - (a < b);
}

static double median(double *values, size_t count)
{
	qsort(values, count, sizeof *values, ascending);
	return values[count / 2];
}

// launches times empty kernels, in batches that the driver's queue can hold.
void launches(void)
{
	enum { BATCH = 512 };
	double costs[200];
	for (size_t i = 0; i < COUNT(costs); i++) {
		uint64_t began = now();
		for (int j = 0; j < BATCH; j++)
			launch(NULL, 0);
		costs[i] = (double)(now() - began) / BATCH;
		CALL(cuCtxSynchronize);
	}
	printf("{\"phase\":\"launches\",\"ns\":%.1f}\n", median(costs, COUNT(costs)));
}

enum { STEPS = 400 };

// time_steps gives the GPU's time for each of a run of equal kernels.
static void time_steps(void *events[STEPS + 1], double steps[STEPS])
{
	for (int i = 0; i <= STEPS; i++) {
		launch(NULL, 50 * US);
		CALL(cuEventRecord, events[i], NULL);
	}
	for (int i = 0; i < STEPS; i++)
		steps[i] = elapsed_ns(events[i], events[i + 1]);
}

// count_rounds splits the time between the first and the last long step into ours and others'.
static int count_rounds(double steps[STEPS], double *turn_ns, double *away_ns)
{
	double sorted[STEPS], total = 0, until_last = 0;
	for (int i = 0; i < STEPS; i++)
		sorted[i] = steps[i];
	double usual = median(sorted, STEPS);
	int first = -1, last = -1, rounds = 0;
	for (int i = 0; i < STEPS; i++) {
		total += first < 0 ? 0 : steps[i];
		if (steps[i] < usual + 200 * US)
			continue;
		if (first < 0)
			first = i;
		else
			rounds++;
		last = i;
		until_last = total;
	}
	if (rounds) {
		*turn_ns = (last - first) * usual / rounds;
		*away_ns = until_last / rounds - *turn_ns;
	}
	return rounds;
}

// turns finds how long this context runs, and is then kept away, beside a busy neighbour.
void turns(void)
{
	enum { RUNS = 21 };
	void *events[STEPS + 1];
	double steps[STEPS], turn_ns[RUNS], away_ns[RUNS];
	size_t runs = 0;
	for (int i = 0; i <= STEPS; i++)
		CALL(cuEventCreate, &events[i], 0);
	for (int i = 0; i < RUNS; i++) {
		time_steps(events, steps);
		runs += count_rounds(steps, &turn_ns[runs], &away_ns[runs]) > 0;
	}
	if (!runs)
		die("no turns were seen: the context ran for 20 ms at a time beside a busy neighbour");
	printf("{\"phase\":\"turns\",\"turn_ns\":%.0f,\"away_ns\":%.0f}\n", median(turn_ns, runs), median(away_ns, runs));
}

// It tells the emulator what a real GPU sees from the grid: that other kernels can run beside this one.
#define LEAVES_ROOM (UINT64_C(0xC1) << 56)

static uint64_t launched;
static void (*end_burst)(void), *lanes[8];
static double burst_ns[4096];
static size_t timed_bursts;

// run_until gives the number of kernels that it ran, in whole bursts.
static uint64_t run_until(uint64_t end, uint64_t kernel_ns, uint64_t kernels, uint64_t gap_ns)
{
	uint64_t before = launched;
	timed_bursts = 0;
	do {
		uint64_t began = now();
		for (uint64_t i = 0; i < kernels; i++, launched++)
			launch(lanes[i % COUNT(lanes)], lanes[0] ? kernel_ns | LEAVES_ROOM : kernel_ns);
		end_burst();
		if (timed_bursts < COUNT(burst_ns))
			burst_ns[timed_bursts++] = now() - began;
		if (gap_ns)
			usleep(gap_ns / US);
	} while (now() < end);
	return launched - before;
}

// load waits for a length of time on standard input, and measures its speed for that long. It runs
// for a quarter as long before and after, so that jobs which start together compete all the while.
// In the manner "copy" a burst ends in a pageable copy, and in "streams" it is spread over eight streams.
void load(uint64_t kernel_ns, uint64_t kernels, uint64_t gap_ns, const char *manner)
{
	char line[32];
	end_burst = strcmp(manner, "copy") ? synchronize : copy_to_host;
	for (size_t i = 0; i < COUNT(lanes) && !strcmp(manner, "streams"); i++)
		CALL(cuStreamCreate, &lanes[i], NON_BLOCKING);
	end_burst();
	puts("{\"phase\":\"ready\"}");
	if (!fgets(line, sizeof line, stdin))
		return;
	uint64_t length = atoll(line), margin = length / 4, start = now();
	run_until(start + margin, kernel_ns, kernels, gap_ns);
	uint64_t began = now();
	uint64_t done = run_until(start + margin + length, kernel_ns, kernels, gap_ns);
	double speed = (double)done * kernel_ns / (now() - began);
	double usual = median(burst_ns, timed_bursts), slow = burst_ns[timed_bursts * 99 / 100]; // median sorts them
	run_until(start + length + 2 * margin, kernel_ns, kernels, gap_ns);
	printf("{\"phase\":\"load\",\"speed\":%.5f,\"launched\":%" PRIu64 ",\"ns\":%.0f,\"slow_ns\":%.0f}\n", speed, launched, usual, slow);
}
