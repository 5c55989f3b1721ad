#include "client-lib/groups/windows.h"

#include <stdio.h>
#include <unistd.h>

#include "client-lib/groups/deposit.h"
#include "client-lib/groups/faults.h"
#include "client-lib/groups/plans.h"
#include "client-lib/mapping.h"
#include "proto/shm.h"

#define DRAIN_TIME SECOND
#define DRAIN_NAP_US 100

static void note_error(struct failure *failure)
{
    failure_set(failure, CAUSE_NO_PATH, "%s", gpurdma_last_error());
}

static void open_gpu(gpurdma_group *group)
{
    struct failure *failure = &group->windows.failure;
    if (gpu_work_new(&group->gpu.pointer, &group->gpu.work, failure) < 0)
        return;
    for (unsigned local = 0; local < group->mate_count; local++) {
        struct mate *mate = &group->mates[local];
        if (gpu_work_pin(group->gpu.work, mate->page, HOST_SCRATCH_BYTES, &mate->pinned, failure) < 0)
            return;
    }
}

static void gpu_opened(gpurdma_group *group)
{
    if (group->windows.failure.cause)
        group_fail_here(group, CAUSE_GPU_FAILED, group->windows.failure.text);
}

static void make_scratch(gpurdma_group *group)
{
    struct gpu_side *gpu = &group->gpu;
    struct windows *windows = &group->windows;
    void *scratch;
    if (gpu_work_check_kernels(gpu->work, &windows->failure) < 0 ||
        gpu_work_alloc(gpu->work, GPU_SCRATCH_BYTES, &scratch, &windows->failure) < 0)
        return;
    gpu->scratch = scratch;
    windows->window = (struct window){.on_gpu = true};
    if (group->mate_count > 1 &&
        gpu_export_make(scratch, GPU_SCRATCH_BYTES, &windows->window.export, NULL, &windows->failure) < 0)
        return;
    if (group->node_count > 1 &&
        (gpurdma_register(group->client, scratch, GPU_SCRATCH_BYTES, 0, &gpu->region) < 0 ||
         gpurdma_share(gpu->region, GPURDMA_WRITE, gpu->token) < 0))
        note_error(&windows->failure);
}

static uint64_t publish_window(gpurdma_group *group, unsigned slot)
{
    struct window *window = &group->page->windows[slot];
    *window = group->windows.window;
    __atomic_store_n(&window->id, ++group->windows.last_id, __ATOMIC_RELEASE);
    return group->windows.last_id;
}

static void scratch_made(gpurdma_group *group)
{
    struct gpu_side *gpu = &group->gpu;
    gpu->has_tried_scratch = true;
    if (group->windows.failure.cause)
        group_note_slow(group, "GPU buffers go through host memory", group->windows.failure.text);
    else
        gpu->place = (struct place){publish_window(group, SCRATCH_WINDOW), SCRATCH_WINDOW,
                                    (uintptr_t)gpu->scratch - group->windows.window.export.base};
}

void window_retire(gpurdma_group *group, unsigned slot)
{
    struct opening *opening = &group->windows.openings[slot];
    if (opening->deposited)
        deposit_withdraw(group->client, &opening->secret);
    if (opening->region == group->windows.input_region)
        group->windows.input_region = NULL;
    *opening = (struct opening){0};
    if (__atomic_exchange_n(&group->page->windows[slot].id, 0, __ATOMIC_SEQ_CST)) {
        group->windows.draining |= 1ULL << slot;
        mates_alert(group, ALERT_RETIRED);
    }
}

static void deposit(gpurdma_group *group, const int *fds, size_t count)
{
    struct windows *windows = &group->windows;
    random_fill(&windows->window.secret, sizeof(windows->window.secret));
    windows->made.secret = windows->window.secret;
    int status = deposit_make(group->client, &windows->made.secret, fds, count);
    windows->made.deposited = status == 0;
    windows->made.found_no_daemon = status == -ECONNRESET;
    if (!windows->made.deposited)
        note_error(&windows->failure);
}

static void export_on_gpu(gpurdma_group *group)
{
    struct windows *windows = &group->windows;
    struct gpu_export *export = &windows->window.export;
    int fds[GPU_EXPORT_CHUNKS_MAX];
    windows->window.on_gpu = true;
    if (gpu_export_make((void *)windows->made.address, windows->made.size, export, fds, &windows->failure) <
        0)
        return;
    windows->made.origin = export->base;
    if (export->chunk_count > 0)
        deposit(group, fds, export->chunk_count);
    for (uint64_t i = 0; i < export->chunk_count; i++)
        close(fds[i]);
}

