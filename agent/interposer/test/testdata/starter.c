// starter WAY LIST PROGRAM sets LD_PRELOAD to LIST and starts PROGRAM with the function WAY.
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **arguments)
{
	if (count < 4)
		return 2;
	char *way = arguments[1], **program = arguments + 3;
	setenv("LD_PRELOAD", arguments[2], 1);
	pid_t child;
	int status = 1;
	if (!strcmp(way, "execv"))
		execv(*program, program);
	else if (!strcmp(way, "execve"))
		execve(*program, program, environ);
	else if (!strcmp(way, "execvp"))
		execvp(*program, program);
	else if (!strcmp(way, "execvpe"))
		execvpe(*program, program, environ);
	else if (!(strcmp(way, "posix_spawn") ? posix_spawnp : posix_spawn)(&child, *program, NULL, NULL, program, environ))
		waitpid(child, &status, 0);
	return status != 0;
}
