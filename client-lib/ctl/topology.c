/* topology: the graph that the planner searches, with the devices and peers at its edges. */
#include <stdio.h>
#include <string.h>

#include "client-lib/ctl/connection.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"

static bool array_has(const json_t *array, const char *text)
{
    for (size_t i = 0; i < json_array_size(array); i++) {
        const char *element = json_string_value(json_array_get(array, i));
        if (element && strcmp(element, text) == 0)
            return true;
    }
    return false;
}

static void print_costs(const json_t *channels)
{
    static const char *const keys[] = {"cost", "value", "origin", NULL};
    json_t *rows = json_array();
    for (size_t i = 0; i < json_array_size(channels); i++) {
        const json_t *channel = json_array_get(channels, i);
        char name[CELL_MAX];
        const char *term;
        json_t *value;
        format_field(name, channel, "name");
        json_object_foreach (json_object_get(channel, "costs"), term, value)
            json_array_append_new(
                rows,
                json_pack("{so sO ss}", "cost", json_sprintf("%s.%s", name, term), "value", value, "origin",
                          array_has(json_object_get(channel, "measured"), term) ? "measured" : "default"));
    }
    print_table(rows, keys, "no costs");
    json_decref(rows);
}

static void print_text(const json_t *topology)
{
    static const struct {
        const char *title, *note;
        const char *keys[5];
    } tables[] = {{"memories", "none", {"way", "regions", "bytes"}},
                  {"channels", "none", {"name", "usable", "network", "reaches"}},
                  {"rails", "none", {"name", "port", "state", "addresses"}},
                  {"gpus", "none", {"uuid", "pci", "name"}},
                  {"peers", "none", {"address", "state", "channels", "node"}}};
    for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
        printf("%s:\n", tables[i].title);
        print_table(json_object_get(topology, tables[i].title), tables[i].keys, tables[i].note);
        putchar('\n');
    }
    print_costs(json_object_get(topology, "channels"));
}

/* Inside a quoted label, where a backslash or an ampersand would begin an escape. */
static void print_escaped(const json_t *object, const char *key)
{
    char text[CELL_MAX];
    format_field(text, object, key);
    for (const char *at = text; *at; at++) {
        if (*at == '&')
            fputs("&amp;", stdout);
        else
            printf("%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
    }
}

/* Nodes are named by their kind and index, so that only labels hold others' text. */
static void draw_nodes(const json_t *topology, const char *kind, const char *shape, const char *title,
                       const char *detail)
{
    const json_t *items = json_object_get(topology, kind);
    for (size_t i = 0; i < json_array_size(items); i++) {
        printf("  %s%zu [shape=%s, label=\"", kind, i, shape);
        print_escaped(json_array_get(items, i), title);
        fputs("\\n", stdout);
        print_escaped(json_array_get(items, i), detail);
        puts("\"];");
    }
}

static void draw_edge(size_t memory, const char *kind, size_t index, const json_t *channel)
{
    printf("  memories%zu -- %s%zu [label=\"", memory, kind, index);
    print_escaped(channel, "name");
    printf("\\n%.0f MiB/s\"%s];\n",
           json_number_value(json_object_get(json_object_get(channel, "costs"), "mib_per_s")),
           json_is_true(json_object_get(channel, "usable")) ? "" : ", style=dashed");
}

static const char *text_at(const json_t *array, size_t index, const char *key)
{
    const char *text = json_string_value(json_object_get(json_array_get(array, index), key));
    return text ? text : "";
}

static size_t find_memory(const json_t *topology, const char *way)
{
    const json_t *memories = json_object_get(topology, "memories");
    size_t index = 0;
    while (index < json_array_size(memories) && strcmp(text_at(memories, index, "way"), way) != 0)
        index++;
    return index;
}

/* A local channel joins its memory to the shared one, and a network joins each of its memories to peers. */
static void draw_channel(const json_t *topology, size_t index)
{
    const json_t *channels = json_object_get(topology, "channels"),
                 *channel = json_array_get(channels, index);
    const json_t *memories = json_object_get(topology, "memories"),
                 *peers = json_object_get(topology, "peers");
    const json_t *reaches = json_object_get(channel, "reaches");
    bool network = json_is_true(json_object_get(channel, "network"));
    size_t shared = find_memory(topology, "shared");
    for (size_t memory = 0; memory < json_array_size(memories); memory++) {
        if (!array_has(reaches, text_at(memories, memory, "way")))
            continue;
        if (!network && (memory != shared || json_array_size(reaches) == 1))
            draw_edge(memory, "memories", shared, channel);
        for (size_t peer = 0; peer < json_array_size(peers); peer++)
            if (array_has(json_object_get(json_array_get(peers, peer), "channels"),
                          text_at(channels, index, "name")))
                draw_edge(memory, "peers", peer, channel);
    }
}

static void draw_devices(const json_t *topology, const char *kind, const char *way)
{
    draw_nodes(topology, kind, "component", "name", strcmp(kind, "gpus") ? "state" : "pci");
    for (size_t i = 0; i < json_array_size(json_object_get(topology, kind)); i++)
        printf("  %s%zu -- memories%zu [style=dotted];\n", kind, i, find_memory(topology, way));
}

static void print_dot(const json_t *topology)
{
    puts("graph gpurdma {\n  rankdir=LR;");
    draw_nodes(topology, "memories", "box", "way", "bytes");
    draw_nodes(topology, "peers", "ellipse", "address", "state");
    draw_devices(topology, "gpus", "ipc");
    draw_devices(topology, "rails", "direct");
    for (size_t i = 0; i < json_array_size(json_object_get(topology, "channels")); i++)
        draw_channel(topology, i);
    puts("}");
}

static void summarize_connections(json_t *peer)
{
    const json_t *connections = json_object_get(peer, "connections");
    json_t *channels = json_array();
    for (size_t i = 0; i < json_array_size(connections); i++)
        if (!array_has(channels, text_at(connections, i, "channel")))
            json_array_append_new(channels, json_string(text_at(connections, i, "channel")));
    json_object_set_new(peer, "channels", channels);
}

static int gather(const struct options *options, json_t *topology, struct failure *failure)
{
    static const char *const topics[] = {"graph", "devices", "peers"};
    struct connection connection;
    int error = connection_open(&connection, options->socket, failure);
    if (error)
        return error;
    for (size_t i = 0; i < ARRAY_SIZE(topics) && !error; i++) {
        json_t *answer;
        if (!(error = connection_report(&connection, topics[i], &answer, failure)))
            json_object_update_new(topology, answer);
    }
    connection_close(&connection);
    const json_t *peers = json_object_get(topology, "peers");
    for (size_t i = 0; i < json_array_size(peers); i++)
        summarize_connections(json_array_get(peers, i));
    return error;
}

int verb_topology(const struct options *options, struct failure *failure)
{
    json_t *topology = json_object();
    int error = gather(options, topology, failure);
    if (!error && options->json)
        print_json(topology);
    else if (!error && options->given & OPTION_DOT)
        print_dot(topology);
    else if (!error)
        print_text(topology);
    json_decref(topology);
    return error;
}
