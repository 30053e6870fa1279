/* What the simulation can't do. Each case goes to standard error and to the file GPUSIM_FAULTS, which voids the run. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpusim.h"

static void report(const char *subject, const char *predicate) {
    dprintf(STDERR_FILENO, "gpusim: %s%s\n", subject, predicate);
    int file = open(getenv("GPUSIM_FAULTS") ?: "", O_WRONLY | O_APPEND | O_CLOEXEC);
    /* A run must not go on when its fault can't be recorded. */
    if (file < 0 || dprintf(file, "%s%s\n", subject, predicate) < 0) _exit(EXIT_FAILURE);
    close(file);
}

void gpusim_unsimulated(const char *call) { report(call, " is not simulated"); }

void gpusim_die(const char *reason) {
    report(reason, "");
    _exit(EXIT_FAILURE);
}

void *gpusim_new(size_t size) {
    void *made = calloc(1, size);
    if (!made) gpusim_die("the host is out of memory");
    return made;
}
