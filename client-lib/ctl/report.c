/* The verbs that print one of the daemon's reports. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client-lib/ctl/connection.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"

static int report(const struct options *options, void (*print)(json_t *answer), struct failure *failure)
{
    json_t *answer;
    int error = connection_ask(options->socket, options->verb, &answer, failure);
    if (error)
        return error;
    print_answer(answer, options->json, print);
    return 0;
}

static void print_clients(json_t *answer)
{
    static const char *const keys[] = {
        "client",   "pid",   "uid", "regions", "attached", "grants", "requests_in_flight",
        "requests", "bytes", "job", NULL};
    print_table(json_object_get(answer, "clients"), keys, "no clients");
}

static void print_omitted(const json_t *answer)
{
    json_int_t omitted = json_integer_value(json_object_get(answer, "omitted"));
    if (omitted)
        printf("and %" JSON_INTEGER_FORMAT " more\n", omitted);
}

static void print_regions(json_t *answer)
{
    static const char *const keys[] = {"client", "handle", "bytes", "memory", "ways", "grants", "why", NULL};
    print_table(json_object_get(answer, "regions"), keys, "no regions");
    print_omitted(answer);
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

static void print_names(json_t *answer)
{
    static const char *const keys[] = {"uid", "namespace", "kind", "pid", "waiting", "job", "name", NULL};
    print_table(json_object_get(answer, "names"), keys, "no names");
    print_omitted(answer);
}

static void print_transfers(json_t *answer)
{
    static const char *const keys[] = {"client", "request", "kind", "priority", "state", "done_bytes",
                                       "bytes",  "path",    "peer", "age_s",    "job",   NULL};
    print_table(json_object_get(answer, "transfers"), keys, "no transfers");
    print_omitted(answer);
}

void print_rails(json_t *answer)
{
    static const char *const keys[] = {"name",       "channel",        "address",         "drained", "peers",
                                       "bytes_sent", "bytes_received", "bytes_in_flight", NULL};
    print_table(json_object_get(answer, "rails"), keys, "no rails");
}

static void print_tenants(json_t *answer)
{
    static const char *const keys[] = {"tenant",      "uid",    "clients",     "regions", "pinned_bytes",
                                       "descriptors", "weight", "bytes_per_s", "socket",  NULL};
    const json_t *tenants = json_object_get(answer, "tenants");
    for (size_t i = 0; i < json_array_size(tenants); i++) {
        json_t *tenant = json_array_get(tenants, i), *used = json_object_get(tenant, "used");
        json_object_set(tenant, "bytes_per_s", json_object_get(tenant, "max_bytes_per_s"));
        for (void *at = json_object_iter(used); at; at = json_object_iter_next(used, at)) {
            const char *quota = json_object_iter_key(at);
            char amount[CELL_MAX], limit[CELL_MAX];
            format_field(amount, used, quota);
            format_field(limit, json_object_get(tenant, "limits"), quota);
            json_object_set_new(tenant, quota, json_sprintf("%s / %s", amount, limit));
        }
    }
    print_table(tenants, keys, "no tenants");
}

static void print_recent(json_t *answer)
{
    static const char *const slow_keys[] = {"age_s", "client",  "pid",  "job",  "kind",
                                            "bytes", "took_ms", "path", "peer", NULL};
    static const char *const failed_keys[] = {"age_s", "client", "pid",  "job",   "kind",
                                              "bytes", "count",  "peer", "error", NULL};
    puts("slow:");
    print_table(json_object_get(answer, "slow"), slow_keys, "none");
    puts("\nfailed:");
    print_table(json_object_get(answer, "failed"), failed_keys, "none");
}

static void print_metrics(json_t *answer)
{
    const char *text = json_string_value(json_object_get(answer, "text"));
    char *lines = text ? strdup(text) : NULL, *rest = lines;
    for (const char *line; (line = strsep(&rest, "\n")) && *line;)
        print_line(line);
    free(lines);
}

int verb_rails(const struct options *options, struct failure *failure)
{
    return report(options, print_rails, failure);
}

int verb_tenants(const struct options *options, struct failure *failure)
{
    return report(options, print_tenants, failure);
}

int verb_recent(const struct options *options, struct failure *failure)
{
    return report(options, print_recent, failure);
}

int verb_metrics(const struct options *options, struct failure *failure)
{
    return report(options, print_metrics, failure);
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
