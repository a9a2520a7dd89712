// cuGetProcAddress, and what can be asked before cuInit.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "cuda.h"

extern const struct entry_point __start_entries[] __attribute__((visibility("hidden")));
extern const struct entry_point __stop_entries[] __attribute__((visibility("hidden")));

enum { WANT_PER_THREAD = 2 };
enum { SYMBOL_FOUND, SYMBOL_NOT_FOUND, VERSION_NOT_SUFFICIENT };

static int rank(const struct entry_point *entry) { return 2 * entry->since + entry->per_thread; }

API(cuGetProcAddress, _v2, 12000, const char *name, void **function, int version, uint64_t flags, int *status)
{
	VALID(name && function && flags <= WANT_PER_THREAD);
	const struct entry_point *best = NULL;
	bool known = false;
	for (const struct entry_point *entry = __start_entries; entry < __stop_entries; entry++) {
		if (strcmp(entry->name, name))
			continue;
		known = true;
		bool suits = entry->since <= version && (!entry->per_thread || flags == WANT_PER_THREAD);
		if (suits && (!best || rank(entry) > rank(best)))
			best = entry;
	}
	*function = best ? best->function : NULL;
	if (status)
		*status = best ? SYMBOL_FOUND : known ? VERSION_NOT_SUFFICIENT : SYMBOL_NOT_FOUND;
	return CUDA_SUCCESS;
}

API(cuGetProcAddress, , 11030, const char *name, void **function, int version, uint64_t flags)
{
	TRY(cuGetProcAddress_v2(name, function, version, flags, NULL));
	return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

// NVIDIA's runtime needs undocumented tables from here, and so does each library that carries a copy of it.
// Their own errors would not say so. The compilers, such as libnvrtc, ask too but do without.
API(cuGetExportTable, , 3000, UNUSED const void **table, UNUSED const void *id)
{
	static void *_Atomic last_told;
	Dl_info caller;
	if (dladdr(__builtin_return_address(0), &caller) && !strstr(caller.dli_fname, "/libnv") &&
	    atomic_exchange(&last_told, caller.dli_fbase) != caller.dli_fbase)
		fprintf(stderr, "cotenant: %s cannot run on the emulated GPU, since it needs undocumented parts of NVIDIA's driver. "
				"Run this part on the CPU or on a real GPU.\n", basename(caller.dli_fname));
	return CUDA_ERROR_NOT_SUPPORTED;
}

#define AS_ROW(name, value, text) {name, #name, text},
static const struct {
	CUresult result;
	const char *name, *text;
} results[] = {CUDA_RESULTS(AS_ROW)};

static CUresult describe(CUresult result, bool by_name, const char **text)
{
	VALID(text);
	*text = NULL;
	for (size_t i = 0; i < COUNT(results); i++)
		if (results[i].result == result)
			*text = by_name ? results[i].name : results[i].text;
	return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(cuGetErrorName, , 6000, CUresult result, const char **name) { return describe(result, true, name); }
API(cuGetErrorString, , 6000, CUresult result, const char **text) { return describe(result, false, text); }
