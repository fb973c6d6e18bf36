/* The collectives that a member's generated code calls in mid-pass. collectives.c defines them.
 *
 * Every member must make the same calls in the same order. Each returns 0, or else notes why the pass failed.
 * A result must not overlap the part that it is made from.
 */
#ifndef QPLAN_COLLECTIVES_H
#define QPLAN_COLLECTIVES_H

#include "pass.h"

#pragma GCC visibility push(hidden)

/* Adds the members' float32 parts in the order of their ranks, so that all get the same bits. */
int32_t all_reduce(pass *p, const tensor_type *type, const void *part, void *sum);

/* Joins the parts along their last axis. `type` is this member's, and `widths` are each member's size on that
 * axis, by rank; they may be 0. Only the leader gets the whole. Each other member gets a copy of its part. */
int32_t gather(pass *p, const tensor_type *type, const void *part, void *whole, int32_t members,
               const int64_t *widths);

#pragma GCC visibility pop

#endif
