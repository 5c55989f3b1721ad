/* The driver's side of deferred.h: a request's turn, its end, and its stream's leaving. */
#include <stdlib.h>
#include <string.h>

#include "client-lib/options.h"
#include "client-lib/streams/deferred.h"

#define LOOKS_UNDISTURBED 64U

#define each_part(part, deferred)                                                                            \
    for (struct part * (part) = (deferred)->parts; (part) < (deferred)->parts + (deferred)->part_count;      \
         (part)++)

static struct progress *progress_of(const struct deferred *deferred)
{
    return &deferred->streams->client->progress;
}

static bool is_set(const uint32_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

enum cause cause_of_status(int status, const char *text)
{
    enum cause alike = CAUSE_NONE;
    for (enum cause cause = CAUSE_NONE + 1; cause < CAUSE_COUNT; cause++) {
        if (cause_status(cause) != status)
            continue;
        if (strcmp(cause_text(cause), text) == 0)
            return cause;
        alike = alike ? alike : cause;
    }
    return alike ? alike : CAUSE_INVALID;
}

/* The first failure counts. */
static void note_failure(struct part *part, enum cause cause, const char *text)
{
    if (part->cause)
        return;
    part->cause = cause;
    part->text = text && strcmp(text, cause_text(cause)) != 0 ? strdup(text) : NULL;
}

static void fail_waiting_part(struct part *part, enum cause cause, const char *text)
{
    note_failure(part, cause, text);
    part->state = PART_DONE;
}

static void cancel_part(struct part *part, enum cause cause)
{
    struct deferred *deferred = part->deferred;
    if (part->state == PART_WAITING) {
        fail_waiting_part(part, cause, NULL);
        if (deferred->abandon)
            deferred->abandon(deferred->ordered_by);
    } else if (part->state == PART_RUNNING && cause != CAUSE_DEADLINE) { /* it has that deadline itself */
        part->cancelled = cause;
        gpurdma_cancel(deferred->streams->client, part->inner);
    }
}

static void cancel_local(struct local *local, enum cause cause)
{
    struct part *part;
    memcpy((void *)&part, local->room, sizeof(struct part *));
    cancel_part(part, cause);
    deferred_settle(part->deferred);
}

/* A graph's request never ends but by a failure, and its deadline counts from each turn. */
static int begin_local(struct part *part, bool reported)
{
    struct gpurdma_copy_opts opts = part->opts;
    if (deferred_is_captured(part->deferred))
        opts.timeout_ms = 0;
    int status = local_begin(progress_of(part->deferred), &opts, reported, cancel_local, &part->local);
    if (status == 0)
        memcpy(part->local->room, (void *)&part, sizeof(struct part *));
    part->deadline = deadline_after(opts.timeout_ms);
    return status;
}

int deferred_begin_locals(struct deferred *deferred, bool reported)
{
    each_part(part, deferred)
    {
        int status = begin_local(part, reported);
        if (status == 0)
            continue;
        while (part-- > deferred->parts)
            local_discard(progress_of(deferred), part->local);
        return status;
    }
    return 0;
}

static void end_local(struct part *part, struct local *local)
{
    if (part->text)
        local_fail(progress_of(part->deferred), local, part->cause, "%s", part->text);
    else
        local_end(progress_of(part->deferred), local, part->cause);
}

static void report_done_parts(struct deferred *deferred)
{
    each_part(part, deferred)
    {
        if (part->state != PART_DONE || !part->local)
            continue;
        end_local(part, part->local);
        part->local = NULL;
    }
    progress_announce(progress_of(deferred));
}

/* If no new request can be had, the queue is so full of failures that one more is not missed. */
static void report_replay(struct part *part)
{
    struct local *ended = part->local;
    if (part->cause && begin_local(part, false) == 0)
        end_local(part, ended);
    part->local->bytes = part->local->flags = 0;
    free(part->text);
    part->text = NULL;
    part->cause = part->cancelled = CAUSE_NONE;
    part->state = PART_WAITING;
    part->deadline = 0;
}

/* Results come before the gate opens, so that whoever has synchronised the stream finds them. A request with
 * a bounce has copies on the stream, and so ends only once that has passed. */
void deferred_settle(struct deferred *deferred)
{
    struct gpu_gate *gate = deferred->hold.gate;
    if (!deferred->accepted || deferred->state >= DEFERRED_LEAVING)
        return;
    if (!deferred->bounce && !deferred_is_captured(deferred))
        report_done_parts(deferred);
    each_part(part, deferred) if (part->state != PART_DONE) return;
    if (deferred_is_captured(deferred)) {
        each_part(part, deferred) report_replay(part);
        deferred->state = DEFERRED_WAITING;
        __atomic_store_n(&gate->open, 1, __ATOMIC_RELEASE);
        progress_announce(progress_of(deferred));
        return;
    }
    deferred->state = DEFERRED_LEAVING;
    if (gate)
        __atomic_store_n(&gate->open_for_good, 1, __ATOMIC_RELEASE);
}

void deferred_cancel(struct deferred *deferred, enum cause cause)
{
    deferred->stale = true;
    if (deferred_is_captured(deferred) && deferred->state != DEFERRED_RUNNING)
        return;
    each_part(part, deferred) cancel_part(part, cause);
    deferred_settle(deferred);
}

void deferred_fail(struct deferred *deferred, const struct failure *failure)
{
    each_part(part, deferred) note_failure(part, failure->cause, failure->text);
    deferred_cancel(deferred, failure->cause);
}

bool deferred_uses(const struct deferred *deferred, const void *object)
{
    bool lives = false;
    if (deferred_is_captured(deferred))
        lives =
            deferred->state == DEFERRED_RUNNING || (deferred->state == DEFERRED_WAITING && !deferred->stale);
    else
        for (size_t i = 0; i < deferred->part_count; i++)
            lives |= deferred->parts[i].local != NULL;
    return lives && deferred->kind->uses(deferred, object);
}

static void take_result(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    struct part *part = container_of(sequel, struct part, sequel);
    struct local *local = part->local;
    local->flags = (uint8_t)completion->flags;
    local->bytes = completion->bytes;
    local->message_bytes = completion->message_bytes;
    local->peer = completion->peer;
    local->tag = completion->tag;
    local->data = completion->data;
    if (completion->status == -ECANCELED && part->cancelled)
        note_failure(part, part->cancelled, NULL);
    else if (completion->status < 0)
        note_failure(part, cause_of_status(completion->status, completion->cause), completion->cause);
    part->state = PART_DONE;
    deferred_settle(part->deferred);
}

static struct gpurdma_copy_opts inner_options(struct part *part, uint64_t now)
{
    struct gpurdma_copy_opts opts = part->opts,
                             inner = progress_opts(progress_of(part->deferred), &part->sequel);
    part->sequel.done = take_result;
    opts.flags |= inner.flags;
    opts.context = inner.context;
    opts.queue = inner.queue;
    opts.timeout_ms = part->deadline ? howmany(part->deadline - now, MILLISECOND) : 0;
    return opts;
}

/* Returns false if there is no room for the requests yet. */
static bool start(struct deferred *deferred)
{
    struct gpurdma_copy_opts all[GPURDMA_FAN_OUT_MAX];
    const struct gpurdma_copy_opts *chosen[GPURDMA_FAN_OUT_MAX];
    gpurdma_request inner[GPURDMA_FAN_OUT_MAX];
    uint64_t now = clock_now();
    size_t count = 0;
    for (size_t i = 0; i < deferred->part_count; i++) {
        struct part *part = &deferred->parts[i];
        if (part->state == PART_WAITING && part->deadline && part->deadline <= now)
            cancel_part(part, CAUSE_DEADLINE);
        chosen[i] = part->state == PART_WAITING ? &all[i] : NULL;
        if (chosen[i])
            all[i] = inner_options(part, now), count++;
    }
    deferred->streams->starting = true;
    int status = count ? deferred->kind->start(deferred, chosen, inner) : 0;
    deferred->streams->starting = false;
    for (size_t i = 0, made = 0; status != -EAGAIN && i < deferred->part_count; i++) {
        struct part *part = &deferred->parts[i];
        if (chosen[i] && status < 0) {
            note_failure(part, cause_of_status(status, gpurdma_last_error()), gpurdma_last_error());
            cancel_part(part, part->cause);
        } else if (chosen[i]) {
            part->state = PART_RUNNING;
            part->inner = inner[made++];
            deferred->state = DEFERRED_RUNNING;
        }
    }
    deferred_settle(deferred);
    return status != -EAGAIN;
}

static struct deferred *first_waiting(const struct streams *streams, const void *object)
{
    list_for_each (struct deferred, deferred, &streams->deferred, link)
        if (deferred->ordered_by == object && deferred->state == DEFERRED_WAITING)
            return deferred;
    return NULL;
}

bool streams_have_waiting(const gpurdma_client *client, const void *object)
{
    return client->streams && !client->streams->starting && first_waiting(client->streams, object);
}

static bool has_turn(const struct deferred *deferred)
{
    if (deferred->on_stream && is_set(&deferred->hold.gate->open))
        return false;
    return !deferred->ordered_by || first_waiting(deferred->streams, deferred->ordered_by) == deferred;
}

static bool replay(struct deferred *deferred)
{
    each_part(part, deferred)
    {
        if (!part->deadline)
            part->deadline = deadline_after(part->opts.timeout_ms);
        if (deferred->stale)
            fail_waiting_part(
                part, CAUSE_INVALID,
                "a region or an endpoint of a copy in this graph is gone; capture the graph again");
    }
    return start(deferred);
}

static bool has_left(struct deferred *deferred)
{
    struct gpu_gate *gate = deferred->hold.gate;
    if (!deferred_is_captured(deferred))
        return deferred->state == DEFERRED_LEAVING && (!gate || deferred->lost || is_set(&gate->passed));
    if (deferred->state == DEFERRED_RUNNING)
        return false;
    if (deferred->streams->closing && !is_set(&gate->dropped)) {
        __atomic_store_n(&gate->open_for_good, 1, __ATOMIC_RELEASE);
        deferred->lost = true;
    }
    return deferred->lost || is_set(&gate->dropped);
}

static bool advance(struct deferred *deferred)
{
    if (!deferred->queuing && has_left(deferred)) {
        each_part(part, deferred) part->state = PART_DONE;
        report_done_parts(deferred);
        if (deferred->successor)
            list_append(&deferred->streams->polled, &deferred->successor->polled);
        deferred->state = DEFERRED_GONE;
        return true;
    }
    if (!deferred->accepted || deferred->state != DEFERRED_WAITING || !has_turn(deferred))
        return false;
    return deferred_is_captured(deferred) ? replay(deferred) : start(deferred);
}

/* A successor joins the end of the list, and is polled in the same pass. Large graphs make a pass long, so it
 * stops for a thread that wants the lock, and the next begins there. */
bool deferred_poll(struct streams *streams)
{
    bool worked = false;
    unsigned looks = 0;
    for (struct list *link = streams->polled.next; link != &streams->polled;) {
        if (++looks > LOOKS_UNDISTURBED && progress_is_wanted(&streams->client->progress)) {
            list_remove(&streams->polled);
            list_append(link, &streams->polled);
            return true;
        }
        struct deferred *deferred = container_of(link, struct deferred, polled);
        worked |= advance(deferred);
        link = link->next;
        if (deferred->state == DEFERRED_GONE) {
            list_remove(&deferred->polled);
            list_remove(&deferred->link);
            deferred_free(deferred);
        }
    }
    return worked;
}

void deferred_free(struct deferred *deferred)
{
    if (!deferred->lost)
        pinned_give(&deferred->streams->pinned, deferred->hold.gate, deferred->bounce);
    if (deferred->kind->free)
        deferred->kind->free(deferred);
    each_part(part, deferred) free(part->text);
    free(deferred->hold.transfers);
    free(deferred);
}
