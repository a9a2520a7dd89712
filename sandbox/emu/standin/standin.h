// Stand-ins for the CUDA runtime and NVIDIA's libraries, whose own builds need undocumented tables
// from the driver. They use the driver as any program does, and know nothing of the emulator's state.
// A function declares its parameters only up to the last one that it reads.
#ifndef EMU_STANDIN_H
#define EMU_STANDIN_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../core/results.h"
#include "../cuda/length.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))

// The runtime's errors have the driver's numbers.
#define RUNTIME EXPORT CUresult

enum { MAX_DEVICES = 16 };

// driver.c
typedef CUresult driver_function();
driver_function *driver_find(const char *name);
CUresult driver_look_up(const char *name, void **function, int version, uint64_t flags, int *status);
CUresult driver_start(void);
CUresult context_select(int device);
CUresult context_enter(void);
int context_device(void);

// errors.c
CUresult noted(CUresult result);
EXPORT void standin_refuse(const char *what);

// DRIVER calls a driver function by its name without a suffix. Arguments must have the parameters' widths.
#define DRIVER(name, ...) \
	({ \
		static driver_function *_Atomic found; \
		(found ?: (found = driver_find(#name)))(__VA_ARGS__); \
	})

// These are the bodies of runtime calls that need the driver started, or a context too.
#define STARTED(...) noted(driver_start() ?: DRIVER(__VA_ARGS__))
#define IN_CONTEXT(...) noted(context_enter() ?: DRIVER(__VA_ARGS__))

// ACCEPTED defines a library call whose effect no stand-in depends on. Every library's success is 0.
#define ACCEPTED(name) \
	EXPORT int name(void) { return 0; }

// kernel.c
enum precision { FULL_PRECISION, TENSOR_FLOAT, HALF_PRECISION };
uint64_t length_of_products(double products, enum precision precision);
uint64_t length_of_pass(double bytes);
CUresult occupy(void *stream, uint64_t ns);

// contents.c
void contents_note_kernel(void);
void contents_note_write(const void *address, size_t size, bool known);
bool contents_known(const void *address, size_t size);

// copy.c
enum direction { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, BY_ADDRESS };
RUNTIME cudaMemcpy(void *to, const void *from, size_t size, enum direction direction);
RUNTIME cudaMemcpyAsync(void *to, const void *from, size_t size, enum direction direction, void *stream);

// memory.c
enum memory_type { UNREGISTERED, HOST_MEMORY, DEVICE_MEMORY, MANAGED_MEMORY };
struct pointer_attributes {
	enum memory_type type;
	int device;
	const void *on_device, *on_host;
};
RUNTIME cudaPointerGetAttributes(struct pointer_attributes *attributes, const void *pointer);
RUNTIME cudaMalloc(void **pointer, size_t size);
RUNTIME cudaFree(void *pointer);

// handle.c: the handle of cuBLAS and cuDNN, and descriptors that hold nothing.
struct handle {
	void *stream;
	int math_mode, pointer_mode;
};
bool handle_new(struct handle **handle);
bool descriptor_new(void *descriptor, size_t size);

// Each library's major, minor and patch number. sandbox/frameworks/front.c overrides them with those of the
// library that a framework was installed with.
extern EXPORT int standin_cudart_version[3], standin_cublas_version[3], standin_cublasLt_version[3];
extern EXPORT int standin_cudnn_version[3], standin_cufft_version[3], standin_nccl_version[3];

#endif
