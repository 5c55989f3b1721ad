/* The mates' side of windows.h. What a mate has written in its page is copied before it is checked. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client-lib/groups/deposit.h"
#include "client-lib/groups/faults.h"
#include "client-lib/groups/plans.h"
#include "client-lib/streams/streams.h"
#include "proto/shm.h"

/* Closing an import waits for the GPU, and so for any held stream. That may be waiting for this group, so the
 * group does not wait for the closing. */
struct closing {
    struct chore chore;
    gpurdma_group *group;
    struct gpu_import *import;
    unsigned local, slot;
};

/* The owner waits for the bit before it frees the memory. */
static void count_import(gpurdma_group *group, unsigned local, unsigned slot, int change)
{
    uint64_t *word = &group->page->held[local];
    progress_lock(group->progress);
    bool held = group->mates[local].views[slot].imports += change;
    __atomic_store_n(word, (*word & ~(1ULL << slot)) | (uint64_t)held << slot, __ATOMIC_RELEASE);
    progress_unlock(group->progress);
}

static void close_import(gpurdma_group *group, unsigned local, unsigned slot, struct gpu_import *import)
{
    gpu_import_close(import);
    count_import(group, local, slot, -1);
}

static void run_closing(struct chore *chore)
{
    struct closing *closing = container_of(chore, struct closing, chore);
    struct progress *progress = closing->group->progress;
    close_import(closing->group, closing->local, closing->slot, closing->import);
    progress_lock(progress);
    closing->group->windows.closings--;
    progress_announce(progress);
    progress_unlock(progress);
    free(closing);
}

/* While a stream is held, the closing would hold up the other GPU chores, so it is left for later. */
static bool start_closing(gpurdma_group *group, unsigned local, unsigned slot, struct gpu_import *import)
{
    progress_lock(group->progress);
    struct closing *closing = streams_are_held(group->client) ? NULL : malloc(sizeof(*closing));
    if (closing) {
        *closing = (struct closing){{.run = run_closing}, group, import, local, slot};
        group->windows.closings++;
        progress_add_gpu_chore(group->progress, &closing->chore);
    }
    group->windows.views_stale |= !closing;
    progress_unlock(group->progress);
    return closing;
}

static bool try_to_close_view(gpurdma_group *group, unsigned local, unsigned slot)
{
    struct view *view = &group->mates[local].views[slot];
    if (view->import && !start_closing(group, local, slot, view->import))
        return false;
    if (!view->import && view->base)
        munmap(view->base, view->size);
    view->id = view->size = 0;
    view->base = NULL;
    view->import = NULL;
    return true;
}

static uint64_t window_id(const gpurdma_group *group, unsigned local, unsigned slot)
{
    return __atomic_load_n(&group->mates[local].page->windows[slot].id, __ATOMIC_ACQUIRE);
}

static void close_stale(gpurdma_group *group)
{
    for (unsigned local = 0; local < group->mate_count; local++)
        for (unsigned slot = 0; slot < WINDOWS_MAX; slot++)
            if (group->mates[local].views[slot].id != window_id(group, local, slot))
                try_to_close_view(group, local, slot);
}

void views_drop_stale(gpurdma_group *group)
{
    if (group->errand.busy || group->closing || streams_are_held(group->client))
        return;
    group->windows.views_stale = false;
    errand_start(group, close_stale, NULL);
}

static bool has_no_closings(void *group)
{
    return !((const gpurdma_group *)group)->windows.closings;
}

void views_close(gpurdma_group *group)
{
    for (unsigned local = 0; local < group->mate_count; local++) {
        for (unsigned slot = 0; slot < WINDOWS_MAX; slot++) {
            struct view *view = &group->mates[local].views[slot];
            if (!view->import) {
                try_to_close_view(group, local, slot);
                continue;
            }
            close_import(group, local, slot, view->import);
            view->import = NULL;
            view->base = NULL;
        }
    }
    progress_await(group->progress, -1, has_no_closings, group);
}

static void map_window(gpurdma_group *group, const struct window *window, const int *fds, struct view *view)
{
    struct failure *failure = &group->windows.failure;
    void *base = NULL;
    if (window->on_gpu && group->gpu.work)
        gpu_import_open(group->gpu.work, &window->export, fds, &view->import, &base, failure);
    else if (window->on_gpu || !shm_is_safe(fds[0], 0, window->size) ||
             !(base = shm_map(fds[0], 0, window->size)))
        failure_set(failure, CAUSE_NO_MEMORY, "another rank's memory could not be mapped");
    view->base = base;
    view->size = window->on_gpu ? window->export.size : window->size;
}

static void fetch_and_map(gpurdma_group *group, const struct window *window, struct view *view)
{
    size_t count = window->on_gpu ? window->export.chunk_count : 1;
    if (count > GPU_EXPORT_CHUNKS_MAX)
        return;
    int fds[GPU_EXPORT_CHUNKS_MAX];
    int status = count > 0 ? deposit_fetch(group->client, &window->secret, fds, count) : 0;
    if (status == -ENOENT)
        group->run.verdict |= DEPOSIT_LOST;
    else if (status < 0)
        failure_set(&group->windows.failure, CAUSE_NO_PATH, "%s", gpurdma_last_error());
    if (status < 0)
        return;
    map_window(group, window, fds, view);
    for (size_t i = 0; i < count; i++)
        close(fds[i]);
}

