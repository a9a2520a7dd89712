// host LIBRARY MODE opens a build of fill.c with that mode of dlopen, and runs it.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments)
{
	void *library = count == 3 ? dlopen(arguments[1], atoi(arguments[2])) : NULL;
	if (!library)
		return puts(dlerror()), 1;
	return ((int (*)(void))dlsym(library, "fill"))();
}
