#include "client-lib/ctl/connection.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/message.h"

#define COSTS_MAX 64
#define HELLO_TIMEOUT_S 3
#define ANSWER_TIMEOUT_S 30 /* a ping may have to resolve a name and dial */

static int explain(const struct connection *connection, int error, struct failure *failure)
{
    const char *remedy = "start gpurdmad, or name its socket with --socket or GPURDMA_SOCKET";
    if (error == -EAGAIN || error == -ETIMEDOUT)
        return failure_set(
            failure, CAUSE_DEADLINE,
            "the daemon at %s does not answer; check whether gpurdmad is stopped or overloaded",
            connection->path);
    if (error == -EACCES)
        remedy = "run as a user that may write to the socket";
    else if (error == -ECONNRESET || error == -EPIPE)
        remedy = "gpurdmad is stopping or turned the connection away, so see its log";
    failure_set(failure, CAUSE_NO_DAEMON, "no daemon serves %s: %s; %s", connection->path, strerror(-error),
                remedy);
    return -ECONNREFUSED;
}

static int check_reply(const struct connection *connection, const Ctl__Reply *reply, struct failure *failure)
{
    if (reply->status) {
        failure_set(failure, reply->cause, "%s", *reply->error ? reply->error : cause_text(reply->cause));
        return reply->status < 0 && reply->status > INT16_MIN ? reply->status : -EIO;
    }
    if (reply->serial != connection->serial)
        return explain(connection, reply->goodbye ? -ECONNRESET : -EBADMSG, failure);
    return 0;
}

static int take_answer(const struct connection *connection, const char *text, json_t **answer,
                       struct failure *failure)
{
    json_t *parsed = json_loads(text, 0, NULL);
    if (!json_is_object(parsed)) {
        json_decref(parsed);
        return failure_set(
            failure, CAUSE_VERSION,
            "the daemon at %s did not answer with a JSON object; use the gpurdmactl of its release",
            connection->path);
    }
    *answer = parsed;
    return 0;
}

static int exchange(struct connection *connection, Ctl__Call *call, time_t timeout_s, json_t **answer,
                    struct failure *failure)
{
    struct timeval timeout = {.tv_sec = timeout_s};
    struct message_reader reader = {0};
    struct message message = {0};
    call->serial = ++connection->serial;
    if (setsockopt(connection->socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)))
        return explain(connection, -errno, failure);
    int error = message_send(connection->socket, &call->base, NULL, 0);
    if (!error || error == -EPIPE) /* a daemon that hung up may have left its reason */
        error =
            message_read(&reader, connection->socket, &ctl__reply__descriptor, MESSAGE_BYTES_MAX, &message);
    message_reader_free(&reader);
    if (error)
        return explain(connection, error, failure);
    const Ctl__Reply *reply = (const Ctl__Reply *)message.body;
    error = check_reply(connection, reply, failure);
    if (!error && answer)
        error = take_answer(connection, reply->json, answer, failure);
    message_free(&message);
    return error;
}

static int connect_as_operator(const char *path)
{
    char admin[PATH_MAX];
    snprintf(admin, sizeof(admin), "%s" ADMIN_SUFFIX, path);
    int socket = socket_connect(admin);
    return socket >= 0 || socket == -EAGAIN || socket == -ETIMEDOUT ? socket : socket_connect(path);
}

int connection_open(struct connection *connection, const char *path, struct failure *failure)
{
    struct connection opened = {.path = path, .socket = connect_as_operator(path)};
    if (opened.socket < 0)
        return explain(&opened, opened.socket, failure);
    Ctl__Hello hello = CTL__HELLO__INIT;
    hello.oldest_version = CONTROL_VERSION_OLDEST;
    hello.newest_version = CONTROL_VERSION;
    hello.job = "gpurdmactl";
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_HELLO;
    call.hello = &hello;
    int error = exchange(&opened, &call, HELLO_TIMEOUT_S, NULL, failure);
    if (error)
        connection_close(&opened);
    else
        *connection = opened;
    return error;
}

void connection_close(struct connection *connection)
{
    close(connection->socket);
}

int connection_report(struct connection *connection, const char *topic, json_t **answer,
                      struct failure *failure)
{
    Ctl__Report report = CTL__REPORT__INIT;
    report.topic = (char *)topic;
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_REPORT;
    call.report = &report;
    return exchange(connection, &call, ANSWER_TIMEOUT_S, answer, failure);
}

int connection_ask(const char *path, const char *topic, json_t **answer, struct failure *failure)
{
    struct connection connection = {0};
    int error = connection_open(&connection, path, failure);
    if (error)
        return error;
    error = connection_report(&connection, topic, answer, failure);
    connection_close(&connection);
    return error;
}

int connection_operate(struct connection *connection, const char *verb, const char *operand, json_t **answer,
                       struct failure *failure)
{
    Ctl__Operate operate = CTL__OPERATE__INIT;
    operate.verb = (char *)verb;
    operate.operand = (char *)(operand ? operand : "");
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_OPERATE;
    call.operate = &operate;
    return exchange(connection, &call, ANSWER_TIMEOUT_S, answer, failure);
}

int connection_ping(struct connection *connection, const char *address, json_t **answer,
                    struct failure *failure)
{
    Ctl__Ping ping = CTL__PING__INIT;
    ping.address = (char *)address;
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_PING;
    call.ping = &ping;
    return exchange(connection, &call, ANSWER_TIMEOUT_S, answer, failure);
}

int connection_set_costs(struct connection *connection, json_t *costs, struct failure *failure)
{
    Ctl__Cost entries[COSTS_MAX], *pointers[COSTS_MAX];
    Ctl__SetCosts body = CTL__SET_COSTS__INIT;
    body.costs = pointers;
    const char *name;
    json_t *value;
    json_object_foreach (costs, name, value) {
        if (body.n_costs == COSTS_MAX)
            return failure_set(failure, CAUSE_TOO_BIG, "more than %d costs; set fewer at a time", COSTS_MAX);
        Ctl__Cost *entry = pointers[body.n_costs] = &entries[body.n_costs];
        ctl__cost__init(entry);
        entry->name = (char *)name;
        entry->value = json_number_value(value);
        body.n_costs++;
    }
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_SET_COSTS;
    call.set_costs = &body;
    return exchange(connection, &call, ANSWER_TIMEOUT_S, NULL, failure);
}
