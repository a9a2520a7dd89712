// The table of wrapped functions: how a name leads to its wrapper, and a wrapper to the driver.
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "interposer.h"

enum { NEWEST_KNOWN_CUDA = 13020 };

// The wrappers' addresses are all that is needed of them here.
#define WRAP(base, suffix, since) extern char wrapper_##base##suffix[] __asm__(#base #suffix);
#define USE(name)
#include "entries.def"

static const struct symbol {
	const char *name, *base;
	int since;
	void *wrapper;
} symbols[ENTRIES] = {
#define WRAP(base, suffix, since) {#base #suffix, #base, since, wrapper_##base##suffix},
#define USE(name) {#name, "", 0, NULL},
#include "entries.def"
};

void *_Atomic driver_functions[ENTRIES];

void *wrapper_of(enum function entry) { return symbols[entry].wrapper; }

int entry_named(const char *name)
{
	if (strncmp(name, "cu", 2) && strncmp(name, "nvml", 4))
		return -1;
	for (int i = 0; i < ENTRIES; i++)
		if (symbols[i].wrapper && !strcmp(symbols[i].name, name))
			return i;
	return -1;
}

// A failure here is ours, and must not show in the program's dlerror.
static void *or_no_error(void *found)
{
	if (!found)
		dlerror();
	return found;
}

void *open_if_loaded(const char *file) { return or_no_error(real_dlopen()(file, RTLD_LAZY | RTLD_NOLOAD)); }

static struct library {
	const char *file;
	void *_Atomic handle;
} cuda = {.file = "libcuda.so.1"}, nvml = {.file = "libnvidia-ml.so.1"};

static struct library *library_of(enum function entry) { return *symbols[entry].name == 'n' ? &nvml : &cuda; }

// driver_find never loads the driver, so that a program that only probes for it learns the truth.
void *driver_find(enum function entry)
{
	struct library *library = library_of(entry);
	if (!library->handle && real_dlsym())
		library->handle = open_if_loaded(library->file);
	if (library->handle && !driver_functions[entry])
		driver_functions[entry] = or_no_error(real_dlsym()(library->handle, symbols[entry].name));
	return driver_functions[entry];
}

struct later_library {
	int skip;
	bool past_ours;
	char file[PATH_MAX];
};

static int name_later_library(struct dl_phdr_info *library, size_t size, void *data)
{
	extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));
	struct later_library *wanted = data;
	(void)size;
	if (wanted->past_ours && !wanted->skip--)
		return snprintf(wanted->file, sizeof wanted->file, "%s", library->dlpi_name) >= 0;
	wanted->past_ours |= library->dlpi_addr == (uintptr_t)&__ehdr_start;
	return false;
}

// hidden_definition finds the function whose place our export has taken. RTLD_NEXT would miss the
// libraries of a Python module. Those ahead of ours are left out, since they may be the ones that call us.
static void *hidden_definition(enum function entry)
{
	void *function = NULL;
	for (int i = 0; !function; i++) {
		struct later_library library = {.skip = i};
		if (!dl_iterate_phdr(name_later_library, &library))
			break;
		void *handle = *library.file ? open_if_loaded(library.file) : NULL;
		if (!handle)
			continue;
		function = or_no_error(real_dlsym()(handle, symbols[entry].name));
		if (function == symbols[entry].wrapper)
			function = NULL;
		dlclose(handle);
	}
	return function;
}

static CUresult missing(void) { return CUDA_ERROR_NOT_FOUND; }

// driver_load gives something to call. If a wrapper is called before the driver is loaded, the program
// meant to call a stub that loads it, as TensorFlow's does. The stub knows best where the driver is.
void *driver_load(enum function entry)
{
	void *function = driver_find(entry);
	if (!function && symbols[entry].wrapper && !library_of(entry)->handle && real_dlsym()) {
		function = hidden_definition(entry);
		if (!function && or_no_error(real_dlopen()(library_of(entry)->file, RTLD_LAZY)))
			function = driver_find(entry);
	}
	return function ? function : missing;
}

// look_up_wrapped is dlsym for the names that we wrap.
void *look_up_wrapped(void *handle, const char *name)
{
	int entry = entry_named(name);
	void *in_driver = driver_find(entry);
	void *volatile found = real_dlsym()(handle, name); // no tail call below: RTLD_NEXT must start from here
	// Our own export must not pass for a driver that is absent, or too old to have the function.
	if (found == symbols[entry].wrapper && !in_driver)
		found = real_dlsym()(RTLD_NEXT, name);
	return found && found == in_driver ? symbols[entry].wrapper : found;
}

static bool is_per_thread(int entry) { return strstr(symbols[entry].name, "_pt") != NULL; }

// substitute picks the wrapper for a function that the driver returned. The drivers that we know
// return their exported symbols, which settles the signature. Failing that, version and flag decide.
static void *substitute(const char *base, void *function, int version, uint64_t flags)
{
	bool per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
	int by_version = -1, by_address = -1;
	for (int i = 0; i < ENTRIES; i++) {
		if (strcmp(symbols[i].base, base))
			continue;
		if (symbols[i].wrapper == function) // a stub has passed the question on to us
			return function;
		if (symbols[i].since <= version && (per_thread || !is_per_thread(i)))
			by_version = i;
		if (driver_find(i) == function && (by_address < 0 || by_version == i))
			by_address = i;
	}
	if (by_address >= 0)
		return symbols[by_address].wrapper;
	if (by_version < 0)
		return function;
	if (version <= NEWEST_KNOWN_CUDA && driver_find(by_version))
		return symbols[by_version].wrapper;
	static atomic_flag said[ENTRIES];
	if (!atomic_flag_test_and_set(&said[by_version]))
		say("%s of CUDA %d.%d is unknown to this version of cotenant; calls to it are not metered or limited",
		    base, version / 1000, version % 1000 / 10);
	return function;
}

// These two are declared above under their symbols' names, so they are defined under others.
EXPORT CUresult get_proc_address(const char *, void **, int, uint64_t) __asm__("cuGetProcAddress");
EXPORT CUresult get_proc_address_v2(const char *, void **, int, uint64_t, int *) __asm__("cuGetProcAddress_v2");

CUresult get_proc_address(const char *base, void **function, int version, uint64_t flags)
{
	__typeof__(&get_proc_address) real = driver_function(ENTRY_cuGetProcAddress);
	CUresult result = real(base, function, version, flags);
	if (result == CUDA_SUCCESS && *function)
		*function = substitute(base, *function, version, flags);
	return result;
}

CUresult get_proc_address_v2(const char *base, void **function, int version, uint64_t flags, int *status)
{
	__typeof__(&get_proc_address_v2) real = driver_function(ENTRY_cuGetProcAddress_v2);
	CUresult result = real(base, function, version, flags, status);
	if (result == CUDA_SUCCESS && *function)
		*function = substitute(base, *function, version, flags);
	return result;
}
