// Whatever it is asked, it answers as nvidia-smi --query-gpu=uuid,memory.total,memory.used --format=csv,noheader,nounits.
#include <stdio.h>

int nvmlInit_v2(void), nvmlDeviceGetHandleByIndex_v2(unsigned, void **), nvmlDeviceGetUUID(void *, char *, unsigned);
int nvmlDeviceGetMemoryInfo_v2(void *, void *);

int main(void)
{
	struct {
		unsigned version;
		unsigned long total, reserved, free, used;
	} memory = {sizeof memory | 2 << 24};
	char uuid[96];
	void *device;
	if (nvmlInit_v2())
		return 1;
	for (unsigned i = 0; !nvmlDeviceGetHandleByIndex_v2(i, &device); i++)
		if (!nvmlDeviceGetUUID(device, uuid, sizeof uuid) && !nvmlDeviceGetMemoryInfo_v2(device, &memory))
			printf("%s, %lu, %lu\n", uuid, memory.total >> 20, memory.used >> 20);
}
