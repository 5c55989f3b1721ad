/* A pair's life, and the slow halves of writing and reading. */
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "client-lib/pairs/port.h"

#define LINE_BYTES 64
/* Each ring is followed by its own beginning, so that no record wraps. */
#define OVERLAP_BYTES (2 * PAIR_RECORD_MAX)
#define MAPPED_RING_BYTES (PAIR_RING_BYTES + OVERLAP_BYTES)
#define MAPPED_BYTES (PAIR_WORDS_BYTES + 2 * MAPPED_RING_BYTES)
#define ROOM_BYTES (PAIR_RING_BYTES - LINE_BYTES) /* the place of the next head stays free */

static uint8_t *ring_of(struct pair_words *words, unsigned ring)
{
    return (uint8_t *)words + PAIR_WORDS_BYTES + ring * MAPPED_RING_BYTES;
}

static bool map_part(void *place, size_t bytes, int fd, uint64_t offset)
{
    return mmap(place, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, (off_t)offset) == place;
}

/* Private memory needs no overlap: a record that runs past the ring is written and read there. */
struct pair_words *pair_map(int fd, uint64_t offset)
{
    struct pair_words *words =
        mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (words == MAP_FAILED)
        return NULL;
    uint64_t first = offset + PAIR_WORDS_BYTES, second = first + PAIR_RING_BYTES;
    if (fd >= 0 && !(map_part(words, PAIR_WORDS_BYTES + PAIR_RING_BYTES, fd, offset) &&
                     map_part(ring_of(words, 0) + PAIR_RING_BYTES, OVERLAP_BYTES, fd, first) &&
                     map_part(ring_of(words, 1), PAIR_RING_BYTES, fd, second) &&
                     map_part(ring_of(words, 1) + PAIR_RING_BYTES, OVERLAP_BYTES, fd, second))) {
        pair_unmap(words);
        return NULL;
    }
    madvise(words, MAPPED_BYTES, MADV_DONTFORK);
    return words;
}

void pair_unmap(struct pair_words *words)
{
    munmap(words, MAPPED_BYTES);
}

static void aim_flushes(struct pair_state *state)
{
    struct pair *pair = &state->pair;
    if (state->kind == PAIR_MIRRORED) {
        pair->flushed = &pair->out.words->written;
        pair->attention = &state->port->words->work.bits[state->slot / 64];
        pair->attention_mask = pair->attention_has = 1ULL << state->slot % 64;
    } else {
        pair->flushed = &pair->out.told;
        pair->attention = &pair->other->asleep;
        pair->attention_mask = state->kind == PAIR_SELF ? 0 : UINT64_MAX;
        pair->attention_has = state->kind == PAIR_SELF; /* which is never so */
    }
}

void pair_use(struct pair_state *state, struct pair_words *words, unsigned out_ring, unsigned in_ring)
{
    struct pair *pair = &state->pair;
    state->words = words;
    state->side = out_ring;
    pair->out.data = ring_of(words, out_ring);
    pair->out.words = &words->rings[out_ring];
    pair->in.data = ring_of(words, in_ring);
    pair->in.words = &words->rings[in_ring];
    pair->other = &words->sides[in_ring];
    aim_flushes(state);
}

static int compare_addresses(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(struct endpoint_address));
}

struct pair_state *pair_find(struct port *port, const struct endpoint_address *address)
{
    void **found = tfind(address, &port->by_address, compare_addresses);
    return found ? container_of(*found, struct pair_state, address) : NULL;
}

static int open_memory(struct pair_state *state)
{
    if (state->kind == PAIR_MIRRORED)
        return slot_open(state);
    struct pair_words *words = pair_map(-1, 0);
    if (!words)
        return fail_system(errno, "map a pair's rings");
    pair_use(state, words, 0, state->kind == PAIR_SELF ? 0 : 1);
    if (state->kind == PAIR_SELF)
        state->pair.in.limit = state->pair.delivered = UINT64_MAX;
    return 0;
}

int pair_begin(struct port *port, const struct endpoint_address *address, struct pair_state **state)
{
    if (port->pair_count >= PORT_SLOTS)
        return fail(-EDQUOT, "the endpoint has its limit of %u peers; spread them over more endpoints",
                    PORT_SLOTS);
    struct pair_state *made = malloc(sizeof(*made));
    if (!made)
        return fail_memory();
    bool here = address_is_on(address, &port->address.node);
    *made = (struct pair_state){.pair = {.out.limit = ROOM_BYTES,
                                         .closed_at = UINT64_MAX,
                                         .alignment = here ? LINE_BYTES - 1 : 7,
                                         .on_this_node = here},
                                .port = port,
                                .kind = address_equal(address, &port->address) ? PAIR_SELF
                                        : here                                 ? PAIR_LOCAL
                                                                               : PAIR_MIRRORED,
                                .address = *address,
                                .socket = -1,
                                .process = -1};
    memcpy(&made->pair.address, address, sizeof(*address));
    list_init(&made->in_watched);
    list_init(&made->in_asking);
    int status =
        tsearch(&made->address, &port->by_address, compare_addresses) ? open_memory(made) : fail_memory();
    if (status < 0) {
        tdelete(address, &port->by_address, compare_addresses);
        free(made);
        return status;
    }
    list_append(&port->pairs, &made->in_port);
    port->pair_count++;
    *state = made;
    return 0;
}

