/* Reads struct gpurdma_copy_opts into a submission. */
#include "client-lib/options.h"

#include <inttypes.h>

#include "client-lib/checks.h"
#include "client-lib/sized.h"
#include "client-lib/submit.h"

#define KNOWN_CHANNELS                                                                                       \
    (CHANNEL_MEMCPY | CHANNEL_TCP | CHANNEL_VERBS | CHANNEL_GPU | CHANNEL_STAGED | CHANNEL_FILE)
#define PACK_FLAGS (COPY_PACK_SRC | COPY_PACK_DST | COPY_NO_PACK_SRC | COPY_NO_PACK_DST)
#define COPY_FLAGS (COPY_DURABLE | PACK_FLAGS)
#define KNOWN_FLAGS                                                                                          \
    (GPURDMA_NO_WAIT | COPY_FLAGS | GPURDMA_WITH_DATA | GPURDMA_BUFFERED | GPURDMA_UNTIL_MATCHED)

int submission_set_word(struct submission *submission, const gpurdma_region *region, uint64_t offset,
                        unsigned access, const char *role)
{
    int status = check_access(region, access, role);
    if (status == 0)
        status = check_range(region, offset, sizeof(uint64_t), role);
    if (status < 0)
        return status;
    if (region->gpu || region->file)
        return fail(-EINVAL, "the %s region is %s; put the word in a host region", role,
                    region->gpu ? "GPU memory" : "a file");
    /* Where another client's region begins, only its daemon knows. */
    if (region->space == 0 && (region->base + offset) % sizeof(uint64_t) != 0)
        return fail(-EINVAL,
                    "the %s word at offset %" PRIu64
                    " is not aligned; choose an address that is a multiple of 8",
                    role, offset);
    submission->entry.flags |= RING_OPTIONS;
    submission->entry.word_handle = region->handle;
    submission->entry.word_offset = offset;
    return 0;
}

static int read_signal(struct submission *submission, const gpurdma_client *client,
                       const struct gpurdma_copy_opts *opts)
{
    if (opts->signal == GPURDMA_SIGNAL_NONE)
        return 0;
    if (opts->signal != GPURDMA_SIGNAL_SET && opts->signal != GPURDMA_SIGNAL_ADD)
        return fail(-EINVAL, "the signal %u is unknown; use GPURDMA_SIGNAL_SET or GPURDMA_SIGNAL_ADD",
                    opts->signal);
    if (submission->entry.op != RING_COPY)
        return fail(-EINVAL, "only a copy can carry a signal; follow this request with an empty copy");
    if (!opts->signal_region)
        return fail_null("signal_region");
    if (opts->signal_region->client != client)
        return fail(-EINVAL, "the signal region belongs to another client; share it, and attach its token");
    submission->entry.word_kind = opts->signal == GPURDMA_SIGNAL_SET ? ATOMIC_SET : ATOMIC_ADD;
    submission->entry.word_operand = opts->signal_value;
    return submission_set_word(submission, opts->signal_region, opts->signal_offset, ACCESS_WRITE, "signal");
}

static int check_options(const gpurdma_client *client, const struct gpurdma_copy_opts *opts)
{
    unsigned flags = opts->flags;
    if (flags & GPURDMA_ON_STREAM)
        return fail(-EINVAL, "this call cannot be put on a stream; leave out GPURDMA_ON_STREAM");
    if (opts->stream)
        return fail(-EINVAL, "the options have a stream but not its flag; add GPURDMA_ON_STREAM");
    if (flags & ~(unsigned)KNOWN_FLAGS)
        return fail(-EINVAL, "the flags %#x are unknown; combine those that gpurdma.h lists",
                    flags & ~(unsigned)KNOWN_FLAGS);
    if (((flags & COPY_PACK_SRC) && (flags & COPY_NO_PACK_SRC)) ||
        ((flags & COPY_PACK_DST) && (flags & COPY_NO_PACK_DST)))
        return fail(-EINVAL, "the flags %#x both demand and forbid packing a side; choose one", flags);
    if (opts->priority < GPURDMA_PRIORITY_BULK || opts->priority > GPURDMA_PRIORITY_URGENT)
        return fail(-EINVAL, "the priority %d is unknown; use one of GPURDMA_PRIORITY_*", opts->priority);
    if (opts->topic > UINT8_MAX)
        return fail(-EINVAL, "the topic %u is too high; use 0 to %d", opts->topic, UINT8_MAX);
    if (opts->reserved)
        return fail(-EINVAL, "the options' field reserved is %u; zero it, or upgrade the library",
                    opts->reserved);
    unsigned unknown = (opts->require_channels | opts->avoid_channels) & ~(unsigned)KNOWN_CHANNELS;
    if (unknown)
        return fail(-EINVAL, "the channels %#x are unknown; combine GPURDMA_CHANNEL_* values", unknown);
    if (opts->queue && (opts->queue->client != client || !opts->queue->used))
        return fail(-EINVAL, "the queue is closed, or belongs to another client; use one of this client's");
    return 0;
}

int options_read(const gpurdma_client *client, const struct gpurdma_copy_opts **opts,
                 struct gpurdma_copy_opts *room)
{
    if (!*opts)
        return 0;
    if ((*opts)->size != sizeof(*room)) {
        int status = sized_read(room, sizeof(*room), *opts, "gpurdma_copy_opts");
        if (status < 0)
            return status;
        *opts = room;
    }
    return check_options(client, *opts);
}

uint64_t deadline_after(uint64_t timeout_ms)
{
    bool never = timeout_ms == 0 || timeout_ms > INT64_MAX / MILLISECOND / 2;
    return never ? 0 : clock_now() + timeout_ms * MILLISECOND;
}

int submission_init(struct submission *submission, gpurdma_client *client, enum ring_op op,
                    const struct gpurdma_copy_opts *opts)
{
    *submission = (struct submission){.entry = {.op = op, .priority = PRIORITY_NORMAL}};
    struct gpurdma_copy_opts room;
    int status = options_read(client, &opts, &room);
    if (status < 0 || !opts)
        return status;

    if (opts->message && op != RING_COPY)
        return fail(-EINVAL, "only a copy can carry a message; send it once this request has ended");

    struct ring_request *entry = &submission->entry;
    submission->carried =
        (struct carried){opts->message, opts->data, (uint16_t)opts->flags, (uint8_t)opts->topic};
    submission->context = opts->context;
    submission->no_wait = opts->flags & GPURDMA_NO_WAIT;
    entry->priority = (uint8_t)(PRIORITY_NORMAL + opts->priority);
    entry->queue = opts->queue ? opts->queue->index : 0;
    entry->deadline = deadline_after(opts->timeout_ms);
    entry->lease = opts->lease;
    entry->require_channels = (uint16_t)opts->require_channels;
    entry->avoid_channels = (uint16_t)opts->avoid_channels;
    entry->copy_flags = opts->flags & COPY_FLAGS;
    entry->chunk_bytes = opts->chunk_bytes;
    if (entry->deadline || entry->lease || entry->require_channels || entry->avoid_channels ||
        entry->copy_flags || entry->chunk_bytes)
        entry->flags |= RING_OPTIONS;
    return read_signal(submission, client, opts);
}
