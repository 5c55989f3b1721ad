#include "client-lib/progress/local.h"

#include <inttypes.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "client-lib/client.h"
#include "client-lib/options.h"
#include "client-lib/progress/retire.h"
#include "client-lib/sized.h"

#define TEXTS_MAX 1024U

struct local_deadline {
    struct alarm alarm;
    struct local *local;
};

void locals_init(struct locals *locals)
{
    for (unsigned queue = 0; queue < RING_QUEUES; queue++)
        list_init(&locals->done[queue]);
}

void locals_free(struct locals *locals)
{
    for (uint32_t index = 0; index < locals->count; index++) {
        free(locals_at(locals, index)->deadline);
        free(locals_at(locals, index)->text);
    }
    for (uint32_t block = 0; block < locals->count / LOCAL_BLOCK; block++)
        free(locals->blocks[block]);
    free(locals->blocks);
    tdestroy(locals->texts, free);
}

static __attribute__((cold)) int grow(struct locals *locals)
{
    if (locals->count == LOCALS_MAX)
        return fail(-EAGAIN,
                    "%u sends, receives and collectives are outstanding; retire some with gpurdma_wait or "
                    "gpurdma_queue_poll",
                    LOCALS_MAX);
    if (!locals->blocks && !(locals->blocks = calloc(LOCALS_MAX / LOCAL_BLOCK, sizeof(struct local *))))
        return fail_memory();
    struct local *block = aligned_alloc(LOCAL_BYTES, LOCAL_BLOCK * sizeof(*block));
    if (!block)
        return fail_memory();
    memset(block, 0, LOCAL_BLOCK * sizeof(*block));
    locals->blocks[locals->count / LOCAL_BLOCK] = block;
    for (uint32_t i = 0; i < LOCAL_BLOCK; i++) {
        block[i].id = LOCAL_ID_BIT | locals->count++;
        block[i].link.next = i + 1 < LOCAL_BLOCK ? &block[i + 1].link : NULL;
    }
    locals->free = &block->link;
    return 0;
}

static void pass_deadline(struct alarm *alarm)
{
    struct local *local = container_of(alarm, struct local_deadline, alarm)->local;
    local->cancel(local, CAUSE_DEADLINE);
}

static int set_deadline(struct progress *progress, struct local *local, uint64_t timeout_ms)
{
    uint64_t when = deadline_after(timeout_ms);
    if (!when)
        return 0;
    if (!(local->deadline = malloc(sizeof(*local->deadline))))
        return fail_memory();
    *local->deadline = (struct local_deadline){.alarm.fire = pass_deadline, .local = local};
    alarm_set(progress, &local->deadline->alarm, when);
    return 0;
}

void local_drop_deadline(struct progress *progress, struct local *local)
{
    alarm_clear(progress, &local->deadline->alarm);
    free(local->deadline);
    local->deadline = NULL;
}

int local_prepare(struct progress *progress, const struct gpurdma_copy_opts *opts)
{
    struct locals *locals = &progress->locals;
    int status = locals->free ? 0 : grow(locals);
    if (status < 0 || !opts)
        return status;
    return set_deadline(progress, container_of(locals->free, struct local, link), opts->timeout_ms);
}

void local_discard(struct progress *progress, struct local *local)
{
    if (local->deadline)
        local_drop_deadline(progress, local);
    local_free(&progress->locals, local);
}

void local_tell_end(struct progress *progress, unsigned queue)
{
    if (queue == INNER_QUEUE) {
        progress_rouse(progress);
        return;
    }
    progress->locals.armed_queues &= ~(1ULL << queue);
    queue_signal(&progress_client(progress)->requests.queues[queue]);
}

void local_fail(struct progress *progress, struct local *local, enum cause cause, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&local->text, format, arguments) < 0)
        local->text = NULL;
    va_end(arguments);
    local_end(progress, local, cause);
}

static int compare_texts(const void *a, const void *b)
{
    return strcmp(a, b);
}

const char *local_lasting_text(struct locals *locals, const struct local *local)
{
    if (!local->text)
        return cause_text(local->cause);
    char **found = tfind(local->text, &locals->texts, compare_texts);
    if (found)
        return *found;
    char *copy = locals->text_count < TEXTS_MAX ? strdup(local->text) : NULL;
    if (!copy || !tsearch(copy, &locals->texts, compare_texts)) {
        free(copy);
        return cause_text(local->cause);
    }
    locals->text_count++;
    return copy;
}
