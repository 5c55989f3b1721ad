/* A connection to the daemon without rings, for questions that it answers with JSON. */
#pragma once

#include <jansson.h>

#include "proto/cause.h"
#include "proto/control.pb-c.h"

struct connection {
    const char *path;
    int socket;
    uint64_t serial;
};

/* It is to the admin socket beside the path, if this user may use that. No call waits for long, even if the
 * daemon is frozen. */
int connection_open(struct connection *connection, const char *path, struct failure *failure);
void connection_close(struct connection *connection);
/* The answer is an object, and the caller's. */
int connection_report(struct connection *connection, const char *topic, json_t **answer,
                      struct failure *failure);
/* A report, over a connection of its own. */
int connection_ask(const char *path, const char *topic, json_t **answer, struct failure *failure);
/* The operand may be NULL. */
int connection_operate(struct connection *connection, const char *verb, const char *operand, json_t **answer,
                       struct failure *failure);
int connection_ping(struct connection *connection, const char *address, json_t **answer,
                    struct failure *failure);
/* Takes an object of numbers, by their names. */
int connection_set_costs(struct connection *connection, json_t *costs, struct failure *failure);
