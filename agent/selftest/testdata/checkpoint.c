// The checkpoint interface's states, with no memory moved. Stopping the target stands for its calls waiting.
#include <signal.h>

enum { RUNNING, LOCKED, CHECKPOINTED, ILLEGAL_STATE = 401 };
static int state;

static int move(int from, int to, int pid, int signal)
{
	if (state != from || kill(pid, signal))
		return ILLEGAL_STATE;
	state = to;
	return 0;
}

int cuCheckpointProcessGetState(int pid, int *out) { return *out = state, 0; }
int cuCheckpointProcessLock(int pid, unsigned *timeout) { return *timeout ? move(RUNNING, LOCKED, pid, SIGSTOP) : 1; }
int cuCheckpointProcessCheckpoint(int pid, void *none) { return move(LOCKED, CHECKPOINTED, pid, 0); }
int cuCheckpointProcessRestore(int pid, void *none) { return move(CHECKPOINTED, LOCKED, pid, 0); }
int cuCheckpointProcessUnlock(int pid, void *none) { return move(LOCKED, RUNNING, pid, SIGCONT); }
