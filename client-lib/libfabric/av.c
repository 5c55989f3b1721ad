#include "client-lib/libfabric/av.h"

#include "client-lib/libfabric/endpoint.h"

static struct av *av_of(struct fid_av *fid)
{
    return container_of(fid, struct av, fid);
}

fi_addr_t av_find(const struct av *av, const struct gpurdma_address *address)
{
    struct av_entry *entry;
    HASH_FIND(hh, av->by_address, address, sizeof(*address), entry);
    return entry ? entry->index : FI_ADDR_NOTAVAIL;
}

static bool make_room(struct av *av)
{
    while (av_at(av, av->first_free))
        av->first_free++;
    if (av->first_free < av->capacity)
        return true;
    size_t capacity = MAX(2 * av->capacity, 64);
    struct av_entry **entries = reallocarray(av->entries, capacity, sizeof(void *));
    if (!entries)
        return false;
    memset(entries + av->capacity, 0, (capacity - av->capacity) * sizeof(void *));
    av->entries = entries;
    av->capacity = capacity;
    return true;
}

static fi_addr_t insert_one(struct av *av, const struct gpurdma_address *address)
{
    struct av_entry *entry = make_room(av) ? malloc(sizeof(*entry)) : NULL;
    if (!entry)
        return FI_ADDR_NOTAVAIL;
    *entry = (struct av_entry){.address = *address, .index = av->first_free};
    HASH_ADD(hh, av->by_address, address, sizeof(*address), entry);
    if (!entry->hh.tbl) {
        free(entry);
        return FI_ADDR_NOTAVAIL;
    }
    av->entries[entry->index] = entry;
    return entry->index;
}

static int av_insert(struct fid_av *fid, const void *addresses, size_t count, fi_addr_t *indexes,
                     uint64_t flags, void *context)
{
    struct av *av = av_of(fid);
    if (flags & ~(FI_MORE | FI_SYNC_ERR))
        return -FI_EBADFLAGS;
    if (count && (!addresses || ((flags & FI_SYNC_ERR) && !context)))
        return -FI_EINVAL;
    int inserted = 0;
    domain_lock(av->domain);
    for (size_t i = 0; i < count; i++) {
        fi_addr_t index = insert_one(av, (const struct gpurdma_address *)addresses + i);
        inserted += index != FI_ADDR_NOTAVAIL;
        if (indexes)
            indexes[i] = index;
        if (flags & FI_SYNC_ERR)
            ((int *)context)[i] = index == FI_ADDR_NOTAVAIL ? FI_ENOMEM : 0;
    }
    domain_unlock(av->domain);
    return inserted;
}

static void forget_everywhere(const struct av *av, const struct av_entry *entry)
{
    gpurdma_peer peer;
    list_for_each (struct endpoint, endpoint, &av->endpoints, in_av)
        if (entry->user && gpurdma_peer_of(endpoint->inner, &entry->address, &peer) == 0 &&
            peer != endpoint->self)
            gpurdma_peer_forget(endpoint->inner, peer);
}

static int av_remove(struct fid_av *fid, fi_addr_t *indexes, size_t count, uint64_t flags)
{
    struct av *av = av_of(fid);
    if (flags)
        return -FI_EBADFLAGS;
    int status = 0;
    domain_lock(av->domain);
    for (size_t i = 0; i < count; i++) {
        struct av_entry *entry = av_at(av, indexes[i]);
        if (!entry || !av->by_address) {
            status = -FI_EINVAL;
            continue;
        }
        forget_everywhere(av, entry);
        HASH_DELETE(hh, av->by_address, entry);
        av->entries[indexes[i]] = NULL;
        av->first_free = MIN(av->first_free, indexes[i]);
        free(entry);
    }
    domain_unlock(av->domain);
    return status;
}

static int av_lookup(struct fid_av *fid, fi_addr_t index, void *address, size_t *size)
{
    struct av *av = av_of(fid);
    domain_lock(av->domain);
    const struct av_entry *entry = av_at(av, index);
    if (entry && *size)
        memcpy(address, &entry->address, MIN(*size, sizeof(entry->address)));
    domain_unlock(av->domain);
    if (!entry)
        return -FI_EINVAL;
    *size = GPURDMA_ADDRESS_BYTES;
    return 0;
}

static const char *av_straddr(struct fid_av *fid, const void *address, char *buffer, size_t *size)
{
    (void)fid;
    char hex[2 * GPURDMA_ADDRESS_BYTES + 1];
    for (size_t i = 0; i < GPURDMA_ADDRESS_BYTES; i++)
        snprintf(hex + 2 * i, 3, "%02x", ((const uint8_t *)address)[i]);
    *size = (size_t)snprintf(buffer, *size, PROVIDER_NAME "://%s", hex) + 1;
    return buffer;
}

static int av_close(struct fid *fid)
{
    struct av *av = container_of(fid, struct av, fid.fid);
    int status = domain_leave(av->domain, &av->users);
    if (status < 0)
        return status;
    HASH_CLEAR(hh, av->by_address);
    for (size_t i = 0; i < av->capacity; i++)
        free(av->entries[i]);
    free(av->entries);
    free(av);
    return 0;
}

int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **opened, void *context)
{
    static struct fi_ops fid_ops = FID_OPS(av_close, NOT_OFFERED, NOT_OFFERED);
    static struct fi_ops_av ops = {.size = sizeof(ops),
                                   .insert = av_insert,
                                   .insertsvc = NOT_OFFERED,
                                   .insertsym = NOT_OFFERED,
                                   .remove = av_remove,
                                   .lookup = av_lookup,
                                   .straddr = av_straddr};
    if (!attr || attr->type > FI_AV_TABLE)
        return -FI_EINVAL;
    if (attr->name || attr->rx_ctx_bits || (attr->flags & ~FI_SYMMETRIC))
        return refuse(-FI_ENOSYS, "address vectors are private and synchronous, and have no context bits");
    struct av *av = malloc(sizeof(*av));
    if (!av)
        return -FI_ENOMEM;
    if (attr->type == FI_AV_UNSPEC)
        attr->type = FI_AV_TABLE;
    *av = (struct av){.fid = {{FI_CLASS_AV, context, &fid_ops}, &ops},
                      .domain = container_of(domain, struct domain, fid)};
    list_init(&av->endpoints);
    domain_join(av->domain);
    *opened = &av->fid;
    return 0;
}
