// Job scripts often set LD_PRELOAD for an allocator or a profiler, and so drop the interposer by accident.
// These wrappers put it back. They leave an empty or unset LD_PRELOAD alone, since that is done on purpose.
// All but system and popen can run after vfork, so they take no lock and allocate only on the stack.
#include <dlfcn.h>
#include <errno.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "interposer.h"
#include "preload.h"

#define PRELOAD "LD_PRELOAD="

// A thread's stack may be small, so a larger environment is passed on as it is.
enum { LONGEST_LIST = 8192, MOST_VARIABLES = 4096 };

enum way { BY_PATH, BY_SEARCH, BY_DESCRIPTOR, SPAWN_BY_PATH, SPAWN_BY_SEARCH, BY_SHELL, BY_PIPE, WAYS };

struct program {
	enum way way;
	const char *file;
	char *const *arguments;
	pid_t *pid;
	const posix_spawn_file_actions_t *actions;
	const posix_spawnattr_t *attributes;
	int descriptor;
};

static void *_Atomic starters[WAYS];

// A constructor, because dlsym is not safe between fork and exec.
__attribute__((constructor)) static void find_starters(void)
{
	static const char *const names[WAYS] = {"execve", "execvpe", "fexecve", "posix_spawn", "posix_spawnp", "system", "popen"};
	for (int way = 0; way < WAYS && real_dlsym(); way++)
		starters[way] = real_dlsym()(RTLD_NEXT, names[way]);
}

static void *starter_for(enum way way)
{
	if (!starters[way]) // another library's constructor runs ahead of ours
		find_starters();
	return starters[way];
}

static int start(const struct program *program, char *const *environment)
{
	void *starter = starter_for(program->way);
	if (program->way == BY_DESCRIPTOR)
		return ((__typeof__(&fexecve))starter)(program->descriptor, program->arguments, environment);
	if (program->way == BY_PATH || program->way == BY_SEARCH)
		return ((__typeof__(&execve))starter)(program->file, program->arguments, environment);
	return ((__typeof__(&posix_spawn))starter)(program->pid, program->file, program->actions, program->attributes,
						   program->arguments, environment);
}

static const char *value_of(char *const *environment, const char *name)
{
	for (; environment && *environment; environment++)
		if (!strncmp(*environment, name, strlen(name)))
			return *environment + strlen(name);
	return "";
}

// library_to_place gives the interposer's path if the environment's list may need it put in its place, or NULL.
static const char *library_to_place(char *const *environment)
{
	const char *list = value_of(environment, PRELOAD), *library = value_of(environment, "COTENANT_PRELOAD=");
	if (!*list || !*library || !strcmp(list, library) || !*value_of(environment, "COTENANT_METER=") ||
	    strlen(list) + strlen(library) > LONGEST_LIST)
		return NULL;
	// A container may have the library in another place, or not at all.
	bool listed_elsewhere = !strstr(list, library) && strstr(list, basename(library));
	return listed_elsewhere || access(library, R_OK) ? NULL : library;
}

// Libraries run these in environments of their own. They use no GPU and start nothing, so they need not cost a guest its place.
static bool is_harmless(const char *file)
{
	static const char *const helpers[] = {"ldconfig", "ldconfig.real", "uname", "lscpu", "getconf", "file", "objdump"};
	for (size_t i = 0; file && i < sizeof helpers / sizeof *helpers; i++)
		if (!strcmp(basename(file), helpers[i]))
			return true;
	return false;
}

// before_start has the guests go if a program would run without the interposer, and so could not wait for memory.
static void before_start(const char *file, char *const *environment)
{
	bool keeps_interposer = *value_of(environment, PRELOAD) && *value_of(environment, "COTENANT_METER=");
	if (*page_path() && !keeps_interposer && !is_harmless(file))
		reclaim_all();
}

static int start_with_interposer(const struct program *program, char *const *environment)
{
	before_start(program->file, environment);
	const char *list = value_of(environment, PRELOAD), *library = library_to_place(environment);
	size_t count = 0;
	while (library && environment[count])
		count++;
	if (!library || count > MOST_VARIABLES)
		return start(program, environment);

	char variable[sizeof PRELOAD + strlen(list) + strlen(library) + 2], *mended[count + 1];
	preload_arrange(stpcpy(variable, PRELOAD), list, library);
	for (size_t i = 0; i <= count; i++)
		mended[i] = environment[i] == list - strlen(PRELOAD) ? variable : environment[i];
	return start(program, mended);
}

