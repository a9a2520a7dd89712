// Job scripts often set LD_PRELOAD for an allocator or a profiler, and so drop the interposer by accident.
// These wrappers put it back. They leave an empty or unset LD_PRELOAD alone, since that is done on purpose.
// They can run after vfork, so they take no lock and allocate only on the stack.
#include <dlfcn.h>
#include <spawn.h>
#include <unistd.h>

#include "interposer.h"
#include "preload.h"

#define PRELOAD "LD_PRELOAD="

// A thread's stack may be small, so a larger environment is passed on as it is.
enum { LONGEST_LIST = 8192, MOST_VARIABLES = 4096 };

struct program {
	enum { BY_PATH, BY_SEARCH, SPAWN_BY_PATH, SPAWN_BY_SEARCH, WAYS } way;
	const char *file;
	char *const *arguments;
	pid_t *pid;
	const posix_spawn_file_actions_t *actions;
	const posix_spawnattr_t *attributes;
};

static void *_Atomic starters[WAYS];

// A constructor, because dlsym is not safe between fork and exec.
__attribute__((constructor)) static void find_starters(void)
{
	static const char *const names[WAYS] = {"execve", "execvpe", "posix_spawn", "posix_spawnp"};
	for (int way = 0; way < WAYS && real_dlsym(); way++)
		starters[way] = real_dlsym()(RTLD_NEXT, names[way]);
}

static int start(const struct program *program, char *const *environment)
{
	if (!starters[program->way]) // another library's constructor runs ahead of ours
		find_starters();
	void *starter = starters[program->way];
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

static int start_with_interposer(const struct program *program, char *const *environment)
{
	const char *list = value_of(environment, PRELOAD), *library = value_of(environment, "COTENANT_PRELOAD=");
	size_t length = strlen(list) + strlen(library), count = 0;
	if (!*list || !*library || !strcmp(list, library) || !*value_of(environment, "COTENANT_METER=") ||
	    length > LONGEST_LIST)
		return start(program, environment);
	while (environment[count])
		count++;
	// A container may have the library in another place, or not at all.
	bool listed_elsewhere = !strstr(list, library) && strstr(list, basename(library));
	if (count > MOST_VARIABLES || listed_elsewhere || access(library, R_OK))
		return start(program, environment);

	char variable[sizeof PRELOAD + length + 2], *mended[count + 1];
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

#define SPAWN(name, way)                                                                                               \
	EXPORT int own_##name(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,                 \
			      const posix_spawnattr_t *attributes, char *const *arguments, char *const *environment)   \
	{                                                                                                              \
		return start_with_interposer(&(struct program){way, file, arguments, pid, actions, attributes},        \
					     environment);                                                             \
	}                                                                                                              \
	STAND_IN(name, GLIBC("2.15"))

SPAWN(posix_spawn, SPAWN_BY_PATH);
SPAWN(posix_spawnp, SPAWN_BY_SEARCH);
STAND_IN(execve, OLD_GLIBC);
STAND_IN(execv, OLD_GLIBC);
STAND_IN(execvp, OLD_GLIBC);
STAND_IN(execvpe, GLIBC("2.11"));
