/* This node's names, and those who wait for them. */
#pragma once

#include "daemon/control/client.h"
#include "proto/hash.h"

/* Who asks for which name. An asker sees a name exactly if its key is the publisher's. */
struct name_key {
    uint32_t uid;
    char socket[64]; /* its name, which stands for the same tenant on every node */
    char name_space[NAME_SPACE_MAX];
    char name[NAME_TEXT_MAX];
};

struct name_value {
    unsigned kind;
    ProtobufCBinaryData bytes;
};

/* The key under which the client publishes and asks. Returns why the name will not do, or NULL. */
const char *key_of_client(struct name_key *key, const struct client *client, const char *name);
/* The same key, on its way to another node. */
bool key_read(struct name_key *key, const Peer__Lookup *lookup);
void key_write(const struct name_key *key, Peer__Lookup *lookup);

struct seeker {
    /* Called once, maybe from within seeker_start or seeker_conclude; with NULL if there is no such name. The
     * seeker has stopped by then. */
    void (*found)(struct seeker *seeker, const struct name_value *value);
    struct node *node;
    struct name *name; /* NULL unless it waits */
    struct list in_name;
    struct waiter grace;
};

/* Returns false if there is no memory. A last look is a start and a conclusion in one. */
bool seeker_start(struct node *node, struct seeker *seeker, const struct name_key *key, bool last_look);
/* It waits on only while the name may yet be restated after a restart. */
void seeker_conclude(struct seeker *seeker);
/* A zeroed seeker is stopped. */
void seeker_stop(struct seeker *seeker);

void table_drop_client(struct client *client);
