/* Faults that users of other transfer engines have met with GPU memory: a dead client's memory that stays,
 * and a dma-buf that fails without a word. What needs an RDMA device is in tests/vm/field_gpu_test.c. */
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA
#include <dirent.h>
#include <sys/stat.h>

#include "gpu-agent/gpu.h"

#define LARGE (64 * MIB)
#define INODES_MAX 256

static const enum memory owned[] = {MEMORY_SHARED, MEMORY_GPU, MEMORY_GPU_INTERIOR};

/* Shared memory, and on the double GPU memory too, is known by its inodes. */
struct inodes {
    size_t count;
    uint64_t all[INODES_MAX];
};

struct memfd_mapping {
    uint64_t inode, bytes;
};

static bool next_memfd(char **maps, struct memfd_mapping *mapping)
{
    for (char *line; (line = strsep(maps, "\n"));) {
        char *at;
        uint64_t start = strtoull(line, &at, 16);
        if (!strstr(line, "/memfd:"))
            continue;
        mapping->bytes = strtoull(at + 1, &at, 16) - start;
        mapping->inode = strtoull(strchr(strchr(at, ':'), ' '), NULL, 10);
        return true;
    }
    return false;
}

static bool is_among(const struct inodes *inodes, uint64_t inode)
{
    for (size_t i = 0; i < inodes->count; i++)
        if (inodes->all[i] == inode)
            return true;
    return false;
}

static struct inodes memfds_of(pid_t pid)
{
    struct inodes inodes = {0};
    char *maps = file_text(scoped_text("/proc/%d/maps", pid));
    for (struct memfd_mapping mapping; next_memfd(&maps, &mapping) && inodes.count < INODES_MAX;)
        if (!is_among(&inodes, mapping.inode))
            inodes.all[inodes.count++] = mapping.inode;
    return inodes;
}

/* By mappings and by descriptors. Only /proc is asked, so the process has no cause to look at its clients. */
static uint64_t bytes_held(pid_t pid, const struct inodes *inodes)
{
    uint64_t bytes = 0;
    char *maps = file_text(scoped_text("/proc/%d/maps", pid));
    for (struct memfd_mapping mapping; next_memfd(&maps, &mapping);)
        bytes += is_among(inodes, mapping.inode) ? mapping.bytes : 0;
    DIR *folder = opendir(scoped_text("/proc/%d/fd", pid));
    require(folder);
    struct stat status;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (!fstatat(dirfd(folder), entry->d_name, &status, 0) && S_ISREG(status.st_mode) &&
            status.st_nlink == 0 && is_among(inodes, status.st_ino))
            bytes += (uint64_t)status.st_size;
    closedir(folder);
    return bytes;
}

static uint64_t gpu_bytes_in_use(void)
{
    size_t free_bytes, total;
    gpu_enter();
    must_cuda(cuda_driver()->cuMemGetInfo(&free_bytes, &total));
    gpu_leave();
    return total - free_bytes;
}

/* The copy has the agent pin the host region too. */
static void own_large_regions(struct child *parent, const void *socket)
{
    gpurdma_client *client = client_open_socket(socket);
    gpurdma_region *regions[ARRAY_SIZE(owned)];
    for (size_t i = 0; i < ARRAY_SIZE(owned); i++) {
        uint8_t *address;
        if (owned[i] == MEMORY_GPU_INTERIOR) {
            gpu_memory_new(owned[i], LARGE, &address);
            must(gpurdma_register(client, address, LARGE, 0, &regions[i]));
        } else {
            must(gpurdma_alloc(client, i ? 0 : GPURDMA_HOST, LARGE, (void **)&address, &regions[i]));
        }
        must(copy_now(client, regions[i], MIB, regions[0], 0, MIB, NULL));
        child_send(parent, share(regions[i], READ_WRITE), GPURDMA_TOKEN_MAX);
    }
    child_hear(parent);
}

enum company { ALONE, ATTACHED, COPYING, FROZEN_PEER };

struct user {
    gpurdma_client *client;
    struct buffer *buffer;
    gpurdma_region *attached[ARRAY_SIZE(owned)];
    gpurdma_request requests[ARRAY_SIZE(owned)];
};

static void expect_service(const struct user *user, uint64_t seed)
{
    struct buffer *gpu = buffer_new(user->client, MEMORY_GPU, user->buffer->size, seed);
    must(copy_now(user->client, user->buffer->region, 0, gpu->region, 0, gpu->size, NULL));
    buffer_expect_all(user->buffer, seed);
    buffer_free(gpu);
}

static void use(struct user *user, size_t index, const char *token, enum company company)
{
    gpurdma_region *far = user->attached[index] = attach(user->client, token);
    must(copy_now(user->client, far, 0, user->buffer->region, 0, MIB, NULL));
    if (company == COPYING)
        user->requests[index] = copy_start(far, 0, user->buffer->region, 0, user->buffer->size, NULL);
}

