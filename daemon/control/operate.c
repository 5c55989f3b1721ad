/* What an operator does to a running daemon. */
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/config/keys.h"
#include "daemon/config/reload.h"
#include "daemon/control/call.h"
#include "daemon/rails/nics.h"

static int reload(struct node *node, const char *operand, json_t **report, struct failure *failure)
{
    (void)operand;
    node_unlock(node);
    int status = settings_reload(node, report, failure);
    node_lock(node);
    return status;
}

static int set_log_level(struct node *node, const char *level, json_t **report, struct failure *failure)
{
    struct options asked = {.log_level = log_level()};
    struct failure inner;
    (void)node;
    if (*level && setting_parse(key_find(NULL, "log-level").setting, &asked, level, &inner) < 0)
        return failure_set(failure, inner.cause, "log-level %s", inner.text);
    log_set_level(asked.log_level);
    *report = json_pack("{ss}", "log_level", log_level_names[asked.log_level]);
    return 0;
}

static int kick(struct node *node, const char *operand, json_t **report, struct failure *failure)
{
    char *end;
    uint64_t id = strtoull(operand, &end, 10);
    list_for_each (struct client, client, &node->clients, in_node) {
        if (*end || client->id != id || !client->intake.rings)
            continue;
        *report =
            json_pack("{sI si ss}", "client", (json_int_t)id, "pid", (int)client->pid, "job", client->job);
        client->kicked = true;
        client_expel(client, "an operator has kicked it");
        return 0;
    }
    return failure_set(failure, CAUSE_INVALID,
                       "there is no client '%.40s'; take an id from 'gpurdmactl clients'", operand);
}

static int set_drained(struct node *node, const char *rail, bool drained, json_t **report,
                       struct failure *failure)
{
    int status = nic_drain(node, rail, drained, failure);
    if (status == 0)
        *report = json_pack("{so}", "rails", nics_report(node));
    return status;
}

static int drain(struct node *node, const char *rail, json_t **report, struct failure *failure)
{
    return set_drained(node, rail, true, report, failure);
}

static int undrain(struct node *node, const char *rail, json_t **report, struct failure *failure)
{
    return set_drained(node, rail, false, report, failure);
}

void call_operate(const struct call *call)
{
    static const struct {
        const char *name;
        int (*run)(struct node *node, const char *operand, json_t **report, struct failure *failure);
    } verbs[] = {{"reload", reload},
                 {"log-level", set_log_level},
                 {"kick", kick},
                 {"drain", drain},
                 {"undrain", undrain}};

    const Ctl__Operate *asked = call->body->operate;
    struct failure failure;
    json_t *report = NULL;
    failure_set(&failure, CAUSE_VERSION, "gpurdmad %s does not know this verb; upgrade it", GPURDMA_VERSION);
    for (size_t i = 0; i < ARRAY_SIZE(verbs); i++) {
        if (!strcmp(asked->verb, verbs[i].name) &&
            verbs[i].run(call->client->node, asked->operand, &report, &failure) == 0) {
            reply_report(call->client, call->serial, report);
            return;
        }
    }
    reply_failure(call->client, call->serial, &failure);
}
