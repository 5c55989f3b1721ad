#include "daemon/memory/grant.h"

void gate_leave(struct node *node, struct gate *gate)
{
    if (--gate->inside == 0 && gate->closed)
        engine_changed(node);
}

enum cause pass_enter(struct pass *pass, struct region *region, struct grant *grant, uint64_t lease_id)
{
    if (grant && grant->gate.closed)
        return grant->gate.closed;
    if (region->gate.closed)
        return region->gate.closed;
    struct lease *lease = NULL;
    if (lease_id) {
        lease = lease_find(region->client, lease_id);
        if (!lease || lease->gate.closed)
            return CAUSE_LEASE_CLOSED;
        lease->gate.inside++;
    }
    if (grant)
        grant->gate.inside++;
    region->gate.inside++;
    *pass = (struct pass){region, grant, lease};
    return CAUSE_NONE;
}

void pass_leave(struct pass *pass)
{
    if (!pass->region)
        return;
    struct node *node = pass->region->node;
    if (pass->lease)
        gate_leave(node, &pass->lease->gate);
    if (pass->grant)
        gate_leave(node, &pass->grant->gate);
    gate_leave(node, &pass->region->gate);
    *pass = (struct pass){0};
}
