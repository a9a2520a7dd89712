// The emulated NVML. Handles are addresses in the shared state, so they are reused as NVIDIA's are.
#ifndef EMU_NVML_H
#define EMU_NVML_H

#include "../core/emu.h"

#define NVML_RESULTS(X) \
	X(NVML_SUCCESS, 0, "Success") \
	X(NVML_UNINITIALIZED, 1, "Uninitialized") \
	X(NVML_INVALID_ARGUMENT, 2, "Invalid Argument") \
	X(NVML_NOT_SUPPORTED, 3, "Not Supported") \
	X(NVML_NO_PERMISSION, 4, "Insufficient Permissions") \
	X(NVML_NOT_FOUND, 6, "Not Found") \
	X(NVML_INSUFFICIENT_SIZE, 7, "Insufficient Size") \
	X(NVML_DRIVER_NOT_LOADED, 9, "Driver Not Loaded") \
	X(NVML_FUNCTION_NOT_FOUND, 13, "Function Not Found") \
	X(NVML_GPU_IS_LOST, 15, "GPU is lost") \
	X(NVML_OPERATING_SYSTEM, 17, "The operating system has blocked the request.") \
	X(NVML_IN_USE, 19, "In use by another client") \
	X(NVML_MEMORY, 20, "Insufficient Memory") \
	X(NVML_INSUFFICIENT_RESOURCES, 23, "Insufficient Resources") \
	X(NVML_VERSION_MISMATCH, 25, "Argument version mismatch")

typedef enum { NVML_RESULTS(AS_CONSTANT) } result;

#define NVML EXPORT result
#define STRUCT_VERSION(type, number) (sizeof(type) | (number) << 24)
#define NO_INSTANCE 0xFFFFFFFFu

#define TRY(call) \
	do { \
		result tried = (call); \
		if (tried) \
			return tried; \
	} while (0)

#define REQUIRE(condition, error) TRY((condition) ? NVML_SUCCESS : (error))

// Each function opens with one of these. They take the lock; the last two declare `device`.
#define ENTER(valid) \
	TRY(nvml_enter(__func__)); \
	LOCKED_FRESH(); \
	REQUIRE(valid, NVML_INVALID_ARGUMENT)

#define ENTER_DEVICE(handle, valid) \
	TRY(nvml_enter_on(__func__, handle)); \
	LOCKED(); \
	REQUIRE(valid, NVML_INVALID_ARGUMENT); \
	struct device device; \
	TRY(device_from_handle(handle, &device)); \
	process_reap_on(device.minor)

#define ENTER_GPU(handle, valid) \
	ENTER_DEVICE(handle, valid); \
	REQUIRE(device.compute == NONE, NVML_INVALID_ARGUMENT)

result nvml_enter_on(const char *function, const void *handle);
static inline result nvml_enter(const char *function) { return nvml_enter_on(function, NULL); }
result device_from_handle(const void *handle, struct device *device);
void *handle_of(struct device device);
struct gpu_instance *instance_by_id(int minor, unsigned id);
bool privileged(void);
result copy_text(char *buffer, unsigned size, const char *text);

static inline bool in_mig_mode(struct device device) { return emu->config.gpus[device.minor].mig; }

#endif
