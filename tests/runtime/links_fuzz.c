/* Fuzzes the reader of a group's records. It prints nothing unless a check fails.
 *
 * Each case tapes an honest pass, and plays what one member received back to it: in scraps of any size, whole
 * or with an edit. The linker wraps `send`, `recv` and `poll`. The cipher is a stand-in with libsodium's
 * signature, since the sanitisers must see every byte that it is told to read or write.
 */
#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "collectives.h"
#include "group.h"

enum { MOST = 5, TAG = QPLAN_GROUP_MOST_TAG_BYTES, FLOAT = 2, CASES = 24, EDITS = 40 };

/* The cipher */

typedef unsigned char byte;
typedef unsigned long long size;

static uint64_t mixed(uint64_t state, const byte *data, size bytes) {
    for (size at = 0; at < bytes; at++) state = (state ^ data[at]) * 1099511628211u;
    return state;
}

static void make_tag(byte *tag, const byte *text, size bytes, const byte *header, size header_bytes,
                     const byte *nonce, const byte *key) {
    uint64_t state = mixed(mixed(mixed(mixed(1, key, 32), nonce, 32), header, header_bytes), text, bytes);
    for (int at = 0; at < TAG; at++) tag[at] = (byte)(state >> at % 8 * 8);
}

static _Thread_local uint64_t sealed_with[MOST]; /* by the receiver, whom the key names */

static int seal(byte *sealed, size *none, const byte *plain, size bytes, const byte *header,
                size header_bytes, const byte *unused, const byte *nonce, const byte *key) {
    (void)none, (void)unused;
    uint64_t number = sealed_with[key[1]]++;
    assert(!memcmp(nonce, &number, sizeof number));
    memcpy(sealed, plain, bytes);
    make_tag(sealed + bytes, plain, bytes, header, header_bytes, nonce, key);
    return 0;
}

static int unseal(byte *plain, size *none, byte *unused, const byte *sealed, size bytes, const byte *header,
                  size header_bytes, const byte *nonce, const byte *key) {
    (void)none, (void)unused;
    byte tag[TAG];
    make_tag(tag, sealed, bytes -= TAG, header, header_bytes, nonce, key);
    memmove(plain, sealed, bytes);
    return memcmp(tag, sealed + bytes, TAG) ? -1 : 0;
}

/* The sockets */

typedef struct {
    byte *data;
    size_t bytes, played;
} tape;

static tape tapes[1024]; /* by socket */
static bool playing;

static size_t below(size_t end) { return (size_t)random() % end; }

static ssize_t scrap(size_t bytes) {
    if (!below(4)) return errno = below(2) ? EAGAIN : EINTR, -1;
    size_t most = 1 + below(below(2) ? 12 : 100000);
    return (ssize_t)(bytes < most ? bytes : most);
}

__typeof__(send) __real_send;
__typeof__(recv) __real_recv;
__typeof__(poll) __real_poll;

ssize_t __wrap_send(int socket, const void *data, size_t bytes, int flags) {
    return playing ? scrap(bytes) : __real_send(socket, data, bytes, flags);
}

ssize_t __wrap_recv(int socket, void *data, size_t bytes, int flags) {
    tape *own = &tapes[socket];
    ssize_t count;
    if (playing) {
        memset(data, 0, bytes); /* the kernel may fill all of it */
        count = scrap(bytes < own->bytes - own->played ? bytes : own->bytes - own->played);
        if (count > 0) memcpy(data, own->data + own->played, count), own->played += count;
    } else if ((count = __real_recv(socket, data, bytes, flags)) > 0) {
        own->data = realloc(own->data, own->bytes + count);
        memcpy(own->data + own->bytes, data, count), own->bytes += count;
    }
    return count;
}

int __wrap_poll(struct pollfd *sockets, nfds_t count, int wait_ms) {
    if (!playing) return __real_poll(sockets, count, wait_ms);
    bool any = false;
    for (nfds_t at = 0; at < count; at++) any |= sockets[at].fd >= 0;
    assert(any); /* or else it would sleep for ever */
    return 1;
}

/* A member */

static int32_t members;
static int64_t length, rows, widths[MOST], command_bytes, whole_width;
static qplan_link links[MOST][MOST];

typedef struct {
    int32_t rank;
    bool failed;
    uint64_t results; /* their hash */
} member;

const int32_t stage_outputs = 0;
const int64_t stage_weight_bytes = 0;

