/* Some CUDA calls wait for all of a context's work. Those of the library never wait for a stream or a kernel
 * that in turn waits for the library, and ruin no capture. Each case has processes of its own. */
#include "tests/system/stream_cases.h"

#ifdef HAVE_CUDA
#include <pthread.h>

#include "tests/support/party.h"
#include "tests/support/ranks.h"

#define SIZE (320 * KIB)

/* Closing the endpoint then frees pinned memory, which waits for the GPU. */
static void send_from_the_gpu(gpurdma_client *client)
{
    struct party party = party_beside(&(struct party){.client = client}, 0);
    struct buffer *gpu = buffer_new(client, MEMORY_GPU_INTERIOR, 8, 1);
    party.other = party_peer(&party, &party);
    must(result_of(client, party_send(&party, 0, gpu->address, 8, NULL)));
}

static void close_beside_a_held_stream(struct child *parent, const void *socket)
{
    (void)parent;
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *words = buffer_new(client, MEMORY_SHARED, 64, 0);
    struct lane *lane = lane_new();
    must(copy_now(client, words->region, 0, words->region, 8, 8, ON(lane)));
    send_from_the_gpu(client);
    wait_for_ever(lane, words, NULL);
    client_close(client);
    lane_finish(lane);
}

/* The stream stands in for a kernel that waits until its queue stops. */
static void close_beside_a_waiting_kernel(struct child *parent, const void *socket)
{
    (void)parent;
    gpurdma_client *client = client_open_socket(socket);
    struct gpurdma_device_view view;
    gpurdma_device *device;
    struct lane *lane = lane_new();
    send_from_the_gpu(client);
    must(gpurdma_device_open(
        client, &(struct gpurdma_device_opts){.size = sizeof(struct gpurdma_device_opts)}, &device, &view));
    CUDA(cuStreamWaitValue64(lane->stream, view.progress, UINT8_MAX, CU_STREAM_WAIT_VALUE_AND));
    client_close(client);
    lane_finish(lane);
}

static gpurdma_request allreduce(gpurdma_group *group, const struct buffer *buffer,
                                 const struct gpurdma_copy_opts *opts)
{
    gpurdma_request request;
    must(gpurdma_allreduce(group, buffer->address, buffer->address, buffer->size, GPURDMA_UINT8, GPURDMA_MAX,
                           opts, &request));
    return request;
}

/* A group's first GPU buffer loads kernels, which waits for the stream. That waits for a short message into a
 * large GPU buffer, which needs a chore. */
static void load_kernels_beside_a_held_stream(struct child *parent, const void *socket)
{
    (void)parent;
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *gpu = buffer_new(client, MEMORY_GPU, SIZE, 1),
                  *source = buffer_new(client_open_socket(socket), MEMORY_SHARED, SIZE, 2),
                  *target = buffer_new(client, MEMORY_GPU, SIZE, 3);
    struct party party = party_beside(&(struct party){.client = client}, 0),
                 sender = party_beside(&(struct party){.client = source->client}, 0);
    struct lane *lane = lane_new();
    gpurdma_group *group;
    parties_meet(&party, &sender);
    must(gpurdma_group_join(client, "alone", 0, 1, NULL, &group));
    gpurdma_request receive = party_recv(&party, 0, target->address, SIZE, ON(lane)),
                    reduced = allreduce(group, gpu, NULL);
    int early = gpurdma_wait(client, reduced, 20); /* a real GPU need not wait */
    must(result_of(sender.client, party_send(&sender, 0, source->address, KIB, NULL)));
    must(result_of(client, receive));
    must(early == -EINPROGRESS ? result_of(client, reduced) : early);
    lane_finish(lane);
    buffer_expect(target, 0, KIB, 2, 0);
    buffer_expect_all(gpu, 1);
}

/* The first VMM region of a context waits for the legacy stream, which waits for the held one. */
static void register_beside_a_held_stream(struct child *parent, const void *socket)
{
    (void)parent;
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *words = buffer_new(client, MEMORY_SHARED, 64, 0);
    uint8_t *address;
    struct gpu_memory *memory = gpu_memory_new(MEMORY_GPU_VMM, SIZE, &address);
    gpurdma_region *region;
    struct lane *lane = lane_new();
    CUDA(cuStreamDestroy(lane->stream));
    CUDA(cuStreamCreate(&lane->stream, CU_STREAM_DEFAULT));
    gpurdma_request request = wait_for_ever(lane, words, NULL);
    must(gpurdma_register(client, address, SIZE, 0, &region));
    require(lane_is_held(lane));
    must(gpurdma_cancel(client, request));
    expect_let_go(lane, client, request, ECANCELED);
    must(gpurdma_release(region));
    gpu_memory_delete(memory);
}

