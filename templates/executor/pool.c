/* The thread pool.
 *
 * A parallel loop is dealt out as one contiguous share a thread, which keeps each thread's weights a stream.
 * A thread claims the pieces of its share one at a time, and then steals the back half of another's. So work
 * follows each core's speed, and a thread that is asleep or descheduled holds up only a piece that it has
 * begun. The barrier counts pieces, and not threads.
 *
 * A waiting thread spins, and then sleeps on a futex. It never yields: beside a busy process, each yield
 * would give away a whole time slice.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "spin.h"

#define APART 128        /* bytes: CPUs fetch cache lines in pairs */
#define IDLE_NS 500000   /* a worker's spin: long enough to last from one token to the next */
#define FINISH_NS 200000 /* the caller's spin, for pieces that others have begun */
#define SPINS 64         /* between looks at the clock */
#define BLOCK_BYTES 65536
#define HUGE_PAGE_BYTES (2 << 20)

typedef struct block {
    struct block *next;
    void *memory;
    size_t bytes;
    bool taken;
} block;

typedef struct {
    qplan_piece *piece;
    void *data;
} job;

typedef struct {
    qplan_pool interface;
    qplan_thread **members; /* the first is whichever thread calls */
    int32_t count, started; /* members; and those that have a thread in this process */
    int32_t threads;        /* of this pass */
    int caller_cpu;         /* the one that the workers keep off */
    pid_t process;
    _Alignas(APART) _Atomic int32_t unfinished; /* pieces */
} pool;

struct qplan_thread {
    /* The unclaimed pieces: the first in the low half, and the end in the high half. */
    _Alignas(APART) _Atomic uint64_t share;
    job job; /* valid for a thread that has claimed a piece, since the loop cannot end without it */
    _Atomic bool stop;
    _Alignas(APART) _Atomic int32_t asleep;
    _Alignas(APART) pool *pool;
    qplan_thread *caller;
    int32_t number;
    pthread_t handle;
    block *blocks;
};

/* Waiting */

static inline void wait_until(bool (*ready)(qplan_thread *), qplan_thread *self, int64_t spin_ns) {
    for (int64_t deadline = 0;;) {
        for (int spin = 0; spin < SPINS; spin++) {
            if (ready(self)) return;
            relax();
        }
        if (!deadline) {
            deadline = now_ns() + spin_ns;
        } else if (now_ns() > deadline) {
            atomic_store(&self->asleep, 1);
            if (!ready(self)) syscall(SYS_futex, &self->asleep, FUTEX_WAIT_PRIVATE, 1, NULL, NULL, 0);
            atomic_store(&self->asleep, 0);
            deadline = 0; /* it may have woken too late for this loop, but the next is near */
        }
    }
}

