// Processes and their contexts: how they come, fail and go.
#include <sys/stat.h>
#include <unistd.h>

#include "emu.h"

enum { COMPUTE_PROHIBITED = 2, COMPUTE_EXCLUSIVE = 3 };

int process_slot(const struct process *process) { return process - emu->processes; }

struct process *process_register(void)
{
	struct stat shm = {0};
	stat("/dev/shm", &shm);
	for (int slot = 0; slot < MAX_PROCESSES; slot++) {
		struct process *process = &emu->processes[slot];
		if (process->pid || !emu_claim_slot(slot))
			continue;
		emu->process_end = MAX(emu->process_end, slot + 1);
		*process = (struct process){
			.pid = getpid(),
			.uid = geteuid(),
			.inner_pid = emu->config.settings.host_pids && !emu_on_host(),
			.shm_device = shm.st_dev,
			.server = NONE,
			.percent = 100,
		};
		return process;
	}
	return NULL;
}

static bool serves(const struct process *server, const struct process *client)
{
	return client->pid && client->server == process_slot(server);
}

int server_client_count(const struct process *server)
{
	int count = 0;
	for (int i = 0; i < emu->process_end; i++)
		count += serves(server, &emu->processes[i]);
	return count;
}

static bool owns(const struct process *process, const struct context *context)
{
	return context->live && context->process == process_slot(process);
}

// process_fail drops a process's queued work and makes its later calls return error.
void process_fail(struct process *process, CUresult error)
{
	if (!process->error)
		process->error = error;
	for (int i = 0; i < emu->context_end; i++)
		if (owns(process, &emu->contexts[i]))
			emu->contexts[i].done = emu->contexts[i].issued;
}

// process_fault is a fatal GPU fault. Under MPS it reaches every client of the server.
void process_fault(struct process *process)
{
	process_fail(process, CUDA_ERROR_ILLEGAL_ADDRESS);
	if (process->server == NONE)
		return;
	struct process *server = &emu->processes[process->server];
	server->faulted_by = process->pid;
	server->victim_count = 0;
	for (int i = 0; i < emu->process_end; i++) {
		struct process *client = &emu->processes[i];
		if (!serves(server, client))
			continue;
		process_fail(client, CUDA_ERROR_ILLEGAL_ADDRESS);
		if (server->victim_count < MAX_VICTIMS)
			server->victims[server->victim_count++] = client->pid;
	}
}

void process_remove(struct process *process)
{
	for (int i = 0; i < emu->context_end; i++)
		if (owns(process, &emu->contexts[i]))
			context_close(&emu->contexts[i]);
	for (int i = 0; i < emu->process_end; i++) {
		struct process *client = &emu->processes[i];
		if (serves(process, client)) {
			process_fail(client, CUDA_ERROR_MPS_RPC_FAILURE);
			client->server = NONE;
		}
	}
	process->pid = 0;
}

static bool has_work(const struct process *process)
{
	for (int i = 0; i < emu->context_end; i++) {
		const struct context *context = &emu->contexts[i];
		if (owns(process, context) && context->done < context->issued)
			return true;
	}
	return false;
}

static void reap_if_dead(int slot)
{
	struct process *process = &emu->processes[slot];
	if (!process->pid || emu_slot_alive(slot))
		return;
	if (emu->faults.unsafe_kill && !process->exiting && has_work(process))
		process_fault(process);
	process_remove(process);
}

// No process can learn its own id in an outer namespace, so the first process of the host that comes by does.
static void learn_host_pids(void)
{
	bool on_host = false;
	for (int slot = 0; slot < emu->process_end; slot++) {
		struct process *process = &emu->processes[slot];
		if (!process->pid || !process->inner_pid)
			continue;
		if (!(on_host = on_host || emu_on_host()))
			return;
		process->pid = emu_slot_pid(slot) ?: process->pid;
		for (int i = 0; i < emu->context_end; i++)
			if (owns(process, &emu->contexts[i]))
				emu->accounts[emu->contexts[i].account].pid = process->pid;
		process->inner_pid = false;
	}
}

// process_reap removes the processes that died without saying so.
void process_reap(void)
{
	learn_host_pids();
	for (int slot = 0; slot < emu->process_end; slot++)
		reap_if_dead(slot);
}

void process_reap_on(int minor)
{
	learn_host_pids();
	for (int slot = 0; slot < emu->process_end; slot++)
		for (int i = 0; i < emu->processes[slot].device_count; i++)
			if (emu->processes[slot].holdings[i].device.minor == minor)
				reap_if_dead(slot);
}

bool context_on(const struct context *context, struct device device)
{
	return context->live && context->device.minor == device.minor && context->device.compute == device.compute;
}

static bool mode_admits(const struct process *process, struct device device)
{
	const struct gpu *gpu = &emu->gpus[device.minor];
	if (gpu->lost || gpu->compute_mode == COMPUTE_PROHIBITED)
		return false;
	if (gpu->compute_mode != COMPUTE_EXCLUSIVE || process->server != NONE)
		return true;
	for (int i = 0; i < emu->context_end; i++)
		if (context_on(&emu->contexts[i], device))
			return false;
	return true;
}

static bool server_has_room(const struct process *process, struct device device)
{
	int clients = 0;
	for (int i = 0; i < emu->context_end; i++) {
		const struct context *context = &emu->contexts[i];
		clients += context_on(context, device) && emu->processes[context->process].server == process->server;
	}
	return clients < (emu->config.driver >= 590 ? 60 : 48);
}

static int open_account(int pid, int minor)
{
	int slot;
	do {
		slot = emu->next_account;
		emu->next_account = (slot + 1) % MAX_ACCOUNTS;
	} while (emu->accounts[slot].open);
	emu->accounts[slot] = (struct account){.open = true, .pid = pid, .minor = minor};
	return slot;
}

CUresult context_open(struct process *process, int ordinal, struct context **opened)
{
	struct device device = process->holdings[ordinal].device;
	if (!mode_admits(process, device))
		return CUDA_ERROR_DEVICE_UNAVAILABLE;
	if (process->server != NONE && !server_has_room(process, device))
		return CUDA_ERROR_MPS_MAX_CLIENTS_REACHED;
	int slot = 0;
	while (slot < MAX_CONTEXTS && emu->contexts[slot].live)
		slot++;
	uint64_t bytes = process->is_server ? SERVER_BYTES : emu->config.settings.context_bytes;
	if (slot == MAX_CONTEXTS || !memory_charge(process, ordinal, bytes))
		return CUDA_ERROR_OUT_OF_MEMORY;

	emu->context_end = MAX(emu->context_end, slot + 1);
	*opened = &emu->contexts[slot];
	**opened = (struct context){
		.process = process_slot(process),
		.account = open_account(process->pid, device.minor),
		.device = device,
	};
	*queue_at(*opened, 0) = (struct command){0};
	(*opened)->live = true;
	return CUDA_SUCCESS;
}

void context_close(struct context *context)
{
	context->done = context->issued;
	emu->accounts[context->account].open = false;
	context->live = false;
}
