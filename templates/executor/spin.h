/* What a thread needs to spin for a while. */
#ifndef QPLAN_SPIN_H
#define QPLAN_SPIN_H

#include <stdint.h>
#include <time.h>

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void relax(void) {
#ifdef __aarch64__
    __asm__ volatile("isb"); /* most cores take `yield` for nothing */
#else
    __builtin_ia32_pause();
#endif
}

#endif