/* After the store that makes the thread ready. */
static void wake(qplan_thread *thread) {
    if (atomic_load(&thread->asleep) && atomic_exchange(&thread->asleep, 0))
        syscall(SYS_futex, &thread->asleep, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

/* Sharing a loop */

static uint64_t share_of(int64_t first, int64_t end) { return (uint64_t)end << 32 | (uint64_t)first; }
static int32_t first_of(uint64_t share) { return (int32_t)(share & UINT32_MAX); }
static int32_t end_of(uint64_t share) { return (int32_t)(share >> 32); }
static bool is_empty(uint64_t share) { return first_of(share) == end_of(share); }

/* The next piece of the thread's own share, or -1. */
static int32_t claim(qplan_thread *self) {
    uint64_t share = atomic_load(&self->share);
    while (!is_empty(share))
        if (atomic_compare_exchange_weak(&self->share, &share, share + 1)) return first_of(share);
    return -1;
}

/* Makes the back half of another's share its own, and returns the first piece of that, or -1. */
static int32_t steal(qplan_thread *self) {
    pool *pool = self->pool;
    for (int32_t step = 1; step < pool->threads; step++) {
        qplan_thread *other = pool->members[(self->number + step) % pool->threads];
        uint64_t share = atomic_load(&other->share);
        while (!is_empty(share)) {
            int32_t first = first_of(share), end = end_of(share), middle = first + (end - first) / 2;
            if (atomic_compare_exchange_weak(&other->share, &share, share_of(first, middle))) {
                atomic_store(&self->share, share_of(middle + 1, end));
                return middle;
            }
        }
    }
    return -1;
}

/* Runs a piece that the thread has claimed, and then all that it can get. Returns whether the loop is done. */
static bool work(qplan_thread *self, int32_t piece) {
    job job = self->job;
    int32_t done = 0;
    do {
        job.piece(self, piece, job.data);
        done++;
    } while ((piece = claim(self)) >= 0 || (piece = steal(self)) >= 0);
    return atomic_fetch_sub(&self->pool->unfinished, done) == done;
}

static bool has_work(qplan_thread *self) { return !is_empty(atomic_load(&self->share)) || self->stop; }
static bool loop_is_done(qplan_thread *self) { return !atomic_load(&self->pool->unfinished); }

static void *serve(void *member) {
    qplan_thread *self = member;
    while (!self->stop) {
        wait_until(has_work, self, IDLE_NS);
        int32_t piece = claim(self);
        if (piece >= 0 && work(self, piece)) wake(self->caller);
    }
    return NULL;
}

/* Linux often wakes a worker on the core of the thread that woke it, where the two would take turns. */
static void keep_workers_off_this_cpu(pool *pool) {
    int cpu = sched_getcpu();
    if (cpu == pool->caller_cpu) return;
    pool->caller_cpu = cpu;
    cpu_set_t allowed;
    if (cpu < 0 || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    if (CPU_COUNT(&allowed) > 1) CPU_CLR(cpu, &allowed);
    for (int32_t number = 1; number < pool->started; number++)
        pthread_setaffinity_np(pool->members[number]->handle, sizeof allowed, &allowed);
}

static void parallel(qplan_pool *interface, int32_t pieces, qplan_piece *piece, void *data) {
    pool *pool = (void *)interface;
    qplan_thread *self = pool->members[0];
    int32_t threads = pieces < pool->threads ? pieces : pool->threads;
    if (threads <= 1) {
        for (int32_t number = 0; number < pieces; number++) piece(self, number, data);
        return;
    }
    keep_workers_off_this_cpu(pool);
    atomic_store_explicit(&pool->unfinished, pieces, memory_order_relaxed);
    /* The caller holds piece 0 from the start. A worker steals only after it has claimed from its own share,
     * so it never writes to a share that has yet to be dealt. */
    for (int32_t number = 0; number < threads; number++) {
        qplan_thread *member = pool->members[number];
        int64_t first = (int64_t)pieces * number / threads, end = (int64_t)pieces * (number + 1) / threads;
        member->job = (job){piece, data};
        atomic_store_explicit(&member->share, share_of(first + !number, end), memory_order_release);
    }
    atomic_thread_fence(memory_order_seq_cst); /* a worker now sees its share, or is seen to be asleep */
    for (int32_t number = 1; number < threads; number++) wake(pool->members[number]);
    if (!work(self, 0)) wait_until(loop_is_done, self, FINISH_NS);
}

/* Scratch memory. Kernels take theirs in the same order in every pass, so the blocks soon stop growing. */

static void *take(qplan_thread *thread, size_t bytes) {
    block **link = &thread->blocks;
    while (*link && (*link)->taken) link = &(*link)->next;
    if (!*link && !(*link = calloc(1, sizeof(block)))) return NULL;
    block *found = *link;
    if (found->bytes <= bytes) {
        if (found->memory) munmap(found->memory, found->bytes);
        size_t size = (bytes / BLOCK_BYTES + 1) * BLOCK_BYTES;
        void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        *found = (block){.next = found->next};
        if (memory == MAP_FAILED) return NULL;
        if (size >= HUGE_PAGE_BYTES) madvise(memory, size, MADV_HUGEPAGE);
        found->memory = memory;
        found->bytes = size;
    }
    found->taken = true;
    return found->memory;
}

static void give_back(qplan_thread *thread, void *memory) {
    for (block *each = thread->blocks; each; each = each->next)
        if (each->memory == memory) each->taken = false;
}

/* Members */

static bool add_member(pool *pool) {
    void *members = realloc(pool->members, ((size_t)pool->count + 1) * sizeof *pool->members), *memory;
    if (!members) return false;
    pool->members = members;
    if (posix_memalign(&memory, APART, sizeof(qplan_thread))) return false;
    qplan_thread *member = pool->members[pool->count] = memory;
    *member = (qplan_thread){.pool = pool, .caller = pool->members[0], .number = pool->count};
    pool->count++;
    return true;
}

/* A worker takes no signal but its own faults, so that the program's threads get theirs. */
static bool start_thread(qplan_thread *member) {
    static const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t at = 0; at < sizeof faults / sizeof *faults; at++) sigdelset(&blocked, faults[at]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool started = !pthread_create(&member->handle, NULL, serve, member);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) pthread_setname_np(member->handle, "qplan-pool");
    return started;
}

/* The child of a fork has none of the workers. */
static void notice_fork(pool *pool) {
    pid_t process = getpid();
    if (process != pool->process) pool->started = 1;
    pool->process = process;
}

static qplan_thread *begin(qplan_pool *interface, int32_t threads) {
    pool *pool = (void *)interface;
    notice_fork(pool);
    for (; pool->started < threads; pool->started++) {
        if (pool->started == pool->count && !add_member(pool)) return NULL;
        if (!start_thread(pool->members[pool->started])) return NULL;
        pool->caller_cpu = -1;
    }
    pool->threads = threads;
    return pool->members[0];
}

static void end(qplan_pool *interface) {
    pool *pool = (void *)interface;
    for (int32_t number = 0; number < pool->threads; number++)
        for (block *each = pool->members[number]->blocks; each; each = each->next)
            if (each->taken) each->taken = false; /* a store would take the line from its thread */
}

qplan_pool *qplan_pool_new(void) {
    void *memory;
    if (posix_memalign(&memory, APART, sizeof(pool))) return NULL;
    pool *made = memory;
    *made = (pool){.interface = {begin, end, parallel, take, give_back}};
    if (add_member(made)) return &made->interface;
    qplan_pool_free(&made->interface);
    return NULL;
}

void qplan_pool_free(qplan_pool *interface) {
    pool *pool = (void *)interface;
    if (!pool) return;
    notice_fork(pool);
    for (int32_t number = pool->count - 1; number >= 0; number--) { /* the caller last: workers wake it */
        qplan_thread *member = pool->members[number];
        if (number && number < pool->started) {
            member->stop = true;
            wake(member);
            pthread_join(member->handle, NULL);
        }
        for (block *each = member->blocks, *next; each; each = next) {
            next = each->next;
            if (each->memory) munmap(each->memory, each->bytes);
            free(each);
        }
        free(member);
    }
    free(pool->members);
    free(pool);
}
