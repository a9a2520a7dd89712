// The wrappers for dlsym and dlopen, through which most programs reach the driver.
#include <dlfcn.h>
#include <link.h>
#include <string.h>

#include "interposer.h"

#pragma weak dlvsym // musl has none

__attribute__((used)) dlsym_function *real_dlsym(void)
{
	static dlsym_function *_Atomic function;
	if (!function && dlvsym)
		function = dlvsym(RTLD_NEXT, "dlsym", OLD_GLIBC);
	return function;
}

dlopen_function *real_dlopen(void)
{
	static dlopen_function *_Atomic function;
	if (!function)
		function = real_dlsym()(RTLD_NEXT, "dlopen");
	return function;
}

extern char own_dlsym[], own_dlopen[];

// stand_in_for gives our form of a function of the dynamic loader, or NULL.
void *stand_in_for(const char *name)
{
	if (!strcmp(name, "dlsym"))
		return own_dlsym;
	return strcmp(name, "dlopen") ? NULL : own_dlopen;
}

// Python's ctypes and Julia look up the loader's own functions.
static void *look_up_loader(void *handle, const char *name)
{
	void *found = real_dlsym()(handle, name);
	return found == real_dlsym() || found == real_dlopen() ? stand_in_for(name) : found;
}

static atomic_bool deep_binding_seen;

static bool holds(const struct dl_phdr_info *library, const void *address)
{
	for (const ElfW(Phdr) *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++)
		if (segment->p_type == PT_LOAD && (uintptr_t)address - library->dlpi_addr - segment->p_vaddr < segment->p_memsz)
			return true;
	return false;
}

enum { CALLER_IS_AHEAD = 1, CALLER_IS_BEHIND };

static int place_caller(struct dl_phdr_info *library, size_t size, void *caller)
{
	(void)size;
	return holds(library, caller) ? CALLER_IS_AHEAD : holds(library, own_dlsym) ? CALLER_IS_BEHIND : 0;
}

// From a library behind ours, RTLD_NEXT would lead straight to the driver.
static bool would_pass_us(const char *name, void *caller)
{
	// A sanitizer looks up the string functions this way, and cannot have them called until then.
	if (!(name[0] == 'c' && name[1] == 'u' && name[2] < 'a') && !(name[0] == 'n' && name[1] == 'v'))
		return false;
	int entry = entry_named(name);
	return entry >= 0 && dl_iterate_phdr(place_caller, caller) == CALLER_IS_BEHIND && driver_find(entry);
}

static void *look_up_wrapper(void *handle, const char *name)
{
	(void)handle;
	return wrapper_of(entry_named(name));
}

__attribute__((used)) dlsym_function *choose_dlsym(void *handle, const char *name, void *caller)
{
	if (!name)
		return real_dlsym();
	if (handle == RTLD_NEXT)
		return would_pass_us(name, caller) ? look_up_wrapper : real_dlsym();
	if (deep_binding_seen && handle != RTLD_DEFAULT)
		rebind(handle);
	if (stand_in_for(name))
		return look_up_loader;
	return entry_named(name) >= 0 ? look_up_wrapped : real_dlsym();
}

static void *open_and_rebind(const char *file, int mode)
{
	void *handle = real_dlopen()(file, mode);
	if (handle)
		rebind(handle);
	return handle;
}

// Unless the file's path is plain, the search depends on who calls dlopen, so we cannot be the caller.
// Such a library is rebound when the program first looks up something in it.
__attribute__((used)) dlopen_function *choose_dlopen(const char *file, int mode)
{
	if (file && (strstr(file, "libcuda.so") || strstr(file, "libnvidia-ml.so")))
		rebind_variables();
	if (!file || !(mode & RTLD_DEEPBIND))
		return real_dlopen();
	rebind_afresh();
	if (strchr(file, '/') && !strchr(file, '$'))
		return open_and_rebind;
	deep_binding_seen = true;
	return real_dlopen();
}

// Both functions go by their return address, so they must be reached by a jump, which C cannot promise.
// choose is given that address as its third argument.
#if defined(__x86_64__)
#define CHOOSE_AND_JUMP(choose)                                                                                        \
	"endbr64\n"                                                                                                    \
	"mov (%rsp), %rdx\n"                                                                                           \
	"sub $24, %rsp\n.cfi_adjust_cfa_offset 24\n"                                                                   \
	"mov %rdi, (%rsp)\nmov %rsi, 8(%rsp)\n"                                                                        \
	"call " choose "\n"                                                                                            \
	"mov (%rsp), %rdi\nmov 8(%rsp), %rsi\n"                                                                        \
	"add $24, %rsp\n.cfi_adjust_cfa_offset -24\n"                                                                  \
	"jmp *%rax\n"
#else
#define CHOOSE_AND_JUMP(choose)                                                                                        \
	"hint 34\n"                                                                                                    \
	"stp x29, x30, [sp, -32]!\n"                                                                                   \
	"stp x0, x1, [sp, 16]\n"                                                                                       \
	"mov x2, x30\n"                                                                                                \
	"bl " choose "\n"                                                                                              \
	"mov x16, x0\n"                                                                                                \
	"ldp x0, x1, [sp, 16]\n"                                                                                       \
	"ldp x29, x30, [sp], 32\n"                                                                                     \
	"br x16\n"
#endif

#define TRAMPOLINE(name)                                                                                               \
	__asm__(".pushsection .text\n.globl own_" #name "\n.type own_" #name ", %function\n.p2align 4\n"               \
		"own_" #name ":\n.cfi_startproc\n" CHOOSE_AND_JUMP("choose_" #name) ".cfi_endproc\n"                   \
		".size own_" #name ", .-own_" #name "\n.popsection");                                                  \
	STAND_IN(name, OLD_GLIBC);                                                                                     \
	STAND_IN(name, "GLIBC_2.34")

TRAMPOLINE(dlsym);
TRAMPOLINE(dlopen);

// AddressSanitizer refuses to start behind any preloaded library, lest that replace malloc. Ours does not.
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
