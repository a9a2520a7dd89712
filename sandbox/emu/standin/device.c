// The runtime's calls about devices.
#include <string.h>

#include "standin.h"

RUNTIME cudaGetDeviceCount(int *count)
{
	*count = 0;
	return STARTED(cuDeviceGetCount, count);
}

RUNTIME cudaGetDevice(int *device)
{
	CUresult result = driver_start();
	*device = context_device();
	return noted(result);
}

RUNTIME cudaSetDevice(int device) { return noted(driver_start() ?: context_select(device)); }
RUNTIME cudaSetDeviceFlags(unsigned flags) { return STARTED(cuDevicePrimaryCtxSetFlags, context_device(), flags); }
RUNTIME cudaGetDeviceFlags(unsigned *flags) { return IN_CONTEXT(cuCtxGetFlags, flags); }
RUNTIME cudaDeviceSynchronize(void) { return IN_CONTEXT(cuCtxSynchronize); }
RUNTIME cudaDeviceGetAttribute(int *value, int attribute, int device) { return STARTED(cuDeviceGetAttribute, value, attribute, device); }
RUNTIME cudaDeviceGetPCIBusId(char *text, int size, int device) { return STARTED(cuDeviceGetPCIBusId, text, size, device); }
RUNTIME cudaDeviceCanAccessPeer(int *can, int device, int peer) { return STARTED(cuDeviceCanAccessPeer, can, device, peer); }
RUNTIME cudaDeviceGetLimit(size_t *value, int limit) { return IN_CONTEXT(cuCtxGetLimit, value, limit); }
RUNTIME cudaDeviceSetLimit(int limit, size_t value) { return IN_CONTEXT(cuCtxSetLimit, limit, value); }
RUNTIME cudaDeviceGetStreamPriorityRange(int *least, int *most) { return IN_CONTEXT(cuCtxGetStreamPriorityRange, least, most); }
ACCEPTED(cudaDeviceSetCacheConfig)
ACCEPTED(cudaProfilerStart)
ACCEPTED(cudaProfilerStop)

// cudaDeviceProp of CUDA 11 and 12, as far as they agree. Textures and surfaces are not emulated.
struct properties {
	char name[256], uuid[16], windows_ids[12];
	size_t memory, block_shared_memory;
	int block_registers, warp_size;
	size_t pitch;
	int block_threads, block_size[3], grid_size[3], clock;
	size_t constant_memory;
	int major, minor;
	size_t texture_alignment, texture_pitch_alignment;
	int overlap, sms, time_limit, integrated, maps_host_memory, compute_mode, texture_sizes[40];
	size_t surface_alignment;
	int concurrent_kernels, ecc, pci_bus, pci_device, pci_domain, tcc, copy_engines, unified_addressing;
	int memory_clock, bus_width, l2_cache, persisting_l2_cache, sm_threads, stream_priorities, global_l1, local_l1;
	size_t sm_shared_memory;
	int sm_registers, managed_memory, multi_gpu_board, board_group, host_atomics, double_ratio, pageable_access;
	int concurrent_managed_access, preemption, host_pointers, cooperative_launch, multi_device_launch;
	size_t most_block_shared_memory;
	int host_page_tables, direct_managed_access, sm_blocks, policy_window;
	size_t reserved_shared_memory;
};

struct properties_v2 {
	struct properties common;
	int host_register, sparse_arrays, read_only_register, timeline_semaphores, pools, rdma[3], pool_handles;
	int deferred_mapping, ipc_events, cluster_launch, unified_functions, reserved[63];
};

static int attribute_of(int device, int attribute)
{
	int value = 0;
	DRIVER(cuDeviceGetAttribute, &value, attribute, device);
	return value;
}

// The numbers are those of the driver's device attributes.
#define A(attribute) attribute_of(device, attribute)

RUNTIME cudaGetDeviceProperties(struct properties *p, int device)
{
	CUresult result = driver_start();
	*p = (struct properties){
		.block_threads = A(1), .block_size = {A(2), A(3), A(4)}, .grid_size = {A(5), A(6), A(7)},
		.block_shared_memory = A(8), .constant_memory = A(9), .warp_size = A(10), .pitch = A(11),
		.block_registers = A(12), .clock = A(13), .texture_alignment = A(14), .overlap = A(15), .sms = A(16),
		.maps_host_memory = A(19), .compute_mode = A(20), .concurrent_kernels = A(31), .ecc = A(32),
		.pci_bus = A(33), .pci_device = A(34), .memory_clock = A(36), .bus_width = A(37), .l2_cache = A(38),
		.sm_threads = A(39), .copy_engines = A(40), .unified_addressing = A(41), .pci_domain = A(50),
		.major = A(75), .minor = A(76), .stream_priorities = A(78), .sm_shared_memory = A(81),
		.sm_registers = A(82), .managed_memory = A(83), .concurrent_managed_access = A(89), .preemption = A(90),
		.host_pointers = A(91), .cooperative_launch = A(95), .most_block_shared_memory = A(97),
		.sm_blocks = A(106), .reserved_shared_memory = A(111),
	};
	result = result ?: DRIVER(cuDeviceGetName, p->name, (int)sizeof p->name, device);
	return noted(result ?: DRIVER(cuDeviceGetUuid, p->uuid, device) ?: DRIVER(cuDeviceTotalMem, &p->memory, device));
}

RUNTIME cudaGetDeviceProperties_v2(struct properties_v2 *p, int device)
{
	memset(p, 0, sizeof *p);
	CUresult result = cudaGetDeviceProperties(&p->common, device);
	p->host_register = A(99);
	p->pools = A(115);
	p->cluster_launch = A(120);
	p->ipc_events = A(125);
	return result;
}