static void export_region(gpurdma_group *group)
{
    struct windows *windows = &group->windows;
    windows->window = (struct window){0};
    if (group->mate_count > 1 && !windows->mapping)
        export_on_gpu(group);
    if (!windows->mapping)
        return;
    windows->made.origin = (uintptr_t)windows->mapping->address;
    windows->window.size = windows->mapping->size;
    if (group->mate_count > 1)
        deposit(group, &windows->mapping->fd, 1);
    mapping_put(group->client, windows->mapping, false);
}

static void region_exported(gpurdma_group *group)
{
    struct windows *windows = &group->windows;
    unsigned slot = SCRATCH_WINDOW + 1;
    for (unsigned other = slot; other < WINDOWS_MAX; other++)
        if (windows->openings[other].used < windows->openings[slot].used)
            slot = other;
    window_retire(group, slot);
    windows->openings[slot] = windows->made;
    if (!windows->made.region) /* it was released meanwhile */
        window_retire(group, slot);
    else if (windows->failure.cause)
        group_note_slow(group, "a buffer goes through scratch", windows->failure.text);
    else
        windows->openings[slot].id = publish_window(group, slot);
    windows->made.region = NULL;
}

static bool holds(uintptr_t start, uint64_t size, const void *buffer, uint64_t bytes)
{
    return (uintptr_t)buffer >= start && range_fits((uintptr_t)buffer - start, bytes, size);
}

/* Memory outside the program's regions may be freed without notice, so nobody else may map it. */
static bool find_region(gpurdma_client *client, const void *buffer, uint64_t bytes, struct opening *opening)
{
    *opening = (struct opening){0};
    pthread_mutex_lock(&client->mutex);
    for (uint32_t handle = 1; handle <= client->handles.highest; handle++) {
        gpurdma_region *region = client->handles.regions[handle];
        if (region && (region->mapping || region->gpu_memory) && region->lendable &&
            holds((uintptr_t)region->address, region->size, buffer, bytes) && region->size > opening->size)
            *opening = (struct opening){
                .region = region, .address = (uintptr_t)region->address, .size = region->size};
    }
    pthread_mutex_unlock(&client->mutex);
    return opening->region;
}

static void start_export(gpurdma_group *group, const void *buffer, uint64_t bytes, bool on_gpu)
{
    struct windows *windows = &group->windows;
    windows->mapping = on_gpu ? NULL : mapping_get(group->client, (void *)buffer, bytes);
    if ((on_gpu || windows->mapping) && find_region(group->client, buffer, bytes, &windows->made)) {
        windows->made.used = group->sequence;
        errand_start(group, export_region, region_exported);
    } else if (windows->mapping) {
        mapping_put(group->client, windows->mapping, false);
    }
}

/* Whether the mates can reach the buffer now. It may start an errand. */
static bool find_place(gpurdma_group *group, const void *buffer, uint64_t bytes, bool on_gpu,
                       struct place *place)
{
    if (bytes == 0)
        return true;
    for (unsigned slot = SCRATCH_WINDOW + 1; slot < WINDOWS_MAX; slot++) {
        struct opening *opening = &group->windows.openings[slot];
        if (unlikely(opening->found_no_daemon) && opening->used != group->sequence)
            window_retire(group, slot);
        if (opening->region && holds(opening->address, opening->size, buffer, bytes)) {
            opening->used = group->sequence;
            *place = (struct place){opening->id, slot, (uintptr_t)buffer - opening->origin};
            return opening->id;
        }
    }
    start_export(group, buffer, bytes, on_gpu);
    return false;
}

static enum memory_class classify(const gpurdma_group *group, const struct gpu_pointer *input,
                                  const struct gpu_pointer *output)
{
    const struct collective_call *call = group->run.call;
    if (!input->on_gpu && !output->on_gpu)
        return CLASS_HOST;
    bool served = (!call->input_bytes || (input->on_gpu && gpu_work_serves(group->gpu.work, input))) &&
                  (!call->output_bytes || (output->on_gpu && gpu_work_serves(group->gpu.work, output)));
    return served && (group->gpu.place.id || !group->gpu.has_tried_scratch) ? CLASS_GPU : CLASS_MIXED;
}

