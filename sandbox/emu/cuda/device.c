// cuInit, which joins the machine and perhaps an MPS server, and what the devices are.
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cuda.h"

struct process *self;
static bool forked;
static pthread_mutex_t init_mutex = PTHREAD_MUTEX_INITIALIZER;

static bool attach(void)
{
	Dl_info library;
	return emu || (dladdr(&self, &library) && emu_attach(library.dli_fname));
}

// As on hardware, a child forked after cuInit cannot use CUDA.
static void disown(void)
{
	forked |= self != NULL;
	self = NULL;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, disown); }

// An orderly exit drops queued work and harms nobody. The slot itself goes when the process is gone.
__attribute__((destructor)) static void leave(void)
{
	if (!self)
		return;
	LOCKED();
	self->exiting = true;
}

// A client that cannot reach the daemon runs without MPS, and says nothing.
static CUresult join_mps(int slot)
{
	int fd = mps_connect();
	if (fd < 0)
		return CUDA_SUCCESS;
	char message[64];
	ssize_t size = send(fd, message, snprintf(message, sizeof message, MPS_HELLO " %d", slot), MSG_NOSIGNAL);
	if (size > 0)
		size = TEMP_FAILURE_RETRY(recv(fd, message, sizeof message - 1, 0));
	close(fd);
	REQUIRE(size > 0, CUDA_ERROR_MPS_CONNECTION_FAILED);
	message[size] = 0;
	return atoi(message);
}

// The variables can only go below the server's values.
static void lower_mps_limits(struct process *process)
{
	const char *percent = getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
	if (percent && atof(percent) > 0)
		process->percent = MIN(process->percent, atof(percent));

	const char *limits = getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT");
	char text[1024], *rest = text;
	snprintf(text, sizeof text, "%s", limits ? limits : "");
	for (char *size; (size = strsep(&rest, ","));) {
		int ordinal = device_ordinal(process->holdings, process->device_count, strsep(&size, "="));
		uint64_t bytes = size ? parse_size(size) : 0;
		if (ordinal != NONE && bytes && (!process->holdings[ordinal].limit || bytes < process->holdings[ordinal].limit))
			process->holdings[ordinal].limit = bytes;
	}
}

static CUresult find_devices(struct process *process)
{
	const struct process *server = process->server == NONE ? NULL : &emu->processes[process->server];
	process->device_count = devices_visible(server, process->holdings);
	REQUIRE(process->device_count, CUDA_ERROR_NO_DEVICE);
	if (server)
		lower_mps_limits(process);
	return CUDA_SUCCESS;
}

static CUresult join_machine(void)
{
	REQUIRE(attach(), CUDA_ERROR_NO_DEVICE);
	emu_lock_fresh();
	struct process *process = process_register();
	emu_unlock();
	REQUIRE(process, CUDA_ERROR_OUT_OF_MEMORY);

	CUresult result = join_mps(process_slot(process));
	LOCKED();
	if (!result)
		result = find_devices(process);
	if (result) {
		process_remove(process);
		emu_release_slot(process_slot(process));
	} else {
		self = process;
	}
	return result;
}

API(cuInit, , 2000, unsigned flags)
{
	VALID(flags == 0);
	REQUIRE(!forked, CUDA_ERROR_NOT_INITIALIZED);
	pthread_mutex_lock(&init_mutex);
	CUresult result = self ? CUDA_SUCCESS : join_machine();
	pthread_mutex_unlock(&init_mutex);
	return result;
}

API(cuDriverGetVersion, , 2020, int *version)
{
	VALID(version);
	pthread_mutex_lock(&init_mutex);
	*version = attach() ? emu->config.cuda_version : 0;
	pthread_mutex_unlock(&init_mutex);
	return CUDA_SUCCESS;
}

