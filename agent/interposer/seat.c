// A guest that was steered to a later GPU holds the slots before it too, so Slurm lets it open their GPUs.
// Their owners know nothing of it, and could not make it yield. So it is kept to its own.
#include <stdlib.h>
#include <string.h>

#include "interposer.h"

#define VISIBLE "CUDA_VISIBLE_DEVICES"

static const struct page *guest_page(void)
{
	const struct page *job = job_page();
	return job && job->is_guest && job->card_count && job->gpu_uuid[0] ? job : NULL;
}

// seat_init starts the driver, which reads CUDA_VISIBLE_DEVICES then and never again. The program gets
// its own value back, since some libraries cannot read a UUID there.
CUresult seat_init(CUresult (*init)(unsigned), unsigned flags)
{
	static atomic_flag begun;
	const struct page *job = guest_page();
	const char *own = getenv(VISIBLE); // glibc frees nothing that it replaces
	bool wants_no_gpu = own && (!*own || *own == '-');
	if (!job || wants_no_gpu || atomic_flag_test_and_set(&begun))
		return init(flags);
	char uuid[UUID_BYTES + 1] = "";
	setenv(VISIBLE, memcpy(uuid, job->gpu_uuid, UUID_BYTES), 1);
	CUresult result = init(flags);
	if (own)
		setenv(VISIBLE, own, 1);
	else
		unsetenv(VISIBLE);
	if (result != CUDA_SUCCESS)
		atomic_flag_clear(&begun);
	return result;
}

// seat_allows guards each new context, since the driver may have been started in another way.
bool seat_allows(CUdevice device)
{
	const struct page *job = guest_page();
	unsigned char uuid[16];
	if (!job || REAL(cuDeviceGetUuid)(uuid, device) != CUDA_SUCCESS || card_with(job, uuid))
		return true;
	say("a guest may use only its own GPU, %.*s. Leave " VISIBLE " as the job got it.", UUID_BYTES, job->gpu_uuid);
	return false;
}
