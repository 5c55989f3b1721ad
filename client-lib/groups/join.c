/* Forms a group: the ranks meet, find out who can share memory with whom, and map each other's scratch. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client-lib/groups/deposit.h"
#include "client-lib/groups/environment.h"
#include "client-lib/groups/faults.h"
#include "client-lib/groups/rendezvous.h"
#include "client-lib/mapping.h"
#include "client-lib/names.h"
#include "proto/shm.h"

enum { SCRATCH_FD, BELL_FD, CARD_FDS };

static void note_alone(gpurdma_group *group, const char *reason)
{
    progress_lock(group->progress);
    group_note_slow(group, "ranks on this machine exchange messages instead of sharing memory", reason);
    progress_unlock(group->progress);
}

static void make_card(gpurdma_group *group, struct card *card)
{
    gpurdma_client *client = group->client;
    gpurdma_endpoint_address(group->endpoint, &card->address);
    pthread_mutex_lock(&client->mutex);
    card->daemon = client->link.node;
    pthread_mutex_unlock(&client->mutex);
    if (group->size == 1 || (group->flags & GPURDMA_GROUP_NO_MAPPING))
        return;
    random_fill(&card->secret, sizeof(card->secret));
    int fds[CARD_FDS] = {[SCRATCH_FD] = group->scratch_region->mapping->fd, [BELL_FD] = group->bell.fd};
    card->maps = deposit_make(client, &card->secret, fds, CARD_FDS) == 0;
    if (!card->maps)
        note_alone(group, gpurdma_last_error());
}

static bool map_mate(gpurdma_group *group, const struct card *card, struct mate *mate)
{
    int fds[CARD_FDS];
    if (deposit_fetch(group->client, &card->secret, fds, CARD_FDS) < 0) {
        note_alone(group, gpurdma_last_error());
        return false;
    }
    if (shm_is_safe(fds[SCRATCH_FD], 0, HOST_SCRATCH_BYTES))
        mate->page = shm_map(fds[SCRATCH_FD], 0, HOST_SCRATCH_BYTES);
    mate->bell = fds[BELL_FD];
    close(fds[SCRATCH_FD]);
    if (!mate->page) {
        close(fds[BELL_FD]);
        note_alone(group, "another rank's scratch could not be mapped");
    }
    return mate->page;
}

/* The first rank whose scratch this one can map. The daemon allows that within a tenant. */
static uint32_t find_first_mate(const struct rendezvous *rendezvous)
{
    gpurdma_group *group = rendezvous->group;
    for (int rank = 0; rank < group->rank && rendezvous->card.maps; rank++) {
        const struct card *card = &rendezvous->cards[rank];
        struct mate mate = {0};
        if (card->maps && memcmp(&card->daemon, &rendezvous->card.daemon, sizeof(card->daemon)) == 0 &&
            map_mate(group, card, &mate)) {
            munmap(mate.page, HOST_SCRATCH_BYTES);
            close(mate.bell);
            return (uint32_t)rank;
        }
    }
    return (uint32_t)group->rank;
}

static struct member *latest_with_key(gpurdma_group *group, const uint32_t *keys, int before)
{
    for (int rank = before - 1; rank >= 0; rank--)
        if (keys[rank] == keys[before])
            return &group->members[rank];
    return NULL;
}

/* Ranks with the same key share a node, as far as it has room. */
static void arrange_nodes(gpurdma_group *group, const uint32_t *keys)
{
    group->node_count = group->widest_node = 0;
    for (int rank = 0; rank < group->size; rank++) {
        const struct member *latest = latest_with_key(group, keys, rank);
        struct member *member = &group->members[rank];
        bool joins = latest && latest->local + 1U < NODE_RANKS_MAX;
        member->node = joins ? latest->node : (uint16_t)group->node_count++;
        member->local = joins ? latest->local + 1 : 0;
        group->nodes[member->node].size = member->local + 1;
        group->widest_node = MAX(group->widest_node, member->local + 1U);
    }
    for (unsigned node = 1; node < group->node_count; node++)
        group->nodes[node].first = group->nodes[node - 1].first + group->nodes[node - 1].size;
    for (int rank = 0; rank < group->size; rank++)
        group->by_node[group->nodes[group->members[rank].node].first + group->members[rank].local] =
            (uint16_t)rank;
    group->node = group->members[group->rank].node;
    group->local = group->members[group->rank].local;
}

