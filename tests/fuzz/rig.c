#include "daemon/peers/peers.h" /* first, since it sets uthash up */

#include <dirent.h>
#include <event2/event.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "daemon/control/control.h"
#include "daemon/memory/grant.h"
#include "daemon/memory/staging.h"
#include "daemon/pairs/mirror.h"
#include "proto/shm.h"
#include "tests/fuzz/rig.h"

#define TURNS_MAX 40
#define ROUNDS_TO_REST 100

const struct node_id own_id = {"the fuzzed node"}, peer_id = {"its peer"};

static char folder[PATH_MAX];

int socket_pair(int type, int *other)
{
    int ends[2];
    invariant(socketpair(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
    *other = ends[1];
    return ends[0];
}

void send_bytes(int socket, const void *bytes, size_t size)
{
    send(socket, bytes, size, MSG_NOSIGNAL);
}

void hang_up(int *socket)
{
    if (*socket >= 0)
        close(*socket);
    *socket = -1;
}

void token_of(const struct rig *rig, uint8_t secret, char text[TOKEN_TEXT_MAX])
{
    struct token token = {rig->node.cluster, secret == FAR_GRANT ? peer_id : own_id,
                          grant_of(secret),  REGION_BYTES,
                          .count = 2,        .address = PEER_ADDRESS};
    token_format(&token, text);
}

static bool run_engine_turn(struct node *node)
{
    struct epoll_event events[16];
    int count = epoll_wait(node->engine.epoll, events, ARRAY_SIZE(events), 0);
    node_lock(node);
    bool progress = engine_run_turn(node, events, count) || !list_empty(&node->mailbox.tasks) ||
                    !list_empty(&node->engine.postponed);
    node_unlock(node);
    return progress;
}

void rig_run(struct rig *rig)
{
    bool progress = true;
    for (int turn = 0; progress && turn < TURNS_MAX; turn++) {
        event_base_loop(rig->node.events, EVLOOP_NONBLOCK);
        progress = run_engine_turn(&rig->node);
        progress |= workers_catch_up();
        progress |= caller_attend(&rig->subject);
        progress |= caller_attend(&rig->bystander);
        progress |= far_attend(&rig->peer);
    }
}

static unsigned count_descriptors(void)
{
    unsigned count = 0;
    DIR *listing = opendir("/proc/self/fd");
    invariant(listing);
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

static void remove_folder(void)
{
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    if (listing)
        closedir(listing);
    rmdir(folder);
}

static void open_node(struct node *node)
{
    static char socket[PATH_MAX + 16], key[PATH_MAX + 16];
    static char *arguments[] = {"gpurdmad",
                                "--socket",
                                socket,
                                "--key-file",
                                key,
                                "--listen=127.0.0.1:0",
                                "--advertise=127.0.0.1:1",
                                "--verbs=no",
                                "--agent=off",
                                "--interfaces=none",
                                "--staging-bytes=2M",
                                "--peer-timeout=1h",
                                "--log-level=error"};
    snprintf(folder, sizeof(folder), "%s/fuzz-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    invariant(mkdtemp(folder) && atexit(remove_folder) == 0);
    snprintf(socket, sizeof(socket), "%s/socket", folder);
    snprintf(key, sizeof(key), "%s/key", folder);

    struct failure failure;
    invariant(keyfile_write(key, (uint8_t[KEYFILE_KEY_BYTES]){1}, &failure) == 0);
    options_read(&node->options, ARRAY_SIZE(arguments), arguments);
    pthread_mutex_init(&node->lock, NULL);
    node_lock(node);
    invariant(node_open(node, &failure) == 0);
    node->id = node->pairs->address.node = own_id; /* so that an input means the same in every run */
    pool_make(node);
    node_unlock(node);
}

static void set_up_bystander(struct rig *rig)
{
    struct caller *bystander = &rig->bystander;
    caller_connect(bystander, rig, false);
    caller_greet(bystander);
    for (uint32_t handle = PLAIN; handle <= STAGED; handle++)
        caller_share(bystander, handle, handle,
                     handle == READ_ONLY ? ACCESS_READ : ACCESS_READ | ACCESS_WRITE);
    caller_send(bystander, CALL(OPEN_LEASE, open_lease, BODY(Ctl__OpenLease, ctl__open_lease, LEASE)), NULL,
                0);
    caller_send(bystander,
                CALL(PUBLISH, publish, BODY(Ctl__Publish, ctl__publish, "theirs", 1, BYTES_OF(own_id))), NULL,
                0);
    /* The first export leaves the agent's ring behind. */
    Ctl__RegionSpec *gpu =
        BODY(Ctl__RegionSpec, ctl__region_spec, HANDLES_END, 1, .gpu = true, .may_stage = true,
             .export = BODY(Ctl__GpuExport, ctl__gpu_export, BYTES_OF(own_id), {64, (uint8_t[64]){0}}));
    caller_send(bystander, CALL(ADD, add, BODY(Ctl__Register, ctl__register, 1, &gpu)), NULL, 0);
    rig_run(rig);
    invariant(!bystander->refusals);
}

void rig_open(struct rig *rig)
{
    signal(SIGPIPE, SIG_IGN);
    open_node(&rig->node);
    lobby_open(&rig->lobby, &rig->node);
    caller_open(&rig->bystander);
    caller_open(&rig->subject);
    rig->peer = (struct far_side){.line = -1, .lanes = {-1, -1, -1}};
    rig->spare = shm_create("spare", PORT_BYTES);
    set_up_bystander(rig);
    clock_skip(60 * SECOND); /* past the wait for what may be restated */
    rig_run(rig);
    memcpy(rig->at_rest.used, rig->bystander.client->tenant->used, sizeof(rig->at_rest.used));
    rig->at_rest.grants = rig->node.registry->open_count;
}

static void attach_all(struct rig *rig)
{
    char token[TOKEN_TEXT_MAX];
    for (uint32_t handle = THEIR_PLAIN; handle <= THEIR_STAGED; handle++) {
        token_of(rig, handle - THEIR_PLAIN + PLAIN, token);
        caller_attach(&rig->subject, token, handle, 0);
    }
    token_of(rig, FAR_GRANT, token);
    caller_attach(&rig->subject, token, FAR_PLAIN, 0);
    caller_attach(&rig->subject, token, FAR_STAGED, 1);
}

void rig_begin(struct rig *rig)
{
    struct caller *subject = &rig->subject;
    rig->at_rest.descriptors = count_descriptors();
    random_restart();
    rig->node.names.last_serial = 0;
    rig->node.peers->keys.ring.psks[0].id = KEY_ID;

    Peer__Hello hello = far_hello();
    far_dial(rig);
    far_send(&rig->peer, PEER_MESSAGE(HELLO, hello, &hello));
    caller_connect(subject, rig, false);
    caller_greet(subject);
    rig_run(rig);
    for (unsigned priority = 0; priority < PRIORITY_COUNT; priority++)
        far_open_lane(rig, far_ticket(&rig->peer, priority));
    caller_share(subject, SUBJECT_GRANT, PLAIN, ACCESS_READ | ACCESS_WRITE);
    attach_all(rig);
    rig_run(rig);
    invariant(!subject->refusals && subject->client->handles.attached_count == HANDLES_END - THEIR_PLAIN);
}

/* Returns whether all are gone. */
static bool drop_links(struct node *node)
{
    struct failure failure;
    failure_set(&failure, CAUSE_UNREACHABLE, "the input has ended");
    node_lock(node);
    list_for_each (struct link, link, &node->links, in_node) {
        link->restart_until = 0;
        if (link->state != LINK_DOWN)
            connect_lose(link, &failure);
        else if (!ledger_is_used(link))
            link_free(link);
    }
    node_unlock(node);
    return list_empty(&node->links);
}

static bool is_at_rest(struct rig *rig)
{
    const struct node *node = &rig->node;
    return drop_links(&rig->node) && node->control->client_count == 1 && list_empty(&node->transfers) &&
           list_empty(&node->engine.waiters) && !node->pairs->port_count && !node->names.sites &&
           list_empty(&node->peers->pings);
}

static void check_bystander(struct rig *rig)
{
    struct caller *bystander = &rig->bystander;
    const struct rings *rings = (const struct rings *)bystander->rings.bytes;
    uint64_t *words = (uint64_t *)caller_region(bystander, PLAIN);
    words[0] = ~words[1];
    caller_submit(bystander,
                  (struct ring_request){.op = RING_COPY, .dst = PLAIN, .src = PLAIN, .dst_at = 8, .size = 8});
    rig_run(rig);
    invariant(rings->completed == bystander->submitted && words[0] == words[1]);
    invariant(!bystander->client->failed_requests && !bystander->client->closing &&
              !bystander->client->expelled);
    invariant(bystander->client->lease_count == 1 && bystander->client->names.published_count == 1);
    caller_check_canaries(bystander, true);
}

void rig_end(struct rig *rig)
{
    struct node *node = &rig->node;
    rig_run(rig);
    rig->bystander.stalled = false;
    hang_up(&rig->subject.socket);
    far_disconnect(&rig->peer);
    rig_run(rig);
    for (int round = 0; !is_at_rest(rig); round++) {
        invariant(round < ROUNDS_TO_REST);
        clock_skip(10 * SECOND);
        rig_run(rig);
        if (round > ROUNDS_TO_REST / 2)
            usleep(100 * 1000); /* files have threads of their own */
    }
    caller_disconnect(&rig->subject);
    caller_check_canaries(&rig->subject, false);
    check_bystander(rig);

    invariant(!memcmp(rig->at_rest.used, rig->bystander.client->tenant->used, sizeof(rig->at_rest.used)));
    invariant(node->registry->open_count == rig->at_rest.grants && !node->registry->restating_clients);
    invariant(!node->pool->slots_in_use && !rig->bystander.client->staged.slots.slots_in_use);
    invariant(count_descriptors() == rig->at_rest.descriptors);
}
