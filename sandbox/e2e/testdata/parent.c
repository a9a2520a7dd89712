// parent asks NVML for the processes of the whole GPU, as PyTorch does while it words an out-of-memory error.
#include <stdio.h>

int nvmlInit_v2(void);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device);
int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, void *list);
const char *nvmlErrorString(int result);

int main(void)
{
	void *device;
	unsigned count = 0;
	if (nvmlInit_v2() || nvmlDeviceGetHandleByIndex_v2(0, &device))
		return 1;
	puts(nvmlErrorString(nvmlDeviceGetComputeRunningProcesses_v3(device, &count, NULL)));
	return 0;
}
