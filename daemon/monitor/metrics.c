/* The reports "status" and "usage", in Prometheus' text format. */
#include <stdio.h>
#include <stdlib.h>

#include "daemon/control/call.h"
#include "daemon/monitor/monitor.h"

struct metric {
    const char *name; /* a counter's ends in _total */
    const char *key, *help;
};

struct family {
    const char *rows, *prefix;
    const char *labels[6][2]; /* each label, and the key that has its value */
    const struct metric *metrics;
};

static const struct metric node_metrics[] = {
    {"uptime_seconds", "uptime_s", "Time since the daemon started"},
    {"clients", "clients", "Programs that are connected"},
    {"regions", "regions", "Registered regions"},
    {"grants", "grants", "Open grants"},
    {"peers", "peers", "Peers that are up"},
    {"requests_in_flight", "requests_in_flight", "Requests that are running"},
    {0}};
static const struct metric staging_metrics[] = {{"bytes", "bytes", "Size of the staging pool"},
                                                {"in_use_bytes", "in_use_bytes", "Staging that is in use"},
                                                {0}};
static const struct metric agent_metrics[] = {{"restarts_total", "restarts", "Restarts of the GPU agent"},
                                              {0}};
static const struct metric usage_metrics[] = {{"omitted_rows", "omitted", "Clients and peers left out"}, {0}};
static const struct metric request_metrics[] = {
    {"requests_total", "requests", "Requests that have ended"},
    {"failed_requests_total", "failed_requests", "Requests that have failed"},
    {"bytes_total", "bytes", "Bytes of the copies that have ended"},
    {"requests_in_flight", "requests_in_flight", "Requests that are running"},
    {"clients", "clients", "Programs that are connected"},
    {0}};
static const struct metric visitor_metrics[] = {
    {"bytes_total", "bytes", "Bytes that a job on another node has copied to and from this one"}, {0}};
static const struct metric traffic_metrics[] = {
    {"sent_bytes_total", "bytes_sent", "Payload sent"},
    {"received_bytes_total", "bytes_received", "Payload received"},
    {"in_flight_bytes", "bytes_in_flight", "Payload under way"},
    {"up", "up", "Whether there is a session"},
    {"peers", "peers", "Peers that it reaches"},
    {"drained", "drained", "Whether an operator has drained it"},
    {0}};

/* Prometheus gives the label "job" a value of its own. */
static const struct family families[] = {
    {"jobs", "job_", {{"job_name", "job"}, {"uid", "uid"}, {"socket_name", "socket_name"}}, request_metrics},
    {"clients",
     "client_",
     {{"client", "client"}, {"pid", "pid"}, {"uid", "uid"}, {"job_name", "job"}, {"tenant", "tenant"}},
     request_metrics},
    {"peers", "peer_", {{"peer", "peer"}, {"node", "node"}}, traffic_metrics},
    {"visitors",
     "visitor_",
     {{"job_name", "job"}, {"uid", "uid"}, {"peer", "peer"}, {"node", "node"}},
     visitor_metrics},
    {"rails", "rail_", {{"rail", "name"}, {"channel", "channel"}, {"address", "address"}}, traffic_metrics},
};

static void write_label(FILE *out, char opening, const char *name, const json_t *value)
{
    fprintf(out, "%c%s=\"", opening, name);
    if (json_is_integer(value))
        fprintf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    for (const char *at = json_string_value(value); at && *at; at++) {
        if (*at == '"' || *at == '\\' || *at == '\n')
            fputc('\\', out);
        fputc(*at == '\n' ? 'n' : *at, out);
    }
    fputc('"', out);
}

static void write_heading(FILE *out, const char *prefix, const struct metric *metric)
{
    fprintf(out, "# HELP gpurdma_%s%s %s.\n# TYPE gpurdma_%s%s %s\n", prefix, metric->name, metric->help,
            prefix, metric->name, strstr(metric->name, "_total") ? "counter" : "gauge");
}

static void write_value(FILE *out, const json_t *value)
{
    fprintf(out, " %" JSON_INTEGER_FORMAT "\n", json_is_true(value) ? 1 : json_integer_value(value));
}

static void write_plain(FILE *out, const char *prefix, const struct metric *metric, const json_t *object)
{
    for (; metric->name; metric++) {
        write_heading(out, prefix, metric);
        fprintf(out, "gpurdma_%s%s", prefix, metric->name);
        write_value(out, json_object_get(object, metric->key));
    }
}

static void write_counters(FILE *out, json_t *counters)
{
    const char *key;
    json_t *value;
    json_object_foreach (counters, key, value) {
        char name[80], help[120];
        const char *unit = strstr(key, "_bytes_"); /* Prometheus has it last: tcp_sent_bytes_total */
        if (unit)
            snprintf(name, sizeof(name), "%.*s_%s_bytes_total", (int)(unit - key), key,
                     unit + strlen("_bytes_"));
        else
            snprintf(name, sizeof(name), "%s_total", key);
        snprintf(help, sizeof(help), "The counter %s of gpurdmactl status", key);
        write_plain(out, "", (struct metric[]){{name, key, help}, {0}}, counters);
    }
}

static void write_family(FILE *out, const struct family *family, const json_t *rows)
{
    for (const struct metric *metric = family->metrics; metric->name; metric++) {
        if (!json_object_get(json_array_get(rows, 0), metric->key))
            continue;
        write_heading(out, family->prefix, metric);
        for (size_t i = 0; i < json_array_size(rows); i++) {
            const json_t *row = json_array_get(rows, i);
            fprintf(out, "gpurdma_%s%s", family->prefix, metric->name);
            for (size_t j = 0; family->labels[j][0]; j++)
                write_label(out, j ? ',' : '{', family->labels[j][0],
                            json_object_get(row, family->labels[j][1]));
            fputc('}', out);
            write_value(out, json_object_get(row, metric->key));
        }
    }
}

static char *format(json_t *status, const json_t *usage)
{
    char *text = NULL;
    size_t size;
    FILE *out = status && usage ? open_memstream(&text, &size) : NULL;
    if (!out)
        return NULL;
    write_heading(out, "", &(struct metric){.name = "info", .help = "The daemon's version and id"});
    fputs("gpurdma_info", out);
    write_label(out, '{', "version", json_object_get(status, "version"));
    write_label(out, ',', "node", json_object_get(status, "node"));
    fputs("} 1\n", out);
    write_plain(out, "", node_metrics, status);
    write_plain(out, "staging_", staging_metrics, json_object_get(status, "staging"));
    write_plain(out, "agent_", agent_metrics, json_object_get(status, "agent"));
    write_counters(out, json_object_get(status, "counters"));
    write_plain(out, "", usage_metrics, usage);
    for (size_t i = 0; i < ARRAY_SIZE(families); i++)
        write_family(out, &families[i], json_object_get(usage, families[i].rows));
    if (fclose(out) == 0)
        return text;
    free(text);
    return NULL;
}

char *metrics_text(struct node *node, const struct tenant *viewer)
{
    json_t *status = report_status(node, viewer), *usage = usage_report(node, viewer);
    node_unlock(node);
    char *text = format(status, usage);
    json_decref(status);
    json_decref(usage);
    node_lock(node);
    return text;
}
