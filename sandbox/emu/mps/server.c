// The MPS server: a real process, which holds a context on each device and writes server.log.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mps.h"

static struct process *open_devices(uid_t uid)
{
	LOCKED_FRESH();
	struct process *server = process_register();
	if (!server)
		return NULL;
	server->is_server = true;
	server->uid = uid;
	server->percent = control.percent;
	server->device_count = devices_visible(NULL, server->holdings);
	for (int ordinal = 0; ordinal < server->device_count; ordinal++) {
		struct context *context;
		server->holdings[ordinal].limit = control.limits[ordinal];
		if (context_open(server, ordinal, &context))
			return NULL;
	}
	return server->device_count ? server : NULL;
}

// log_fault runs under the lock, so the log is complete by the time that the status says FAULT.
static void log_fault(const struct process *server)
{
	if (emu->config.driver >= 580)
		log_server("Client {PID: %d, Context: 1} encountered a fatal GPU error.", server->faulted_by);
	else
		log_server("Client process %d encountered a fatal GPU error.", server->faulted_by);
	log_server("Server is handling a fatal GPU error.");
	log_server("The following devices will be reset:");
	for (int ordinal = 0; ordinal < server->device_count; ordinal++)
		log_server("%d", ordinal);
	log_server("The following clients have a sticky error set:");
	for (int i = 0; i < server->victim_count; i++)
		log_server("%d", server->victims[i]);
}

// watch returns how many clients the server has.
static int watch(struct process *server)
{
	LOCKED();
	if (server->faulted_by && !server->fault_logged)
		log_fault(server);
	int clients = server_client_count(server);
	server->fault_logged = server->faulted_by && clients;
	if (!clients)
		server->faulted_by = 0;
	return clients;
}

static _Noreturn void serve(uid_t uid, int report_fd)
{
	pid_t daemon = getppid();
	daemon_close_files();
	signal(SIGTERM, SIG_DFL);
	signal(SIGINT, SIG_DFL);
	struct process *server = open_devices(uid);
	if (!server) {
		log_server("Failed to start: no usable CUDA device");
		_exit(1);
	}
	log_server("Server has started");
	int slot = process_slot(server);
	if (write(report_fd, &slot, sizeof slot) != sizeof slot)
		_exit(1);
	close(report_fd);
	// With the daemon killed, the server still sees its clients out.
	while ((watch(server) || getppid() == daemon) && !emu_removed())
		emu_sleep(POLL_NS);
	_exit(0);
}

static void forget_server(int status)
{
	log_control("Server %d exited with status %d", control.server_pid, WIFEXITED(status) ? WEXITSTATUS(status) : 0);
	control.server = NULL;
	control.draining = false;
}

bool server_start(uid_t uid)
{
	int report[2], slot, status = 0;
	if (pipe(report))
		return false;
	control.server_pid = fork();
	if (!control.server_pid) {
		close(report[0]);
		serve(uid, report[1]);
	}
	close(report[1]);
	log_control("Starting new server %d for user %u", control.server_pid, uid);
	if (read(report[0], &slot, sizeof slot) == sizeof slot) {
		control.server = &emu->processes[slot];
		log_control("NEW SERVER %d: Ready", control.server_pid);
	} else if (control.server_pid > 0) {
		waitpid(control.server_pid, &status, 0);
		forget_server(status);
	}
	close(report[0]);
	return control.server;
}

void server_stop(void)
{
	if (!control.server)
		return;
	if (control.server->pid == control.server_pid)
		watch(control.server);
	int status = 0;
	kill(control.server_pid, SIGKILL);
	waitpid(control.server_pid, &status, 0);
	forget_server(status);
}

int server_clients(void)
{
	LOCKED_FRESH();
	return control.server ? server_client_count(control.server) : 0;
}

// server_check notices a server that has died, and ends one whose time has come.
void server_check(void)
{
	int status;
	if (control.server && waitpid(control.server_pid, &status, WNOHANG) > 0)
		forget_server(status);
	if (!control.server)
		return;
	int clients = server_clients();
	if (control.server->pid == control.server_pid)
		watch(control.server);
	bool overdue = control.force_at && emu_clock() >= control.force_at;
	if (overdue || ((control.draining || control.quitting) && !clients))
		server_stop();
}

static CUresult join(const struct ucred *peer, unsigned slot)
{
	LOCKED_FRESH();
	if (control.server->pid != control.server_pid || slot >= MAX_PROCESSES || !emu->processes[slot].pid)
		return CUDA_ERROR_MPS_CONNECTION_FAILED;
	if (emu->processes[slot].shm_device != control.server->shm_device)
		return CUDA_ERROR_MPS_CONNECTION_FAILED;
	if (control.server->faulted_by)
		return CUDA_ERROR_MPS_SERVER_NOT_READY;
	emu->processes[slot].server = process_slot(control.server);
	emu->processes[slot].percent = control.server->percent;
	log_control("NEW CLIENT %d from user %u: Server already exists", peer->pid, peer->uid);
	return CUDA_SUCCESS;
}

// server_admit returns false while the client must wait for another user's clients to leave.
bool server_admit(const struct ucred *client, unsigned slot, CUresult *result)
{
	*result = CUDA_ERROR_MPS_CONNECTION_FAILED;
	if (control.quitting || (geteuid() != 0 && client->uid != geteuid()))
		return true;
	uid_t uid = control.multiuser ? geteuid() : client->uid;
	if (control.server && (control.server->uid != uid || control.draining)) {
		if (server_clients())
			return false;
		server_stop();
	}
	if (control.server || server_start(uid))
		*result = join(client, slot);
	return true;
}
