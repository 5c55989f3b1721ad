#include "daemon/remote/destination.h"

#include "daemon/control/client.h"
#include "daemon/remote/attached.h"

#define KEPT_MAX 4096U
#define KEPT_FOR (5 * SECOND)

/* Third parties' grants stay attached for a while, since the next chunk will name them again. */
struct proxy {
    struct client *client;
    struct kept {
        struct grant *grant;
        bool used;
        UT_hash_handle hh;
    } * kept;
    struct timer sweeping;
};

static void drop_kept(struct proxy *proxy, bool all)
{
    struct kept *kept, *next;
    HASH_ITER (hh, proxy->kept, kept, next) {
        if (kept->used && !all) {
            kept->used = false;
            continue;
        }
        HASH_DEL(proxy->kept, kept); // NOLINT(clang-analyzer-unix.Malloc): it cannot follow uthash's links
        grant_unref(kept->grant);
        free(kept);
    }
}

static void sweep(struct timer *timer)
{
    struct proxy *proxy = container_of(timer, struct proxy, sweeping);
    drop_kept(proxy, false);
    if (proxy->kept)
        timer_set(proxy->client->node, timer, proxy->client->node->now + KEPT_FOR);
}

static void keep(struct proxy *proxy, struct grant *grant)
{
    struct kept *kept;
    HASH_FIND_PTR(proxy->kept, &grant, kept);
    if (!kept) {
        if (HASH_COUNT(proxy->kept) >= KEPT_MAX || !(kept = calloc(1, sizeof(*kept))))
            return;
        kept->grant = grant;
        HASH_ADD_PTR(proxy->kept, grant, kept);
        if (!kept->hh.tbl) {
            free(kept);
            return;
        }
        grant_ref(grant);
    }
    kept->used = true;
    if (!timer_is_set(&proxy->sweeping))
        timer_set(grant->node, &proxy->sweeping, grant->node->now + KEPT_FOR);
}

struct client *proxy_client(struct link *asker)
{
    struct proxy *proxy = asker->ledger.proxy;
    if (proxy)
        return proxy->client;
    if (!(proxy = calloc(1, sizeof(*proxy))) ||
        !(proxy->client = client_new_proxy(asker->node, asker->address))) {
        free(proxy);
        return NULL;
    }
    proxy->sweeping.fire = sweep;
    asker->ledger.proxy = proxy;
    return proxy->client;
}

void proxy_end(struct link *asker)
{
    struct proxy *proxy = asker->ledger.proxy;
    if (!proxy)
        return;
    asker->ledger.proxy = NULL;
    drop_kept(proxy, true);
    timer_clear(asker->node, &proxy->sweeping);
    client_unref(proxy->client);
    free(proxy);
}

bool destination_encode(struct buffer *out, const struct transfer *transfer, const struct handle *handle,
                        struct extent extent, uint64_t size)
{
    const struct ring_request *request = &transfer->request;
    const struct link *link = handle->grant->link;
    size_t address_bytes = roundup(strlen(link->address) + 1, sizeof(uint64_t));
    struct frame_destination *header = (void *)buffer_reserve(out, FRAME_DESTINATION_MAX);
    if (!header)
        return false;
    char *address = (char *)(header + 1);
    strncpy(address, link->address, address_bytes);
    *header = (struct frame_destination){.node = link->id,
                                         .grant = handle->grant_id,
                                         .epoch = transfer->epoch ?: handle->grant->epoch,
                                         .lease = request->lease,
                                         .member = handle->member,
                                         .copy_flags = request->copy_flags,
                                         .require_channels = request->require_channels,
                                         .avoid_channels = request->avoid_channels,
                                         .address_bytes = (uint32_t)address_bytes,
                                         .extent_bytes =
                                             (uint32_t)extent_encode(address + address_bytes, extent, size)};
    out->tail += sizeof(*header) + address_bytes + header->extent_bytes;
    return true;
}

static enum cause make_handle(struct link *asker, const struct frame_destination *header,
                              struct handle **handle)
{
    struct node *node = asker->node;
    struct grant *grant = NULL;
    if (memcmp(&header->node, &node->id, sizeof(node->id)) != 0) {
        struct link *link = link_get(node, &header->node, (const char *)(header + 1));
        if (!link || !(grant = attached_get(link, &header->grant)))
            return link ? CAUSE_NO_MEMORY : link_refusal(node);
        keep(asker->ledger.proxy, grant);
    }
    *handle = handle_new_attached(&header->grant, grant, header->member);
    grant_unref(grant);
    return *handle ? CAUSE_NONE : CAUSE_NO_MEMORY;
}

static bool is_well_formed(const struct frame_destination *header, size_t available)
{
    if (available < sizeof(*header) ||
        (uint64_t)header->address_bytes + header->extent_bytes > available - sizeof(*header))
        return false;
    return (header->address_bytes | header->extent_bytes) % sizeof(uint64_t) == 0 &&
           header->extent_bytes <= EXTENT_BYTES_MAX &&
           memchr(header + 1, '\0', MIN(header->address_bytes, ADDRESS_MAX));
}

enum cause destination_decode(struct link *asker, const uint8_t **at, const uint8_t *end, struct order *order)
{
    const struct frame_destination *header = (const struct frame_destination *)*at;
    if (!is_well_formed(header, (size_t)(end - *at)))
        return CAUSE_INVALID;
    const uint8_t *extent = *at + sizeof(*header) + header->address_bytes;
    *at = extent + header->extent_bytes;
    order->epoch = header->epoch;
    order->request.lease = header->lease;
    order->request.copy_flags = header->copy_flags;
    order->request.require_channels = header->require_channels;
    order->request.avoid_channels = header->avoid_channels;
    enum cause cause =
        extent_decode(extent, header->extent_bytes, order->request.size, INT64_MAX, &order->dst.extent);
    return cause ? cause : make_handle(asker, header, &order->dst.handle);
}
