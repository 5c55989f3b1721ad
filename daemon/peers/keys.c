#include "daemon/peers/keys.h"

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>

#define PSK_IDENTITY "gpurdma %08x"

_Static_assert(KEYFILE_KEY_BYTES == KEY_BYTES, "the cluster key is an HMAC key");

bool keys_mac(const uint8_t key[KEY_BYTES], const void *bytes, size_t size, uint8_t mac[KEY_BYTES])
{
    return HMAC(EVP_sha256(), key, KEY_BYTES, bytes, size, mac, NULL) != NULL;
}

static const struct keyring *ring_of(const SSL *ssl)
{
    return &((const struct cluster_keys *)SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)))->ring;
}

static unsigned use_psk(SSL *ssl, const struct psk *chosen, unsigned char *psk, unsigned room)
{
    if (room < sizeof(chosen->bytes) || !SSL_set_app_data(ssl, (void *)(uintptr_t)chosen->id))
        return 0;
    memcpy(psk, chosen->bytes, sizeof(chosen->bytes));
    return sizeof(chosen->bytes);
}

uint32_t keys_used(const SSL *ssl)
{
    return (uint32_t)(uintptr_t)SSL_get_app_data(ssl);
}

static unsigned offer_psk(SSL *ssl, const char *hint, char *identity, unsigned identity_room,
                          unsigned char *psk, unsigned room)
{
    (void)hint;
    snprintf(identity, identity_room, PSK_IDENTITY, ring_of(ssl)->psks[0].id);
    return use_psk(ssl, &ring_of(ssl)->psks[0], psk, room);
}

/* An unknown key is held against the first, so that both sides learn that the keys differ. */
static unsigned find_psk(SSL *ssl, const char *identity, unsigned char *psk, unsigned room)
{
    const struct keyring *ring = ring_of(ssl);
    unsigned index = identity ? ring->count - 1 : 0;
    for (char own[32]; index > 0; index--) {
        snprintf(own, sizeof(own), PSK_IDENTITY, ring->psks[index].id);
        if (strcmp(identity, own) == 0)
            break;
    }
    return use_psk(ssl, &ring->psks[index], psk, room);
}

static bool configure_tls(struct cluster_keys *keys)
{
    SSL_CTX *tls = keys->tls;
    SSL_CTX_set_psk_client_callback(tls, offer_psk);
    SSL_CTX_set_psk_server_callback(tls, find_psk);
    /* The system's OpenSSL configuration may have allowed a handshake without forward secrecy. */
    SSL_CTX_clear_options(tls, SSL_OP_ALLOW_NO_DHE_KEX);
    SSL_CTX_set_session_cache_mode(tls, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(tls, SSL_MODE_RELEASE_BUFFERS);
    return SSL_CTX_set_app_data(tls, keys) && SSL_CTX_set_min_proto_version(tls, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(tls, "TLS_AES_128_GCM_SHA256") && SSL_CTX_set_num_tickets(tls, 0);
}

static bool derive(struct psk *psk, const uint8_t key[KEY_BYTES])
{
    static const char psk_label[] = "gpurdma control psk", id_label[] = "gpurdma key id";
    uint8_t id[KEY_BYTES];
    if (!keys_mac(key, psk_label, strlen(psk_label), psk->bytes) ||
        !keys_mac(key, id_label, strlen(id_label), id))
        return false;
    memcpy(&psk->id, id, sizeof(psk->id));
    psk->id |= 1;
    return true;
}

int keyring_read(struct keyring *ring, const char *path, struct failure *failure)
{
    struct keyfile file;
    int status = keyfile_load(path, &file, failure);
    if (status < 0)
        return status;
    bool derived = (ring->cluster = keyfile_cluster(&file));
    for (ring->count = 0; ring->count < file.count; ring->count++)
        derived = derived && derive(&ring->psks[ring->count], file.keys[ring->count]);
    OPENSSL_cleanse(&file, sizeof(file));
    return derived ? 0
                   : failure_set(failure, CAUSE_INVALID, "OpenSSL gives no HMAC; check its configuration");
}

bool keyring_has(const struct keyring *ring, uint32_t id)
{
    for (unsigned i = 0; i < ring->count; i++)
        if (ring->psks[i].id == id)
            return true;
    return false;
}

int keys_open(struct cluster_keys *keys, const char *path, struct failure *failure)
{
    int status = keyring_read(&keys->ring, path, failure);
    if (status < 0)
        return status;
    keys->tls = SSL_CTX_new(TLS_method());
    if (keys->tls && configure_tls(keys))
        return 0;

    char reason[160];
    ERR_error_string_n(ERR_get_error(), reason, sizeof(reason));
    keys_close(keys);
    return failure_set(failure, CAUSE_INVALID, "cannot set up TLS 1.3 (%s); check OpenSSL's configuration",
                       reason);
}

void keys_close(struct cluster_keys *keys)
{
    SSL_CTX_free(keys->tls);
    OPENSSL_cleanse(keys, sizeof(*keys));
}

bool keys_export(SSL *ssl, struct session_secret *secret)
{
    static const char label[] = "EXPERIMENTAL gpurdma session";
    if (!SSL_session_reused(ssl) || SSL_export_keying_material(ssl, (unsigned char *)secret, sizeof(*secret),
                                                               label, strlen(label), NULL, 0, 0) != 1)
        return false;
    secret->id |= 1;
    return true;
}

bool keys_mismatch(unsigned long error)
{
    /* OpenSSL's releases differ in the alert that they send for a binder that does not verify. */
    int reason = ERR_GET_REASON(error);
    return ERR_GET_LIB(error) == ERR_LIB_SSL &&
           (reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER ||
            reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR || reason == SSL_R_CERTIFICATE_VERIFY_FAILED);
}
