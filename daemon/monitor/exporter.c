/* Answers GET /metrics, once for each connection. libevent's HTTP server cannot cap its connections, and
 * would let a scraper take the descriptors that clients need. */
#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/monitor/monitor.h"
#include "daemon/peers/address.h"
#include "daemon/peers/alarm.h"

#define VISITS_MAX 16
#define REQUEST_BYTES_MAX 8192
#define VISIT_LIMIT_S 10
#define PAUSE_MS 100 /* after a report, which holds the engine up; those who ask meanwhile share the next */

struct visit {
    struct exporter *exporter;
    struct bufferevent *stream; /* NULL if the place is free */
    struct event *deadline;
    bool waiting, head_only;
};

struct exporter {
    struct node *node;
    struct evconnlistener *listener;
    struct event *resuming, *pause;
    char address[ADDRESS_MAX];
    struct visit visits[VISITS_MAX];
    unsigned next; /* the place whose visit is ended if none is free */
};

static void end_visit(struct visit *visit)
{
    if (visit->stream)
        bufferevent_free(visit->stream);
    if (visit->deadline)
        event_free(visit->deadline);
    *visit = (struct visit){0};
}

static void after_deadline(evutil_socket_t fd, short what, void *visit)
{
    (void)fd, (void)what;
    end_visit(visit);
}

static void after_trouble(struct bufferevent *stream, short what, void *visit)
{
    (void)stream, (void)what;
    end_visit(visit);
}

static void after_writing(struct bufferevent *stream, void *visit)
{
    (void)stream;
    end_visit(visit);
}

static void answer(struct visit *visit, const char *status, const char *body, bool head_only)
{
    bufferevent_disable(visit->stream, EV_READ);
    bufferevent_setcb(visit->stream, NULL, after_writing, after_trouble, visit);
    evbuffer_add_printf(bufferevent_get_output(visit->stream),
                        "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                        "Content-Length: %zu\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n%s",
                        status, strlen(body), head_only ? "" : body);
}

static void answer_waiting(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct exporter *exporter = argument;
    bool any = false;
    for (size_t i = 0; i < VISITS_MAX; i++)
        any |= exporter->visits[i].waiting;
    if (!any)
        return;

    node_lock(exporter->node);
    char *text = metrics_text(exporter->node, NULL);
    node_unlock(exporter->node);
    for (struct visit *visit = exporter->visits; visit < exporter->visits + VISITS_MAX; visit++) {
        if (visit->waiting)
            answer(visit, text ? "200 OK" : "503 Service Unavailable", text ?: "out of memory\n",
                   visit->head_only);
        visit->waiting = false;
    }
    free(text);
    event_base_update_cache_time(exporter->node->events);
    alarm_set(exporter->pause, PAUSE_MS * MILLISECOND);
}

static void serve(struct visit *visit, const char *line)
{
    bool head = !strncmp(line, "HEAD ", 5);
    if (!head && strncmp(line, "GET ", 4) != 0) {
        answer(visit, "405 Method Not Allowed", "use GET /metrics\n", false);
        return;
    }
    const char *path = strchr(line, ' ') + 1;
    if (strncmp(path, "/metrics ", 9) != 0 && strncmp(path, "/metrics?", 9) != 0) {
        answer(visit, "404 Not Found", "use GET /metrics\n", head);
        return;
    }
    bufferevent_disable(visit->stream, EV_READ);
    visit->waiting = true;
    visit->head_only = head;
    if (!evtimer_pending(visit->exporter->pause, NULL))
        answer_waiting(-1, 0, visit->exporter);
}

static void read_request(struct bufferevent *stream, void *visit)
{
    char request[REQUEST_BYTES_MAX + 1] = "";
    ev_ssize_t length = evbuffer_copyout(bufferevent_get_input(stream), request, REQUEST_BYTES_MAX);
    if (strstr(request, "\n\r\n") || strstr(request, "\n\n"))
        serve(visit, request);
    else if (length == REQUEST_BYTES_MAX)
        answer(visit, "431 Request Header Fields Too Large", "send at most 8 KiB\n", false);
}

static struct visit *find_place(struct exporter *exporter)
{
    for (size_t i = 0; i < VISITS_MAX; i++)
        if (!exporter->visits[i].stream)
            return &exporter->visits[i];
    struct visit *visit = &exporter->visits[exporter->next++ % VISITS_MAX];
    end_visit(visit);
    return visit;
}

