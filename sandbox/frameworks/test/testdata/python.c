// A framework's Python, which says what it finds.
#include <stdio.h>
#include <stdlib.h>

int cudaRuntimeGetVersion(int *version), cudaUnheardOf(void);

int main(int argc, char **argv)
{
	int version;
	cudaRuntimeGetVersion(&version);
	printf("argument %s, version %d, status %d, preload %s\n", argv[argc - 1], version, cudaUnheardOf(), getenv("LD_PRELOAD"));
	return 0;
}
