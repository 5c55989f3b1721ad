/* Published names, and lookups of them on this node and on others. */
#pragma once

#include <jansson.h>

#include "proto/list.h"
#include "proto/naming.h"
#include "proto/peer.pb-c.h"
#include "proto/token.h"

struct call;
struct client;
struct link;
struct node;

struct node_names {
    struct name *table;
    struct name_site *sites; /* addresses whose daemon is being looked for */
    uint64_t last_serial;
};

struct client_names {
    char name_space[NAME_SPACE_MAX];
    struct list published, lookups;
    unsigned published_count, lookup_count, site_count;
};

struct link_names {
    struct list lookups;        /* ours, that are put to the peer */
    struct inquirer *inquirers; /* the peer's, by serial */
    char alias[ADDRESS_MAX];    /* the address under which a lookup last found the peer */
};

void names_init_client(struct client *client);
/* Its names vanish, and its lookups are dropped unanswered. */
void names_drop_client(struct client *client);

void call_publish(const struct call *call);
void call_unpublish(const struct call *call);
void call_lookup(const struct call *call);
json_t *names_report(const struct client *asker);

/* These go with ledger_init, ledger_connected, ledger_end and ledger_receive. */
void names_init_link(struct link *link);
void names_link_connected(struct link *link);
void names_link_ended(struct link *link);
bool names_receive(struct link *link, const Peer__Message *message);
