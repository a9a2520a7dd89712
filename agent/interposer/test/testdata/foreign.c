// Needs no headers or start files, so it can be linked against a C library that has no compiler here.
int puts(const char *text);
void *dlopen(const char *file, int mode);
void *dlsym(void *handle, const char *name);
int execv(const char *file, char *const *arguments);
int fflush(void *stream);

__attribute__((force_align_arg_pointer)) void _start(void)
{
	puts(dlsym(dlopen(0, 1), "puts") ? "ran" : "dlsym failed");
	fflush(0);
	execv("/bin/true", (char *[]){"true", 0});
	__builtin_trap();
}
