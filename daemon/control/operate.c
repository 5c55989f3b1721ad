/* What an operator does to a running daemon. */
#include <string.h>

#include "daemon/config/reload.h"
#include "daemon/control/call.h"

static int reload(struct node *node, const char *operand, json_t **report, struct failure *failure)
{
    (void)operand;
    node_unlock(node);
    int status = settings_reload(node, report, failure);
    node_lock(node);
    return status;
}

void call_operate(const struct call *call)
{
    static const struct {
        const char *name;
        int (*run)(struct node *node, const char *operand, json_t **report, struct failure *failure);
    } verbs[] = {{"reload", reload}};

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