CUresult check_device(int ordinal)
{
	REQUIRE(self, CUDA_ERROR_NOT_INITIALIZED);
	return ordinal >= 0 && ordinal < self->device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

#define DEVICE(ordinal, valid) \
	TRY(check_device(ordinal)); \
	VALID(valid); \
	UNUSED struct device device = self->holdings[ordinal].device

API(cuDeviceGetCount, , 2000, int *count)
{
	DEVICE(0, count);
	*count = self->device_count;
	return CUDA_SUCCESS;
}

API(cuDeviceGet, , 2000, int *handle, int ordinal)
{
	DEVICE(ordinal, handle);
	*handle = ordinal;
	return CUDA_SUCCESS;
}

API(cuDeviceGetName, , 2000, char *name, int size, int ordinal)
{
	DEVICE(ordinal, name && size > 0);
	device_name(device, name, size);
	return CUDA_SUCCESS;
}

static void parse_uuid(const char *text, unsigned char bytes[16])
{
	text += strlen("GPU");
	for (int i = 0; i < 16; i++, text += 2) {
		text += *text == '-';
		sscanf(text, "%2hhx", &bytes[i]);
	}
}

// The first form gives the parent's UUID for a MIG device.
API(cuDeviceGetUuid, , 9020, unsigned char *uuid, int ordinal)
{
	DEVICE(ordinal, uuid);
	parse_uuid(emu->config.gpus[device.minor].uuid, uuid);
	return CUDA_SUCCESS;
}

API(cuDeviceGetUuid, _v2, 11040, unsigned char *uuid, int ordinal)
{
	DEVICE(ordinal, uuid);
	parse_uuid(device_uuid(device), uuid);
	return CUDA_SUCCESS;
}

API(cuDeviceTotalMem, _v2, 3020, size_t *bytes, int ordinal)
{
	DEVICE(ordinal, bytes);
	*bytes = memory_total(device) - memory_reserved(device);
	return CUDA_SUCCESS;
}

API(cuDeviceGetPCIBusId, , 4010, char *text, int size, int ordinal)
{
	DEVICE(ordinal, text && size > 0);
	snprintf(text, size, "0000:%02X:00.0", gpu_pci_bus(device.minor));
	return CUDA_SUCCESS;
}

API(cuDeviceComputeCapability, , 2000, int *major, int *minor, int ordinal)
{
	DEVICE(ordinal, major && minor);
	*major = emu->config.capability / 10;
	*minor = emu->config.capability % 10;
	return CUDA_SUCCESS;
}

API(cuDeviceCanAccessPeer, , 4000, int *can, int ordinal, int peer)
{
	DEVICE(ordinal, can);
	*can = 0;
	return check_device(peer);
}

// Under MPS a client is shown only its part of the SMs, in pairs.
static int usable_sms(struct device device) { return MAX(2, (int)(device_sms(device) * self->percent / 100) / 2 * 2); }

API(cuDeviceGetAttribute, , 2000, int *value, int attribute, int ordinal)
{
	enum { ATTRIBUTES = 160 };
	DEVICE(ordinal, value && attribute > 0 && attribute < ATTRIBUTES);
	int generation = emu->config.capability / 10;
	int shared_kib = generation < 8 ? 96 : generation == 8 ? 164 : 228, reserved_kib = generation >= 8;
	const int values[ATTRIBUTES] = {
		[1] = 1024, // threads in a block
		[2] = 1024, [3] = 1024, [4] = 64, // block size
		[5] = INT_MAX, [6] = 65535, [7] = 65535, // grid size
		[8] = 49152, // shared memory of a block
		[9] = 65536, // constant memory
		[10] = 32, // warp size
		[11] = INT_MAX, // pitch
		[12] = 65536, // registers of a block
		[13] = 1410000, // clock, in kHz
		[14] = 512, // texture alignment
		[15] = true, // copies overlap kernels
		[16] = usable_sms(device),
		[19] = true, // can map host memory
		[20] = emu->gpus[device.minor].compute_mode,
		[31] = true, // concurrent kernels
		[33] = gpu_pci_bus(device.minor),
		[36] = 1593000, [37] = 5120, // memory clock and bus width: an A100's, for every model
		[38] = (generation < 8 ? 6 : generation == 8 ? 40 : 50) * MIB, // L2 cache
		[39] = 2048, // threads on an SM
		[40] = 3, // copy engines
		[41] = true, // unified addressing
		[75] = emu->config.capability / 10,
		[76] = emu->config.capability % 10,
		[78] = true, // stream priorities
		[81] = shared_kib * 1024, // shared memory of an SM
		[82] = 65536, // registers of an SM
		[83] = true, [89] = true, // managed memory, which host and GPU can use at once
		[90] = true, // compute preemption
		[91] = true, // the GPU can use a host pointer to registered memory
		[95] = true, // cooperative launch
		[97] = (shared_kib - reserved_kib) * 1024, // the most shared memory that a block can ask for
		[99] = true, // can register host memory
		[102] = true, // virtual memory management
		[103] = true, // which can be shared as file descriptors
		[106] = 32, // blocks on an SM
		[111] = reserved_kib * 1024, // the driver's own shared memory in each block
		[115] = true, // memory pools
		[120] = generation >= 9, // clusters of blocks
		[125] = true, // events shared between processes
		[133] = self->server != NONE, // MPS
	};
	*value = values[attribute];
	return CUDA_SUCCESS;
}
