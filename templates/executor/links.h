/* What the collectives are made of: one round of messages between a member and the others. */
#ifndef QPLAN_LINKS_H
#define QPLAN_LINKS_H

#include <stdatomic.h>
#include <stdbool.h>

#include "group.h"

#pragma GCC visibility push(hidden)

#define RECORD_BYTES 65536 /* of plain text: small enough to stay in the cache from the socket to the sum */

/* Each record names its purpose, so that members that have fallen out of step notice. */
typedef enum { BROADCAST = 1, REPORT, REDUCE, SCATTER, GATHER } purpose;

/* What a member sends to one other in a round, and how much it gets from it. */
typedef struct {
    const char *data;
    int64_t send_bytes, receive_bytes;
} transfer;

typedef struct {
    const void *data;
    int64_t bytes;
} piece;

/* Takes, by rank, the pieces of the others' messages that begin at `offset`. They are aligned and authentic.
 */
typedef void landing(const qplan_group *group, int64_t offset, const piece *pieces, void *context);

struct qplan_group {
    int32_t rank, size;
    int64_t spin_ns;
    struct peer *peers; /* by rank */
    const char *fault;
    int32_t culprit;
    atomic_bool waiting;
};

/* `transfers` are by rank, and `land` may be NULL. Returns 0, or -1 if a link has failed. */
int32_t exchange(qplan_group *group, purpose why, const transfer *transfers, landing *land, void *context);

#pragma GCC visibility pop

#endif
