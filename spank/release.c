/*
 * Slurm refuses a plugin whose plugin_version is another release's, and if that plugin is required, every
 * sbatch then fails. So ours takes the version of the Slurm that loads it, and knows that it is stale.
 * A stale plugin goes on limiting shares, for which it needs only spank.h: from 22.05 to 26.05 that has
 * only been added to. It reads no structure of Slurm's, and leaves alone the options of jobs with no share.
 */
#include <dlfcn.h>
#include <slurm/slurm.h>

#include "plugin.h"

/* What SPANK_PLUGIN would define, but for the version's being writable. */
const char plugin_name[] = "cotenant";
const char plugin_type[] = "spank";
const unsigned int spank_plugin_version = 1;
unsigned int plugin_version = SLURM_VERSION_NUMBER;

static bool stale;

bool plugin_is_stale(void)
{
	return stale;
}

/* This runs before Slurm has given us a handle, and without one it tells its version only by printing it. */
__attribute__((constructor)) static void adopt_running_release(void)
{
	void (*print_version)(void) = dlsym(RTLD_DEFAULT, "print_slurm_version");
	char text[64] = "";
	FILE *own = stdout, *capture = print_version ? fmemopen(text, sizeof text - 1, "w") : NULL;
	unsigned int major, minor, micro;

	if (!capture)
		return;
	stdout = capture;
	print_version();
	stdout = own;
	fclose(capture);
	if (sscanf(text, "%*s %u.%u.%u", &major, &minor, &micro) != 3)
		return;
	stale = major != SLURM_VERSION_MAJOR(plugin_version) || minor != SLURM_VERSION_MINOR(plugin_version);
	plugin_version = SLURM_VERSION_NUM(major, minor, micro);
}
