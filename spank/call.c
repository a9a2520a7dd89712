/* The agent's socket, as agent/api describes it. Starting Go would cost each step ten times this call. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "plugin.h"

#define TIMEOUT_SECONDS 5
/* A job that failed and may grow is requeued while its step waits, which takes several calls to slurmctld. */
#define GROWTH_TIMEOUT_SECONDS 45
#define REPLY_MAX (256 * 1024)

static void put_text(FILE *json, const char *key, const char *text)
{
	if (!text)
		return;
	fprintf(json, "\"%s\":\"", key);
	for (const unsigned char *letter = (const unsigned char *)text; *letter; letter++)
		if (*letter < ' ' || *letter == '"' || *letter == '\\')
			fprintf(json, "\\u%04x", *letter);
		else
			fputc(*letter, json);
	fputs("\",", json);
}

static const char *boolean(int value)
{
	return value ? "true" : "false";
}

static bool send_all(int agent, const char *text, size_t length)
{
	while (length) {
		ssize_t sent = send(agent, text, length, MSG_NOSIGNAL);

		if (sent < 0 && errno != EINTR)
			return false;
		if (sent > 0)
			text += sent, length -= sent;
	}
	return true;
}

static bool send_request(int agent, const struct step_request *step, struct call call)
{
	char *text = NULL;
	size_t length = 0;
	FILE *json = open_memstream(&text, &length);

	if (!json)
		return false;
	fprintf(json, "{\"op\":\"%s\",\"records\":true,\"job_id\":%u,\"batch\":%s,\"pid\":%d,\"failed\":%s,\"options\":{", call.op,
		step->job_id, boolean(step->batch), call.pid, boolean(call.failed));
	put_text(json, "share", step->share);
	put_text(json, "mode", step->mode);
	put_text(json, "limit", step->limit);
	put_text(json, "interposer", step->interposer);
	fprintf(json, "\"grow\":%s}}\n", boolean(step->grow));
	bool sent = fclose(json) == 0 && send_all(agent, text, length);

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

char *call_agent(const struct step_request *step, struct call call)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	struct timeval timeout = {.tv_sec = call.failed && step->batch && step->grow ? GROWTH_TIMEOUT_SECONDS : TIMEOUT_SECONDS};
	char *records = NULL;

	if (snprintf(address.sun_path, sizeof address.sun_path, "%s/agent.sock", step->run_dir) >= (int)sizeof address.sun_path)
		return NULL;
	int agent = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (agent < 0)
		return NULL;
	if (setsockopt(agent, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0 && /* it bounds connect too */
	    setsockopt(agent, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0 &&
	    connect(agent, (struct sockaddr *)&address, sizeof address) == 0 && send_request(agent, step, call))
		records = read_records(agent);
	close(agent);
	return records;
}
