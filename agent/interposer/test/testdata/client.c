// Calls any driver function, a line of standard input at a time, and answers "RESULT CELL0 CELL1".
//   FUNCTION ARGUMENT...   an argument is a number, $N for the value of cell N, or &N for its address
//   set N VALUE...         fills cells from N on
//   where FUNCTION         answers with the library and symbol that FUNCTION resolves to
//   threads N LINE         runs LINE on N threads at once, in context $2, and answers how many succeeded
//   repeat LINE            runs LINE until it fails, and answers "RESULT SUCCESSES"
//   times N LINE           runs LINE N times
//   fork                   goes on in a child, and waits for it
//   exit, handle SIGNAL
// FUNCTION is NAME (dlsym on the driver), =NAME (the global scope, as in direct linking),
// NAME@VERSION/FLAGS (cuGetProcAddress_v2) or NAME%VERSION/FLAGS (cuGetProcAddress).
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef uint64_t u;
typedef int any_function(u, u, u, u, u, u, u, u, u, u, u);

static void *driver;
static u cells[64];

static void *resolve(const char *text)
{
	char name[128], form;
	int version, flags;
	void *function = NULL;
	if (*text == '=')
		return dlsym(RTLD_DEFAULT, text + 1);
	if (sscanf(text, "%127[^@%]%c%d/%d", name, &form, &version, &flags) != 4)
		return dlsym(driver, text);
	int (*get)(const char *, void **, int, u, int *) =
		dlsym(driver, form == '@' ? "cuGetProcAddress_v2" : "cuGetProcAddress");
	get(name, &function, version, flags, NULL);
	return function;
}

static u value(const char *word, u *memory)
{
	if (*word == '&')
		return (u)&memory[atoi(word + 1)];
	return *word == '$' ? memory[atoi(word + 1)] : strtoull(word, NULL, 0);
}

static int call(char **words, u *memory)
{
	u a[11] = {0};
	for (int i = 1; words[i]; i++)
		a[i - 1] = value(words[i], memory);
	any_function *function = resolve(words[0]);
	return function ? function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]) : -1;
}

static void *call_in_thread(void *words)
{
	u memory[64];
	memcpy(memory, cells, sizeof cells);
	call((char *[]){"cuCtxSetCurrent", "$2", NULL}, memory);
	return call(words, memory) ? NULL : words;
}

static int call_in_threads(int count, char **words)
{
	pthread_t threads[count];
	int successes = 0;
	for (int i = 0; i < count; i++)
		pthread_create(&threads[i], NULL, call_in_thread, words);
	for (int i = 0; i < count; i++) {
		void *succeeded;
		pthread_join(threads[i], &succeeded);
		successes += succeeded != NULL;
	}
	return successes;
}

static void leave(int number) { _exit(number); }

int main(void)
{
	driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
	setlinebuf(stdout);
	strcpy((char *)&cells[63], "kernel");
	for (char line[512]; fgets(line, sizeof line, stdin);) {
		char *words[16] = {strtok(line, " \n")};
		for (int i = 1; i < 15 && (words[i] = strtok(NULL, " \n")); i++)
			;
		int result = 0;
		if (!strcmp(words[0], "where")) {
			Dl_info info = {.dli_fname = "nowhere"};
			dladdr(resolve(words[1]), &info);
			printf("%s %s\n", basename(info.dli_fname), info.dli_sname ? info.dli_sname : "?");
			continue;
		} else if (!strcmp(words[0], "set")) {
			for (int i = 2; words[i]; i++)
				cells[atoi(words[1]) + i - 2] = value(words[i], cells);
		} else if (!strcmp(words[0], "threads")) {
			result = call_in_threads(atoi(words[1]), words + 2);
		} else if (!strcmp(words[0], "repeat")) {
			int count = 0;
			while (!(result = call(words + 1, cells)))
				count++;
			printf("%d %d\n", result, count);
			continue;
		} else if (!strcmp(words[0], "times")) {
			for (int i = atoi(words[1]); i > 0 && !result; i--)
				result = call(words + 2, cells);
		} else if (!strcmp(words[0], "fork")) {
			if (fork())
				wait(&result);
		} else if (!strcmp(words[0], "handle")) {
			signal(atoi(words[1]), leave);
		} else if (!strcmp(words[0], "exit")) {
			return 0;
		} else {
			result = call(words, cells);
		}
		printf("%d %lu %lu\n", result, cells[0], cells[1]);
	}
	return 0;
}
