/* Pairs on one node. The daemon hands both libraries the same memory and the two ends of a socket, and steps
 * out. It makes a meeting for every request, and tells both in the same order, so both keep the first. */
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "client-lib/pairs/port.h"

#define BELLS_MAX 256

void meeting_ring(struct pair_state *state)
{
    /* If the socket is full, a bell is on its way. */
    if (state->socket >= 0)
        send(state->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void meeting_leave(struct pair_state *state, enum cause cause)
{
    shared_store(&state->words->sides[state->side].closed, cause);
    port_drop_fd(state->port, &state->socket);
    port_drop_fd(state->port, &state->process);
}

/* Returns false if the other rings unasked, which would keep this side from its work. */
static bool take_bells(struct pair_state *state)
{
    char bells[BELLS_MAX];
    ssize_t got = recv(state->socket, bells, sizeof(bells), MSG_DONTWAIT);
    state->bells_heard += (uint64_t)MAX(got, 0);
    return state->bells_heard <= state->bells_asked;
}

static bool is_abandoned(const struct pair_state *state)
{
    struct pollfd polled[] = {{state->socket, POLLRDHUP, 0}, {state->process, POLLIN, 0}};
    return poll(polled, ARRAY_SIZE(polled), 0) > 0;
}

void meeting_attend(struct pair_state *state)
{
    if (state->socket < 0)
        return;
    struct pair *pair = &state->pair;
    if (!take_bells(state)) {
        pair_break(pair);
        return;
    }
    bool abandoned = is_abandoned(state);
    if (!state->met && shared_load(&pair->other->joined)) {
        state->met = state->news = true;
        pair->in.limit = UINT64_MAX;
        pair->delivered = pair->closed_at;
    }
    port_watch(state);
    if (!abandoned)
        return;
    if (state->met || !state->known) {
        uint32_t why = shared_load(&pair->other->closed);
        pair_end(state, why == CAUSE_PROTOCOL || why == CAUSE_NO_MEMORY ? why : CAUSE_ENDPOINT_GONE);
    } else { /* nothing has been read, so the records move on to the next meeting */
        meeting_leave(state, CAUSE_NONE);
        port_ask_later(state);
    }
}

static int watch_descriptor(struct pair_state *state, int fd)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = state};
    return fd < 0 || epoll_ctl(state->port->events.fd, EPOLL_CTL_ADD, fd, &event) == 0 ? 0 : -errno;
}

/* Takes the socket and the process out of fds. */
static int join(struct pair_state *state, unsigned side, int fds[MEETING_FDS])
{
    struct pair *pair = &state->pair;
    state->socket = fds[MEETING_SOCKET];
    state->process = fds[MEETING_PROCESS];
    fds[MEETING_SOCKET] = fds[MEETING_PROCESS] = -1;
    int status = watch_descriptor(state, state->socket);
    if (status == 0)
        status = watch_descriptor(state, state->process);
    struct pair_words *words = status == 0 ? pair_map(fds[MEETING_MEMORY], 0) : NULL, *before = state->words;
    if (!words)
        return -ENOMEM;
    const uint8_t *records = pair->out.data;
    pair_use(state, words, side, !side);
    memcpy(pair->out.data, records, pair->out.position);
    pair_unmap(before);
    list_remove(&state->in_asking);
    state->bells_asked++; /* for the other's joining */
    shared_publish(&words->sides[side].joined, 1);
    meeting_ring(state);
    meeting_attend(state);
    return 0;
}

void meeting_accept(struct port *port, const struct note *note, int fds[MEETING_FDS], bool fds_lost)
{
    struct pair_state *state = pair_find(port, &note->address);
    if (state)
        meeting_attend(state);
    if (state && state->ending && !state->met && !state->known) {
        pair_free(state);
        state = NULL;
    }
    if (!state || (state->kind == PAIR_LOCAL && state->socket < 0 && !state->ending)) {
        int status = fds_lost ? -EMFILE : state ? 0 : pair_admit(port, &note->address, &state);
        if (status == 0)
            status = join(state, note->side & 1, fds);
        if (status < 0)
            port_refuse(port, &note->address, status);
        if (status < 0 && state)
            pair_end(state, CAUSE_NO_MEMORY);
    }
    for (size_t i = 0; i < MEETING_FDS; i++)
        port_drop_fd(port, &fds[i]);
}
