// What the code for GPU instances and for compute instances has in common.
#ifndef EMU_MIG_H
#define EMU_MIG_H

#include "nvml.h"

struct placement {
	unsigned start, size;
};

// Opens a function that takes a GPU instance's handle, and declares `minor`.
#define ENTER_INSTANCE(instance, valid) \
	TRY(nvml_enter_on(__func__, instance)); \
	ENTER(valid); \
	int minor; \
	TRY(instance_minor(instance, &minor))

result instance_minor(const struct gpu_instance *instance, int *minor);
bool holds(const struct gpu_instance *instance, int minor, int compute);

static inline const struct profile *profile_of(const struct gpu_instance *instance)
{
	return &emu->config.profiles[instance->profile];
}

static inline unsigned span_bits(unsigned start, unsigned size) { return ((1u << size) - 1) << start; }

// Every call that changes the layout is wrapped in CHANGE, which brings in the injected faults.
// The lock is not held during the delay: other calls go on, as they do on hardware.
#define CHANGE(handle, delay_ns, call) \
	TRY(nvml_enter_on(__func__, handle)); \
	bool die_after = change_begin(delay_ns); \
	return change_end(call, die_after)

bool change_begin(uint64_t delay_ns);
result change_end(result outcome, bool die);
result destroy_allowed(void);

#endif
