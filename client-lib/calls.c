#include "client-lib/calls.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client-lib/client.h"
#include "proto/process_order.h"

static void drop_outgoing(struct connection *connection)
{
    for (struct outgoing *outgoing; (outgoing = list_pop(&connection->outgoing, struct outgoing, link));)
        outgoing_free(outgoing);
}

static void flush(struct connection *connection)
{
    for (struct outgoing *outgoing; (outgoing = list_first(&connection->outgoing, struct outgoing, link));) {
        int status = outgoing_send(outgoing, connection->socket);
        if (status == -EAGAIN)
            return;
        if (status < 0) {
            /* Reading goes on, since a Goodbye may be waiting. */
            shutdown(connection->socket, SHUT_WR);
            drop_outgoing(connection);
            return;
        }
        outgoing_free(list_pop(&connection->outgoing, struct outgoing, link));
    }
}

/* Its caller has let go already, or cannot report a failure. */
static bool must_arrive(const Ctl__Call *body, size_t fd_count)
{
    switch (body->body_case) {
    case CTL__CALL__BODY_RELEASE:
    case CTL__CALL__BODY_REVOKE:
    case CTL__CALL__BODY_UNPUBLISH:
    case CTL__CALL__BODY_DEVICE:
        return true;
    case CTL__CALL__BODY_DEPOSIT:
    case CTL__CALL__BODY_SET_QUEUE:
        return fd_count == 0;
    default:
        return false;
    }
}

int call_start(gpurdma_client *client, Ctl__Call *body, const int *fds, size_t fd_count, struct call *call)
{
    struct connection *connection = &client->link.connection;
    if (connection->ended)
        return CALL_INTERRUPTED;
    body->serial = ++connection->serial;
    struct outgoing *outgoing;
    while (!(outgoing = outgoing_new(&body->base, fds, fd_count)) && errno == ENOMEM &&
           must_arrive(body, fd_count))
        poll(NULL, 0, MESSAGE_RETRY_MS);
    if (!outgoing)
        return fail_system(errno, "prepare a message to the daemon");
    if (call) {
        *call = (struct call){.serial = body->serial};
        list_append(&connection->calls, &call->link);
    }
    connection->unanswered++;
    process_order_release();
    __atomic_fetch_add(&client->requests.rings->messages_sent, 1, __ATOMIC_SEQ_CST);

    bool backed_up = !list_empty(&connection->outgoing);
    list_append(&connection->outgoing, &outgoing->link);
    if (backed_up)
        return 0;
    flush(connection);
    if (!list_empty(&connection->outgoing))
        eventfd_write(connection->wake, 1);
    return 0;
}

static void call_await(gpurdma_client *client, const struct call *call)
{
    while (!call->ended) {
        if (client->link.connection.pumped_by_caller) {
            pthread_mutex_unlock(&client->mutex);
            connection_pump(client, -1);
            pthread_mutex_lock(&client->mutex);
        } else {
            pthread_cond_wait(&client->changed, &client->mutex);
        }
    }
}

int call_exchange(gpurdma_client *client, Ctl__Call *body, const int *fds, size_t fd_count,
                  struct message *reply)
{
    struct call call = {0};
    pthread_mutex_lock(&client->mutex);
    int status = call_start(client, body, fds, fd_count, &call);
    if (status == 0)
        call_await(client, &call);
    pthread_mutex_unlock(&client->mutex);
    if (status != 0)
        return status;
    if (!call.reply.body)
        return CALL_INTERRUPTED;
    process_order_acquire();
    *reply = call.reply;
    return 0;
}

int reply_status(const Ctl__Reply *reply)
{
    if (reply->status == 0)
        return 0;
    int status = reply->status < 0 && reply->status != CALL_INTERRUPTED ? reply->status : -EIO;
    return fail(status, "%s", reply->error[0] ? reply->error : cause_text(reply->cause));
}

