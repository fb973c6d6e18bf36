/* One pass of a stage: its memory, its errors, and the few functions that TVM's kernels ask of a runtime. */
#include "pass.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "pool.h"

#define TOO_MANY_BYTES ((int64_t)1 << 48)
#define MOST_PIECES 64 /* a thread: enough to even out their speeds, and too few for claims to cost much */

struct pass {
    struct qplan_group *group;
    qplan_pool *pool;
    qplan_thread *caller;
    int32_t threads;
    qplan_array *outputs;
    char *error;
    atomic_int failed;
};

/* TVM's kernels pass no context to the functions that they call. */
static _Thread_local struct {
    pass *pass;
    qplan_thread *thread;
    int64_t iterations; /* of the next parallel loop */
} current;

int32_t fail(pass *p, const char *format, ...) {
    if (!atomic_exchange(&p->failed, 1)) {
        va_list values;
        va_start(values, format);
        vsnprintf(p->error, QPLAN_STAGE_ERROR_BYTES, format, values);
        va_end(values);
    }
    return -1;
}

static int32_t check_memory(pass *p, const void *memory, int64_t bytes) {
    return memory ? 0 : fail(p, "out of memory: it cannot get %lld bytes", (long long)bytes);
}

static int32_t take(pass *p, qplan_thread *thread, int64_t bytes, void **data) {
    *data = bytes >= 0 && bytes < TOO_MANY_BYTES ? p->pool->take(thread, (size_t)bytes) : NULL;
    return check_memory(p, *data, bytes);
}

static int64_t aligned(int64_t bytes) {
    return (bytes + QPLAN_STAGE_ALIGNMENT - 1) / QPLAN_STAGE_ALIGNMENT * QPLAN_STAGE_ALIGNMENT;
}

/* For the generated code */

int64_t trunc_div(int64_t a, int64_t b) { return b == -1 ? -a : b ? a / b : 0; }
int64_t trunc_mod(int64_t a, int64_t b) { return b && b != -1 ? a % b : 0; }
int64_t floor_div(int64_t a, int64_t b) { return trunc_div(a, b) - (trunc_mod(a, b) && (a < 0) != (b < 0)); }
int64_t floor_mod(int64_t a, int64_t b) { return b ? a - floor_div(a, b) * b : 0; }
int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

int64_t largest(int32_t count, const int64_t *values) {
    int64_t most = 0;
    for (int32_t at = 0; at < count; at++) most = greatest(most, values[at]);
    return most;
}

int64_t bytes_of(pass *p, const tensor_type *type) {
    int64_t bytes = (type->bits + 7) / 8;
    for (int32_t axis = 0; axis < type->rank; axis++) {
        int64_t size = type->shape[axis];
        if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes) || bytes >= TOO_MANY_BYTES) {
            fail(p, "a tensor cannot have a size of %lld on its axis %d", (long long)size, axis);
            return TOO_MANY_BYTES;
        }
    }
    return bytes;
}

int32_t expect(pass *p, int64_t found, int64_t wanted, const char *what) {
    return found == wanted ? 0 : fail(p, "%s is %lld, and must be %lld", what, (long long)found, (long long)wanted);
}

int32_t take_input(pass *p, const qplan_array *input, const tensor_type *type, void **data) {
    *data = input->data;
    if (*data && (uintptr_t)*data % QPLAN_STAGE_ALIGNMENT == 0) return 0;
    TRY(take_scratch(p, type, data));
    int64_t bytes = bytes_of(p, type);
    if (bytes) memcpy(*data, input->data, (size_t)bytes);
    return 0;
}

int32_t take_arena(pass *p, int32_t regions, const int64_t *bytes, void **starts) {
    int64_t total = 0;
    for (int32_t region = 0; region < regions; region++) total += aligned(bytes[region]);
    TRY(take(p, p->caller, total, starts));
    for (int32_t region = 1; region < regions; region++)
        starts[region] = (char *)starts[region - 1] + aligned(bytes[region - 1]);
    return 0;
}

