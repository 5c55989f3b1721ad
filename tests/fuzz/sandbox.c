/* What the linker puts in place of the product's calls (FUZZ_WRAPPED), so that an input reaches no network
 * whatever addresses it names, and does the same each time. */
#include <errno.h>
#include <event2/bufferevent_ssl.h>
#include <netdb.h>
#include <openssl/ssl.h>
#include <pwd.h>
#include <string.h>

#include "daemon/peers/keys.h"
#include "daemon/peers/peers.h"
#include "tests/fuzz/fuzz.h"

#pragma clang diagnostic ignored "-Wmissing-prototypes"

__typeof__(clock_gettime) __real_clock_gettime;
__typeof__(getaddrinfo) __real_getaddrinfo;

static uint64_t now = 1000 * SECOND;
static uint8_t next_random;
static struct list queued_work = {&queued_work, &queued_work};
static struct node *working_node;

void clock_skip(uint64_t nanoseconds)
{
    __atomic_fetch_add(&now, nanoseconds, __ATOMIC_RELAXED);
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    if (clock != CLOCK_MONOTONIC)
        return __real_clock_gettime(clock, time);
    uint64_t reading = __atomic_add_fetch(&now, 100, __ATOMIC_RELAXED);
    *time = (struct timespec){(time_t)(reading / SECOND), (long)(reading % SECOND)};
    return 0;
}

int __wrap_connect(int fd, const struct sockaddr *address, socklen_t size)
{
    (void)fd, (void)address, (void)size;
    errno = ECONNREFUSED;
    return -1;
}

int __wrap_getaddrinfo(const char *host, const char *port, const struct addrinfo *hints,
                       struct addrinfo **found)
{
    struct addrinfo numeric = *hints;
    numeric.ai_flags |= AI_NUMERICHOST;
    return __real_getaddrinfo(host, port, &numeric, found);
}

/* A name service may be on the network. */
int __wrap_getpwnam_r(const char *name, struct passwd *entry, char *room, size_t size, struct passwd **found)
{
    (void)name, (void)entry, (void)room, (void)size;
    *found = NULL;
    return 0;
}

void random_restart(void)
{
    next_random = 1;
}

void __wrap_random_fill(void *buffer, size_t size)
{
    memset(buffer, next_random, size);
    next_random += 2;
}

void __wrap_work_start(struct node *node, struct work *work, void (*run)(struct work *),
                       void (*done)(struct work *))
{
    working_node = node;
    work->run = run;
    work->done = done;
    list_append(&queued_work, &work->finished.link);
}

bool workers_catch_up(void)
{
    bool any = !list_empty(&queued_work);
    for (struct work *work; (work = list_pop(&queued_work, struct work, finished.link));) {
        work->run(work);
        node_lock(working_node);
        work->done(work);
        node_unlock(working_node);
    }
    return any;
}

struct bufferevent *__wrap_bufferevent_openssl_socket_new(struct event_base *events, int fd, SSL *ssl,
                                                          enum bufferevent_ssl_state state, int options)
{
    (void)state;
    SSL_free(ssl);
    struct bufferevent *stream = bufferevent_socket_new(events, fd, options);
    /* An event without a callback is dropped, and the line sets its own before this one is delivered. */
    bufferevent_setcb(stream, NULL, NULL, (bufferevent_event_cb)(void (*)(void))abort, NULL);
    bufferevent_trigger_event(stream, BEV_EVENT_CONNECTED, BEV_TRIG_DEFER_CALLBACKS);
    return stream;
}

SSL *__wrap_bufferevent_openssl_get_ssl(struct bufferevent *stream)
{
    return (SSL *)stream;
}

int __wrap_SSL_write(SSL *ssl, const void *bytes, int size)
{
    return bufferevent_write((struct bufferevent *)ssl, bytes, (size_t)size) == 0 ? size : -1;
}

bool __wrap_keys_export(SSL *ssl, struct session_secret *secret)
{
    (void)ssl;
    *secret = (struct session_secret){.id = SESSION_ID};
    return true;
}

uint32_t __wrap_keys_used(const SSL *ssl)
{
    (void)ssl;
    return KEY_ID;
}
