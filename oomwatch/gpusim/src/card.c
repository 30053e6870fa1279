/* The card, as simulation.py describes it in GPUSIM_* variables. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpusim.h"

static struct card card;

static int64_t setting(const char *name) {
    const char *text = getenv(name) ?: "";
    char *end, reason[96];
    int64_t value = strtoll(text, &end, 10);
    if (end > text && !*end && value >= 0) return value;
    snprintf(reason, sizeof reason, "%s is not a whole number of zero or more", name);
    gpusim_die(reason);
}

static void configure(void) {
    card = (struct card){
        .name = strdup(getenv("GPUSIM_NAME") ?: ""),
        .count = setting("GPUSIM_COUNT"),
        .major = setting("GPUSIM_MAJOR"),
        .minor = setting("GPUSIM_MINOR"),
        .multiprocessors = setting("GPUSIM_MULTIPROCESSORS"),
        .threads_per_multiprocessor = setting("GPUSIM_THREADS"),
        .shared_per_multiprocessor = setting("GPUSIM_SHARED_BYTES"),
        .l2 = setting("GPUSIM_L2_BYTES"),
        .capacity = setting("GPUSIM_CAPACITY_BYTES"),
        .context = setting("GPUSIM_CONTEXT_BYTES"),
        .first_launch = setting("GPUSIM_FIRST_LAUNCH_BYTES"),
        .blas = setting("GPUSIM_BLAS_BYTES"),
        .nccl = setting("GPUSIM_NCCL_BYTES"),
        .graph = setting("GPUSIM_GRAPH_BYTES"),
        .graph_node = setting("GPUSIM_GRAPH_NODE_BYTES"),
        .communicator = setting("GPUSIM_COMMUNICATOR_BYTES"),
        .flops = setting("GPUSIM_FLOPS"),
        .bandwidth = setting("GPUSIM_BANDWIDTH"),
    };
    if (!card.name || card.count > MAX_GPUS || !card.flops || !card.bandwidth) gpusim_die("the card's figures are impossible");
}

const struct card *gpusim_card(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, configure);
    return &card;
}

void gpusim_uuid(int gpu, unsigned char out[16]) {
    memcpy(out, (unsigned char[16]){[6] = 0x40, [8] = 0x80, [15] = gpu}, 16);
}

/* CUDA_VISIBLE_DEVICES is read each time, as vLLM sets it after the libraries are loaded. As in CUDA, the list ends at
 * the first entry that names no GPU. */
int gpusim_gpu_of(int ordinal) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int count = gpusim_card()->count;
    if (ordinal < 0 || ordinal >= count) return -1;
    if (!list) return ordinal;
    for (;; ordinal--) {
        bool is_uuid = !strncmp(list, UUID_PREFIX, strlen(UUID_PREFIX));
        const char *digits = is_uuid ? list + strlen(UUID_PREFIX) : list;
        char *end;
        long gpu = strtol(digits, &end, is_uuid ? 16 : 10);
        if (end == digits || gpu < 0 || gpu >= count) return -1;
        if (!ordinal) return gpu;
        list = end + (*end == ',');
    }
}

int gpusim_visible_count(void) {
    int count = 0;
    while (gpusim_gpu_of(count) >= 0) count++;
    return count;
}
