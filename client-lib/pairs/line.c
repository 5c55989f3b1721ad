/* A port's line to the daemon, and the events of all its descriptors. */
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client-lib/pairs/port.h"

#define EVENTS_MAX 64
#define LOOKS_MAX 256 /* a peer that rings without end must not keep the caller here */
#define RETRY_MIN (20 * MILLISECOND)
#define RETRY_MAX (320 * MILLISECOND)

static bool tell_daemon(struct port *port, const struct note *note)
{
    return port->line >= 0 && note_send(port->line, note, NULL, 0);
}

void port_ring_daemon(struct port *port)
{
    tell_daemon(port, &(struct note){.kind = NOTE_BELL});
}

void port_refuse(struct port *port, const struct endpoint_address *address, int status)
{
    enum cause cause = status == -EDQUOT ? CAUSE_QUOTA : CAUSE_NO_MEMORY;
    tell_daemon(port, &(struct note){NOTE_REFUSAL, .cause = cause, .address = *address});
}

static void retry_after(struct port *port, uint64_t delay)
{
    if (port->retry_set && port->retry_delay <= delay)
        return;
    port->retry_set = true;
    port->retry_delay = delay;
    alarm_set(port->progress, &port->retry, clock_now() + delay);
}

static bool send_request(struct pair_state *state)
{
    return tell_daemon(state->port, &(struct note){NOTE_MEET, .address = state->address});
}

void port_ask_later(struct pair_state *state)
{
    list_append(&state->port->asking, &state->in_asking);
    retry_after(state->port, RETRY_MIN);
}

void port_ask(struct pair_state *state)
{
    port_ask_later(state);
    send_request(state);
}

/* Those that do not fit the socket go first next time. */
static void ask_again(struct port *port)
{
    list_for_each (struct pair_state, state, &port->asking, in_asking) {
        if (!send_request(state)) {
            list_remove(&port->asking);
            list_append(&state->in_asking, &port->asking);
            return;
        }
    }
}

static bool needs_daemon(const struct pair_state *state)
{
    return !state->closed && !state->ending &&
           (state->kind == PAIR_MIRRORED || !list_empty(&state->in_asking));
}

static void interrupt_pairs(struct port *port)
{
    list_for_each (struct pair_state, state, &port->pairs, in_port) {
        if (needs_daemon(state)) {
            state->pair.interruptions++;
            state->pair.interrupted_by = CAUSE_DAEMON_LOST;
            port_report(state);
        }
    }
}

static void retry(struct alarm *alarm)
{
    struct port *port = container_of(alarm, struct port, retry);
    port->retry_set = false;
    port_look(port);
    ask_again(port);
    pthread_mutex_lock(&port->client->mutex);
    bool lost = port->client->link.state == LINK_DOWN && port->next_line < 0;
    pthread_mutex_unlock(&port->client->mutex);
    if (lost && port->line < 0)
        interrupt_pairs(port);
    if (!list_empty(&port->asking) || (port->line < 0 && !port->disowned))
        retry_after(port, MIN(2 * port->retry_delay, RETRY_MAX));
}

static void take_hello(struct port *port, const struct note *hello)
{
    port->disowned = hello->cause                                     ? hello->cause
                     : address_equal(&hello->address, &port->address) ? CAUSE_NONE
                                                                      : CAUSE_DAEMON_LOST;
    slot_set_clear(&port->words->news);
    for (uint32_t slot = 0; slot < port->slots_used; slot++)
        slot_refresh(port, slot);
    list_for_each (struct pair_state, state, &port->pairs, in_port)
        if (port->disowned && needs_daemon(state))
            pair_end(state, port->disowned);
    port_ring_daemon(port);
    ask_again(port);
}

static void take_knock(struct port *port, const struct endpoint_address *address)
{
    struct pair_state *state = pair_find(port, address);
    int status = state ? 0 : pair_admit(port, address, &state);
    if (status < 0)
        port_refuse(port, address, status);
}

static void take_refusal(struct port *port, const struct note *refusal)
{
    struct pair_state *state = pair_find(port, &refusal->address);
    if (!state || state->kind != PAIR_LOCAL)
        return;
    meeting_attend(state);
    if (!state->met)
        pair_end(state, refusal->cause);
}

/* Returns what recvmsg does. */
static ssize_t read_note(struct port *port)
{
    alignas(struct cmsghdr) char control[CMSG_SPACE(MEETING_FDS * sizeof(int))];
    struct note note;
    struct iovec piece = {&note, sizeof(note)};
    struct msghdr message = {
        .msg_iov = &piece, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)};
    ssize_t got = recvmsg(port->line, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (got != sizeof(note))
        return got;
    int fds[MEETING_FDS] = {-1, -1, -1};
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header)
        memcpy(fds, CMSG_DATA(header), MIN(header->cmsg_len - CMSG_LEN(0), sizeof(fds)));
    if (note.kind == NOTE_HELLO)
        take_hello(port, &note);
    else if (note.kind == NOTE_MEETING)
        meeting_accept(port, &note, fds, message.msg_flags & MSG_CTRUNC);
    else if (note.kind == NOTE_KNOCK)
        take_knock(port, &note.address);
    else if (note.kind == NOTE_REFUSAL)
        take_refusal(port, &note);
    return got;
}

/* Returns whether the line is still open. A reset is reported ahead of the notes that came before it. */
static bool read_notes(struct port *port)
{
    ssize_t got;
    while ((got = read_note(port)) > 0 || (got < 0 && errno == ECONNRESET))
        continue;
    return got < 0;
}

static void attend_line(struct port *port)
{
    bool open = port->line >= 0 && read_notes(port);
    pthread_mutex_lock(&port->client->mutex);
    int next = port->next_line;
    port->next_line = -1;
    pthread_mutex_unlock(&port->client->mutex);
    if (open && next < 0)
        return;
    port_drop_fd(port, &port->line);
    port->line = next;
    if (next < 0)
        retry_after(port, RETRY_MAX);
}

void port_look(struct port *port)
{
    struct epoll_event events[EVENTS_MAX];
    port->looked_at = port->polls;
    shared_publish(&port->words->notes, 0);
    for (unsigned looks = 0; looks < LOOKS_MAX; looks++) {
        int count = epoll_wait(port->events.fd, events, EVENTS_MAX, 0);
        bool line = false;
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr)
                meeting_attend(events[i].data.ptr);
            else
                line = true;
        }
        if (line) /* last, since it may free pairs */
            attend_line(port);
        if (count <= 0)
            return;
    }
    shared_store(&port->words->notes, 1);
}

static void on_events(struct fd_watch *watch, uint32_t events)
{
    (void)events;
    struct port *port = container_of(watch, struct port, events);
    port_look(port);
    progress_rouse(port->progress);
}

void port_drop_fd(struct port *port, int *fd)
{
    if (*fd < 0)
        return;
    /* Closing alone would neither unwatch nor hang up while a forked child has the descriptor. */
    epoll_ctl(port->events.fd, EPOLL_CTL_DEL, *fd, NULL);
    shutdown(*fd, SHUT_RDWR);
    close(*fd);
    *fd = -1;
}

void line_init(struct port *port)
{
    port->line = port->next_line = -1;
    port->events.ready = on_events;
    port->retry.fire = retry;
}
