#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/control/control.h"
#include "daemon/control/socket.h"
#include "daemon/memory/grant.h"
#include "proto/shm.h"
#include "tests/fuzz/rig.h"

/* The shared regions lie in one file, with guards around them that share their pages. */
#define GUARD_BYTES 1024
#define MEMORY_BYTES (region_offset(STAGED))
#define CANARY 0xc5

static uint64_t region_offset(uint32_t handle)
{
    return GUARD_BYTES + (handle - PLAIN) * (REGION_BYTES + GUARD_BYTES);
}

uint8_t *caller_region(const struct caller *caller, uint32_t handle)
{
    return caller->memory.bytes + region_offset(handle);
}

static bool is_untouched(const uint8_t *bytes, size_t size)
{
    return bytes[0] == CANARY && !memcmp(bytes, bytes + 1, size - 1);
}

void caller_check_canaries(const struct caller *caller, bool bounds)
{
    for (uint32_t handle = PLAIN; handle <= STAGED; handle++)
        invariant(is_untouched(caller_region(caller, handle) - GUARD_BYTES, GUARD_BYTES));
    invariant(is_untouched(caller_region(caller, READ_ONLY), REGION_BYTES));
    const uint8_t *bounded = caller_region(caller, BOUNDED);
    uint64_t end = BOUNDS_OFFSET + BOUNDS_BYTES;
    invariant(!bounds ||
              (is_untouched(bounded, BOUNDS_OFFSET) && is_untouched(bounded + end, REGION_BYTES - end)));
}

static struct shared shared_new(uint64_t size)
{
    struct shared shared = {shm_create("fuzz", size), NULL};
    invariant(shared.fd >= 0 && (shared.bytes = shm_map(shared.fd, 0, size)));
    return shared;
}

static void wipe(int fd, uint64_t size)
{
    invariant(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, (off_t)size) == 0);
}

static struct device_map queue_map(void)
{
    return device_map(QUEUES, QUEUE_DEPTH, HANDLES_END);
}

void caller_open(struct caller *caller)
{
    *caller = (struct caller){.socket = -1,
                              .doorbell = -1,
                              .notes = -1,
                              .rings = shared_new(sizeof(struct rings)),
                              .bounce = shared_new(sizeof(struct bounce)),
                              .memory = shared_new(MEMORY_BYTES),
                              .queues = shared_new(queue_map().bytes),
                              .port = shared_new(PORT_BYTES),
                              .arena = shm_create("arena", ARENA_BYTES)};
    memset(caller->memory.bytes, CANARY, MEMORY_BYTES);
}

void caller_connect(struct caller *caller, struct rig *rig, bool admin)
{
    struct bounce *bounce = (struct bounce *)caller->bounce.bytes;
    memset(caller->rings.bytes, 0, 4 * RING_LINE_BYTES);
    memset(caller->queues.bytes, 0, queue_map().bytes);
    memset(caller_region(caller, PLAIN), 0, REGION_BYTES);
    bounce->posted = bounce->done = 0;
    wipe(caller->arena, ARENA_BYTES);

    int daemon_end;
    caller->socket = socket_pair(SOCK_STREAM, &daemon_end);
    socket_serve(&rig->node, daemon_end,
                 admin ? rig->node.control->admin_socket : rig->node.control->main_socket);
    caller->client = client_ref(container_of(rig->node.clients.prev, struct client, in_node));
}

/* Every request that the daemon took has ended exactly once. */
static void check_completions(const struct caller *caller)
{
    const struct rings *rings = (const struct rings *)caller->rings.bytes;
    uint32_t requests = 0, taken = caller->client->intake.taken;
    invariant(taken <= caller->submitted);
    for (uint32_t i = 0; i < taken; i++)
        requests += !(rings->submissions[i] & RING_CANCEL);
    invariant(caller->client->closed && caller->client->intake.completed == requests);
    for (uint32_t i = 0; i < requests; i++) {
        const struct ring_result *result = &rings->results[ring_slot(rings->completions[i])];
        invariant(result->status == cause_status(result->cause) && result->cause != CAUSE_RETRY);
    }
}