EXPORT int own_execve(const char *file, char *const *arguments, char *const *environment)
{
	return start_with_interposer(&(struct program){.way = BY_PATH, .file = file, .arguments = arguments}, environment);
}

EXPORT int own_execvpe(const char *file, char *const *arguments, char *const *environment)
{
	return start_with_interposer(&(struct program){.way = BY_SEARCH, .file = file, .arguments = arguments}, environment);
}

EXPORT int own_execv(const char *file, char *const *arguments) { return own_execve(file, arguments, environ); }
EXPORT int own_execvp(const char *file, char *const *arguments) { return own_execvpe(file, arguments, environ); }

EXPORT int own_fexecve(int descriptor, char *const *arguments, char *const *environment)
{
	return start_with_interposer(&(struct program){.way = BY_DESCRIPTOR, .descriptor = descriptor, .arguments = arguments},
				     environment);
}

// start_listed takes arguments up to a null pointer, and perhaps an environment after it.
static int start_listed(enum way way, const char *file, const char *first, va_list rest, bool has_environment)
{
	size_t count = 0;
	va_list counted;
	va_copy(counted, rest);
	for (const char *argument = first; argument; argument = va_arg(counted, const char *))
		count++;
	va_end(counted);
	char *arguments[count + 1];
	for (size_t i = 0; i <= count; i++)
		arguments[i] = i ? va_arg(rest, char *) : (char *)first;
	return start_with_interposer(&(struct program){.way = way, .file = file, .arguments = arguments},
				     has_environment ? va_arg(rest, char **) : environ);
}

#define LISTED(name, way, has_environment)                                                                             \
	EXPORT int own_##name(const char *file, const char *first, ...)                                                \
	{                                                                                                              \
		va_list rest;                                                                                          \
		va_start(rest, first);                                                                                 \
		int result = start_listed(way, file, first, rest, has_environment);                                    \
		va_end(rest);                                                                                          \
		return result;                                                                                         \
	}                                                                                                              \
	STAND_IN(name, OLD_GLIBC)

// system and popen can only pass on the process's own environment. Replacing a value there is safe beside
// other threads, since glibc frees nothing for it.
static void mend_own_environment(void)
{
	const char *list = value_of(environ, PRELOAD), *library = library_to_place(environ);
	if (!library)
		return;
	char mended[strlen(list) + strlen(library) + 2];
	preload_arrange(mended, list, library);
	setenv("LD_PRELOAD", mended, 1);
}

EXPORT int own_system(const char *command)
{
	before_start(NULL, environ);
	mend_own_environment();
	return ((__typeof__(&system))starter_for(BY_SHELL))(command);
}

EXPORT FILE *own_popen(const char *command, const char *mode)
{
	before_start(NULL, environ);
	mend_own_environment();
	return ((__typeof__(&popen))starter_for(BY_PIPE))(command, mode);
}

#define SPAWN(name, way)                                                                                               \
	EXPORT int own_##name(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,                 \
			      const posix_spawnattr_t *attributes, char *const *arguments, char *const *environment)   \
	{                                                                                                              \
		return start_with_interposer(&(struct program){way, file, arguments, pid, actions, attributes, -1},    \
					     environment);                                                             \
	}                                                                                                              \
	STAND_IN(name, GLIBC("2.15"))

SPAWN(posix_spawn, SPAWN_BY_PATH);
SPAWN(posix_spawnp, SPAWN_BY_SEARCH);
LISTED(execl, BY_PATH, false);
LISTED(execle, BY_PATH, true);
LISTED(execlp, BY_SEARCH, false);
STAND_IN(system, OLD_GLIBC);
STAND_IN(popen, OLD_GLIBC);
STAND_IN(fexecve, OLD_GLIBC);
STAND_IN(execve, OLD_GLIBC);
STAND_IN(execv, OLD_GLIBC);
STAND_IN(execvp, OLD_GLIBC);
STAND_IN(execvpe, GLIBC("2.11"));
