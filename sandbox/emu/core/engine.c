// The discrete-event model of who runs when. Every step ends at the next event, so the result
// does not depend on how often anybody looks.
#include "emu.h"

// The contexts of one device that have a command to run.
struct ready {
	int count;
	struct context *contexts[MAX_CONTEXTS];
	bool spinning[MAX_CONTEXTS]; // a rank that waits for others
};

struct engine *engine_of(struct device device)
{
	struct gpu *gpu = &emu->gpus[device.minor];
	return device.compute == NONE ? &gpu->engine : &gpu->compute[device.compute].engine;
}

struct command *queue_at(const struct context *context, uint64_t number)
{
	return &emu_queue(context - emu->contexts)[number % QUEUE_SLOTS];
}

static struct command *head(const struct context *context) { return queue_at(context, context->done + 1); }

static bool runnable(const struct context *context)
{
	return context->done < context->issued && head(context)->kind != GATE;
}

// next_working steps through the contexts with commands queued, from NULL, so that idle ones cost nothing.
static struct context *next_working(const struct context *after)
{
	for (int slot = after ? after - emu->contexts + 1 : 0; slot < emu->context_end; slot++) {
		uint64_t *word = &emu->working[slot / 64], rest = *word >> slot % 64;
		if (!rest) {
			slot |= 63;
			continue;
		}
		slot += __builtin_ctzll(rest);
		struct context *context = &emu->contexts[slot];
		if (context->done < context->issued)
			return context;
		*word &= ~(UINT64_C(1) << slot % 64);
	}
	return NULL;
}

#define EACH_WORKING(name) for (struct context *name = NULL; (name = next_working(name));)

static int tenant_of(const struct context *context)
{
	int server = emu->processes[context->process].server;
	return 1 + (server == NONE ? context - emu->contexts : MAX_CONTEXTS + server);
}

static double percent_of(const struct context *context) { return emu->processes[context->process].percent; }

// top_speed is a context's speed with the device to itself; 1 is the whole GPU.
static double top_speed(const struct context *context)
{
	return percent_of(context) / 100 * device_sms(context->device) / emu->config.sms;
}

static void meter_add(struct meter *meter, uint64_t at, double ns)
{
	uint64_t tick = at / TICK_NS;
	__auto_type slot = &meter->recent[tick % METER_TICKS];
	if (slot->tick < tick) {
		slot->tick = tick;
		slot->ns = 0;
	}
	if (slot->tick == tick)
		slot->ns += ns;
	meter->total += ns;
}

// meter_share is the share of the last whole ticks that the meter counted.
double meter_share(const struct meter *meter, uint64_t ticks)
{
	uint64_t current = emu->now / TICK_NS;
	double ns = 0;
	for (int i = 0; i < METER_TICKS; i++)
		if (meter->recent[i].tick < current && meter->recent[i].tick + ticks >= current)
			ns += meter->recent[i].ns;
	return ns / (ticks * TICK_NS);
}

static void find_ready(struct device device, struct ready *ready)
{
	ready->count = 0;
	EACH_WORKING (context)
		if (context_on(context, device) && runnable(context))
			ready->contexts[ready->count++] = context;
}

// choose_tenant passes the engine on if that is due, and tells whether another tenant waits.
static bool choose_tenant(struct engine *engine, const struct ready *ready)
{
	enum { TENANTS = MAX_CONTEXTS + MAX_PROCESSES + 1 };
	bool holder_ready = false;
	int nearest = TENANTS;
	for (int i = 0; i < ready->count; i++) {
		int distance = (tenant_of(ready->contexts[i]) - engine->tenant + TENANTS) % TENANTS;
		if (distance)
			nearest = MIN(nearest, distance);
		else
			holder_ready = true;
	}
	if (nearest == TENANTS)
		return false;
	if (holder_ready && engine->now < engine->slice_end)
		return true;
	engine->switch_end = engine->now + (engine->tenant ? emu->config.settings.switch_ns : 0);
	engine->slice_end = engine->switch_end + SLICE_NS;
	engine->tenant = (engine->tenant + nearest) % TENANTS;
	return choose_tenant(engine, ready);
}

static void finish(struct context *context, uint64_t at)
{
	struct command *command = head(context);
	command->finished_at = at;
	context->progress = 0;
	context->done++;
	if (command->kind == RUN)
		emu->accounts[context->account].kernels++;
	if (command->kind == FAULT)
		process_fault(&emu->processes[context->process]);
}

static void record_load(struct device device, uint64_t at, double work)
{
	struct gpu *gpu = &emu->gpus[device.minor];
	meter_add(&gpu->load, at, work);
	if (device.compute != NONE)
		gpu->compute[device.compute].load_ns += work;
}

