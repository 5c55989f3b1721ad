#include "daemon/peers/keys.h"

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>

#define PSK_IDENTITY "gpurdma"

_Static_assert(KEYFILE_KEY_BYTES == KEY_BYTES, "the cluster key is an HMAC key");

bool keys_mac(const uint8_t key[KEY_BYTES], const void *bytes, size_t size, uint8_t mac[KEY_BYTES])
{
    return HMAC(EVP_sha256(), key, KEY_BYTES, bytes, size, mac, NULL) != NULL;
}

static unsigned copy_psk(SSL *ssl, unsigned char *psk, unsigned room)
{
    const struct cluster_keys *keys = SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl));
    if (room < sizeof(keys->psk))
        return 0;
    memcpy(psk, keys->psk, sizeof(keys->psk));
    return sizeof(keys->psk);
}

static unsigned offer_psk(SSL *ssl, const char *hint, char *identity, unsigned identity_room,
                          unsigned char *psk, unsigned room)
{
    (void)hint;
    snprintf(identity, identity_room, "%s", PSK_IDENTITY);
    return copy_psk(ssl, psk, room);
}

static unsigned find_psk(SSL *ssl, const char *identity, unsigned char *psk, unsigned room)
{
    return identity && strcmp(identity, PSK_IDENTITY) == 0 ? copy_psk(ssl, psk, room) : 0;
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

static bool derive(struct cluster_keys *keys, const uint8_t key[KEY_BYTES])
{
    static const char psk_label[] = "gpurdma control psk", cluster_label[] = "gpurdma cluster id";
    uint8_t cluster[KEY_BYTES];
    if (!keys_mac(key, psk_label, strlen(psk_label), keys->psk) ||
        !keys_mac(key, cluster_label, strlen(cluster_label), cluster))
        return false;
    memcpy(&keys->cluster, cluster, sizeof(keys->cluster));
    keys->cluster |= 1;
    return true;
}

int keys_open(struct cluster_keys *keys, const char *path, struct failure *failure)
{
    uint8_t key[KEY_BYTES];
    int status = keyfile_read(path, key, failure);
    if (status < 0)
        return status;
    keys->tls = SSL_CTX_new(TLS_method());
    bool ready = keys->tls && derive(keys, key) && configure_tls(keys);
    OPENSSL_cleanse(key, sizeof(key));
    if (ready)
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
