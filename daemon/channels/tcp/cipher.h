/* One direction of an encrypted stream. It is a series of records: a 32-bit length, so many bytes under
 * AES-256-GCM, and the tag, which also covers the length. The nonce counts the records. Nothing here needs
 * the lock. */
#pragma once

#include <openssl/evp.h>
#include <sys/uio.h>

#include "daemon/base/buffer.h"
#include "daemon/peers/keys.h"

#define RECORD_BYTES_MAX (64 * KIB)
/* So that no key comes near the amount that GCM is good for. */
#define RECORDS_EACH_KEY (1U << 20)

struct cipher {
    EVP_CIPHER_CTX *context; /* NULL for a plain stream */
    uint8_t secret[KEY_BYTES];
    uint64_t records;
    struct buffer wire; /* records that are not sent, or not whole, yet */
};

/* Whether or not it succeeds, cipher_close follows. */
bool cipher_open(struct cipher *cipher, const uint8_t secret[KEY_BYTES], bool sealing);
void cipher_close(struct cipher *cipher);
/* Appends the pieces, of size bytes in all, to wire. */
bool cipher_seal(struct cipher *cipher, const struct iovec *pieces, size_t size);
/* Moves wire's whole records to plain, each only once it is verified. Returns 0, -EBADMSG or -ENOMEM. */
int cipher_unseal(struct cipher *cipher, struct buffer *plain);
