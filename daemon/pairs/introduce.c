/* Introducing two ports of this node. Nothing is kept or queued: the asker repeats itself until it has an
 * answer, so a port's socket bounds the introductions that wait for it. */
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/control/socket.h"
#include "daemon/pairs/mirror.h"
#include "proto/shm.h"

static bool has_room(const struct port *port)
{
    struct pollfd polled = {.fd = port->line.fd, .events = POLLOUT};
    return poll(&polled, 1, 0) == 1 && polled.revents == POLLOUT;
}

static bool hand_over(struct port *port, const struct port *other, unsigned side, int memory, int socket)
{
    int fds[MEETING_FDS] = {memory, socket, socket_pidfd(other->client)};
    struct note note = {NOTE_MEETING, (uint8_t)side, .address = other->address};
    return port_tell(port, &note, fds, fds[MEETING_PROCESS] < 0 ? MEETING_FDS - 1 : MEETING_FDS);
}

static enum cause make_meeting(struct port *asker, struct port *asked)
{
    int ends[2], memory = shm_create("gpurdma-pair", PAIR_BYTES);
    if (memory < 0)
        return CAUSE_NO_MEMORY;
    bool made = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0;
    if (made) {
        if (hand_over(asked, asker, 1, memory, ends[1]) && hand_over(asker, asked, 0, memory, ends[0]))
            asker->node->counters.introductions++;
        close(ends[0]);
        close(ends[1]);
    }
    close(memory);
    return made ? CAUSE_NONE : CAUSE_NO_MEMORY;
}

void introduce(struct port *asker, const struct endpoint_address *address)
{
    struct port *asked = NULL;
    enum cause cause = port_find(asker->node, address, &asked);
    if (!cause && asked != asker && has_room(asked) && has_room(asker))
        cause = make_meeting(asker, asked);
    if (cause && cause != CAUSE_RETRY)
        port_tell(asker, &(struct note){NOTE_REFUSAL, .cause = (uint16_t)cause, .address = *address}, NULL,
                  0);
}

void refuse_remote(struct port *refuser, const struct endpoint_address *address, enum cause cause)
{
    /* Only a knock is refused, so a client cannot fill a connection with refusals. */
    if (!refuser->knocks)
        return;
    refuser->knocks--;
    struct pair_opening opening = {
        {ENTRY_REFUSAL, .cause = (uint16_t)cause}, .from = refuser->address, .to = *address};
    list_for_each (struct link, link, &refuser->node->links, in_node)
        if (address_is_on(address, &link->id) && trunk_choose_lane(link))
            send_entry(trunk_choose_lane(link), &opening.entry, sizeof(opening));
}

void pass_refusal(struct port *refuser, const struct note *refusal)
{
    uint16_t cause = refusal->cause == CAUSE_QUOTA ? CAUSE_QUOTA : CAUSE_NO_MEMORY;
    struct port *asker;
    if (port_find(refuser->node, &refusal->address, &asker) == CAUSE_NONE)
        port_tell(asker, &(struct note){NOTE_REFUSAL, .cause = cause, .address = refuser->address}, NULL, 0);
    else
        refuse_remote(refuser, &refusal->address, cause);
}
