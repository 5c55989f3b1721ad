#include "daemon/rails/nics.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/control/json.h"
#include "daemon/rails/choice.h"
#include "daemon/rails/cpus.h"
#include "daemon/rails/thread.h"

int nics_open(struct node *node)
{
    struct nics *nics = node->nics = calloc(1, sizeof(*nics));
    if (!nics)
        return -ENOMEM;
    for (; nics->count <= node->rail_count; nics->count++) {
        struct nic *nic = &nics->at[nics->count];
        bool verbs = nics->count < node->rail_count;
        nic->channel = verbs ? CHANNEL_VERBS : CHANNEL_TCP;
        snprintf(nic->name, sizeof(nic->name), "%s", verbs ? verbs_rails(node)[nics->count]->name : "tcp");
    }
    /* hwloc's plug-ins would load CUDA. */
    setenv("HWLOC_PLUGINS_PATH", "", 1);
    return 0;
}

static void load_locality(struct work *work)
{
    struct nics *nics = container_of(work, struct nics, loading);
    nics->loaded = locality_load(nics, NVIDIA_GPUS_FOLDER);
}

static void take_locality(struct work *work)
{
    struct nics *nics = container_of(work, struct nics, loading);
    if (!(nics->locality = nics->loaded))
        log_warning("hwloc cannot read this machine, so all rails count as equally near");
}

void nics_choose_threads(struct node *node)
{
    struct nics *nics = node->nics;
    nics->threaded = cpus_want_threads(node);
    bool places_matter =
        node->rail_count > 1 || interface_count(node) > 0 || (node->rail_count && nics->threaded);
    if (places_matter && !nics->loading.run)
        work_start(node, &nics->loading, load_locality, take_locality);
}

int nics_start(struct node *node, struct failure *failure)
{
    nics_choose_threads(node);
    return cpus_place_engine(node, failure);
}

void nics_close(struct node *node)
{
    struct nics *nics = node->nics;
    if (!nics)
        return;
    for (unsigned i = 0; i < nics->count; i++)
        rail_thread_stop(nics->at[i].thread);
    locality_free(nics->loaded);
    free(nics);
    node->nics = NULL;
}

static bool is_called(const struct nic *nic, const char *name)
{
    size_t length = strlen(name);
    return strncmp(nic->name, name, length) == 0 &&
           (!nic->name[length] || (nic->channel == CHANNEL_VERBS && nic->name[length] == ':'));
}

static int refuse_name(const struct nics *nics, const char *name, struct failure *failure)
{
    char names[240] = "";
    for (unsigned i = 0; i < nics->count; i++)
        snprintf(names + strlen(names), sizeof(names) - strlen(names), "%s%s", i ? ", " : "",
                 nics->at[i].name);
    return failure_set(failure, CAUSE_INVALID, "there is no rail '%.64s'; choose from: %s", name, names);
}

int nic_drain(struct node *node, const char *name, bool drained, struct failure *failure)
{
    struct nics *nics = node->nics;
    bool found = false;
    for (struct nic *nic = nics->at; nic < nics->at + nics->count; nic++) {
        if (!is_called(nic, name))
            continue;
        if (nic->drained != drained)
            log_info("rail %s is %s", nic->name, drained ? "drained" : "restored");
        nic->drained = drained;
        found = true;
    }
    if (!found)
        return refuse_name(nics, name, failure);
    nics->ever_drained = true;
    list_for_each (struct link, link, &node->links, in_node)
        link_tell_drained(link);
    engine_changed(node);
    return 0;
}

static json_t *describe_nic(struct node *node, unsigned rail)
{
    const struct nic *nic = &node->nics->at[rail];
    json_int_t peers = 0, in_flight = 0;
    list_for_each (struct link, link, &node->links, in_node) {
        peers += link->rails[rail].lanes[PRIORITY_NORMAL].up;
        in_flight += (json_int_t)link->rails[rail].pace.in_flight;
    }
    return json_pack("{ss ss so sb sI sI sI sI sb}", "name", nic->name, "channel", channel_name(nic->channel),
                     "address", json_text_or_null(nic->address), "drained", nic->drained, "peers", peers,
                     "bytes_sent", (json_int_t)nic->traffic.sent, "bytes_received",
                     (json_int_t)nic->traffic.received, "bytes_in_flight", in_flight, "thread",
                     nic->thread != NULL);
}

json_t *nics_report(struct node *node)
{
    json_t *rows = json_array();
    for (unsigned rail = 0; *node->listen && rail < node->nics->count; rail++)
        json_array_append_new(rows, describe_nic(node, rail));
    return rows;
}
