#include "daemon/monitor/monitor.h"

#include <stdlib.h>

#include "daemon/monitor/visits.h"

int monitor_open(struct node *node, struct failure *failure)
{
    if (!(node->monitor = calloc(1, sizeof(*node->monitor))))
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    const char *address = node->options.metrics_listen;
    return address ? exporter_open(node, address, &node->monitor->exporter, failure) : 0;
}

void monitor_close(struct node *node)
{
    exporter_close(node->monitor->exporter);
    usage_close(node);
    visits_close(node);
    recent_close(node);
    free(node->monitor);
}