// run lets the tenant's contexts work until one finishes a command, or until end.
static void run(struct device device, struct ready *ready, uint64_t end)
{
	struct engine *engine = engine_of(device);
	int running = 0;
	double percent = 0;
	for (int i = 0; i < ready->count; i++) {
		if (tenant_of(ready->contexts[i]) != engine->tenant)
			continue;
		percent += percent_of(ready->contexts[i]);
		collective_arrive(ready->contexts[i], engine->now);
		ready->contexts[running++] = ready->contexts[i];
	}
	double crowding = percent > 100 ? 100 / percent : 1;

	uint64_t step = end - engine->now;
	for (int i = 0; i < running; i++) {
		const struct context *context = ready->contexts[i];
		uint64_t start = collective_start(head(context));
		ready->spinning[i] = start > engine->now;
		double needed = ready->spinning[i] ? start - engine->now
						   : (head(context)->ns - context->progress) / (top_speed(context) * crowding);
		if (needed < step)
			step = needed > 0 ? needed + 0.999 : 0;
	}

	meter_add(&engine->busy, engine->now, step);
	for (int i = 0; i < running; i++) {
		struct context *context = ready->contexts[i];
		double work = step * top_speed(context) * crowding;
		if (ready->spinning[i])
			emu->accounts[context->account].spin_ns += step;
		else
			context->progress += work;
		emu->accounts[context->account].work_ns += work;
		emu->accounts[context->account].busy_ns += step;
		meter_add(&context->busy, engine->now, step);
		record_load(device, engine->now, work);
		if (!ready->spinning[i] && runnable(context) && context->progress + 0.5 >= head(context)->ns)
			finish(context, engine->now + step);
	}

	// NVML charges the clients' time to their server.
	int server = engine->tenant - 1 - MAX_CONTEXTS;
	for (int i = 0; server >= 0 && i < emu->context_end; i++) {
		if (context_on(&emu->contexts[i], device) && emu->contexts[i].process == server) {
			meter_add(&emu->contexts[i].busy, engine->now, step);
			break;
		}
	}
	engine->now += step;
}

static void advance(struct device device)
{
	struct engine *engine = engine_of(device);
	static struct ready ready; // too large for a small stack; the lock guards it
	for (find_ready(device, &ready); ready.count; find_ready(device, &ready)) {
		bool contended = choose_tenant(engine, &ready);
		if (engine->now >= emu->now)
			return;
		if (engine->now < engine->switch_end) {
			engine->now = MIN(engine->switch_end, emu->now);
			continue;
		}
		uint64_t end = MIN(emu->now, (engine->now / TICK_NS + 1) * TICK_NS);
		run(device, &ready, contended ? MIN(end, engine->slice_end) : end);
		// With nobody waiting, one slice follows another.
		if (!contended && engine->slice_end <= engine->now)
			engine->slice_end += ((engine->now - engine->slice_end) / SLICE_NS + 1) * SLICE_NS;
	}
}

void engines_advance(void)
{
	EACH_WORKING (context)
		if (runnable(context) && engine_of(context->device)->now < emu->now)
			advance(context->device);
}

// resume takes in new work. An engine whose clock is behind has been idle.
static void resume(struct device device)
{
	struct engine *engine = engine_of(device);
	if (engine->now < emu->now) {
		engine->now = emu->now;
		engine->slice_end = emu->now + SLICE_NS;
	}
	advance(device);
}

// queue_push returns the new command's number. The caller has made sure that there is room.
uint64_t queue_push(struct context *context, enum command_kind kind, uint64_t ns)
{
	uint64_t number = context->issued + 1;
	*queue_at(context, number) = (struct command){.kind = kind, .ns = ns, .queued_ns = queue_at(context, number - 1)->queued_ns + ns};
	int slot = context - emu->contexts;
	emu->working[slot / 64] |= UINT64_C(1) << slot % 64;
	context->issued = number;
	resume(context->device);
	return number;
}

// queue_open_gate ends the wait for a host function at the head of the queue.
void queue_open_gate(struct context *context)
{
	finish(context, emu->now);
	resume(context->device);
}

static double time_for(const struct context *context, uint64_t number)
{
	uint64_t work = queue_at(context, number)->queued_ns - queue_at(context, context->done)->queued_ns;
	return work > context->progress ? (work - context->progress) / top_speed(context) : 0;
}

// earliest_turn is a time before which the context cannot be running.
static uint64_t earliest_turn(const struct context *context)
{
	const struct engine *engine = engine_of(context->device);
	uint64_t start = MAX(emu->now, engine->switch_end);
	if (engine->tenant == tenant_of(context))
		return start;
	double drain = 0;
	EACH_WORKING (other)
		if (context_on(other, context->device) && runnable(other) && tenant_of(other) == engine->tenant)
			drain = MAX(drain, time_for(other, other->issued));
	uint64_t handover = start + (uint64_t)MIN(drain, SLICE_NS);
	return MAX(start, MIN(handover, engine->slice_end)) + emu->config.settings.switch_ns;
}

// queue_earliest_finish is a time before which a queued command cannot finish, whatever
// others launch meanwhile. Sleeping until then and asking again is never late.
uint64_t queue_earliest_finish(const struct context *context, uint64_t number)
{
	return earliest_turn(context) + (uint64_t)MIN(time_for(context, number), SECOND);
}
