// crowd COUNT MIB starts that many processes. With MIB above 0 each makes a context and takes that much memory.
// It prints how many succeeded, and ends with its input.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int cuInit(unsigned flags);
int cuCtxCreate_v2(void **context, unsigned flags, int device);
int cuMemAlloc_v2(uint64_t *pointer, size_t bytes);

int main(int count, char **arguments)
{
	int results[2], succeeded = 0;
	if (count != 3 || pipe(results))
		return 2;
	size_t bytes = (size_t)atoi(arguments[2]) << 20;
	for (int i = 0; i < atoi(arguments[1]); i++) {
		char failed;
		if (!fork()) {
			void *context;
			uint64_t pointer;
			failed = cuInit(0) || (bytes && (cuCtxCreate_v2(&context, 0, 0) || cuMemAlloc_v2(&pointer, bytes)));
			_exit(write(results[1], &failed, 1) != 1 || failed || getchar() != EOF);
		}
		succeeded += read(results[0], &failed, 1) == 1 && !failed;
	}
	printf("%d\n", succeeded);
	fflush(stdout);
	while (wait(NULL) > 0)
		;
	return 0;
}
