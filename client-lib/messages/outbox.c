#include "client-lib/messages/outbox.h"

#include "client-lib/messages/departure.h"
#include "client-lib/messages/send.h"

/* A reader on another core makes room as fast as it is filled, so a turn needs an end of its own. */
#define FRAGMENTS_EACH_TURN 32

/* Senders can come and go while their messages stay, so past this many budgets newcomers get the least. */
#define CROWDED_BUDGETS 8

struct held_record {
    struct list link;
    uint32_t bytes;
    uint8_t record[];
};

static bool write_record(struct pair *pair, const void *record, uint32_t bytes)
{
    void *room = pair_reserve(pair, bytes);
    if (room) {
        memcpy(room, record, bytes);
        pair_commit(pair, bytes);
    }
    return room;
}

static void widen_windows(struct peer *peer)
{
    const gpurdma_endpoint *endpoint = peer->endpoint;
    uint64_t kept = endpoint->info.waiting_bytes + endpoint->unmatched.count * WHOLE_OVERHEAD;
    for (unsigned kind = 0; kind < CREDIT_KINDS; kind++)
        if (kind != CREDIT_BYTES || kept < CROWDED_BUDGETS * endpoint->budgets[kind])
            peer->accounts[kind].window = endpoint->budgets[kind];
}

static bool write_credit(struct peer *peer)
{
    widen_windows(peer);
    struct credit_record record = {{.kind = RECORD_CREDIT}, MESSAGES_VERSION, MESSAGES_VERSION, {0}};
    for (unsigned kind = 0; kind < CREDIT_KINDS; kind++)
        record.limits[kind] = peer->accounts[kind].released + peer->accounts[kind].window;
    if (!write_record(peer->pair, &record, sizeof(record)))
        return false;
    for (unsigned kind = 0; kind < CREDIT_KINDS; kind++)
        peer->accounts[kind].limit = record.limits[kind];
    peer->credit_due = false;
    return true;
}

static bool write_notes(struct peer *peer)
{
    list_for_each (struct held_record, note, &peer->notes, link) {
        if (!write_record(peer->pair, note->record, note->bytes))
            return false;
        list_remove(&note->link);
        free(note);
    }
    return true;
}

/* One fragment goes ahead of the queue, so that neither kind of message can starve the other. */
static void write_messages(struct peer *peer)
{
    bool streaming = departure_write_next(peer);
    if (!sends_write(peer))
        return;
    for (unsigned i = 0; i < FRAGMENTS_EACH_TURN && (streaming || i == 0); i++)
        streaming = departure_write_next(peer);
    if (streaming && list_empty(&peer->unpumped))
        list_append(&peer->endpoint->unpumped, &peer->unpumped);
}

void outbox_pump(struct peer *peer)
{
    struct pair *pair = peer->pair;
    if (!pair)
        return;
    uint64_t before = pair->out.position;
    if ((!peer->credit_due || write_credit(peer)) && write_notes(peer))
        write_messages(peer);
    if (pair->out.position != before)
        pair_flush(pair);
    if (outbox_has_work(peer))
        progress_rouse(peer->endpoint->progress);
}

void outbox_note(struct peer *peer, const void *record, uint32_t bytes)
{
    if (!peer->pair)
        return;
    if (list_empty(&peer->notes) && write_record(peer->pair, record, bytes)) {
        pair_flush(peer->pair);
        return;
    }
    struct held_record *note = malloc(sizeof(*note) + bytes);
    if (note) {
        note->bytes = bytes;
        memcpy(note->record, record, bytes);
        list_append(&peer->notes, &note->link);
    } else {
        pair_break(peer->pair); /* or the other side would wait for good */
    }
    progress_rouse(peer->endpoint->progress);
}

void outbox_stop(struct peer *peer, enum record_kind kind, uint32_t id, enum cause cause)
{
    outbox_note(peer, &(struct stop_record){{.kind = kind, .id = id}, cause}, sizeof(struct stop_record));
}

void outbox_empty(struct peer *peer)
{
    for (struct held_record *note; (note = list_pop(&peer->notes, struct held_record, link));)
        free(note);
    list_remove(&peer->unpumped);
    peer->credit_due = false;
}