static void expect_owner_gone(const struct user *user)
{
    for (size_t i = 0; i < ARRAY_SIZE(owned) && user->attached[i]; i++) {
        int result = user->requests[i] ? result_of(user->client, user->requests[i]) : 0;
        require(result == 0 || result == -EOWNERDEAD);
        must_fail(EOWNERDEAD, copy_now(user->client, user->attached[i], 0, user->buffer->region, 0, 8, NULL));
    }
}

static void a_killed_clients_memory_is_let_go(const void *argument)
{
    enum company company = *(const enum company *)argument;
    need_gpu();
    const struct daemon_options options = {.arguments = WORDS("--peer-timeout", "60000")};
    struct daemon *daemon = daemon_start(&options), *peer = daemon_start(&options);
    struct user users[] = {{.client = client_open(daemon)}, {.client = client_open(peer)}};
    for (size_t i = 0; i < ARRAY_SIZE(users); i++)
        users[i].buffer = buffer_new(users[i].client, MEMORY_SHARED, 4 * MIB, 1);
    expect_service(users, 2);
    pid_t agent = (pid_t)daemon_number(daemon, "agent.pid");
    uint64_t in_use = gpu_bytes_in_use(); /* which on the double is this process's alone */

    struct child *owner = child_start(own_large_regions, daemon->socket, strlen(daemon->socket) + 1, NULL);
    char tokens[ARRAY_SIZE(owned)][GPURDMA_TOKEN_MAX];
    child_receive(owner, tokens, sizeof(tokens));
    struct inodes inodes = memfds_of(owner->pid);
    require(bytes_held(daemon->pid, &inodes) >= LARGE);
    require(bytes_held(agent, &inodes) + gpu_bytes_in_use() - in_use >= ARRAY_SIZE(owned) * LARGE);
    for (size_t i = 0; company != ALONE && i < ARRAY_SIZE(users) * ARRAY_SIZE(owned); i++)
        use(&users[i % ARRAY_SIZE(users)], i / ARRAY_SIZE(users), tokens[i / ARRAY_SIZE(users)], company);
    if (company == FROZEN_PEER)
        freeze(peer->pid);

    process_kill(owner->process);
    wait_within(1000, !bytes_held(agent, &inodes) && gpu_bytes_in_use() < in_use + LARGE / 2);
    wait_within(SLACK_MS, !bytes_held(daemon->pid, &inodes));
    thaw(peer->pid);
    for (size_t i = 0; i < ARRAY_SIZE(users); i++)
        expect_owner_gone(&users[i]);
    expect_service(users, 3);
    assert_int_equal(daemon_number(daemon, "agent.pid"), agent);
}

struct obstacle {
    char setting[64], reason[64];
};

static struct gpu_offer offer_of(struct gpu_memory **memory)
{
    struct failure failure;
    struct gpu_offer offer;
    void *address;
    must(gpu_alloc(0, 2 * MIB, &address, memory, &failure));
    gpu_offer_make(*memory, true, true, &offer);
    return offer;
}

/* The first takes all of BAR1. */
static void offer_twice(struct child *parent, const void *argument)
{
    const struct obstacle *obstacle = argument;
    struct gpu_memory *memories[2];
    struct gpu_offer offers[2];
    for (size_t i = 0; i < ARRAY_SIZE(offers); i++)
        offers[i] = offer_of(&memories[i]);
    const struct gpu_offer *refused = &offers[offers[0].dmabuf >= 0];
    (void)parent;
    require(refused->dmabuf < 0 && refused->export);
    expect_text(refused->why, obstacle->reason);
    for (size_t i = 0; i < ARRAY_SIZE(offers); i++) {
        gpu_offer_free(&offers[i]);
        gpu_memory_free(memories[i]);
    }
}

static void without_a_dmabuf_the_offer_has_ipc_and_says_why(void)
{
    static const struct obstacle obstacles[] = {
        {"CUDA_DOUBLE_DMABUF=0", "open kernel modules"},
        {"CUDA_DOUBLE_BAR1_MIB=2", "check BAR1"},
        {"CUDA_DOUBLE_FAIL=cuMemGetHandleForAddressRange=801", "CUDA_ERROR_NOT_SUPPORTED"}};
    need_double();
    for (size_t i = 0; i < ARRAY_SIZE(obstacles); i++)
        child_finish(child_start(offer_twice, &obstacles[i], sizeof(*obstacles),
                                 WORDS(obstacles[i].setting, "CUDA_DOUBLE_LEAKS=1")));
}

int main(int argc, char **argv)
{
    static const enum company alone = ALONE, attached = ATTACHED, copying = COPYING,
                              frozen_peer = FROZEN_PEER;
    const struct test_case cases[] = {
        CASE_IN(a_killed_clients_memory_is_let_go, alone),
        CASE_IN(a_killed_clients_memory_is_let_go, attached),
        CASE_IN(a_killed_clients_memory_is_let_go, copying),
        CASE_IN(a_killed_clients_memory_is_let_go, frozen_peer),
        CASE(without_a_dmabuf_the_offer_has_ipc_and_says_why),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