/* Each buffer has its exact size, so that the sanitiser guards its ends. */
int32_t run_stage(pass *p, const qplan_array *inputs, void *const *resident, int64_t slots) {
    (void)inputs, (void)slots;
    member *self = resident[0];
    int64_t width = widths[self->rank], whole_bytes = 4 * rows * (self->rank ? width : whole_width);
    float *part = malloc(4 * length), *sum = malloc(4 * length), *whole = malloc(whole_bytes);
    for (int64_t at = 0; at < length; at++) part[at] = (float)(at % 97) / (float)(3 + self->rank);
    const tensor_type row = {FLOAT, 32, 1, &length}, lines = {FLOAT, 32, 2, (int64_t[]){rows, width}};
    bool failed = all_reduce(p, &row, part, sum) || all_reduce(p, &row, sum, part) ||
                  gather(p, &lines, part, whole, members, widths);
    if (!failed) self->results = mixed(mixed(self->results, (byte *)part, 4 * length), (byte *)whole, whole_bytes);
    free(part), free(sum), free(whole);
    return -failed;
}

static void *take_part(void *given) {
    member *self = given;
    memset(sealed_with, 0, sizeof sealed_with);
    qplan_group *group = qplan_group_new(self->rank, members, links[self->rank], 0);
    qplan_pool *pool = qplan_pool_new();
    byte *command = memset(malloc(command_bytes), 1 + self->rank, command_bytes);
    char error[QPLAN_STAGE_ERROR_BYTES];
    self->failed = qplan_group_broadcast(group, command, command_bytes) ||
                   qplan_member_run(group, pool, 1, NULL, &given, 0, NULL, error) || qplan_group_report(group);
    self->results = mixed(self->results, command, command_bytes);
    int32_t culprit;
    assert(self->failed == !!qplan_group_fault(group, &culprit));
    assert(!self->failed || (tapes[links[self->rank][culprit].socket].data && qplan_group_report(group)));
    free(command), qplan_pool_free(pool), qplan_group_free(group);
    return NULL;
}

/* The cases */

static void draw_case(bool sealed) {
    members = 2 + (int32_t)below(MOST - 1), rows = 1 + below(3), whole_width = 0;
    length = below(4) ? 3 + (int64_t)below(3000) : 16380 + (int64_t)below(10); /* around a record's end */
    command_bytes = 1 + below(600);
    for (int rank = 0; rank < members; rank++) {
        whole_width += widths[rank] = below(4) ? below(length / rows + 1) : 0;
        for (int other = 0, pair[2]; other < rank; other++) {
            assert(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
            for (int side = 0; side < 2; side++) {
                int near = side ? other : rank, far = side ? rank : other;
                links[near][far] = (qplan_link){pair[side],  sealed * TAG, sealed ? seal : NULL,
                                                sealed ? unseal : NULL, {near, far},  {far, near}};
            }
        }
    }
}

/* `other` is a tape of any link, or the same one again. */
static tape edited(tape whole, tape other) {
    tape made = {memcpy(malloc(whole.bytes), whole.data, whole.bytes), whole.bytes, 0};
    size_t at = below(below(2) && whole.bytes > 16 ? 16 : whole.bytes), run = 1 + below(whole.bytes - at);
    switch (below(6)) {
    case 0: made.data[at] ^= 1 << below(8); break;
    case 1: made.bytes = at; break;
    case 2: memmove(made.data + at, made.data + at + run, (made.bytes -= run) - at); break;
    case 3: memset(made.data + at, 0xFF, run); break;
    case 4: while (run--) made.data[at + run] = (byte)random(); break;
    default: memcpy(made.data + (below(2) ? at : 0), other.data, run < other.bytes ? run : other.bytes);
    }
    return made;
}

static void play_back(const member *honest, bool sealed, bool edit) {
    member again = {.rank = honest->rank};
    int other = (again.rank + 1 + (int)below(members - 1)) % members;
    tape *own = &tapes[links[again.rank][other].socket], whole = *own;
    if (edit) *own = edited(whole, below(2) ? whole : tapes[links[other][again.rank].socket]);
    bool is_whole = own->bytes == whole.bytes && !memcmp(own->data, whole.data, whole.bytes);
    for (int rank = 0; rank < members; rank++) tapes[links[again.rank][rank].socket].played = 0;
    take_part(&again);
    assert(is_whole ? !again.failed && again.results == honest->results : again.failed || !sealed);
    if (edit) free(own->data);
    *own = whole;
}

int main(void) {
    for (int number = 0; number < CASES; number++) {
        bool sealed = number % 3;
        draw_case(sealed);
        member honest[MOST];
        pthread_t threads[MOST];
        playing = false;
        for (int rank = 0; rank < members; rank++) {
            honest[rank] = (member){.rank = rank};
            assert(!pthread_create(&threads[rank], NULL, take_part, &honest[rank]));
        }
        for (int rank = 0; rank < members; rank++) assert(!pthread_join(threads[rank], NULL) && !honest[rank].failed);
        playing = true;
        for (int edit = 0; edit < EDITS; edit++) play_back(&honest[below(members)], sealed, edit % 10);
        for (int socket = 0; socket < 1024; socket++)
            if (tapes[socket].data) close(socket), free(tapes[socket].data), tapes[socket] = (tape){0};
    }
    return 0;
}
