// The way to the driver, which is NVIDIA's runtime's: dlopen, one dlsym, and cuGetProcAddress for the rest.
// A thread without a context gets its device's primary one at its first call.
#include <dlfcn.h>
#include <pthread.h>

#include "standin.h"

// The version of CUDA whose signatures the stand-ins use.
enum { SIGNATURES = 12000 };
enum { ERROR_INSUFFICIENT_DRIVER = 35 };

static CUresult (*get_proc_address)(const char *, void **, int, uint64_t, int *);
static pthread_mutex_t primaries_mutex = PTHREAD_MUTEX_INITIALIZER;
static void *primaries[MAX_DEVICES];

static void load(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW);
	if (library)
		get_proc_address = dlsym(library, "cuGetProcAddress_v2");
}

static CUresult absent(void) { return get_proc_address ? CUDA_ERROR_NOT_FOUND : (CUresult)ERROR_INSUFFICIENT_DRIVER; }

CUresult driver_look_up(const char *name, void **function, int version, uint64_t flags, int *status)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, load);
	return get_proc_address ? get_proc_address(name, function, version, flags, status) : absent();
}

driver_function *driver_find(const char *name)
{
	void *function = NULL;
	driver_look_up(name, &function, SIGNATURES, 0, NULL);
	return function ? function : absent;
}

CUresult driver_start(void)
{
	static atomic_bool started;
	CUresult result = started ? CUDA_SUCCESS : DRIVER(cuInit, 0);
	if (!result)
		started = true;
	return result;
}

CUresult context_select(int device)
{
	if (device < 0 || device >= MAX_DEVICES)
		return CUDA_ERROR_INVALID_DEVICE;
	pthread_mutex_lock(&primaries_mutex);
	CUresult result = primaries[device] ? CUDA_SUCCESS : DRIVER(cuDevicePrimaryCtxRetain, &primaries[device], device);
	void *context = primaries[device];
	pthread_mutex_unlock(&primaries_mutex);
	return result ?: DRIVER(cuCtxSetCurrent, context);
}

CUresult context_enter(void)
{
	void *context = NULL;
	return driver_start() ?: DRIVER(cuCtxGetCurrent, &context) ?: context ? CUDA_SUCCESS : context_select(0);
}

int context_device(void)
{
	int device = 0;
	DRIVER(cuCtxGetDevice, &device);
	return device;
}

// The context is made anew at once, since other threads may hold it as their current one.
RUNTIME cudaDeviceReset(void)
{
	CUresult result = context_enter();
	int device = context_device();
	void *context;
	result = result ?: DRIVER(cuDevicePrimaryCtxReset, device) ?: DRIVER(cuDevicePrimaryCtxRetain, &context, device);
	return noted(result ?: DRIVER(cuDevicePrimaryCtxRelease, device));
}

RUNTIME cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status)
{
	return noted(driver_look_up(name, function, version, flags, status));
}

RUNTIME cudaRuntimeGetVersion(int *version)
{
	*version = standin_cudart_version[0] * 1000 + standin_cudart_version[1] * 10;
	return CUDA_SUCCESS;
}

// Before CUDA 12 this call had no status.
RUNTIME cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *status)
{
	int version;
	cudaRuntimeGetVersion(&version);
	return cudaGetDriverEntryPointByVersion(name, function, version, flags, version >= 12000 ? status : NULL);
}

RUNTIME cudaDriverGetVersion(int *version)
{
	if (DRIVER(cuDriverGetVersion, version))
		*version = 0;
	return CUDA_SUCCESS;
}
