// starter WAY LIST PROGRAM sets LD_PRELOAD to LIST and starts PROGRAM with the function WAY.
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int relay(FILE *output)
{
	for (int letter; (letter = getc(output)) != EOF;)
		putchar(letter);
	return pclose(output);
}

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
	else if (!strcmp(way, "execl"))
		execl(*program, *program, "unread", NULL);
	else if (!strcmp(way, "execle"))
		execle(*program, *program, "unread", NULL, environ);
	else if (!strcmp(way, "execlp"))
		execlp("sh", "sh", "-c", *program, NULL);
	else if (!strcmp(way, "fexecve"))
		fexecve(open(*program, O_RDONLY), program, environ);
	else if (!strcmp(way, "system"))
		status = system(*program);
	else if (!strcmp(way, "popen"))
		status = relay(popen(*program, "r"));
	else if (!(strcmp(way, "posix_spawn") ? posix_spawnp : posix_spawn)(&child, *program, NULL, NULL, program, environ))
		waitpid(child, &status, 0);
	return status != 0;
}
