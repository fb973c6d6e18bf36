/* What a stage's generated code is written in. pass.c defines these functions. */
#ifndef QPLAN_PASS_H
#define QPLAN_PASS_H

#include "stage.h"

#pragma GCC visibility push(hidden)

#define TRY(step) \
    if (step) return -1
#define LIST(type, ...) sizeof((type[]){__VA_ARGS__}) / sizeof(type), (type[]){__VA_ARGS__}
#define CALL(name, ...) TRY(call(p, __tvm_ffi_##name, LIST(argument, __VA_ARGS__)))
#define LARGEST(...) largest(LIST(int64_t, __VA_ARGS__))
#define TENSOR(address, its_type) {IS_TENSOR, {.data = address}, &its_type}
#define INTEGER(value) {IS_INTEGER, {.integer = value}, NULL}
#define REAL(value) {IS_REAL, {.real = value}, NULL}

typedef struct pass pass;

typedef struct {
    uint8_t code, bits; /* of an element, as DLPack has them */
    int32_t rank;
    const int64_t *shape;
} tensor_type;

typedef struct {
    enum { IS_INTEGER = 1, IS_REAL = 3, IS_TENSOR = 7 } kind; /* as TVM numbers them */
    union {
        int64_t integer;
        double real;
        const void *data;
    };
    const tensor_type *type;
} argument;

typedef int32_t kernel(void *module, const void *arguments, int32_t count, void *result);

/* The generated code defines these three. */
extern const int32_t stage_outputs;
extern const int64_t stage_weight_bytes;
int32_t run_stage(pass *p, const qplan_array *inputs, void *const *resident, int64_t slots);

/* Each of these returns 0, or else notes why the pass failed. */
int32_t expect(pass *p, int64_t found, int64_t wanted, const char *what);
int32_t take_input(pass *p, const qplan_array *input, const tensor_type *type, void **data);
int32_t take_arena(pass *p, int32_t regions, const int64_t *bytes, void **starts);
int32_t take_scratch(pass *p, const tensor_type *type, void **data);
int32_t take_output(pass *p, int32_t number, const tensor_type *type, void **data);
int32_t call(pass *p, kernel *function, int32_t count, const argument *arguments);
/* It copies the data unless that came from take_output for this number. */
int32_t give_output(pass *p, int32_t number, const tensor_type *type, const void *data);

void give_scratch(pass *p, void *data);
/* For a shape that cannot be, it notes the failure and returns more than can be taken. */
int64_t bytes_of(pass *p, const tensor_type *type);

/* A divisor of 0 gives 0. */
int64_t floor_div(int64_t a, int64_t b);
int64_t floor_mod(int64_t a, int64_t b);
int64_t trunc_div(int64_t a, int64_t b);
int64_t trunc_mod(int64_t a, int64_t b);
int64_t least(int64_t a, int64_t b);
int64_t greatest(int64_t a, int64_t b);
int64_t largest(int32_t count, const int64_t *values);

/* For the collectives. A stage that is in no group has NULL for one. */
struct qplan_group *group_of(pass *p);
int32_t run_pass(struct qplan_group *group, qplan_pool *pool, int32_t threads, const qplan_array *inputs,
                 void *const *resident, int64_t slots, qplan_array *outputs, char *error);
/* Keeps the first cause, from whichever thread, and returns -1. */
__attribute__((format(printf, 2, 3))) int32_t fail(pass *p, const char *format, ...);

#pragma GCC visibility pop

#endif
