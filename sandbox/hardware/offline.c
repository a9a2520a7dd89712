// Linked into the bundle's Slurm. Slurm asks for addresses with AI_ADDRCONFIG, with which glibc
// finds none, not even 127.0.0.1, on a machine that has no other.
#include <dlfcn.h>
#include <netdb.h>
#include <stddef.h>

int getaddrinfo(const char *node, const char *service, const struct addrinfo *hints, struct addrinfo **found)
{
	__typeof__(getaddrinfo) *next = dlsym(RTLD_NEXT, "getaddrinfo");
	struct addrinfo relaxed = hints ? *hints : (struct addrinfo){0};
	relaxed.ai_flags &= ~AI_ADDRCONFIG;
	return next(node, service, hints ? &relaxed : NULL, found);
}
