/* Device memory is address space that is counted and hardly touched. It holds what small copies and fills put there,
 * and zeros everywhere else, so the result of any kernel reads as zeros. */
#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpusim.h"

/* Copies and fills up to this size really happen. It holds an int64 for each token of a step of 131,072. */
#define SMALL MIB
#define LARGEST_RANGE ((size_t)1 << 46)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *ranges; /* A search tree. Ranges that overlap are equal. */

/* A forked child frees tensors too, and another thread may have held the mutex at the fork. */
static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
__attribute__((constructor)) static void prepare_for_forks(void) { pthread_atfork(lock, unlock, unlock); }

static int compare(const void *left, const void *right) {
    const struct range *a = left, *b = right;
    return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

static void remember(struct range range) {
    struct range *kept = gpusim_new(sizeof *kept);
    *kept = range;
    lock();
    struct range **node = tsearch(kept, &ranges, compare);
    if (!node) gpusim_die("the host is out of memory");
    if (*node != kept) free(kept); /* Memory that is registered twice is known already. */
    unlock();
}

static struct range *look_up(const void *pointer) {
    struct range **node = tfind(&(struct range){.start = (char *)pointer, .size = 1}, &ranges, compare);
    return node ? *node : NULL;
}

struct range gpusim_find(const void *pointer) {
    lock();
    struct range *kept = look_up(pointer), found = kept ? *kept : (struct range){0};
    unlock();
    return found;
}

static char *map_aligned(size_t size) {
    char *raw = mmap(NULL, size + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    /* Passed on as an error, this would read as a full GPU. */
    if (raw == MAP_FAILED) gpusim_die("the host refused address space: see ulimit -v and vm.overcommit_memory");
    char *start = (char *)round_up((intptr_t)raw, PAGE);
    if (start > raw) munmap(raw, start - raw);
    munmap(start + size, raw + PAGE - start);
    madvise(start, size, MADV_DONTDUMP);
    madvise(start, size, MADV_NOHUGEPAGE);
    return start;
}

void *gpusim_allocate(size_t size, enum place place, bool charge) {
    if (size > LARGEST_RANGE || !gpusim_once(CONTEXT)) return NULL;
    size = round_up(size ?: 1, PAGE);
    int gpu = gpusim_gpu_of(gpusim_ordinal());
    if (charge && !gpusim_charge(gpu, size)) return NULL;
    char *start = map_aligned(size);
    remember((struct range){start, size, charge ? size : 0, gpusim_ordinal(), gpu, place, true});
    return start;
}

void gpusim_register(void *start, size_t size) { remember((struct range){start, size ?: 1, 0, gpusim_ordinal(), -1, PINNED, false}); }

bool gpusim_release(void *start) {
    lock();
    struct range *kept = look_up(start);
    bool known = kept && kept->start == start;
    if (known) tdelete(kept, &ranges, compare);
    unlock();
    if (!known) return false;
    if (kept->mapped) munmap(kept->start, kept->size);
    if (kept->charged) gpusim_charge(kept->gpu, -kept->charged);
    free(kept);
    return true;
}

/* Reading a page that was never written costs no RAM; writing it does. */
static void zero(char *start, size_t size) {
    if (size && (*start || memcmp(start, start + 1, size - 1))) memset(start, 0, size);
}

/* Whole pages of our own mappings go back to being zeros that cost nothing. */
void gpusim_clear(void *start, size_t size) {
    intptr_t page = getpagesize(), end = (intptr_t)start + size;
    intptr_t first = round_up((intptr_t)start, page), last = end / page * page;
    if (first >= last || !gpusim_find(start).mapped) {
        zero(start, size);
        return;
    }
    zero(start, first - (intptr_t)start);
    madvise((void *)first, last - first, MADV_DONTNEED);
    zero((char *)last, end - last);
}

/* c10::reportMemoryUsageToProfiler, which PyTorch's allocator calls for each block, with a negative size when it is
 * freed. The block will be reused, and its old bytes would be read as some kernel's result: a size, or a token id. */
void block_changed(void *start, int64_t size) __asm__("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
void block_changed(void *start, int64_t size) {
    if (size < 0 && gpusim_find(start).place == DEVICE) gpusim_clear(start, -size);
}

void gpusim_copy(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t rows, void *stream) {
    gpusim_enqueue(stream, gpusim_duration(0, (double)width * rows));
    if (gpusim_capture_of(stream)) return;
    bool real = width * rows <= SMALL || (gpusim_find(to).place != DEVICE && gpusim_find(from).place != DEVICE);
    for (size_t row = 0; row < rows; row++) {
        char *target = (char *)to + row * to_pitch;
        const char *source = (const char *)from + row * from_pitch;
        if (!real) gpusim_clear(target, width);
        else if (width && memcmp(target, source, width)) memmove(target, source, width);
    }
}

void gpusim_fill(void *to, int byte, size_t size, void *stream) {
    gpusim_enqueue(stream, gpusim_duration(0, size));
    if (gpusim_capture_of(stream)) return;
    if (byte && size <= SMALL) memset(to, byte, size);
    else gpusim_clear(to, size);
}