static bool map_mates(const struct rendezvous *rendezvous)
{
    gpurdma_group *group = rendezvous->group;
    group->mates = calloc(group->nodes[group->node].size, sizeof(*group->mates));
    group->mate_count = group->mates ? group->nodes[group->node].size : 0;
    for (unsigned local = 0; local < group->mate_count; local++) {
        struct mate *mate = &group->mates[local];
        mate->rank = node_rank(group, group->node, local);
        if (local == group->local)
            mate->page = group->page;
        else if (!map_mate(group, &rendezvous->cards[mate->rank], mate))
            return false;
    }
    return group->mates;
}

/* Where one rank could not map a mate, all ranks of that node go alone. */
static void break_up_nodes(gpurdma_group *group, const uint32_t *mapped, uint32_t *keys)
{
    for (int rank = 0; rank < group->size; rank++)
        keys[rank] = group->members[rank].node;
    for (int rank = 0; rank < group->size; rank++) {
        unsigned node = group->members[rank].node;
        for (unsigned local = 0; !mapped[rank] && local < group->nodes[node].size; local++)
            keys[node_rank(group, node, local)] = GPURDMA_RANKS_MAX + (uint32_t)node_rank(group, node, local);
    }
    arrange_nodes(group, keys);
}

static bool form_nodes(struct rendezvous *rendezvous, uint32_t *keys, uint32_t *mapped)
{
    gpurdma_group *group = rendezvous->group;
    for (int rank = 0; rank < group->size; rank++) {
        int status =
            gpurdma_peer_of(group->endpoint, &rendezvous->cards[rank].address, &group->members[rank].peer);
        if (status < 0)
            return rendezvous_fail_here(rendezvous, status);
    }
    if (!rendezvous_share(rendezvous, find_first_mate(rendezvous), keys))
        return false;
    arrange_nodes(group, keys);
    if (!rendezvous_share(rendezvous, map_mates(rendezvous), mapped))
        return false;
    break_up_nodes(group, mapped, keys);
    if (group->nodes[group->node].size != group->mate_count) {
        mates_drop(group);
        if (!map_mates(rendezvous))
            return rendezvous_fail_here(rendezvous, fail_memory());
    }
    int status =
        group->node_count > 1 ? gpurdma_share(group->scratch_region, GPURDMA_WRITE, group->scratch_token) : 0;
    return status == 0 || rendezvous_fail_here(rendezvous, status);
}

/* Rank 0 has no root, and gives up its name as soon as all have used it. */
static bool form(struct rendezvous *rendezvous, const char *published)
{
    gpurdma_group *group = rendezvous->group;
    uint32_t *tables = calloc(2 * (size_t)group->size, sizeof(*tables));
    rendezvous->cards = calloc((size_t)group->size, sizeof(*rendezvous->cards));
    make_card(group, &rendezvous->card);
    bool formed = tables && rendezvous->cards;
    if (!formed)
        rendezvous_fail_here(rendezvous, fail_memory());
    formed = formed && (rendezvous->root ? rendezvous_hello(rendezvous) : rendezvous_collect(rendezvous));
    if (published)
        gpurdma_unpublish(group->client, published);
    formed =
        formed && rendezvous_share_cards(rendezvous) && form_nodes(rendezvous, tables, tables + group->size);
    if (!formed && !rendezvous->root)
        rendezvous_tell_fault(rendezvous);
    if (rendezvous->card.maps)
        deposit_withdraw(group->client, &rendezvous->card.secret);
    free(rendezvous->cards);
    free(tables);
    return formed;
}