/* Any use of the legacy stream would ruin the capture of a blocking one. */
static void register_beside_a_capture(struct child *parent, const void *socket)
{
    (void)parent;
    gpurdma_client *client = client_open_socket(socket);
    uint8_t *address;
    struct gpu_memory *memory = gpu_memory_new(MEMORY_GPU_VMM, SIZE, &address);
    gpurdma_region *region;
    struct lane *lane = lane_new();
    CUDA(cuStreamDestroy(lane->stream));
    CUDA(cuStreamCreate(&lane->stream, CU_STREAM_DEFAULT));
    CUDA(cuStreamBeginCapture(lane->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    must(gpurdma_register(client, address, SIZE, 0, &region));
    CUDA(cuGraphExecDestroy(lane_end_capture(lane)));
    must(gpurdma_release(region));
    gpu_memory_delete(memory);
}

static void in_a_child(const void *body)
{
    const char *socket = local_daemon(NULL)->socket;
    child_finish(child_start((child_body *)body, socket, strlen(socket) + 1, NULL));
}

static void close_an_import_late(struct child *parent, const void *socket)
{
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *gpu = buffer_new(client, MEMORY_GPU_INTERIOR, SIZE, 1),
                  *host = buffer_new(client, MEMORY_SHARED, SIZE, 2);
    struct lane *lane = lane_new();
    gpurdma_group *group;
    must(gpurdma_group_join(client, "late", 1, 2, NULL, &group));
    must(result_of(client, allreduce(group, gpu, NULL)));
    child_hear(parent);
    must(result_of(client, allreduce(group, host, ON(lane))));
    buffer_expect_all(host, 2);
    child_tell(parent, 0);
    child_hear(parent);
}

static void *release_buffer(void *argument)
{
    struct buffer *buffer = argument;
    must(gpurdma_release(buffer->region));
    buffer->region = NULL;
    return NULL;
}

/* The other rank's stream is held between the start of its call and the moment at which CUDA looks for work.
 */
static void a_starved_thread_closes_an_import(void)
{
    need_double();
    const char *socket = local_daemon(NULL)->socket, *trace = scratch_file("trace", "");
    struct child *late =
        child_start(close_an_import_late, socket, strlen(socket) + 1,
                    WORDS("CUDA_DOUBLE_CLOSE_DELAY_US=700000", scoped_text("CUDA_DOUBLE_TRACE=%s", trace)));
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *gpu = buffer_new(client, MEMORY_GPU_INTERIOR, SIZE, 1),
                  *host = buffer_new(client, MEMORY_SHARED, SIZE, 0);
    gpurdma_group *group;
    pthread_t thread;
    must(gpurdma_group_join(client, "late", 0, 2, NULL, &group));
    must(result_of(client, allreduce(group, gpu, NULL)));
    require(pthread_create(&thread, NULL, release_buffer, gpu) == 0);
    wait_until(count_in_file(trace, "cuIpcCloseMemHandle") > 0);
    child_tell(late, 0);
    must(result_of(client, allreduce(group, host, NULL)));
    buffer_expect_all(host, 2);
    child_hear(late);
    pthread_join(thread, NULL);
    child_finish(late);
}

struct leaver {
    char socket[256];
    int rank;
};

/* Begins an allreduce and, when told to, closes the group and frees the buffer. */
static void reduce_and_leave(struct child *parent, const void *argument)
{
    const struct leaver *leaver = argument;
    gpurdma_client *client = client_open_socket(leaver->socket);
    struct buffer *gpu = buffer_new(client, MEMORY_GPU, SIZE, 1);
    gpurdma_group *group;
    must(gpurdma_group_join(client, "leavers", leaver->rank, 2, NULL, &group));
    gpurdma_request request = allreduce(group, gpu, NULL);
    if (child_hear(parent)) {
        must(result_of(client, request));
        child_tell(parent, 0);
        child_hear(parent);
    }
    gpurdma_group_close(group);
    buffer_free(gpu);
}

static struct child *start_leaver(const struct daemon *daemon, int rank, const char *const *environment)
{
    struct leaver leaver = {.rank = rank};
    snprintf(leaver.socket, sizeof(leaver.socket), "%s", daemon->socket);
    return child_start(reduce_and_leave, &leaver, sizeof(leaver), environment);
}

static void leave(struct child *leaver)
{
    child_tell(leaver, 0);
    child_finish(leaver);
}

static void memory_outlasts_an_import_that_is_being_opened(void)
{
    need_double();
    const struct daemon *daemon = local_daemon(NULL);
    const char *trace = scratch_file("trace", ""), *violations = scratch_file("violations", "");
    struct child *owner =
        start_leaver(daemon, 0, WORDS(scoped_text("CUDA_DOUBLE_VIOLATIONS=%s", violations)));
    struct child *importer = start_leaver(
        daemon, 1, WORDS("CUDA_DOUBLE_OPEN_DELAY_US=200000", scoped_text("CUDA_DOUBLE_TRACE=%s", trace)));
    wait_until(count_in_file(trace, "cuIpcOpenMemHandle") > 0);
    leave(owner);
    leave(importer);
    assert_string_equal(file_text(violations), "");
}

/* The one case in which memory goes before its import: see docs/collectives.md. */
static void a_frozen_importer_is_not_waited_for(void)
{
    need_double();
    const struct daemon *daemon = local_daemon(NULL);
    const char *violations = scratch_file("violations", "");
    struct child *owner =
        start_leaver(daemon, 0, WORDS(scoped_text("CUDA_DOUBLE_VIOLATIONS=%s", violations)));
    struct child *importer = start_leaver(daemon, 1, NULL);
    child_tell(owner, 1);
    child_tell(importer, 1);
    child_hear(owner);
    child_hear(importer);
    freeze(importer->pid);
    leave(owner);
    thaw(importer->pid);
    leave(importer);
    expect_text(file_text(violations), "freed before its importer");
    assert_int_equal(count_in_file(violations, "VIOLATION"),
                     count_in_file(violations, "freed before its importer"));
}

#define IN_A_CHILD(body) CASE_WITH(#body, in_a_child, (const void *)(body))

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        IN_A_CHILD(close_beside_a_held_stream),
        IN_A_CHILD(close_beside_a_waiting_kernel),
        IN_A_CHILD(load_kernels_beside_a_held_stream),
        IN_A_CHILD(register_beside_a_held_stream),
        IN_A_CHILD(register_beside_a_capture),
        CASE(a_starved_thread_closes_an_import),
        CASE(memory_outlasts_an_import_that_is_being_opened),
        CASE(a_frozen_importer_is_not_waited_for),
    };
    use_one_hardware_queue();
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