int fail_bad_reply(void)
{
    return fail(-EPROTO, "the daemon's reply is incomplete; check that the socket is gpurdmad's");
}

int call_daemon(gpurdma_client *client, Ctl__Call *body, const int *fds, size_t fd_count,
                struct message *reply)
{
    struct message received;
    int status = call_exchange(client, body, fds, fd_count, &received);
    if (status != 0)
        return status;
    status = reply_status(reply_body(&received));
    if (status == 0 && reply)
        *reply = received;
    else
        message_free(&received);
    return status;
}

static void end_call(gpurdma_client *client, struct call *call, struct list *sequels)
{
    list_remove(&call->link);
    call->ended = true;
    if (call->sequel)
        list_append(sequels, &call->link);
    else
        pthread_cond_broadcast(&client->changed);
}

static void end_connection(gpurdma_client *client, struct list *sequels)
{
    struct connection *connection = &client->link.connection;
    connection->ended = true;
    list_for_each (struct call, call, &connection->calls, link)
        end_call(client, call, sequels);
    pthread_cond_broadcast(&client->changed);
}

static void deliver(gpurdma_client *client, struct message *message, struct list *sequels)
{
    struct connection *connection = &client->link.connection;
    const Ctl__Reply *reply = reply_body(message);
    if (reply->goodbye) {
        connection->said_goodbye = true;
        connection->wait_ms = reply->goodbye->wait_ms;
        client->link.kicked = reply->goodbye->kicked;
        end_connection(client, sequels);
    } else if (connection->unanswered > 0) {
        connection->unanswered--;
    }
    list_for_each (struct call, call, &connection->calls, link) {
        if (call->serial == reply->serial) {
            call->reply = *message;
            end_call(client, call, sequels);
            return;
        }
    }
    message_free(message);
}

static void receive(gpurdma_client *client)
{
    struct connection *connection = &client->link.connection;
    struct list sequels;
    list_init(&sequels);
    /* Under the mutex, so that a forked child can tell whether the reader is whole. */
    pthread_mutex_lock(&client->mutex);
    while (!connection->ended) {
        struct message message;
        int status = message_read(&connection->reader, connection->socket, &ctl__reply__descriptor,
                                  MESSAGE_BYTES_MAX, &message);
        connection->starved = status == -ENOMEM;
        if (status == -EAGAIN || connection->starved)
            break;
        if (status < 0)
            end_connection(client, &sequels);
        else
            deliver(client, &message, &sequels);
    }
    pthread_mutex_unlock(&client->mutex);
    process_order_acquire();
    for (struct call *call; (call = list_pop(&sequels, struct call, link));)
        call->sequel(client, call);
}

void connection_pump(gpurdma_client *client, int timeout_ms)
{
    struct connection *connection = &client->link.connection;
    pthread_mutex_lock(&client->mutex);
    flush(connection);
    struct pollfd polled[] = {
        {.fd = connection->socket, .events = list_empty(&connection->outgoing) ? POLLIN : POLLIN | POLLOUT},
        {.fd = connection->wake, .events = POLLIN},
    };
    bool starved = connection->starved;
    pthread_mutex_unlock(&client->mutex);
    if (starved) {
        poll(NULL, 0, MESSAGE_RETRY_MS);
        receive(client);
        return;
    }
    if (poll(polled, ARRAY_SIZE(polled), timeout_ms) <= 0)
        return;
    eventfd_t count;
    if (polled[1].revents)
        eventfd_read(connection->wake, &count);
    if (polled[0].revents & ~POLLOUT)
        receive(client);
}

void connection_reset(struct connection *connection)
{
    if (connection->socket >= 0)
        close(connection->socket);
    drop_outgoing(connection);
    message_reader_free(&connection->reader);
    *connection = (struct connection){.socket = -1, .wake = connection->wake, .ended = true};
    list_init(&connection->calls);
    list_init(&connection->outgoing);
}