int pair_admit(struct port *port, const struct endpoint_address *address, struct pair_state **state)
{
    return port->full ? -EDQUOT : pair_begin(port, address, state);
}

void port_set_full(struct port *port, bool full)
{
    port->full = full;
}

int pair_connect(struct port *port, const struct gpurdma_address *address, struct pair **pair)
{
    int status = address_check(address);
    if (status < 0)
        return status;
    struct endpoint_address wanted;
    memcpy(&wanted, address, sizeof(wanted));
    struct pair_state *state = pair_find(port, &wanted);
    if (!state) {
        if ((status = pair_begin(port, &wanted, &state)) != 0)
            return status;
        if (port->disowned && state->kind != PAIR_SELF)
            pair_end(state, port->disowned);
        else if (state->kind == PAIR_LOCAL)
            port_ask(state);
    }
    state->known = true;
    *pair = &state->pair;
    return 0;
}

void pair_end(struct pair_state *state, enum cause cause)
{
    if (state->ending)
        return;
    state->ending = cause;
    state->pair.delivered = pair_delivered(&state->pair);
    list_remove(&state->in_asking);
    if (state->kind == PAIR_LOCAL)
        meeting_leave(state, cause);
    port_report(state);
}

void pair_free(struct pair_state *state)
{
    struct port *port = state->port;
    if (!state->closed)
        tdelete(&state->address, &port->by_address, compare_addresses);
    if (state->kind == PAIR_MIRRORED)
        slot_free(state);
    else
        meeting_leave(state, CAUSE_ENDPOINT_GONE);
    port_unwatch(state);
    list_remove(&state->in_asking);
    list_remove(&state->in_port);
    port->pair_count--;
    pair_unmap(state->words);
    free(state);
}

/* Returns whether the daemon still has it. */
static bool let_go(struct pair_state *state)
{
    if (state->kind != PAIR_MIRRORED || shared_load(&state->words->mirror.ended)) {
        pair_free(state);
        return false;
    }
    tdelete(&state->address, &state->port->by_address, compare_addresses);
    port_unwatch(state);
    state->closed = true;
    return true;
}

void pair_close(struct pair *pair)
{
    if (let_go(state_of(pair)))
        slot_close(state_of(pair), CAUSE_ENDPOINT_GONE);
}

void pair_leave(struct pair *pair)
{
    let_go(state_of(pair));
}

void pair_break(struct pair *pair)
{
    struct pair_state *state = state_of(pair);
    if (state->kind == PAIR_MIRRORED)
        slot_close(state, CAUSE_PROTOCOL);
    pair_end(state, CAUSE_PROTOCOL);
    pair->in.limit = 0;
    port_report(state);
}

bool pair_find_room(struct pair *pair, uint64_t span)
{
    struct pair_state *state = state_of(pair);
    uint64_t consumed = shared_check(&pair->out.words->consumed);
    /* Before the two have met, one lap is all that can be moved to their memory. */
    if (consumed <= pair->out.position && (state->met || state->kind != PAIR_LOCAL))
        pair->out.limit = MAX(pair->out.limit, consumed + ROOM_BYTES);
    if (pair->out.position + span <= pair->out.limit)
        return true;
    if (!state->room_wanted) {
        port_watch(state);
        progress_rouse(state->port->progress);
    }
    state->room_wanted = pair->out.position + span;
    return false;
}

void pair_tell_other(struct pair *pair)
{
    struct pair_state *state = state_of(pair);
    if (state->kind == PAIR_MIRRORED) {
        slot_mark(state);
    } else if (state->kind == PAIR_SELF) {
        port_watch(state);
        progress_rouse(state->port->progress);
    } else if (claim_wake(&pair->other->asleep)) {
        meeting_ring(state);
    }
}

void pair_urge(struct pair *pair)
{
    struct pair_state *state = state_of(pair);
    uint64_t *urged = &state->words->mirror.urged;
    if (pair->on_this_node || pair->delivered >= pair->out.told || *urged == pair->out.told)
        return;
    shared_publish(urged, pair->out.told);
    slot_mark(state);
}

void pair_return_room(struct pair *pair)
{
    pair->in.told = pair->in.position;
    shared_publish(&pair->in.words->consumed, pair->in.position);
    pair_tell_other(pair);
}

int address_check(const struct gpurdma_address *address)
{
    struct endpoint_address fields;
    memcpy(&fields, address, sizeof(fields));
    enum cause cause = address_verify(&fields);
    if (cause == CAUSE_VERSION)
        return fail(cause_status(cause),
                    "the endpoint's address is of a later release; upgrade this library");
    return cause ? fail_cause(cause) : 0;
}

const char *address_describe(const struct gpurdma_address *address, char text[ADDRESS_TEXT_MAX])
{
    struct endpoint_address fields;
    char daemon[ADDRESS_MAX] = "";
    memcpy(&fields, address, sizeof(fields));
    if (address_verify(&fields) == CAUSE_NONE)
        address_daemon(&fields, daemon);
    const uint8_t *id = fields.endpoint.bytes;
    snprintf(text, ADDRESS_TEXT_MAX, "endpoint %02x%02x%02x%s%.64s", id[0], id[1], id[2],
             *daemon ? " on " : "", daemon);
    return text;
}
