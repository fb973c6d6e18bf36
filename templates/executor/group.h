/* The interface of a library that is one member of a tensor-parallel group, beside that of stage.h. Any
 * change to it must raise QPLAN_STAGE_ABI.
 *
 * Members have ranks from 0, which is the leader's. Each has a connected stream socket to every other.
 */
#ifndef QPLAN_GROUP_H
#define QPLAN_GROUP_H

#include "stage.h"

#define QPLAN_GROUP_KEY_BYTES 32
#define QPLAN_GROUP_MOST_TAG_BYTES 32

/* Any of libsodium's `crypto_aead_*_encrypt` and `crypto_aead_*_decrypt` with a key of that size. */
typedef int qplan_encrypt(unsigned char *sealed, unsigned long long *sealed_bytes, const unsigned char *plain,
                          unsigned long long plain_bytes, const unsigned char *header,
                          unsigned long long header_bytes, const unsigned char *unused,
                          const unsigned char *nonce, const unsigned char *key);
typedef int qplan_decrypt(unsigned char *plain, unsigned long long *plain_bytes, unsigned char *unused,
                          const unsigned char *sealed, unsigned long long sealed_bytes,
                          const unsigned char *header, unsigned long long header_bytes,
                          const unsigned char *nonce, const unsigned char *key);

/* A nonce is the number of its record, so a key must serve one direction of one link, and nothing else. */
typedef struct {
    int32_t socket;         /* it stays the caller's. Shutting it down ends any wait on it */
    int32_t tag_bytes;      /* that the cipher adds to a record */
    qplan_encrypt *encrypt; /* both are NULL for a link within one process */
    qplan_decrypt *decrypt;
    uint8_t send_key[QPLAN_GROUP_KEY_BYTES], receive_key[QPLAN_GROUP_KEY_BYTES];
} qplan_link;

/* One member's end of the links, for one call at a time. Once a link has failed, so does every later call. */
typedef struct qplan_group qplan_group;

/* `links` are by rank, and the member's own is not read. A wait spins for `spin_ns` before it sleeps.
 * Returns NULL without memory. */
QPLAN_STAGE_EXPORT qplan_group *qplan_group_new(int32_t rank, int32_t size, const qplan_link *links,
                                                int64_t spin_ns);
QPLAN_STAGE_EXPORT void qplan_group_free(qplan_group *group);

/* As `qplan_stage_run`. Every member must make this call, with inputs of the same shapes. */
QPLAN_STAGE_EXPORT int32_t qplan_member_run(qplan_group *group, qplan_pool *pool, int32_t threads,
                                            const qplan_array *inputs, void *const *resident, int64_t slots,
                                            qplan_array *outputs, char error[QPLAN_STAGE_ERROR_BYTES]);

/* Gives every member the leader's `data`. Returns 0, or -1 if a link has failed. */
QPLAN_STAGE_EXPORT int32_t qplan_group_broadcast(qplan_group *group, void *data, int64_t bytes);

/* The leader waits until every member has made this call. Returns 0, or -1 if a link has failed. */
QPLAN_STAGE_EXPORT int32_t qplan_group_report(qplan_group *group);

/* Why a link has failed, with the rank at its other end. NULL if none has. */
QPLAN_STAGE_EXPORT const char *qplan_group_fault(const qplan_group *group, int32_t *rank);

/* Whether the member is asleep until another sends or receives. Any thread may ask. */
QPLAN_STAGE_EXPORT int32_t qplan_group_is_waiting(const qplan_group *group);

#endif