static void open_view(gpurdma_group *group, unsigned local, const struct place *place)
{
    unsigned slot = (unsigned)place->window;
    struct view *view = &group->mates[local].views[slot];
    if (!try_to_close_view(group, local, slot))
        return;
    view->id = place->id;
    struct window window = group->mates[local].page->windows[slot];
    if (window.on_gpu)
        count_import(group, local, slot, 1);
    /* If the id still stands after this, the copy is whole, and an owner that retires it sees the count. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (window_id(group, local, slot) == place->id)
        fetch_and_map(group, &window, view);
    if (window.on_gpu && !view->import)
        count_import(group, local, slot, -1);
}

static bool lacks_view(const gpurdma_group *group, unsigned local, const struct place *place)
{
    return place->id && place->window < WINDOWS_MAX &&
           group->mates[local].views[place->window].id != place->id;
}

/* Returns whether any view is lacking, and opens those if asked to. */
static bool visit_lacking(gpurdma_group *group, bool open)
{
    const struct run *run = &group->run;
    bool lacking = false;
    for (unsigned local = 0; local < group->mate_count; local++) {
        const struct offer *offer = &run->offers[local];
        const struct place *places[] = {run->on_gpu ? &offer->scratch : NULL,
                                        run->direct ? &offer->input : NULL,
                                        run->direct ? &offer->output : NULL};
        for (size_t i = 0; i < ARRAY_SIZE(places) && local != group->local; i++) {
            if (!places[i] || !lacks_view(group, local, places[i]))
                continue;
            lacking = true;
            if (open)
                open_view(group, local, places[i]);
        }
    }
    return lacking;
}

static void open_lacking(gpurdma_group *group)
{
    close_stale(group);
    visit_lacking(group, true);
}

static void views_opened(gpurdma_group *group)
{
    group->run.has_opened_views = true;
    if (group->windows.failure.cause)
        group_note_slow(group, "buffers take a longer way", group->windows.failure.text);
}

bool views_are_needed(gpurdma_group *group)
{
    struct run *run = &group->run;
    bool on_host = true;
    run->on_gpu = run->direct = true;
    for (unsigned local = 0; local < group->mate_count; local++) {
        run->on_gpu &= run->offers[local].memory == CLASS_GPU;
        on_host &= run->offers[local].memory == CLASS_HOST;
        run->direct &= run->offers[local].exported != 0;
    }
    run->direct &= run->on_gpu || on_host;
    run->inputs[group->local] = run->call->input;
    run->outputs[group->local] = run->call->output;
    run->scratch[group->local] = group->gpu.scratch;
    run->verdict = MAPPED_SCRATCH | MAPPED_BUFFERS;
    run->has_opened_views = false;
    return group->mate_count > 1 && (run->on_gpu || run->direct);
}

/* NULL, with that bit of the verdict cleared, if this rank cannot reach so many bytes there. */
static uint8_t *resolve(gpurdma_group *group, unsigned local, const struct place *place, uint64_t bytes,
                        unsigned bit)
{
    if (bytes == 0)
        return NULL;
    const struct view *view = &group->mates[local].views[place->window % WINDOWS_MAX];
    if (view->base && view->id == place->id && (view->import != NULL) == group->run.on_gpu &&
        range_fits(place->offset, bytes, view->size))
        return view->base + place->offset;
    group->run.verdict &= ~bit;
    return NULL;
}

static void resolve_buffers(gpurdma_group *group, unsigned local)
{
    struct run *run = &group->run;
    const struct offer *offer = &run->offers[local];
    struct buffer_sizes sizes = {.input = offer->input_bytes};
    if (run->call->signature.kind != ALLTOALLV)
        sizes = buffer_sizes_of(group, &run->call->signature, group->mates[local].rank);
    run->inputs[local] = resolve(group, local, &offer->input, sizes.input, MAPPED_BUFFERS);
    run->outputs[local] = resolve(group, local, &offer->output, sizes.output, MAPPED_BUFFERS);
}

bool views_resolve(gpurdma_group *group)
{
    struct run *run = &group->run;
    if (!run->has_opened_views && visit_lacking(group, false)) {
        (run->on_gpu ? errand_start_on_gpu : errand_start)(group, open_lacking, views_opened);
        return false;
    }
    for (unsigned local = 0; local < group->mate_count; local++) {
        if (local != group->local && run->on_gpu)
            run->scratch[local] =
                resolve(group, local, &run->offers[local].scratch, GPU_SCRATCH_BYTES, MAPPED_SCRATCH);
        if (local != group->local && run->direct)
            resolve_buffers(group, local);
    }
    return true;
}

void views_apply_verdict(gpurdma_group *group)
{
    struct run *run = &group->run;
    if (!(run->verdict & MAPPED_SCRATCH))
        run->on_gpu = run->direct = false;
    if (!(run->verdict & MAPPED_BUFFERS))
        run->direct = false;
    /* A new daemon has none of the deposits, so the next collective makes them again. */
    for (unsigned slot = 0; (run->verdict & DEPOSIT_LOST) && slot < WINDOWS_MAX; slot++)
        if (group->windows.openings[slot].deposited)
            window_retire(group, slot);
}