void caller_disconnect(struct caller *caller)
{
    struct node *node = caller->client->node;
    check_completions(caller);
    node_lock(node);
    client_unref(caller->client);
    node_unlock(node);
    if (caller->notes >= 0)
        wipe(caller->port.fd, PORT_BYTES);
    hang_up(&caller->doorbell);
    hang_up(&caller->notes);
    message_reader_free(&caller->reader);
    *caller = (struct caller){.socket = -1,
                              .doorbell = -1,
                              .notes = -1,
                              .rings = caller->rings,
                              .bounce = caller->bounce,
                              .memory = caller->memory,
                              .queues = caller->queues,
                              .port = caller->port,
                              .arena = caller->arena};
}

void caller_send(struct caller *caller, const Ctl__Call *call, const int *fds, size_t fd_count)
{
    ((struct rings *)caller->rings.bytes)->messages_sent++;
    message_send(caller->socket, &call->base, fds, fd_count);
}

void caller_greet(struct caller *caller)
{
    caller_send(
        caller,
        CALL(HELLO, hello, BODY(Ctl__Hello, ctl__hello, CONTROL_VERSION, CONTROL_VERSION, .rings = true)),
        (int[]){caller->rings.fd, caller->arena}, 2);
    caller_send(caller, CALL(SET_BOUNCE, set_bounce, BODY(Ctl__SetBounce, ctl__set_bounce, )),
                &caller->bounce.fd, 1);

    Ctl__RegionSpec specs[QUEUE_MEMORY], *pointers[QUEUE_MEMORY];
    for (uint32_t handle = PLAIN; handle <= QUEUE_MEMORY; handle++) {
        Ctl__RegionSpec *spec = pointers[handle - 1] = &specs[handle - 1];
        ctl__region_spec__init(spec);
        spec->handle = handle;
        spec->size = handle == QUEUE_MEMORY ? queue_map().bytes : REGION_BYTES;
        spec->may_stage = handle == STAGED;
        spec->shared = handle != STAGED;
        spec->shared_offset = handle < STAGED ? region_offset(handle) : 0;
        spec->read_only = handle == READ_ONLY;
    }
    int memory = caller->memory.fd;
    caller_send(caller, CALL(ADD, add, BODY(Ctl__Register, ctl__register, QUEUE_MEMORY, pointers)),
                (int[]){memory, memory, memory, caller->queues.fd}, 4);
}

struct grant_id grant_of(uint8_t secret)
{
    struct grant_id id;
    grant_id_from_secret((uint8_t[GRANT_SECRET_BYTES]){secret}, &id);
    return id;
}

void caller_share(struct caller *caller, uint8_t secret, uint32_t handle, unsigned access)
{
    uint8_t bytes[GRANT_SECRET_BYTES] = {secret};
    uint64_t bounds[] = {BOUNDS_OFFSET, BOUNDS_BYTES};
    caller_send(
        caller,
        CALL(SHARE, share,
             BODY(Ctl__Share, ctl__share, .n_handles = 1, .handles = &handle, .access = access,
                  .secret = BYTES_OF(bytes), .n_bounds = handle == BOUNDED ? 2 : 0, .bounds = bounds)),
        NULL, 0);
}

void caller_attach(struct caller *caller, const char *token, uint32_t handle, uint32_t member)
{
    caller_send(
        caller,
        CALL(ATTACH, attach, BODY(Ctl__Attach, ctl__attach, (char *)token, 1, &handle, 1, &member, true)),
        NULL, 0);
}

/* A region's index in the set is its handle. */
void caller_open_queues(struct caller *caller)
{
    uint32_t regions[HANDLES_END];
    for (uint32_t i = 0; i < HANDLES_END; i++)
        regions[i] = i;
    Ctl__Device *device =
        BODY(Ctl__Device, ctl__device, .format = DEVICE_FORMAT, .memory = QUEUE_MEMORY, .queues = QUEUES,
             .depth = QUEUE_DEPTH, .region_count = HANDLES_END, .n_regions = HANDLES_END, .regions = regions);
    caller_send(caller, CALL(DEVICE, device, device), NULL, 0);
    device->step = CTL__DEVICE__STEP__START;
    caller_send(caller, CALL(DEVICE, device, device), NULL, 0);
}

static const uint8_t port_secret[ENDPOINT_SECRET_BYTES] = {SUBJECT_GRANT};