int32_t take_scratch(pass *p, const tensor_type *type, void **data) {
    return take(p, p->caller, bytes_of(p, type), data);
}

void give_scratch(pass *p, void *data) { p->pool->give_back(p->caller, data); }

int32_t take_output(pass *p, int32_t number, const tensor_type *type, void **data) {
    int64_t bytes = bytes_of(p, type);
    if (p->failed || posix_memalign(data, QPLAN_STAGE_ALIGNMENT, (size_t)aligned(bytes + 1))) *data = NULL;
    p->outputs[number].data = *data;
    return check_memory(p, *data, bytes);
}

int32_t give_output(pass *p, int32_t number, const tensor_type *type, const void *data) {
    qplan_array *output = &p->outputs[number];
    if (!output->data) {
        void *copy;
        TRY(take_output(p, number, type, &copy));
        memcpy(copy, data, (size_t)bytes_of(p, type));
    }
    output->rank = type->rank;
    for (int32_t axis = 0; axis < type->rank; axis++) output->shape[axis] = type->shape[axis];
    return 0;
}

/* Calling a kernel. These are the layouts of DLPack's DLTensor and of TVM's TVMFFIAny. */

typedef struct {
    const void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct {
    int32_t kind, padding;
    union {
        int64_t integer;
        const dl_tensor *tensor;
    };
} any;

int32_t call(pass *p, kernel *function, int32_t count, const argument *arguments) {
    dl_tensor tensors[count];
    any values[count], result = {0};
    for (int32_t at = 0; at < count; at++) {
        const argument *given = &arguments[at];
        values[at] = (any){.kind = given->kind, .integer = given->integer};
        if (given->kind != IS_TENSOR) continue;
        const tensor_type *type = given->type;
        tensors[at] = (dl_tensor){given->data, 1, 0, type->rank, type->code, type->bits, 1, type->shape, NULL, 0};
        values[at].tensor = &tensors[at];
    }
    return function(NULL, values, count, &result) || p->failed ? fail(p, "a kernel failed") : 0;
}

/* For the kernels */

typedef struct {
    void *barrier; /* which no kernel here uses */
    int32_t pieces;
} loop_size;

typedef int32_t loop_body(int32_t piece, const loop_size *size, void *closure);

typedef struct {
    pass *pass;
    loop_body *body;
    void *closure;
    loop_size size;
} loop;

static void run_piece(qplan_thread *thread, int32_t number, void *data) {
    const loop *each = data;
    current.pass = each->pass;
    current.thread = thread;
    if (each->body(number, &each->size, each->closure)) fail(each->pass, "a kernel failed");
}

/* A kernel calls this before each parallel loop, whose length TVM would not tell. */
int32_t qplan_iterations(int64_t count) {
    current.iterations = count;
    return 0;
}

#ifdef __x86_64__
/* Of the L3 cache that this core shares, or 0 if it is not AMD's. `sysconf` may give the whole socket's. */
static int64_t amd_l3_bytes(void) {
    unsigned eax, ebx = 0, ecx, edx;
    __get_cpuid_max(0, &ebx);
    if (ebx != signature_AMD_ebx || !__get_cpuid_count(0x8000001D, 3, &eax, &ebx, &ecx, &edx) || !eax) return 0;
    return ((int64_t)ecx + 1) * ((ebx >> 22) + 1) * ((ebx >> 12 & 0x3FF) + 1) * ((ebx & 0xFFF) + 1);
}

/* Whether weights that a pass reads once should be prefetched as non-temporal. On AMD's cores they then leave
 * code and activations in the caches. Weights that might stay in L3 from pass to pass are better left there. */
int32_t qplan_non_temporal_pays(void) {
    static atomic_int known = -1; /* a virtual machine traps `cpuid` */
    if (known < 0) {
        int64_t cache = amd_l3_bytes();
        known = cache && stage_weight_bytes > 2 * cache;
    }
    return known;
}
#endif

/* A piece is `ceil(iterations / pieces)` iterations. TVM refuses a parallel loop inside another. */
static int32_t launch(loop_body *body, void *closure, int32_t wanted) {
    (void)wanted;
    pass *p = current.pass;
    int64_t iterations = greatest(current.iterations, 1), most = p->threads > 1 ? p->threads * MOST_PIECES : 1;
    int64_t length = (iterations + most - 1) / most;
    loop each = {p, body, closure, {NULL, (int32_t)((iterations + length - 1) / length)}};
    p->pool->parallel(p->pool, each.size.pieces, run_piece, &each);
    return p->failed ? -1 : 0;
}

static void *take_workspace(int device_type, int device_id, uint64_t bytes, int code, int bits) {
    (void)device_type, (void)device_id, (void)code, (void)bits;
    void *data;
    take(current.pass, current.thread, (int64_t)bytes, &data);
    return data;
}

static int give_workspace(int device_type, int device_id, void *data) {
    (void)device_type, (void)device_id;
    current.pass->pool->give_back(current.thread, data);
    return 0;
}

/* These replace the kernels' own weak and empty pointers. */
__typeof__(launch) *__TVMBackendParallelLaunch = launch;
__typeof__(take_workspace) *__TVMBackendAllocWorkspace = take_workspace;
__typeof__(give_workspace) *__TVMBackendFreeWorkspace = give_workspace;

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
    (void)kind;
    char text[QPLAN_STAGE_ERROR_BYTES] = "";
    for (int32_t at = 0; at < count; at++)
        if (parts[at]) strncat(text, parts[at], sizeof text - 1 - strlen(text));
    fail(current.pass, "%s", text);
}

