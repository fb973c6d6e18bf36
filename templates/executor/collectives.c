/* The collectives of a tensor-parallel group, each as one or two rounds of messages. */
#include "collectives.h"

#include <string.h>

#include "links.h"

/* What a second round must save each member from sending: about a round's latency on gigabit Ethernet. */
#define ROUND_BYTES 8192

static int32_t finish(pass *p, const qplan_group *group) {
    return group->fault ? fail(p, "the link to member %d %s", group->culprit, group->fault) : 0;
}

/* Gathering */

typedef struct {
    char *whole;
    const int64_t *edges; /* in a row of the whole, in bytes: where each member's part starts, and the end */
} rows;

static void place(const rows *into, int32_t members, int32_t rank, int64_t offset, piece given) {
    int64_t width = into->edges[rank + 1] - into->edges[rank];
    for (int64_t done = 0, run; done < given.bytes; done += run) {
        int64_t row = (offset + done) / width, column = (offset + done) % width;
        run = least(width - column, given.bytes - done);
        memcpy(into->whole + row * into->edges[members] + into->edges[rank] + column,
               (const char *)given.data + done, run);
    }
}

static void place_pieces(const qplan_group *group, int64_t offset, const piece *pieces, void *into) {
    for (int32_t rank = 0; rank < group->size; rank++) place(into, group->size, rank, offset, pieces[rank]);
}

/* Gives the others' parts to the members of a rank below `receivers`. */
static void share_parts(qplan_group *group, int32_t receivers, const void *part, int64_t count, rows into) {
    transfer transfers[group->size];
    int64_t own = count * (into.edges[group->rank + 1] - into.edges[group->rank]);
    for (int32_t rank = 0; rank < group->size; rank++) {
        int64_t theirs = count * (into.edges[rank + 1] - into.edges[rank]);
        transfers[rank] = (transfer){part, rank < receivers ? own : 0, group->rank < receivers ? theirs : 0};
    }
    transfers[group->rank] = (transfer){0};
    exchange(group, GATHER, transfers, place_pieces, &into);
}

int32_t gather(pass *p, const tensor_type *type, const void *part, void *whole, int32_t members,
               const int64_t *widths) {
    qplan_group *group = group_of(p);
    TRY(expect(p, group ? group->size : 0, members, "the number of linked members"));
    TRY(expect(p, type->shape[type->rank - 1], widths[group->rank], "the width of a member's part"));
    int64_t edges[members + 1], count = 1;
    edges[0] = 0;
    for (int32_t rank = 0; rank < members; rank++)
        edges[rank + 1] = edges[rank] + widths[rank] * (type->bits / 8);
    for (int32_t axis = 0; axis < type->rank - 1; axis++) count *= type->shape[axis];
    rows into = {whole, edges};
    if (group->rank)
        memcpy(whole, part, bytes_of(p, type));
    else
        place(&into, members, 0, 0, (piece){part, bytes_of(p, type)});
    share_parts(group, 1, part, count, into);
    return finish(p, group);
}

/* Summing */

typedef struct {
    const char *own;
    char *sum;
} terms;

static void add_pieces(const qplan_group *group, int64_t offset, const piece *pieces, void *context) {
    const terms *given = context;
    int64_t count = pieces[!group->rank].bytes / (int64_t)sizeof(float);
    float *restrict sum = (float *)(given->sum + offset);
    const float *own = (const float *)(given->own + offset);
    const float *first = group->rank == 0 ? own : pieces[0].data;
    const float *second = group->rank == 1 ? own : pieces[1].data;
    for (int64_t at = 0; at < count; at++) sum[at] = first[at] + second[at];
    for (int32_t rank = 2; rank < group->size; rank++) {
        const float *next = rank == group->rank ? own : pieces[rank].data;
        for (int64_t at = 0; at < count; at++) sum[at] += next[at];
    }
}

/* Every member sends its whole part to every other, and makes the whole sum. */
static void reduce_at_once(qplan_group *group, const char *part, char *sum, int64_t bytes) {
    transfer transfers[group->size];
    for (int32_t rank = 0; rank < group->size; rank++) transfers[rank] = (transfer){part, bytes, bytes};
    transfers[group->rank] = (transfer){0};
    exchange(group, REDUCE, transfers, add_pieces, &(terms){part, sum});
}

/* A reduce-scatter and an all-gather: each member sums one slice, and sends less than twice its part in all.
 */
static void reduce_by_slices(qplan_group *group, const char *part, char *sum, int64_t bytes) {
    int64_t edges[group->size + 1], count = bytes / (int64_t)sizeof(float);
    for (int32_t rank = 0; rank <= group->size; rank++)
        edges[rank] = count * rank / group->size * sizeof(float);
    int64_t start = edges[group->rank], own = edges[group->rank + 1] - start;
    transfer transfers[group->size];
    for (int32_t rank = 0; rank < group->size; rank++)
        transfers[rank] = (transfer){part + edges[rank], edges[rank + 1] - edges[rank], own};
    transfers[group->rank] = (transfer){0};
    if (!exchange(group, SCATTER, transfers, add_pieces, &(terms){part + start, sum + start}))
        share_parts(group, group->size, sum + start, 1, (rows){sum, edges});
}

int32_t all_reduce(pass *p, const tensor_type *type, const void *part, void *sum) {
    qplan_group *group = group_of(p);
    if (!group) return fail(p, "it is a member of a group, and cannot run alone");
    int64_t bytes = bytes_of(p, type), members = group->size;
    bool slices_pay = bytes * (members - 1) * (members - 2) / members > ROUND_BYTES;
    (slices_pay ? reduce_by_slices : reduce_at_once)(group, part, sum, bytes);
    return finish(p, group);
}

/* The library's interface */

static void copy_piece(const qplan_group *group, int64_t offset, const piece *pieces, void *data) {
    (void)group;
    memcpy((char *)data + offset, pieces[0].data, pieces[0].bytes);
}

int32_t qplan_group_broadcast(qplan_group *group, void *data, int64_t bytes) {
    transfer transfers[group->size];
    for (int32_t rank = 0; rank < group->size; rank++)
        transfers[rank] = (transfer){data, group->rank ? 0 : bytes, rank ? 0 : bytes};
    transfers[group->rank] = (transfer){0};
    return exchange(group, BROADCAST, transfers, copy_piece, data);
}

int32_t qplan_group_report(qplan_group *group) {
    transfer transfers[group->size];
    for (int32_t rank = 0; rank < group->size; rank++) transfers[rank] = (transfer){"", !rank, !group->rank};
    transfers[group->rank] = (transfer){0};
    return exchange(group, REPORT, transfers, NULL, NULL);
}

int32_t qplan_member_run(qplan_group *group, qplan_pool *pool, int32_t threads, const qplan_array *inputs,
                         void *const *resident, int64_t slots, qplan_array *outputs,
                         char error[QPLAN_STAGE_ERROR_BYTES]) {
    return run_pass(group, pool, threads, inputs, resident, slots, outputs, error);
}