struct endpoint_address own_endpoint(void)
{
    struct endpoint_address address = {.node = own_id};
    struct grant_id hash = grant_of(port_secret[0]);
    memcpy(&address.endpoint, &hash, sizeof(address.endpoint));
    address_set_host(&address, "127.0.0.1", 1);
    address_seal(&address);
    return address;
}

/* Its first slot is a pair with the peer's endpoint. */
void caller_open_port(struct caller *caller)
{
    if (caller->notes >= 0)
        return;
    struct pair_words *pair = (struct pair_words *)(caller->port.bytes + slot_offset(0));
    pair->mirror.nonce = 1;
    pair->mirror.address = far_endpoint();
    ((struct port_words *)caller->port.bytes)->slots_used = 1;

    int daemon_end;
    caller->notes = socket_pair(SOCK_SEQPACKET, &daemon_end);
    caller_send(
        caller,
        CALL(OPEN_PORT, open_port, BODY(Ctl__OpenPort, ctl__open_port, PAIR_VERSION, BYTES_OF(port_secret))),
        (int[]){caller->port.fd, daemon_end}, 2);
    close(daemon_end);
}

void caller_submit_id(struct caller *caller, uint64_t id)
{
    struct rings *rings = (struct rings *)caller->rings.bytes;
    rings->submissions[caller->submitted++ % RING_SUBMISSIONS] = id;
    rings->submitted = caller->submitted;
    eventfd_write(caller->doorbell, 1);
}

void caller_submit(struct caller *caller, struct ring_request request)
{
    ring_write((struct rings *)caller->rings.bytes, ring_slot(++caller->last_id), &request);
    caller_submit_id(caller, caller->last_id);
}

void caller_post(struct caller *caller, unsigned queue, struct device_entry entry)
{
    struct device_entry *entries = (struct device_entry *)(caller->queues.bytes + queue_map().entries);
    uint32_t number = caller->posted[queue]++;
    entry.header.tag = device_tag(number, QUEUE_DEPTH);
    entries[queue * QUEUE_DEPTH + number % QUEUE_DEPTH] = entry;
}

static void check_reply(struct caller *caller, struct message *message)
{
    const Ctl__Reply *reply = (const Ctl__Reply *)message->body;
    invariant(reply->status == cause_status(reply->cause) && (!reply->status || *reply->error));
    caller->refusals += reply->status != 0;
    if (reply->welcome && caller->doorbell < 0)
        caller->doorbell = message_take_fd(message, 0);
    struct token token;
    invariant(!*reply->token || token_parse(reply->token, &token) == CAUSE_NONE);
    json_t *json = *reply->json ? json_loads(reply->json, 0, NULL) : json_null();
    invariant(json);
    json_decref(json);
}

static bool read_replies(struct caller *caller)
{
    bool any = false;
    while (caller->socket >= 0) {
        struct message message;
        int status = message_read(&caller->reader, caller->socket, &ctl__reply__descriptor, MESSAGE_BYTES_MAX,
                                  &message);
        invariant(status != -EBADMSG);
        if (status < 0)
            break;
        check_reply(caller, &message);
        message_free(&message);
        any = true;
    }
    return any;
}

/* The library would refuse a job that leaves its region, and the daemon must not make one. */
static void check_job(const struct caller *caller, const struct bounce_job *job)
{
    const struct handle *handle = handle_find(&caller->client->handles, job->handle);
    struct extent extent;
    invariant(job->extent_bytes <= EXTENT_BYTES_MAX);
    invariant(range_fits(job->slots_offset, job->size, BOUNCE_SLOTS * BOUNCE_SLOT_BYTES));
    if (handle && handle->own)
        invariant(extent_decode(job->extent, job->extent_bytes, job->size, handle->own->size, &extent) ==
                  CAUSE_NONE);
}

static bool do_staged_jobs(struct caller *caller)
{
    struct bounce *bounce = (struct bounce *)caller->bounce.bytes;
    if (caller->stalled || bounce->done == bounce->posted)
        return false;
    while (bounce->done != bounce->posted) {
        struct bounce_job *job = &bounce->jobs[bounce->done++ % BOUNCE_JOBS];
        check_job(caller, job);
        job->cause = caller->staged_answer;
    }
    eventfd_write(caller->doorbell, 1);
    return true;
}

bool caller_attend(struct caller *caller)
{
    if (!caller->client)
        return false;
    bool replies = read_replies(caller);
    return do_staged_jobs(caller) || replies;
}
