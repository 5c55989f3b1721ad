#include "daemon/remote/describe.h"

#include "daemon/peers/line.h"

/* One allocation holds a member's whole message. */
struct description {
    Peer__Member member;
    Peer__RailKeys keys[RAILS_MAX], *key_pointers[RAILS_MAX];
    uint64_t numbers[];
};

static Peer__Member *describe_member(const struct member *granted)
{
    const struct region *region = granted->region;
    size_t segments = 0;
    for (size_t rail = 0; rail < RAILS_MAX && region->keys[rail]; rail++)
        segments += region->keys[rail]->count;
    struct description *description = malloc(sizeof(*description) + 2 * segments * sizeof(uint64_t));
    if (!description)
        return NULL;

    Peer__Member *member = &description->member;
    peer__member__init(member);
    member->size = region->size;
    member->bounds_offset = granted->bounds.offset;
    member->bounds_bytes = granted->bounds.bytes;
    member->gpu = region->gpu;
    member->ways = region->ways;
    member->misalignment = region->misalignment;
    if (region->why)
        member->why = region->why;
    member->keys = description->key_pointers;

    uint64_t *numbers = description->numbers;
    for (uint32_t rail = 0; rail < RAILS_MAX && region->keys[rail]; rail++) {
        const struct keys *keys = region->keys[rail];
        Peer__RailKeys *out = member->keys[member->n_keys++] = &description->keys[rail];
        peer__rail_keys__init(out);
        out->rail = rail;
        out->segment_bytes = keys->segment_bytes;
        out->n_addresses = out->n_rkeys = keys->count;
        out->addresses = numbers;
        out->rkeys = (uint32_t *)(numbers + keys->count);
        numbers += 2 * keys->count;
        for (uint32_t i = 0; i < keys->count; i++) {
            out->addresses[i] = keys->segments[i].address;
            out->rkeys[i] = keys->segments[i].rkey;
        }
    }
    return member;
}

void describe_grant(struct link *link, struct grant_id id, uint64_t serial, const struct grant *grant,
                    enum cause cause)
{
    Peer__Resolved resolved = PEER__RESOLVED__INIT;
    resolved.grant = (ProtobufCBinaryData){sizeof(id.bytes), id.bytes};
    uint32_t described = 0;
    if (!cause) {
        resolved.access = grant->access;
        resolved.owner = grant->owner;
        resolved.epoch = grant->epoch;
        resolved.members = calloc(grant->count, sizeof(void *));
        while (resolved.members && described < grant->count &&
               (resolved.members[described] = describe_member(&grant->members[described])))
            described++;
        if (described == grant->count)
            resolved.n_members = described;
        else
            cause = CAUSE_NO_MEMORY;
    }
    if (peer__resolved__get_packed_size(&resolved) > LINE_MESSAGE_MAX - KIB) {
        resolved.n_members = 0;
        cause = CAUSE_TOO_BIG;
    }
    resolved.cause = cause;
    resolved.serial = serial;
    ledger_send(link, PEER__MESSAGE__BODY_RESOLVED, &resolved.base);
    while (described)
        free(resolved.members[--described]);
    free(resolved.members);
}
