/* The agent's socket, as agent/api describes it. Starting Go would cost each step ten times this call. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "plugin.h"

static const char *boolean(bool value)
{
	return value ? "true" : "false";
}

static bool send_all(int agent, const char *text, size_t length)
{
	while (length) {
		ssize_t sent = send(agent, text, length, MSG_NOSIGNAL);

		if (sent < 0 && errno != EINTR)
			return false;
		if (sent > 0) {
			text += sent;
			length -= sent;
		}
	}
	return true;
}

char *format_request(struct call call)
{
	char *text = NULL;
	size_t length = 0;
	FILE *json = open_memstream(&text, &length);

	if (!json)
		return NULL;
	fprintf(json, "{\"op\":\"%s\",\"records\":true,\"job_id\":%u,\"batch\":%s,\"gather\":%s,\"pid\":%d,\"failed\":%s,\"options\":",
		call.op, call.job_id, boolean(call.batch), boolean(call.gather), call.pid, boolean(call.failed));
	options_put_json(json);
	fputs("}\n", json);
	if (fclose(json) == 0)
		return text;
	free(text);
	return NULL;
}

static bool send_request(int agent, struct call call)
{
	char *text = format_request(call);
	bool sent = text && send_all(agent, text, strlen(text));

	free(text);
	return sent;
}

/* An agent that dies while it answers must not leave a task with half of its limits. */
static char *read_records(int agent)
{
	char *records = malloc(REPLY_MAX);
	size_t length = 0;

	while (records && length < REPLY_MAX) {
		ssize_t got = recv(agent, records + length, REPLY_MAX - length, 0);

		if (got < 0 && errno == EINTR)
			continue;
		if (got <= 0)
			break;
		length += got;
		if (records[length - 1] == '\0' && (length == 1 || records[length - 2] == '\0'))
			return records;
	}
	free(records);
	return NULL;
}

char *call_agent(const char *run_dir, struct call call, int timeout_ms)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	struct timeval timeout = {.tv_sec = timeout_ms / 1000, .tv_usec = timeout_ms % 1000 * 1000};
	char *records = NULL;

	if (snprintf(address.sun_path, sizeof address.sun_path, "%s/agent.sock", run_dir) >= (int)sizeof address.sun_path)
		return NULL;
	int agent = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (agent < 0)
		return NULL;
	if (setsockopt(agent, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0 && /* it bounds connect too */
	    setsockopt(agent, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0 &&
	    connect(agent, (struct sockaddr *)&address, sizeof address) == 0 && send_request(agent, call))
		records = read_records(agent);
	close(agent);
	return records;
}
