/* The verbs that print one of the daemon's reports. */
#include <stdio.h>

#include "client-lib/ctl/connection.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"

static int report(const struct options *options, void (*print)(json_t *answer), struct failure *failure)
{
    struct connection connection;
    int error = connection_open(&connection, options->socket, failure);
    if (error)
        return error;
    json_t *answer;
    error = connection_report(&connection, options->verb, &answer, failure);
    connection_close(&connection);
    if (error)
        return error;
    if (options->json)
        print_json(answer);
    else
        print(answer);
    json_decref(answer);
    return 0;
}

static void print_clients(json_t *answer)
{
    static const char *const keys[] = {
        "id",       "pid",   "uid", "regions", "attached", "grants", "requests_in_flight",
        "requests", "bytes", "job", NULL};
    print_table(json_object_get(answer, "clients"), keys, "no clients");
}

static void print_regions(json_t *answer)
{
    static const char *const keys[] = {"client", "handle", "bytes", "memory", "ways", "grants", "why", NULL};
    print_table(json_object_get(answer, "regions"), keys, "no regions");
}

static void print_note(const json_t *object, const char *key)
{
    char text[CELL_MAX];
    format_field(text, object, key);
    if (json_string_length(json_object_get(object, key)))
        puts(text);
}

static void print_peers(json_t *answer)
{
    static const char *const keys[] = {"channel", "rail", "priority", "state", NULL};
    const json_t *peers = json_object_get(answer, "peers");
    if (!json_array_size(peers))
        puts("no peers");
    for (size_t i = 0; i < json_array_size(peers); i++) {
        const json_t *peer = json_array_get(peers, i);
        char address[CELL_MAX], node[CELL_MAX], state[CELL_MAX];
        format_field(address, peer, "address");
        format_field(node, peer, "node");
        format_field(state, peer, "state");
        printf("%s%s, node %s: %s\n", i ? "\n" : "", address, node, state);
        print_note(peer, "error");
        print_table(json_object_get(peer, "connections"), keys, "no connections");
    }
}

static void print_devices(json_t *answer)
{
    static const char *const rail_keys[] = {
        "name", "port", "transport", "state", "mtu", "max_message_bytes", "addresses", NULL};
    static const char *const gpu_keys[] = {"uuid", "pci", "name", NULL};
    print_table(json_object_get(answer, "rails"), rail_keys, "no RDMA rails");
    print_note(answer, "rail_note");
    putchar('\n');
    print_table(json_object_get(answer, "gpus"), gpu_keys, "no GPUs");
    print_note(answer, "gpu_note");
}

static double nanoseconds(const json_t *hop, const char *key)
{
    return json_number_value(json_object_get(hop, key));
}

/* Times count from the earliest hop, which makes it easy to see the stages that overlap. */
static void print_trace(json_t *answer)
{
    static const char *const keys[] = {"request", "chunk",    "stage",  "channel",
                                       "bytes",   "start_us", "end_us", NULL};
    const json_t *hops = json_object_get(answer, "hops");
    double origin = nanoseconds(json_array_get(hops, 0), "start_ns");
    for (size_t i = 1; i < json_array_size(hops); i++)
        origin = MIN(origin, nanoseconds(json_array_get(hops, i), "start_ns"));
    for (size_t i = 0; i < json_array_size(hops); i++) {
        json_t *hop = json_array_get(hops, i);
        json_object_set_new(hop, "start_us", json_real((nanoseconds(hop, "start_ns") - origin) / 1e3));
        json_object_set_new(hop, "end_us", json_real((nanoseconds(hop, "end_ns") - origin) / 1e3));
    }
    print_table(hops, keys, "no hops");
}

static void print_omitted(const json_t *answer)
{
    json_int_t omitted = json_integer_value(json_object_get(answer, "omitted"));
    if (omitted)
        printf("and %" JSON_INTEGER_FORMAT " more\n", omitted);
}

static void print_names(json_t *answer)
{
    static const char *const keys[] = {"uid", "namespace", "kind", "pid", "waiting", "job", "name", NULL};
    print_table(json_object_get(answer, "names"), keys, "no names");
    print_omitted(answer);
}

static void print_transfers(json_t *answer)
{
    static const char *const keys[] = {"client", "request", "kind", "priority", "state", "done_bytes",
                                       "bytes",  "path",    "peer", "age_ms",   "job",   NULL};
    print_table(json_object_get(answer, "transfers"), keys, "no transfers");
    print_omitted(answer);
}

int verb_status(const struct options *options, struct failure *failure)
{
    return report(options, print_fields, failure);
}

int verb_clients(const struct options *options, struct failure *failure)
{
    return report(options, print_clients, failure);
}

int verb_regions(const struct options *options, struct failure *failure)
{
    return report(options, print_regions, failure);
}

int verb_names(const struct options *options, struct failure *failure)
{
    return report(options, print_names, failure);
}

int verb_peers(const struct options *options, struct failure *failure)
{
    return report(options, print_peers, failure);
}

int verb_devices(const struct options *options, struct failure *failure)
{
    return report(options, print_devices, failure);
}

int verb_trace(const struct options *options, struct failure *failure)
{
    return report(options, print_trace, failure);
}

int verb_transfers(const struct options *options, struct failure *failure)
{
    return report(options, print_transfers, failure);
}
