/* A key has 64 bits and a token many more. So the first use of a key asks the target's endpoint for the
 * token, which its domain's service thread gives, and later uses go straight to the daemon. */
#pragma once

#include "client-lib/libfabric/endpoint.h"

/* The question is an empty message, with a serial as its tag and the key as its data. The answer has that
 * tag.
 */
struct key_answer {
    uint32_t version;
    uint16_t access;  /* 0 if there is no such key */
    uint16_t lasting; /* the key will never stand for another region */
    uint64_t base;    /* the RMA address of the first byte */
    uint64_t size;
    char token[GPURDMA_TOKEN_MAX];
};

struct key_name {
    gpurdma_peer peer;
    uint64_t key;
};

struct remote_key {
    struct key_name name;
    UT_hash_handle hh;
    unsigned users;
    bool known, cached;
    struct list waiters;
    struct key_answer answer;
    gpurdma_region *region; /* NULL if it is empty */
};

struct key_waiter {
    struct list link;
    void (*resume)(struct key_waiter *waiter, int status, const char *cause);
};

/* Begins to answer peers. */
int keys_serve(struct endpoint *endpoint);
void keys_forget(struct endpoint *endpoint);

/* Finds the key or asks for it. Unless it is known, the caller joins its waiters. Returns a library's error.
 */
int key_get(struct endpoint *endpoint, struct key_name name, struct remote_key **key);
void key_put(struct remote_key *key);
/* The next key_get asks again. */
void key_expire(struct endpoint *endpoint, struct remote_key *key);
