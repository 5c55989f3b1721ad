/* What the daemon keeps for its operators: totals by job, the latest slow and failed requests, and metrics.
 */
#pragma once

#include <jansson.h>

#include "daemon/monitor/rows.h"
#include "daemon/node.h"

struct client;
struct ring_request;
struct ring_result;
struct tenant;

struct monitor {
    struct job *jobs;
    struct rows job_rows;
    struct visit *visitors;
    struct recent *recent;
    struct exporter *exporter; /* NULL unless it is configured */
};

/* monitor.c, on the control thread. */
int monitor_open(struct node *node, struct failure *failure);
void monitor_close(struct node *node);

/* In all reports, a NULL viewer sees everything. */

/* usage.c: running totals by job, client, peer and rail. */
json_t *usage_report(struct node *node, const struct tenant *viewer);
/* Its job keeps its totals. */
void usage_retire(const struct client *client);
void usage_close(struct node *node);

/* recent.c. The peer may be NULL; count is that of the requests which ended together. */
void recent_note(const struct client *client, const struct ring_request *request,
                 const struct ring_result *result, uint32_t count, const char *peer);
json_t *recent_report(struct node *node, const struct tenant *viewer);
void recent_close(struct node *node);

/* metrics.c: Prometheus' text format, to be freed, or NULL. On the control thread; it drops the lock. */
char *metrics_text(struct node *node, const struct tenant *viewer);

/* exporter.c serves that over HTTP. On the control thread. */
extern const struct setting_table exporter_settings;
int exporter_open(struct node *node, const char *address, struct exporter **exporter,
                  struct failure *failure);
/* These take NULL. */
void exporter_close(struct exporter *exporter);
const char *exporter_address(const struct exporter *exporter);