#ifdef __x86_64__
/* LLVM calls this to round a double to a half, and the C library lacks it. */
_Float16 __truncdfhf2(double value) {
    typedef union {
        double real;
        uint64_t bits;
    } number;
    number given = {value}, size = {__builtin_fabs(value)};
    int64_t exponent = greatest((int64_t)(size.bits >> 52) - 1023, -14);
    uint64_t bits = value != value ? 0x7e00 : 0x7c00;
    if (exponent < 16) { /* adding a number whose last place is the half's leaves the rounded significand */
        number large = {.bits = (uint64_t)(exponent + 42 + 1023) << 52}, sum = {size.real + large.real};
        bits = ((uint64_t)(exponent + 14) << 10) + sum.bits - large.bits;
    }
    union {
        uint16_t bits;
        _Float16 real;
    } half = {(uint16_t)(bits | (given.bits >> 48 & 0x8000))};
    return half.real;
}
#endif

/* Running a pass */

struct qplan_group *group_of(pass *p) { return p->group; }

int32_t run_pass(struct qplan_group *group, qplan_pool *pool, int32_t threads, const qplan_array *inputs,
                 void *const *resident, int64_t slots, qplan_array *outputs, char *error) {
    pass p = {.group = group, .pool = pool, .threads = threads > 1 ? threads : 1, .outputs = outputs, .error = error};
    for (int32_t number = 0; number < stage_outputs; number++) outputs[number].data = NULL;
    if (!(p.caller = pool->begin(pool, p.threads)))
        return fail(&p, "the system does not let it start %d threads; give the device fewer", threads);
    current.pass = &p;
    current.thread = p.caller;
    run_stage(&p, inputs, resident, slots);
    pool->end(pool);
    if (!p.failed) return 0;
    for (int32_t number = 0; number < stage_outputs; number++) {
        free(outputs[number].data);
        outputs[number].data = NULL;
    }
    return -1;
}

/* The library's interface */

int32_t qplan_stage_abi(void) { return QPLAN_STAGE_ABI; }

int32_t qplan_stage_run(qplan_pool *pool, int32_t threads, const qplan_array *inputs, void *const *resident,
                        int64_t slots, qplan_array *outputs, char error[QPLAN_STAGE_ERROR_BYTES]) {
    return run_pass(NULL, pool, threads, inputs, resident, slots, outputs, error);
}
