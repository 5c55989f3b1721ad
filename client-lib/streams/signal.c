/* The host looks at the word, even for a stream: one that waited for it itself could not be let go. */
#include "client-lib/streams/signal.h"

#include <stdlib.h>
#include <string.h>

#include "client-lib/options.h"
#include "client-lib/streams/deferred.h"
#include "client-lib/submit.h"

#define WATCH_AFTER MILLISECOND /* a shorter wait spares the daemons the watch */

struct awaited {
    gpurdma_region *region, *sender;
    uint64_t offset, value;
};

/* It stays until its watch has ended too. */
struct signal_wait {
    struct list link;
    struct sequel sequel;
    struct streams *streams;
    struct awaited awaited;
    struct local *local; /* NULL once it has ended */
    gpurdma_request watch;
    uint64_t watch_at;
};

static uint64_t word_of(const struct awaited *awaited)
{
    return __atomic_load_n((uint64_t *)((uint8_t *)awaited->region->address + awaited->offset),
                           __ATOMIC_ACQUIRE);
}

/* A signal that came before the failure still counts. */
static void end_wait(struct signal_wait *wait, enum cause cause, uint64_t word)
{
    gpurdma_client *client = wait->streams->client;
    wait->local->data = word;
    local_end(&client->progress, wait->local, word >= wait->awaited.value ? CAUSE_NONE : cause);
    wait->local = NULL;
    if (wait->watch)
        gpurdma_cancel(client, wait->watch);
    progress_rouse(&client->progress);
}

static void lose_sender(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    struct signal_wait *wait = container_of(sequel, struct signal_wait, sequel);
    wait->watch = 0;
    if (wait->local)
        end_wait(wait, cause_of_status(completion->status, completion->cause), word_of(&wait->awaited));
}

static void watch_sender(struct signal_wait *wait)
{
    struct gpurdma_copy_opts opts = progress_opts(&wait->streams->client->progress, &wait->sequel);
    int status = gpurdma_watch(wait->awaited.sender, &opts, &wait->watch);
    if (status < 0 && status != -EAGAIN)
        end_wait(wait, cause_of_status(status, gpurdma_last_error()), word_of(&wait->awaited));
}

static void look(struct signal_wait *wait)
{
    bool has_no_daemon =
        __atomic_load_n(&wait->streams->client->requests.mode, __ATOMIC_RELAXED) == REQUESTS_REFUSED;
    uint64_t word = word_of(&wait->awaited);
    if (word >= wait->awaited.value || has_no_daemon)
        end_wait(wait, CAUSE_DAEMON_LOST, word);
    else if (wait->awaited.sender && !wait->watch && clock_now() >= wait->watch_at)
        watch_sender(wait);
}

bool signal_waits_poll(struct streams *streams)
{
    bool worked = false;
    list_for_each (struct signal_wait, wait, &streams->signal_waits, link) {
        if (wait->local) {
            look(wait);
            worked |= !wait->local;
        }
        if (!wait->local && !wait->watch) {
            list_remove(&wait->link);
            free(wait);
            progress_announce(&streams->client->progress);
        }
    }
    return worked;
}

void signal_waits_cancel(struct streams *streams, const void *object, enum cause cause)
{
    list_for_each (struct signal_wait, wait, &streams->signal_waits, link)
        if (wait->local && (!object || object == wait->awaited.region || object == wait->awaited.sender))
            end_wait(wait, cause, word_of(&wait->awaited));
}

static void cancel_wait(struct local *local, enum cause cause)
{
    struct signal_wait *wait;
    memcpy((void *)&wait, local->room, sizeof(struct signal_wait *));
    end_wait(wait, cause, word_of(&wait->awaited));
}

static int begin_wait(const struct awaited *awaited, const struct gpurdma_copy_opts *opts,
                      gpurdma_request *request)
{
    struct progress *progress = &awaited->region->client->progress;
    struct streams *streams;
    int status = streams_get(awaited->region->client, &streams);
    if (status < 0)
        return status;
    struct signal_wait *wait = malloc(sizeof(*wait));
    if (!wait)
        return fail_memory();
    *wait = (struct signal_wait){.sequel.done = lose_sender,
                                 .streams = streams,
                                 .awaited = *awaited,
                                 .watch_at = clock_now() + WATCH_AFTER};
    progress_lock(progress);
    status = local_begin(progress, opts, request, cancel_wait, &wait->local);
    if (status == 0) {
        memcpy(wait->local->room, (void *)&wait, sizeof(struct signal_wait *));
        if (request)
            *request = wait->local->id;
        list_append(&streams->signal_waits, &wait->link);
        progress_rouse(progress);
    } else {
        free(wait);
    }
    progress_unlock(progress);
    return status;
}

static int start_on_stream(const struct stream_call *call, const struct gpurdma_range *buffers,
                           const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    (void)buffers;
    return begin_wait(call->arguments, opts, request);
}

static int check_awaited(const struct awaited *awaited)
{
    const gpurdma_region *region = awaited->region, *sender = awaited->sender;
    struct submission unused = {0};
    int status = region_check(region, "region");
    if (status < 0)
        return status;
    if (region->attachment)
        return fail(-EINVAL,
                    "the signal's region is an attached one; wait for a word in this client's own memory");
    if (sender && (sender->client != region->client || !sender->attachment))
        return fail(-EINVAL, "the sender is not a region that this client has attached; pass one, or NULL");
    return submission_set_word(&unused, region, awaited->offset, ACCESS_READ, "signal");
}

int gpurdma_wait_signal(gpurdma_region *region, uint64_t offset, uint64_t value, gpurdma_region *sender,
                        const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct awaited awaited = {region, sender, offset, value};
    struct gpurdma_copy_opts room;
    int status = check_awaited(&awaited);
    if (status < 0)
        return status;
    if (opts_on_stream(opts)) {
        struct stream_call call = {.start = start_on_stream,
                                   .object = region,
                                   .other_object = sender,
                                   .arguments = &awaited,
                                   .argument_bytes = sizeof(awaited)};
        return call_on_stream(region->client, &call, opts, request);
    }
    status = options_read(region->client, &opts, &room);
    if (status == 0 && opts && (opts->signal || opts->message))
        return fail(-EINVAL,
                    "only a copy can carry a signal or a message; follow this wait with an empty copy");
    return status < 0 ? status : begin_wait(&awaited, opts, request);
}