static bool make_offer(gpurdma_group *group, enum memory_class memory)
{
    struct run *run = &group->run;
    const struct collective_call *call = run->call;
    if (memory == CLASS_GPU && !group->gpu.has_tried_scratch) {
        errand_start_on_gpu(group, make_scratch, scratch_made);
        return false;
    }
    struct offer *offer = &run->offers[group->local];
    *offer = (struct offer){.memory = memory, .scratch = group->gpu.place, .input_bytes = call->input_bytes};
    for (unsigned local = 0; call->blocks && local < group->mate_count; local++)
        offer->blocks[local] = call->blocks[group->size + group->mates[local].rank];
    if (memory == CLASS_MIXED || swaps_blocks(call))
        return true;
    offer->exported =
        group->size == 1 ||
        (find_place(group, call->input, call->input_bytes, run->input_on_gpu, &offer->input) &&
         find_place(group, call->output, call->output_bytes, run->output_on_gpu, &offer->output));
    if (offer->input.id)
        group->windows.input_region = group->windows.openings[offer->input.window].region;
    return !group->errand.busy;
}

static bool identify(gpurdma_group *group, const void *buffer, uint64_t bytes, struct gpu_pointer *pointer)
{
    struct failure failure;
    pointer->on_gpu = false;
    if (unlikely(bytes > 0 && gpu_pointer_query(buffer, pointer, &failure) < 0)) {
        group_fail_here(group, CAUSE_GPU_FAILED, failure.text);
        return false;
    }
    if (likely(!pointer->on_gpu || group->gpu.work))
        return true;
    group->gpu.pointer = *pointer;
    errand_start_on_gpu(group, open_gpu, gpu_opened);
    return false;
}

bool buffers_prepare(gpurdma_group *group)
{
    struct run *run = &group->run;
    struct gpu_pointer input, output;
    if (!identify(group, run->call->input, run->call->input_bytes, &input) ||
        !identify(group, run->call->output, run->call->output_bytes, &output))
        return false;
    run->input_on_gpu = input.on_gpu;
    run->output_on_gpu = output.on_gpu;
    group->windows.input_region = NULL;
    return run->small || make_offer(group, classify(group, &input, &output));
}

/* Whether no mate that is still there holds a retired window. */
static bool is_drained(gpurdma_group *group)
{
    uint64_t held = 0;
    for (unsigned local = 0; group->windows.draining && local < group->mate_count; local++)
        if (!group->members[group->mates[local].rank].left)
            held |= __atomic_load_n(&group->mates[local].page->held[group->local], __ATOMIC_SEQ_CST);
    return !(group->windows.draining &= held);
}

static gpurdma_group *group_of(struct driver *driver)
{
    return driver->poll == group_poll ? container_of(driver, gpurdma_group, driver) : NULL;
}

/* CUDA wants imports closed before their memory is freed. A frozen mate is not waited for long. */
static void await_drained(struct progress *progress)
{
    for (uint64_t began = clock_now();; usleep(DRAIN_NAP_US)) {
        bool drained = true, late = clock_now() - began > DRAIN_TIME;
        progress_lock(progress);
        list_for_each (struct driver, driver, &progress->drivers, link) {
            gpurdma_group *group = group_of(driver);
            if (group && late)
                group->windows.draining = 0;
            drained &= !group || is_drained(group);
        }
        progress_unlock(progress);
        if (drained)
            return;
    }
}

static void forget_region(gpurdma_group *group, const gpurdma_region *region)
{
    if (group->windows.made.region == region)
        group->windows.made.region = NULL;
    for (unsigned slot = 0; slot < WINDOWS_MAX; slot++)
        if (group->windows.openings[slot].region == region)
            window_retire(group, slot);
}

void groups_forget_region(gpurdma_region *region)
{
    struct progress *progress = &region->client->progress;
    if (!(region->mapping || region->gpu_memory) || !__atomic_load_n(&progress->started, __ATOMIC_ACQUIRE))
        return;
    progress_lock(progress);
    list_for_each (struct driver, driver, &progress->drivers, link)
        if (group_of(driver))
            forget_region(group_of(driver), region);
    progress_unlock(progress);
    if (region->gpu_memory)
        await_drained(progress);
}

void windows_close(gpurdma_group *group)
{
    progress_lock(group->progress);
    for (unsigned slot = 0; group->formed && slot < WINDOWS_MAX; slot++)
        window_retire(group, slot);
    progress_unlock(group->progress);
    if (group->gpu.work)
        await_drained(group->progress);
}

void gpu_side_free(gpurdma_group *group)
{
    struct gpu_side *gpu = &group->gpu;
    if (!gpu->work)
        return;
    if (gpu->region)
        gpurdma_release(gpu->region);
    if (gpu->scratch)
        gpu_work_free_scratch(gpu->work, gpu->scratch);
    for (unsigned local = 0; local < group->mate_count; local++)
        if (group->mates[local].pinned)
            gpu_work_unpin(gpu->work, group->mates[local].page);
    gpu_work_free(gpu->work);
}
