// A stand-in for nvidia-cuda-mps-control. It has NVIDIA's commands, replies and files, but a
// protocol of its own on the socket: one message for a request, one for its reply.
#ifndef EMU_MPS_H
#define EMU_MPS_H

#include <stdio.h>
#include <sys/socket.h>

#include "../core/emu.h"

#define POLL_NS (10 * MS)

enum { LINE_SIZE = 1024, REPLY_SIZE = 65536, MAX_ORDINALS = 64 };

struct daemon {
	bool multiuser;
	double percent; // these three are for future servers and clients
	uint64_t limits[MAX_ORDINALS];
	int priority;
	struct process *server; // at most one at a time
	int server_pid;
	bool draining; // the server takes no new clients, and ends with its last
	bool quitting;
	uint64_t force_at; // when quitting stops waiting for clients; 0 for never
};

extern struct daemon control;

// log.c
void log_open(void);
void log_control(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_server(const char *format, ...) __attribute__((format(printf, 1, 2)));

// daemon.c
int daemon_run(bool background);
void daemon_close_files(void);

// server.c. None of these is called with the lock.
bool server_start(uid_t uid);
void server_stop(void);
void server_check(void);
int server_clients(void);
bool server_admit(const struct ucred *client, unsigned slot, CUresult *result);

// commands.c. A false result means that the reply must wait: ask again later.
bool command_run(const char *line, uid_t caller, FILE *reply);

#endif