static void accept_visit(struct evconnlistener *listener, evutil_socket_t fd, struct sockaddr *from, int size,
                         void *argument)
{
    (void)listener, (void)from, (void)size;
    struct exporter *exporter = argument;
    struct event_base *events = exporter->node->events;
    struct visit *visit = find_place(exporter);
    *visit = (struct visit){exporter, bufferevent_socket_new(events, fd, BEV_OPT_CLOSE_ON_FREE),
                            .deadline = evtimer_new(events, after_deadline, visit)};
    if (!visit->stream)
        evutil_closesocket(fd);
    if (!visit->stream || !visit->deadline) {
        end_visit(visit);
        return;
    }
    alarm_set(visit->deadline, VISIT_LIMIT_S * SECOND);
    bufferevent_setcb(visit->stream, read_request, NULL, after_trouble, visit);
    bufferevent_enable(visit->stream, EV_READ);
}

static void pause_accepting(struct evconnlistener *listener, void *argument)
{
    evconnlistener_disable(listener);
    alarm_set(((struct exporter *)argument)->resuming, SECOND);
}

static void resume_accepting(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    evconnlistener_enable(((struct exporter *)argument)->listener);
}

static int listen_on(struct exporter *exporter, const char *text, struct failure *failure)
{
    struct address address;
    struct endpoints endpoints;
    int error = address_parse(text, &address) ? EAI_NONAME : address_resolve(&address, false, &endpoints);
    if (error)
        return failure_set(failure, CAUSE_INVALID, "metrics-listen %s: %s; give an address of this node",
                           text, gai_strerror(error));
    for (unsigned i = 0; i < endpoints.count && !exporter->listener; i++)
        exporter->listener =
            evconnlistener_new_bind(exporter->node->events, accept_visit, exporter,
                                    LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE,
                                    SOMAXCONN, &endpoints.at[i].any, (int)endpoint_size(&endpoints.at[i]));
    union endpoint bound;
    if (!exporter->listener ||
        getsockname(evconnlistener_get_fd(exporter->listener), &bound.any, &(socklen_t){sizeof(bound)}) < 0)
        return failure_set(failure, CAUSE_INVALID, "metrics-listen %s: %m; give another address or port",
                           text);
    endpoint_format(&bound, exporter->address);
    evconnlistener_set_error_cb(exporter->listener, pause_accepting);
    return 0;
}

int exporter_open(struct node *node, const char *address, struct exporter **opened, struct failure *failure)
{
    struct exporter *exporter = calloc(1, sizeof(*exporter));
    if (!exporter || !(exporter->resuming = evtimer_new(node->events, resume_accepting, exporter))) {
        free(exporter);
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    }
    exporter->node = node;
    if (!(exporter->pause = evtimer_new(node->events, answer_waiting, exporter))) {
        exporter_close(exporter);
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    }
    if (listen_on(exporter, address, failure) < 0) {
        exporter_close(exporter);
        return -EINVAL;
    }
    *opened = exporter;
    return 0;
}

static void stop_listening(struct exporter *exporter)
{
    if (exporter->listener)
        evconnlistener_free(exporter->listener);
    exporter->listener = NULL;
    event_del(exporter->resuming);
}

void exporter_close(struct exporter *exporter)
{
    if (!exporter)
        return;
    for (size_t i = 0; i < VISITS_MAX; i++)
        end_visit(&exporter->visits[i]);
    stop_listening(exporter);
    event_free(exporter->resuming);
    if (exporter->pause)
        event_free(exporter->pause);
    free(exporter);
}

const char *exporter_address(const struct exporter *exporter)
{
    return exporter && exporter->listener ? exporter->address : NULL;
}

static const struct setting settings[] = {
    {"metrics-listen", SETTING_TEXT, offsetof(struct options, metrics_listen), .value_name = "HOST:PORT",
     .check = options_check_address, .help = "where Prometheus may fetch /metrics; off without it"},
};

static void abandon(struct node *node, void *prepared)
{
    struct exporter *old = node->monitor->exporter;
    struct failure failure;
    exporter_close(prepared);
    if (old && !old->listener && listen_on(old, old->address, &failure) < 0)
        log_error("%s", failure.text);
}

static int prepare(struct node *node, const struct options *next, void **prepared, struct failure *failure)
{
    struct exporter *exporter = NULL, *old = node->monitor->exporter;
    bool opens = next->metrics_listen && !setting_equal(settings, &node->options, next);
    int status = opens ? exporter_open(node, next->metrics_listen, &exporter, failure) : 0;
    if (status < 0 && old) { /* it may be in the way itself, as when only the host changes, to a wildcard */
        stop_listening(old);
        if ((status = exporter_open(node, next->metrics_listen, &exporter, failure)) < 0)
            abandon(node, NULL);
    }
    *prepared = exporter;
    return status;
}

static void commit(struct node *node, const struct options *old, void *prepared)
{
    if (setting_equal(settings, old, &node->options))
        return;
    exporter_close(node->monitor->exporter);
    node->monitor->exporter = prepared;
}

const struct setting_table exporter_settings = {settings, ARRAY_SIZE(settings), .prepare = prepare,
                                                .commit = commit, .abandon = abandon};