static int connect_group(gpurdma_group *group, const struct gpurdma_address *root, const char *published,
                         uint64_t deadline)
{
    struct rendezvous rendezvous = {.group = group, .deadline = deadline};
    struct gpurdma_address own;
    gpurdma_endpoint_address(group->endpoint, &own);
    bool is_root = memcmp(root, &own, sizeof(own)) == 0;
    if (is_root && group->rank != 0)
        return fail(-EINVAL, "rank %d was given its own address; pass that of rank 0", group->rank);
    int status = is_root ? 0 : gpurdma_peer_of(group->endpoint, root, &rendezvous.root);
    if (status < 0)
        return status;
    if (__atomic_exchange_n(&group->connecting, true, __ATOMIC_RELAXED))
        return fail(-EINVAL, "the group was connected before; open a new one");
    bool formed = form(&rendezvous, published);
    progress_lock(group->progress);
    group->formed = formed && !group->fault.cause;
    if (group->formed)
        listeners_start(group);
    status = group_check_usable(group);
    progress_rouse(group->progress);
    progress_unlock(group->progress);
    return status;
}

int gpurdma_group_connect(gpurdma_group *group, const struct gpurdma_address *rank_zero)
{
    int status = group_check(group);
    if (status < 0)
        return status;
    if (!rank_zero)
        return fail_null("rank_zero");
    return connect_group(group, rank_zero, NULL, clock_now() + group->join_timeout);
}

/* The part after "HOST:PORT/". */
static const char *plain_name(const char *name)
{
    const char *slash = strchr(name, '/');
    return slash && memchr(name, ':', (size_t)(slash - name)) ? slash + 1 : name;
}

/* A second rank 0 says hello to the first like any other rank, so that all hear of it. */
static int join_as_root(gpurdma_group *group, const char *name, uint64_t deadline)
{
    struct gpurdma_address own, found;
    gpurdma_endpoint_address(group->endpoint, &own);
    const char *plain = plain_name(name);
    int status = group->size > 1 ? names_publish_address(group->client, plain, &own) : 0;
    if (status < 0 && status != -EEXIST)
        return status;
    bool published = status == 0 && group->size > 1;
    bool rival = group->size > 1 && (status == -EEXIST || plain != name) &&
                 gpurdma_lookup_endpoint(group->client, name, 0, &found) == 0 &&
                 memcmp(&found, &own, sizeof(own)) != 0;
    if (status == -EEXIST && !rival)
        return fail(-EEXIST, "the name of the group is published already; choose another name or namespace");
    return connect_group(group, rival ? &found : &own, published ? plain : NULL, deadline);
}

static int join_by_name(gpurdma_group *group, const char *name)
{
    uint64_t deadline = clock_now() + group->join_timeout;
    if (group->rank == 0)
        return join_as_root(group, name, deadline);
    struct gpurdma_address root;
    int status = gpurdma_lookup_endpoint(group->client, name,
                                         (int)MIN(group->join_timeout / MILLISECOND, INT32_MAX), &root);
    if (status == -ENOENT)
        return fail(-ETIMEDOUT,
                    "rank 0 did not join in time, or the group has formed with another rank %d; see whether "
                    "rank 0 runs on the node in the group's name, as this user and in this namespace, or "
                    "allow more time",
                    group->rank);
    if (status == -EHOSTUNREACH)
        return fail(status, "the node of rank 0 cannot be reached: %s", gpurdma_last_error());
    return status < 0 ? status : connect_group(group, &root, NULL, deadline);
}

int gpurdma_group_join(gpurdma_client *client, const char *name, int rank, int size,
                       const struct gpurdma_group_opts *opts, gpurdma_group **group)
{
    if (!name || !group)
        return fail_null(name ? "group" : "name");
    gpurdma_group *made;
    int status = gpurdma_group_open(client, rank, size, opts, &made);
    if (status < 0)
        return status;
    if ((status = join_by_name(made, name)) < 0) {
        char error[512];
        snprintf(error, sizeof(error), "%s", gpurdma_last_error());
        gpurdma_group_close(made);
        return fail(status, "%s", error);
    }
    *group = made;
    return 0;
}

int gpurdma_group_join_env(gpurdma_client *client, const char *name, const struct gpurdma_group_opts *opts,
                           gpurdma_group **group)
{
    struct launch launch;
    int status = client_check(client);
    if (status == 0)
        status = launch_from_environment(name ? name : "world", names_node_port(client), &launch);
    return status < 0 ? status
                      : gpurdma_group_join(client, launch.name, launch.rank, launch.size, opts, group);
}
