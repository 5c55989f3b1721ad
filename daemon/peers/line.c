#include "daemon/peers/line.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <string.h>
#include <unistd.h>

#define UNSENT_MAX (4 * LINE_MESSAGE_MAX)

static void line_free(struct line *line)
{
    OPENSSL_clear_free(line, sizeof(*line));
}

/* Returns 0 with a message, -EAGAIN, or -EBADMSG. */
static int take_message(struct evbuffer *input, Peer__Message **message)
{
    uint32_t size;
    if (evbuffer_copyout(input, &size, sizeof(size)) != sizeof(size))
        return -EAGAIN;
    if (size > LINE_MESSAGE_MAX)
        return -EBADMSG;
    size_t total = sizeof(size) + size;
    if (evbuffer_get_length(input) < total)
        return -EAGAIN;
    const uint8_t *bytes = evbuffer_pullup(input, total);
    *message = bytes ? peer__message__unpack(NULL, size, bytes + sizeof(size)) : NULL;
    evbuffer_drain(input, total);
    return *message ? 0 : -EBADMSG;
}

static void on_readable(struct bufferevent *stream, void *context)
{
    struct line *line = context;
    Peer__Message *message;
    int status = 0;
    line->heard = line->dispatching = true;
    while (line->secured && line->stream &&
           (status = take_message(bufferevent_get_input(stream), &message)) == 0) {
        line->handler->received(line->owner, message);
        peer__message__free_unpacked(message, NULL);
    }
    line->dispatching = false;
    if (!line->stream)
        line_free(line);
    else if (status == -EBADMSG)
        line->handler->broken(line->owner, CAUSE_UNREACHABLE, "it sent a malformed message");
}

static void report_break(struct line *line)
{
    enum cause cause = CAUSE_UNREACHABLE;
    const char *why = "the connection was closed";
    for (unsigned long error; (error = bufferevent_get_openssl_error(line->stream));) {
        if (!line->secured && keys_mismatch(error))
            cause = CAUSE_WRONG_KEY;
        if (ERR_GET_LIB(error) == ERR_LIB_SSL && ERR_GET_REASON(error) != SSL_R_UNEXPECTED_EOF_WHILE_READING)
            why = ERR_reason_error_string(error) ?: "TLS failed";
    }
    ERR_clear_error();
    line->handler->broken(line->owner, cause, why);
}

static void on_event(struct bufferevent *stream, short what, void *context)
{
    struct line *line = context;
    if (!(what & BEV_EVENT_CONNECTED)) {
        report_break(line);
        return;
    }
    line->secured = keys_export(bufferevent_openssl_get_ssl(stream), &line->secret);
    if (!line->secured)
        line->handler->broken(line->owner, CAUSE_WRONG_KEY, "it did not use the cluster key");
    else if (line->handler->secured)
        line->handler->secured(line->owner);
}

/* The stream owns fd only if this succeeds. libevent frees ssl in either case. */
static struct bufferevent *open_stream(struct event_base *events, const struct cluster_keys *keys, int fd,
                                       bool dialer)
{
    SSL *ssl = SSL_new(keys->tls);
    if (!ssl)
        return NULL;
    /* No authority is trusted, so an acceptor that offers a certificate in place of the key fails. An
     * acceptor has no certificate and so cannot do without the key; if it verified, OpenSSL would refuse the
     * key too. */
    if (dialer)
        SSL_set_verify(ssl, SSL_VERIFY_PEER, NULL);
    return bufferevent_openssl_socket_new(events, fd, ssl,
                                          dialer ? BUFFEREVENT_SSL_CONNECTING : BUFFEREVENT_SSL_ACCEPTING,
                                          BEV_OPT_CLOSE_ON_FREE | BEV_OPT_DEFER_CALLBACKS);
}

struct line *line_open(struct event_base *events, const struct cluster_keys *keys, int fd, bool dialer,
                       const struct line_handler *handler, void *owner)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    struct line *line = OPENSSL_zalloc(sizeof(*line));
    if (!line || !(line->stream = open_stream(events, keys, fd, dialer))) {
        line_free(line);
        close(fd);
        return NULL;
    }
    line_hand_over(line, handler, owner);
    bufferevent_setcb(line->stream, on_readable, NULL, on_event, line);
    if (bufferevent_enable(line->stream, EV_READ | EV_WRITE) == 0)
        return line;
    line_close(line);
    return NULL;
}

void line_hand_over(struct line *line, const struct line_handler *handler, void *owner)
{
    line->handler = handler;
    line->owner = owner;
}

SSL *line_tls(const struct line *line)
{
    return bufferevent_openssl_get_ssl(line->stream);
}

void line_close(struct line *line)
{
    if (!line)
        return;
    bufferevent_free(line->stream);
    line->stream = NULL;
    if (!line->dispatching)
        line_free(line);
}

int line_pack(struct buffer *buffer, const Peer__Message *message)
{
    size_t size = peer__message__get_packed_size(message);
    if (size > LINE_MESSAGE_MAX)
        return -EMSGSIZE;
    uint32_t header = size;
    uint8_t *room = buffer_reserve(buffer, sizeof(header) + size);
    if (!room)
        return -ENOMEM;
    memcpy(room, &header, sizeof(header));
    buffer->tail += sizeof(header) + peer__message__pack(message, room + sizeof(header));
    return 0;
}

int line_write(struct line *line, const struct buffer *packed)
{
    if (evbuffer_get_length(bufferevent_get_output(line->stream)) > UNSENT_MAX)
        return -ENOBUFS;
    return bufferevent_write(line->stream, buffer_front(packed), buffer_size(packed)) == 0 ? 0 : -ENOMEM;
}

int line_send(struct line *line, const Peer__Message *message)
{
    struct buffer packed = {0};
    int status = line_pack(&packed, message);
    if (status == 0)
        status = line_write(line, &packed);
    buffer_free(&packed);
    return status;
}

void line_send_heartbeat(struct line *line, bool is_answer)
{
    Peer__Heartbeat heartbeat = PEER__HEARTBEAT__INIT;
    Peer__Message message = PEER__MESSAGE__INIT;
    heartbeat.is_answer = is_answer;
    message.body_case = PEER__MESSAGE__BODY_HEARTBEAT;
    message.heartbeat = &heartbeat;
    struct {
        uint32_t size;
        uint8_t bytes[16];
    } packed;
    packed.size = peer__message__pack(&message, packed.bytes);
    size_t size = sizeof(packed.size) + packed.size;
    if (evbuffer_get_length(bufferevent_get_output(line->stream)) == 0 &&
        SSL_write(line_tls(line), &packed, size) > 0)
        return;
    /* The stream repeats a write that has blocked, and reports one that has failed. */
    ERR_clear_error();
    bufferevent_write(line->stream, &packed, size);
}

void line_flush(struct line *line)
{
    struct evbuffer *output = bufferevent_get_output(line->stream);
    const uint8_t *bytes = evbuffer_pullup(output, -1);
    if (bytes &&
        SSL_write(bufferevent_openssl_get_ssl(line->stream), bytes, evbuffer_get_length(output)) <= 0)
        ERR_clear_error();
}
