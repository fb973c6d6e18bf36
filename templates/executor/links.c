/* A member's links to the others in its group.
 *
 * A message goes as records: a header, and then up to RECORD_BYTES that the link's cipher has sealed together
 * with it. The receiver knows what it is owed, so it trusts no length from the network. A record that is
 * altered, dropped, replayed or out of order fails to open, since its nonce is its number.
 *
 * A member sends and receives on all its links at once, and never blocks on one. Its sends do not wait for
 * what it receives, so no round can deadlock, however small the sockets' buffers are.
 */
#include "links.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "spin.h"

#define NONCE_BYTES 32 /* the longest that a cipher reads */
#define HEADER_BYTES ((int64_t)sizeof(uint64_t))
#define BUFFER_BYTES (QPLAN_STAGE_ALIGNMENT + RECORD_BYTES + QPLAN_GROUP_MOST_TAG_BYTES)

static const char CLOSED[] = "has closed", OUT_OF_STEP[] = "gave a record that is damaged or out of step";

/* One direction of a link, with the record that is on its way. */
typedef struct {
    unsigned char *text;  /* aligned, and right after the header */
    int64_t bytes, moved; /* of the whole record */
    uint64_t records;     /* before it */
} stream;

typedef struct peer {
    qplan_link link;
    stream out, in;
    int64_t sealed; /* bytes of this round's message */
} peer;

static int64_t in_record(int64_t left) { return left < 0 ? 0 : left < RECORD_BYTES ? left : RECORD_BYTES; }

/* `left` counts from the record's start to its message's end. */
static uint64_t header_of(purpose why, int64_t left) { return (uint64_t)why << 56 | (uint64_t)left; }

static void begin_record(stream *each, int64_t plain_bytes, const qplan_link *link) {
    each->bytes = plain_bytes ? HEADER_BYTES + plain_bytes + link->tag_bytes : 0;
    each->moved = 0;
}

static void seal(peer *to, purpose why, const char *data, int64_t left) {
    stream *out = &to->out;
    uint64_t header = header_of(why, left), nonce[NONCE_BYTES / sizeof(uint64_t)] = {out->records++};
    int64_t bytes = in_record(left);
    memcpy(out->text - HEADER_BYTES, &header, HEADER_BYTES);
    if (to->link.encrypt)
        to->link.encrypt(out->text, NULL, (const void *)data, bytes, (void *)&header, HEADER_BYTES, NULL,
                         (void *)nonce, to->link.send_key);
    else
        memcpy(out->text, data, bytes);
    begin_record(out, bytes, &to->link);
    to->sealed += bytes;
}

static bool unseal(peer *from) {
    stream *in = &from->in;
    uint64_t nonce[NONCE_BYTES / sizeof(uint64_t)] = {in->records++};
    return !from->link.decrypt ||
           !from->link.decrypt(in->text, NULL, NULL, in->text, in->bytes - HEADER_BYTES,
                               in->text - HEADER_BYTES, HEADER_BYTES, (void *)nonce, from->link.receive_key);
}

/* Each of these returns whether the link has moved, and notes a failure. */

static bool blame(qplan_group *group, int32_t rank, const char *fault) {
    if (!group->fault) group->fault = fault, group->culprit = rank;
    return false;
}

static bool advance(qplan_group *group, int32_t rank, stream *each, ssize_t bytes) {
    if (bytes <= 0) return bytes && (errno == EAGAIN || errno == EINTR) ? false : blame(group, rank, CLOSED);
    each->moved += bytes;
    return true;
}

static bool push(qplan_group *group, int32_t rank, purpose why, const transfer *wanted) {
    peer *to = &group->peers[rank];
    stream *out = &to->out;
    if (out->moved == out->bytes) {
        if (to->sealed == wanted->send_bytes) return false;
        seal(to, why, wanted->data + to->sealed, wanted->send_bytes - to->sealed);
    }
    const void *rest = out->text - HEADER_BYTES + out->moved;
    return advance(group, rank, out,
                   send(to->link.socket, rest, out->bytes - out->moved, MSG_DONTWAIT | MSG_NOSIGNAL));
}

static bool pull(qplan_group *group, int32_t rank, uint64_t header) {
    peer *from = &group->peers[rank];
    stream *in = &from->in;
    if (in->moved == in->bytes) return false;
    unsigned char *record = in->text - HEADER_BYTES;
    if (!advance(group, rank, in,
                 recv(from->link.socket, record + in->moved, in->bytes - in->moved, MSG_DONTWAIT)))
        return false;
    bool unexpected = in->moved >= HEADER_BYTES && memcmp(record, &header, HEADER_BYTES);
    return unexpected || (in->moved == in->bytes && !unseal(from)) ? blame(group, rank, OUT_OF_STEP) : true;
}

