// Prints the pid and the bytes of each process on the first GPU, by NVML's count.
#include <stdio.h>

struct process {
	unsigned pid;
	unsigned long long bytes;
	unsigned gpu_instance, compute_instance;
};

int nvmlInit_v2(void);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device);
int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, struct process *processes);

int main(void)
{
	struct process processes[64];
	unsigned count = 64;
	void *device;
	if (nvmlInit_v2() || nvmlDeviceGetHandleByIndex_v2(0, &device) || nvmlDeviceGetComputeRunningProcesses_v3(device, &count, processes))
		return 1;
	for (unsigned i = 0; i < count; i++)
		printf("%u %llu\n", processes[i].pid, processes[i].bytes);
	return 0;
}
