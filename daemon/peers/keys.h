/* What is derived from the cluster key, and TLS. Nothing here needs the lock. */
#pragma once

#include <openssl/ssl.h>

#include "proto/basics.h"
#include "proto/keyfile.h"

#define KEY_BYTES 32

/* Must not move once it is open. */
struct cluster_keys {
    SSL_CTX *tls;
    uint8_t psk[KEY_BYTES];
    uint64_t cluster;
};

struct session_secret {
    uint64_t id; /* not 0 */
    uint8_t key[KEY_BYTES];
};

int keys_open(struct cluster_keys *keys, const char *path, struct failure *failure);
void keys_close(struct cluster_keys *keys);
/* HMAC-SHA-256. */
bool keys_mac(const uint8_t key[KEY_BYTES], const void *bytes, size_t size, uint8_t mac[KEY_BYTES]);
/* After a handshake: the same on both sides. Fails unless the cluster key is what authenticated the peer. */
bool keys_export(SSL *ssl, struct session_secret *secret);
/* Whether an OpenSSL error from a handshake, on either side, means that the keys differ. */
bool keys_mismatch(unsigned long error);