/* Spins on `poll`, since `recv` would take the socket's lock from the core that is delivering to it. */
static void await_links(qplan_group *group) {
    struct pollfd sockets[group->size];
    for (int32_t rank = 0; rank < group->size; rank++) {
        const peer *each = &group->peers[rank];
        short events = (each->out.moved < each->out.bytes ? POLLOUT : 0) |
                       (each->in.moved < each->in.bytes ? POLLIN : 0);
        sockets[rank] = (struct pollfd){events ? each->link.socket : -1, events, 0};
    }
    for (int64_t deadline = now_ns() + group->spin_ns; now_ns() < deadline; relax())
        if (poll(sockets, group->size, 0)) return;
    group->waiting = true;
    poll(sockets, group->size, -1);
    group->waiting = false;
}

/* Returns whether any message has a record at `offset`. */
static bool expect_records(qplan_group *group, const transfer *transfers, int64_t offset, piece *pieces) {
    bool any = false;
    for (int32_t rank = 0; rank < group->size; rank++) {
        peer *each = &group->peers[rank];
        pieces[rank] = (piece){each->in.text, in_record(transfers[rank].receive_bytes - offset)};
        begin_record(&each->in, pieces[rank].bytes, &each->link);
        any |= pieces[rank].bytes > 0;
    }
    return any;
}

int32_t exchange(qplan_group *group, purpose why, const transfer *transfers, landing *land, void *context) {
    piece pieces[group->size];
    int64_t offset = 0;
    bool receiving = expect_records(group, transfers, offset, pieces);
    for (int32_t rank = 0; rank < group->size; rank++) group->peers[rank].sealed = 0;
    while (!group->fault) {
        bool moved = false, sent = true, arrived = true;
        for (int32_t step = 1; step < group->size; step++) {
            int32_t rank = (group->rank + step) % group->size; /* so that not all send to one at first */
            const peer *each = &group->peers[rank];
            moved |= push(group, rank, why, &transfers[rank]);
            sent &= each->sealed == transfers[rank].send_bytes && each->out.moved == each->out.bytes;
        }
        for (int32_t rank = 0; rank < group->size; rank++) {
            moved |= pull(group, rank, header_of(why, transfers[rank].receive_bytes - offset));
            arrived &= group->peers[rank].in.moved == group->peers[rank].in.bytes;
        }
        if (group->fault) break;
        if (receiving && arrived) {
            if (land) land(group, offset, pieces, context);
            receiving = expect_records(group, transfers, offset += RECORD_BYTES, pieces);
        }
        if (sent && !receiving) return 0;
        if (!moved) await_links(group);
    }
    return -1;
}

/* The library's interface */

static bool open_stream(stream *each) {
    void *memory;
    if (posix_memalign(&memory, QPLAN_STAGE_ALIGNMENT, BUFFER_BYTES)) return false;
    each->text = (unsigned char *)memory + QPLAN_STAGE_ALIGNMENT;
    return true;
}

static void close_stream(stream *each) {
    if (each->text) free(each->text - QPLAN_STAGE_ALIGNMENT);
}

qplan_group *qplan_group_new(int32_t rank, int32_t size, const qplan_link *links, int64_t spin_ns) {
    qplan_group *group = calloc(1, sizeof *group);
    if (!group) return NULL;
    *group =
        (qplan_group){.rank = rank, .size = size, .spin_ns = spin_ns, .peers = calloc(size, sizeof(peer))};
    bool whole = group->peers;
    for (int32_t other = 0; whole && other < size; other++) {
        if (other == rank) continue;
        peer *each = &group->peers[other];
        each->link = links[other];
        whole = open_stream(&each->out) && open_stream(&each->in);
    }
    if (whole) return group;
    qplan_group_free(group);
    return NULL;
}

void qplan_group_free(qplan_group *group) {
    if (!group) return;
    for (int32_t rank = 0; group->peers && rank < group->size; rank++) {
        close_stream(&group->peers[rank].out);
        close_stream(&group->peers[rank].in);
    }
    free(group->peers);
    free(group);
}

const char *qplan_group_fault(const qplan_group *group, int32_t *rank) {
    *rank = group->culprit;
    return group->fault;
}

int32_t qplan_group_is_waiting(const qplan_group *group) { return group->waiting; }
