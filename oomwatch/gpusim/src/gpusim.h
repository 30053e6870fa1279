/* What the stand-in libraries share: the card, its ledger, its memory and its clock. */
#ifndef GPUSIM_H
#define GPUSIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIB ((int64_t)1 << 20)
#define PAGE (2 * MIB) /* The driver hands out device memory in these. */
#define MAX_GPUS 16    /* simulation.py refuses more. */
#define MAX_PROCESSES 256
#define UUID_PREFIX "GPU-00000000-0000-4000-8000-" /* The GPU's index follows, as 12 hex digits. */

/* faults.c */
_Noreturn void gpusim_die(const char *reason); /* For a fault of the simulation itself. */
void gpusim_unsimulated(const char *call);
void *gpusim_new(size_t size); /* Zeroed, and never NULL. */

/* card.c. Sizes are bytes. */
struct card {
    const char *name;
    int64_t count, major, minor, multiprocessors, threads_per_multiprocessor, shared_per_multiprocessor, l2;
    int64_t capacity;                          /* The total that CUDA reports. */
    int64_t context, first_launch, blas, nccl; /* Each is charged once per process and GPU. */
    int64_t graph, graph_node, communicator;   /* Each is charged for every such object. */
    int64_t flops, bandwidth;                  /* Per second. */
};
const struct card *gpusim_card(void);
void gpusim_uuid(int gpu, unsigned char out[16]);
int gpusim_visible_count(void);
int gpusim_gpu_of(int ordinal); /* The index of the GPU that CUDA knows by this ordinal, or -1. */

/* ledger.c: which process holds how much of which GPU. */
struct holder { int pid; int64_t bytes; bool busy; };
bool gpusim_charge(int gpu, int64_t bytes); /* False if it doesn't fit. A negative size gives memory back. */
int gpusim_holders(int gpu, struct holder out[MAX_PROCESSES]);
int64_t gpusim_used(int gpu);
void gpusim_publish_busy(int gpu, int64_t until);

/* context.c: this thread's current GPU, and the driver's own memory. False means out of memory. */
enum once { CONTEXT, FIRST_LAUNCH, BLAS, NCCL, ONCE_KINDS };
int gpusim_ordinal(void);
bool gpusim_select(int ordinal); /* False if there is no such GPU. */
bool gpusim_once(enum once what);
bool gpusim_has_context(int ordinal);
bool gpusim_driver_memory(int gpu, int64_t bytes);

/* memory.c */
enum place { UNKNOWN, DEVICE, PINNED };
struct range { char *start; size_t size; int64_t charged; int ordinal, gpu; enum place place; bool mapped; };
void *gpusim_allocate(size_t size, enum place place, bool charge);
void gpusim_register(void *start, size_t size);
bool gpusim_release(void *start);
struct range gpusim_find(const void *pointer);
void gpusim_clear(void *start, size_t size);
void gpusim_copy(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t rows, void *stream);
void gpusim_fill(void *to, int byte, size_t size, void *stream);

/* streams.c. Times are nanoseconds. */
struct graph { unsigned long long id; size_t nodes; int64_t nanoseconds; bool capturing; };
struct stream { struct graph *capture; int priority; };
int64_t gpusim_now(void);
int64_t gpusim_busy_until(void);
void gpusim_wait(int64_t until);
struct stream *gpusim_stream(void *handle); /* NULL for a default stream. */
struct graph *gpusim_capture_of(void *stream);
int64_t gpusim_duration(double flops, double bytes);
void gpusim_enqueue(void *stream, int64_t nanoseconds);
bool gpusim_launch(void *stream, double flops, double bytes);
bool gpusim_multiply(void *stream, double m, double n, double k);

static inline int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

#endif
