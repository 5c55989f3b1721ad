/* What is derived from the cluster key, and TLS. Nothing here needs the lock. */
#pragma once

#include <openssl/ssl.h>

#include "proto/basics.h"
#include "proto/keyfile.h"

#define KEY_BYTES 32

/* The first key is shown to peers, and any is accepted from them. */
struct keyring {
    uint64_t cluster;
    unsigned count;
    struct psk {
        uint32_t id; /* not 0 */
        uint8_t bytes[KEY_BYTES];
    } psks[KEYFILE_KEYS_MAX];
};

/* Must not move once it is open. It belongs to the control thread. */
struct cluster_keys {
    SSL_CTX *tls;
    struct keyring ring;
};

struct session_secret {
    uint64_t id; /* not 0 */
    uint8_t key[KEY_BYTES];
};

int keyring_read(struct keyring *ring, const char *path, struct failure *failure);
bool keyring_has(const struct keyring *ring, uint32_t id);
/* The id of the key in a handshake. */
uint32_t keys_used(const SSL *ssl);

int keys_open(struct cluster_keys *keys, const char *path, struct failure *failure);
void keys_close(struct cluster_keys *keys);
/* HMAC-SHA-256. */
bool keys_mac(const uint8_t key[KEY_BYTES], const void *bytes, size_t size, uint8_t mac[KEY_BYTES]);
/* After a handshake: the same on both sides. Fails unless the cluster key is what authenticated the peer. */
bool keys_export(SSL *ssl, struct session_secret *secret);
/* Whether an OpenSSL error from a handshake, on either side, means that the keys differ. */
bool keys_mismatch(unsigned long error);
