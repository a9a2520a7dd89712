// The front of one of NVIDIA's libraries: it has that library's name and version, and refuses each of its calls
// that libstandins.so lacks. `wrap` lists those in calls.h, from the library that a framework was installed with.
void standin_refuse(const char *what);

int VERSION_NAME[3] = {VERSION};

#define REFUSE(call) \
	int call(void) \
	{ \
		standin_refuse(#call); \
		return NOT_SUPPORTED; \
	}

#include "calls.h"
