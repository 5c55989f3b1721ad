/* A client's calls (proto/control.proto). */
#pragma once

#include <jansson.h>

#include "daemon/control/client.h"

struct call {
    struct client *client;
    uint64_t serial;
    const Ctl__Call *body;
    struct message *message;
};

/* Every handler answers its call once, now or later. */
void call_dispatch(struct client *client, struct message *message);

void reply_send(struct client *client, uint64_t serial, Ctl__Reply *reply);
/* Success, or a failure in the cause's own words. */
void reply_cause(struct client *client, uint64_t serial, enum cause cause);
void reply_failure(struct client *client, uint64_t serial, const struct failure *failure);
void reply_limit(const struct call *call, unsigned limit, const char *things, const char *remedy);
/* Describes the handles' regions, which are resolved. */
void reply_regions(struct client *client, uint64_t serial, const uint32_t *numbers, size_t count);

/* A call that waits for some state. It is dropped unanswered when its client closes. */
struct pending {
    struct client *client;
    uint64_t serial;
    struct list in_client;
    struct waiter waiter;
    bool (*answer)(struct pending *pending); /* returns false if it is too early */
    void (*free)(struct pending *pending);
};

void pending_start(struct pending *pending, const struct call *call, bool (*answer)(struct pending *),
                   void (*free_pending)(struct pending *));
void pending_drop_all(struct client *client);

/* register.c */
void call_register(const struct call *call);
/* grants.c */
void call_release(const struct call *call);
void call_share(const struct call *call);
void call_revoke(const struct call *call);
/* deposits.c */
void call_deposit(const struct call *call);
void call_fetch(const struct call *call);
void deposits_drop_client(struct client *client);
/* attach.c */
void call_attach(const struct call *call);
void call_query(const struct call *call);
/* report.c */
void call_report(const struct call *call);
void call_ping(const struct call *call);
json_t *report_status(struct node *node, const struct tenant *viewer);
/* Takes the report. */
void reply_report(struct client *client, uint64_t serial, json_t *report);
/* operate.c */
void call_operate(const struct call *call);
/* plans.c */
void call_explain(const struct call *call);
void call_set_costs(const struct call *call);
/* transfers.c */
json_t *report_transfers(struct node *node, const struct tenant *viewer);
