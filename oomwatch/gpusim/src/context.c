/* This thread's current GPU, and the memory that the driver and the libraries take for themselves. */
#include <pthread.h>

#include "gpusim.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int ordinal;
static _Atomic bool charged[MAX_GPUS][ONCE_KINDS];
static int64_t driver_bytes[MAX_GPUS];

int gpusim_ordinal(void) { return ordinal; }
bool gpusim_has_context(int which) { return which >= 0 && which < MAX_GPUS && charged[which][CONTEXT]; }

bool gpusim_select(int chosen) {
    if (gpusim_gpu_of(chosen) < 0) return false;
    ordinal = chosen;
    return true;
}

bool gpusim_once(enum once what) {
    if (charged[ordinal][what]) return true;
    if (what != CONTEXT && !gpusim_once(CONTEXT)) return false;
    const struct card *card = gpusim_card();
    int64_t sizes[] = {[CONTEXT] = card->context, [FIRST_LAUNCH] = card->first_launch, [BLAS] = card->blas, [NCCL] = card->nccl};
    pthread_mutex_lock(&mutex);
    if (!charged[ordinal][what]) charged[ordinal][what] = gpusim_charge(gpusim_gpu_of(ordinal), sizes[what]);
    pthread_mutex_unlock(&mutex);
    return charged[ordinal][what];
}

/* The driver's small objects share pages. */
bool gpusim_driver_memory(int gpu, int64_t bytes) {
    if (gpu < 0) return false;
    pthread_mutex_lock(&mutex);
    int64_t change = round_up(driver_bytes[gpu] + bytes, PAGE) - round_up(driver_bytes[gpu], PAGE);
    bool fits = !change || gpusim_charge(gpu, change);
    if (fits) driver_bytes[gpu] += bytes;
    pthread_mutex_unlock(&mutex);
    return fits;
}
