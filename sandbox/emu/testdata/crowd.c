// crowd COUNT forks that many processes, each with a context, prints a line, and ends with its input.
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);

int main(int argc, char **argv)
{
	int count = argc == 2 ? atoi(argv[1]) : 0, results[2], joined = 0;
	if (pipe(results))
		return 1;
	for (int i = 0; i < count; i++) {
		char failed = 1;
		void *context;
		pid_t child = fork();
		if (!child) {
			failed = cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0);
			_exit(write(results[1], &failed, 1) != 1 || getchar() != EOF);
		}
		joined += child > 0 && read(results[0], &failed, 1) == 1 && !failed;
	}
	printf("{\"Processes\":%d}\n", joined);
	fflush(stdout);
	while (wait(NULL) > 0)
		;
	return 0;
}
