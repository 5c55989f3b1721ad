#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <string.h>

#include "proto/keyfile.h"

uint64_t keyfile_cluster(const struct keyfile *file)
{
    static const uint8_t label[] = "gpurdma cluster id";
    uint8_t mac[SHA256_DIGEST_LENGTH];
    uint64_t id;
    if (file->cluster)
        return file->cluster;
    if (!HMAC(EVP_sha256(), file->keys[0], KEYFILE_KEY_BYTES, label, sizeof(label) - 1, mac, NULL))
        return 0;
    memcpy(&id, mac, sizeof(id));
    return id | 1;
}
