/* This node's identity, and opening and closing all that has to do with peers. */
#include "daemon/peers/peers.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/peers/alarm.h"

/* The socket itself may not exist yet. */
static void absolute_socket_path(const char *socket, char *path, size_t size)
{
    char folder[PATH_MAX], name[PATH_MAX], resolved[PATH_MAX];
    snprintf(folder, sizeof(folder), "%s", socket);
    snprintf(name, sizeof(name), "%s", socket);
    if (realpath(dirname(folder), resolved))
        snprintf(path, size, "%s/%s", resolved, basename(name));
    else
        snprintf(path, size, "%s", socket);
}

/* The same after a restart, so that tokens outlive one, and different for each daemon. */
static bool derive_node_id(struct node *node)
{
    struct {
        char host[ADDRESS_HOST_MAX], machine[32], socket[2 * PATH_MAX], advertise[ADDRESS_MAX];
    } facts = {0};
    gethostname(facts.host, sizeof(facts.host) - 1);
    FILE *file = fopen("/etc/machine-id", "re");
    if (file) {
        if (fread(facts.machine, sizeof(facts.machine), 1, file) != 1)
            memset(facts.machine, 0, sizeof(facts.machine));
        fclose(file);
    }
    absolute_socket_path(node->options.socket, facts.socket, sizeof(facts.socket));
    snprintf(facts.advertise, sizeof(facts.advertise), "%s", node->advertise);

    uint8_t digest[SHA256_DIGEST_LENGTH];
    if (!SHA256((const uint8_t *)&facts, sizeof(facts), digest))
        return false;
    memcpy(node->id.bytes, digest, sizeof(node->id.bytes));
    return true;
}

static int parse_option(const char *name, const char *text, struct address *address, struct failure *failure)
{
    if (address_parse(text, address) == 0)
        return 0;
    return failure_set(failure, CAUSE_INVALID,
                       "%s '%s' is not an address; write HOST:PORT, such as node1:7471 or [::1]:7471", name,
                       text);
}

static int choose_advertised(const struct options *options, const struct address *listen,
                             struct address *address, struct failure *failure)
{
    if (options->advertise) {
        int status = parse_option("--advertise", options->advertise, address, failure);
        if (status == 0 && address_is_wildcard(address))
            return failure_set(failure, CAUSE_INVALID,
                               "--advertise %s is a wildcard; give an address at which peers reach this node",
                               options->advertise);
        return status;
    }
    *address = *listen;
    if (!address_is_wildcard(listen))
        return 0;
    char text[ADDRESS_MAX], host[ADDRESS_HOST_MAX] = "";
    gethostname(host, sizeof(host) - 1);
    snprintf(text, sizeof(text), "%s:%u", host, listen->port);
    if (address_parse(text, address) < 0 || address_is_wildcard(address))
        return failure_set(failure, CAUSE_INVALID, "peers cannot dial the host name '%s'; give --advertise",
                           host);
    return 0;
}

static int open_port(struct node *node, struct failure *failure)
{
    const struct options *options = &node->options;
    if (!options->key_file)
        return failure_set(failure, CAUSE_INVALID,
                           "--listen needs --key-file; make a key with 'gpurdmactl keygen FILE'");
    struct address listen, advertise;
    int status = parse_option("--listen", options->listen, &listen, failure);
    if (status == 0)
        status = choose_advertised(options, &listen, &advertise, failure);
    if (status == 0)
        status = keys_open(&node->peers->keys, options->key_file, failure);
    if (status == 0)
        status = listener_open(node, &listen, failure);
    if (status != 0)
        return status;
    interfaces_discover(node, &listen);
    if (advertise.port == 0)
        advertise.port = listen.port;
    address_format(&listen, node->listen);
    address_format(&advertise, node->advertise);
    node->cluster = node->peers->keys.ring.cluster;
    return 0;
}

static int set_up(struct node *node, struct failure *failure)
{
    struct peers *peers = node->peers;
    if (ticker_open(node) < 0)
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    int status = node->options.listen ? open_port(node, failure) : 0;
    if (status < 0)
        return status;
    if (!derive_node_id(node) || RAND_bytes((uint8_t *)&peers->incarnation, sizeof(peers->incarnation)) != 1)
        return failure_set(failure, CAUSE_INVALID,
                           "OpenSSL gives no hash or no randomness; check its configuration");
    return 0;
}

int peers_open(struct node *node, struct failure *failure)
{
    node->peers = calloc(1, sizeof(*node->peers));
    if (!node->peers)
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    list_init(&node->peers->pings);
    list_init(&node->links);
    int status = set_up(node, failure);
    if (status < 0)
        peers_close(node);
    return status;
}

int peers_read_keys(struct node *node, const char *path, struct keyring **ring, struct failure *failure)
{
    *ring = NULL;
    if (!node->peers->listener)
        return 0;
    struct keyring *read = OPENSSL_zalloc(sizeof(*read));
    if (!read)
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    int status = keyring_read(read, path, failure);
    if (status == 0 && read->cluster != node->cluster)
        status = failure_set(failure, CAUSE_INVALID,
                             "the key file %s is another cluster's, in which no token would hold; change the "
                             "key with 'gpurdmactl rekey', or restart the daemon",
                             path);
    if (status == 0)
        *ring = read;
    else
        OPENSSL_clear_free(read, sizeof(*read));
    return status;
}

void peers_take_keys(struct node *node, const struct keyring *ring)
{
    if (!ring)
        return;
    node->peers->keys.ring = *ring;
    list_for_each (struct link, link, &node->links, in_node)
        session_check_key(link);
}

static void close_link(struct link *link)
{
    link_flush(link);
    if (link->control->line)
        line_flush(link->control->line);
    connect_stop(link);
    failure_set(&link->failure, CAUSE_DAEMON_LOST, "this node's daemon is stopping; try again");
    session_end(link, LINK_DOWN, CAUSE_DAEMON_LOST);
}

void peers_close(struct node *node)
{
    struct peers *peers = node->peers;
    if (!peers)
        return;
    listener_close(node);
    pings_close(node);
    list_for_each (struct link, link, &node->links, in_node)
        close_link(link);
    for (struct link *link; (link = list_pop(&node->links, struct link, in_node));)
        link_free(link);
    event_drop(&peers->ticker);
    keys_close(&peers->keys);
    free(peers);
    node->peers = NULL;
}
