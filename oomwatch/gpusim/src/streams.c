/* Work only takes time. All the streams of a process share one queue per GPU: the moment at which it will be idle. */
#include <errno.h>
#include <time.h>

#include "gpusim.h"

#define KERNEL_NANOSECONDS 3000 /* A guess at the shortest kernel. */
#define SECOND 1000000000LL

static _Atomic int64_t busy_until[MAX_GPUS];

int64_t gpusim_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

int64_t gpusim_busy_until(void) {
    int64_t now = gpusim_now(), until = busy_until[gpusim_ordinal()];
    return until > now ? until : now;
}

void gpusim_wait(int64_t until) {
    struct timespec end = {until / SECOND, until % SECOND};
    while (until > gpusim_now() && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {}
}

/* The handles 0, 1 and 2 are the default streams. */
struct stream *gpusim_stream(void *handle) { return (uintptr_t)handle > 2 ? handle : NULL; }

struct graph *gpusim_capture_of(void *handle) {
    struct stream *stream = gpusim_stream(handle);
    return stream && stream->capture && stream->capture->capturing ? stream->capture : NULL;
}

/* A roofline: the longer of computing and moving the data. */
int64_t gpusim_duration(double flops, double bytes) {
    double computing = flops / gpusim_card()->flops, moving = bytes / gpusim_card()->bandwidth;
    return KERNEL_NANOSECONDS + SECOND * (computing > moving ? computing : moving);
}

void gpusim_enqueue(void *stream, int64_t nanoseconds) {
    struct graph *graph = gpusim_capture_of(stream);
    if (graph) {
        graph->nodes++;
        graph->nanoseconds += nanoseconds;
    } else {
        int64_t until = busy_until[gpusim_ordinal()] = gpusim_busy_until() + nanoseconds;
        gpusim_publish_busy(gpusim_gpu_of(gpusim_ordinal()), until);
    }
}

bool gpusim_launch(void *stream, double flops, double bytes) {
    if (!gpusim_once(FIRST_LAUNCH)) return false;
    gpusim_enqueue(stream, gpusim_duration(flops, bytes));
    return true;
}

/* Elements count as two bytes, whatever their type. */
bool gpusim_multiply(void *stream, double m, double n, double k) {
    return gpusim_launch(stream, 2 * m * n * k, 2 * (m * k + k * n + m * n));
}
