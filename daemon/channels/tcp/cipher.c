#include "daemon/channels/tcp/cipher.h"

#include <errno.h>
#include <string.h>

#define LENGTH_BYTES sizeof(uint32_t)
#define TAG_BYTES 16

bool cipher_open(struct cipher *cipher, const uint8_t secret[KEY_BYTES], bool sealing)
{
    memcpy(cipher->secret, secret, KEY_BYTES);
    cipher->context = EVP_CIPHER_CTX_new();
    return cipher->context &&
           EVP_CipherInit_ex(cipher->context, EVP_aes_256_gcm(), NULL, NULL, NULL, sealing);
}

void cipher_close(struct cipher *cipher)
{
    EVP_CIPHER_CTX_free(cipher->context);
    buffer_free(&cipher->wire);
    OPENSSL_cleanse(cipher, sizeof(*cipher));
}

static bool change_key(struct cipher *cipher)
{
    uint8_t key[KEY_BYTES];
    bool changed = keys_mac(cipher->secret, &cipher->records, sizeof(cipher->records), key) &&
                   EVP_CipherInit_ex(cipher->context, NULL, NULL, key, NULL, -1);
    OPENSSL_cleanse(key, sizeof(key));
    return changed;
}

static bool begin_record(struct cipher *cipher, uint32_t length)
{
    uint8_t nonce[12] = {0};
    int taken;
    if (cipher->records % RECORDS_EACH_KEY == 0 && !change_key(cipher))
        return false;
    memcpy(nonce, &cipher->records, sizeof(cipher->records));
    cipher->records++;
    return EVP_CipherInit_ex(cipher->context, NULL, NULL, NULL, nonce, -1) &&
           EVP_CipherUpdate(cipher->context, NULL, &taken, (const uint8_t *)&length, sizeof(length));
}

struct source {
    const struct iovec *piece;
    size_t offset;
};

static bool seal_record(struct cipher *cipher, struct source *source, uint32_t length)
{
    uint8_t *out = buffer_reserve(&cipher->wire, LENGTH_BYTES + length + TAG_BYTES);
    if (!out || !begin_record(cipher, length))
        return false;
    out = mempcpy(out, &length, LENGTH_BYTES);
    int made;
    for (size_t left = length; left; left -= (size_t)made, out += made) {
        while (source->offset == source->piece->iov_len)
            *source = (struct source){source->piece + 1, 0};
        size_t step = MIN(left, source->piece->iov_len - source->offset);
        if (!EVP_EncryptUpdate(cipher->context, out, &made,
                               (uint8_t *)source->piece->iov_base + source->offset, (int)step))
            return false;
        source->offset += step;
    }
    cipher->wire.tail += LENGTH_BYTES + length + TAG_BYTES;
    return EVP_EncryptFinal_ex(cipher->context, out, &made) &&
           EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_AEAD_GET_TAG, TAG_BYTES, out) > 0;
}

bool cipher_seal(struct cipher *cipher, const struct iovec *pieces, size_t size)
{
    struct source source = {pieces, 0};
    for (size_t done = 0; done < size; done += RECORD_BYTES_MAX)
        if (!seal_record(cipher, &source, (uint32_t)MIN(size - done, RECORD_BYTES_MAX)))
            return false;
    return true;
}

static bool unseal_record(struct cipher *cipher, uint8_t *sealed, uint32_t length, uint8_t *out)
{
    int made;
    return begin_record(cipher, length) &&
           EVP_DecryptUpdate(cipher->context, out, &made, sealed, (int)length) &&
           EVP_CIPHER_CTX_ctrl(cipher->context, EVP_CTRL_AEAD_SET_TAG, TAG_BYTES, sealed + length) > 0 &&
           EVP_DecryptFinal_ex(cipher->context, out + length, &made) > 0;
}

int cipher_unseal(struct cipher *cipher, struct buffer *plain)
{
    struct buffer *wire = &cipher->wire;
    while (buffer_size(wire) >= LENGTH_BYTES) {
        uint32_t length;
        memcpy(&length, buffer_front(wire), LENGTH_BYTES);
        if (!length || length > RECORD_BYTES_MAX)
            return -EBADMSG;
        if (buffer_size(wire) < LENGTH_BYTES + length + TAG_BYTES)
            break;
        uint8_t *out = buffer_reserve(plain, length);
        if (!out)
            return -ENOMEM;
        if (!unseal_record(cipher, buffer_front(wire) + LENGTH_BYTES, length, out))
            return -EBADMSG;
        plain->tail += length;
        buffer_consume(wire, LENGTH_BYTES + length + TAG_BYTES);
    }
    return 0;
}
