// The interposer's place in LD_PRELOAD. The plugin and the interposer both put it there.
#ifndef PRELOAD_H
#define PRELOAD_H

#include <stdbool.h>
#include <string.h>

static inline bool preload_is_named(const char *entry, size_t length, const char *prefix)
{
	const char *slash = memrchr(entry, '/', length), *name = slash ? slash + 1 : entry;
	return (size_t)(entry + length - name) >= strlen(prefix) && !strncmp(name, prefix, strlen(prefix));
}

static inline bool preload_is_wrapped(const char *entry, size_t length)
{
	return preload_is_named(entry, length, "libcuda.so") || preload_is_named(entry, length, "libnvidia-ml.so") ||
	       preload_is_named(entry, length, "libc.so") || preload_is_named(entry, length, "libdl.so");
}

static inline char *preload_append(char *end, const char *entry, size_t length)
{
	end = mempcpy(end, entry, length);
	*end = ':';
	return end + 1;
}

// preload_arrange writes list with library in it once. The library goes last, because its wrappers call
// the driver directly and would pass over a library behind it. But it goes ahead of the libraries whose
// functions it wraps, or they would hide it. out needs room for both strings and two more bytes.
static inline void preload_arrange(char *out, const char *list, const char *library)
{
	size_t library_length = strlen(library);
	bool placed = false;
	for (list += strspn(list, ": "); *list; list += strspn(list, ": ")) {
		size_t length = strcspn(list, ": ");
		if (!placed && preload_is_wrapped(list, length)) {
			out = preload_append(out, library, library_length);
			placed = true;
		}
		if (length != library_length || memcmp(list, library, length))
			out = preload_append(out, list, length);
		list += length;
	}
	if (!placed)
		out = preload_append(out, library, library_length);
	out[-1] = '\0';
}

#endif
