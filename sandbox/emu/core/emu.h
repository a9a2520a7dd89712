// The model of the machine, which the libraries and programs of the emulator all link.
// There is no daemon: whoever takes the lock first brings the model up to the present.
#ifndef EMU_H
#define EMU_H

#include <limits.h>
#include <stddef.h>

#include "results.h"
#include "state.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))

extern struct state *emu;
extern char emu_root[PATH_MAX];

// machine.c. file is any file in the machine's lib or bin folder.
bool emu_attach(const char *file);
bool emu_boot(const char *file, const struct config *config);
bool emu_removed(void);
uint64_t emu_clock(void);
void emu_sleep(uint64_t ns);
void emu_lock(void);
void emu_lock_fresh(void); // also looks for dead processes at once
void emu_unlock(void);

static inline void emu_unlock_at_exit(UNUSED int *guard) { emu_unlock(); }

// These hold the lock to the end of the enclosing block.
#define LOCKED() __attribute__((cleanup(emu_unlock_at_exit))) int guard = (emu_lock(), 0)
#define LOCKED_FRESH() __attribute__((cleanup(emu_unlock_at_exit))) int guard = (emu_lock_fresh(), 0)

// Everything below needs the lock.

bool emu_claim_slot(int slot);
void emu_release_slot(int slot);
bool emu_slot_alive(int slot);
int emu_slot_pid(int slot);
bool emu_on_host(void);
void *emu_map(int fd, size_t size, uint64_t offset);
struct command *emu_queue(int context_slot);

// process.c
struct process *process_register(void);
void process_remove(struct process *process);
void process_fail(struct process *process, CUresult error);
void process_fault(struct process *process);
void process_reap(void);
void process_reap_on(int minor); // only those that can see this GPU
int process_slot(const struct process *process);
int server_client_count(const struct process *server);
CUresult context_open(struct process *process, int ordinal, struct context **opened);
void context_close(struct context *context);
bool context_on(const struct context *context, struct device device);

// engine.c
void engines_advance(void);
struct engine *engine_of(struct device device);
struct command *queue_at(const struct context *context, uint64_t number);
uint64_t queue_push(struct context *context, enum command_kind kind, uint64_t ns);
void queue_open_gate(struct context *context);
uint64_t queue_earliest_finish(const struct context *context, uint64_t number);
double meter_share(const struct meter *meter, uint64_t ticks);

// collective.c
void collective_join(struct context *context, struct rank rank);
void collective_arrive(struct context *context, uint64_t at);
uint64_t collective_start(const struct command *command);

// memory.c
uint64_t memory_total(struct device device);
uint64_t memory_reserved(struct device device);
uint64_t memory_used(struct device device);
uint64_t memory_used_in_cgroup(const struct cgroup_limit *limit);
uint64_t memory_available(const struct process *process, int ordinal);
bool memory_charge(struct process *process, int ordinal, uint64_t bytes);
bool memory_shared(struct device a, struct device b);
uint64_t parse_size(const char *text);

// device.c
bool gpu_permitted(int minor);
int gpu_minor_at(unsigned index);
uint8_t gpu_pci_bus(int minor);
bool may_monitor(struct device device);
void capability_dir(int minor, unsigned instance_id, bool exists);
int capability_access(struct device device);
const char *device_uuid(struct device device);
const struct profile *device_profile(struct device device);
unsigned device_sms(struct device device);
void device_name(struct device device, char *name, size_t size);
int devices_visible(const struct process *server, struct holding *visible);
int device_ordinal(const struct holding *devices, int count, const char *name);

// mps_socket.c: needs no lock.
#define MPS_HELLO "\001client" // a CUDA client's request, followed by its slot
struct sockaddr_un;
void mps_pipe_path(const char *name, char path[PATH_MAX]);
bool mps_address(const char *name, struct sockaddr_un *address);
int mps_connect(void);

#endif
