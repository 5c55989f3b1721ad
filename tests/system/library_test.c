/* What libgpurdma decides by itself: its checks and their messages, and the lives of regions and clients. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "tests/support/support.h"

#define PAGE ((size_t)4096)

static struct daemon *node;

#define must_refuse(error, words, call)                                                                      \
    do {                                                                                                     \
        must_fail(error, call);                                                                              \
        if (!strstr(gpurdma_last_error(), words))                                                            \
            fail_because("the error lacks '%s': %s", words, gpurdma_last_error());                           \
    } while (0)

static gpurdma_region *register_range(gpurdma_client *client, void *address, size_t size)
{
    gpurdma_region *region;
    must(gpurdma_register(client, address, size, 0, &region));
    return region;
}

static void open_names_the_socket(void)
{
    gpurdma_client *client = NULL;
    struct gpurdma_open_opts opts = {.size = sizeof(opts), .socket = scratch_path("absent.sock")};
    must_refuse(ECONNREFUSED, opts.socket, gpurdma_open(&opts, &client));
    opts.socket = scoped_text("/%0200d", 0);
    must_refuse(EINVAL, "too long", gpurdma_open(&opts, &client));
    opts.socket = node->socket;
    opts.job = scoped_text("%064d", 0);
    must_refuse(EINVAL, "64 bytes", gpurdma_open(&opts, &client));
    require(!client);
    opts.job++;
    must(gpurdma_open(&opts, &client));
    gpurdma_close(client);
}

static void ranges_are_checked_at_the_call(void)
{
    gpurdma_client *client = client_open(node);
    struct buffer *target = buffer_new(client, MEMORY_SHARED, 1000, 1);
    gpurdma_region *dst = target->region, *src = buffer_new(client, MEMORY_SHARED, 2000, 2)->region;
    gpurdma_request request = 7;
    must_refuse(ERANGE, "destination region of 1000", gpurdma_copy(dst, 1, src, 0, 1000, NULL, &request));
    must_refuse(ERANGE, "source region of 2000", gpurdma_copy(dst, 0, src, 2001, 0, NULL, &request));
    must_refuse(ERANGE, "destination", gpurdma_copy(dst, UINT64_MAX, src, 0, 2, NULL, &request));
    must_refuse(ERANGE, "destination", gpurdma_copy(dst, 2, src, 2, UINT64_MAX, NULL, &request));
    must_refuse(EINVAL, "'src' is NULL", gpurdma_copy(dst, 0, NULL, 0, 1, NULL, &request));

    const uint64_t good[] = {0, 100, 200, 300, 900}, bad_values[] = {901, 1ULL << 63, UINT64_MAX - 50};
    for (size_t page = 0; page < ARRAY_SIZE(good); page++) {
        for (size_t i = 0; i < ARRAY_SIZE(bad_values); i++) {
            uint64_t bad[ARRAY_SIZE(good)];
            memcpy(bad, good, sizeof(good));
            bad[page] = bad_values[i];
            must_refuse(ERANGE, scoped_text("page %zu:", page),
                        gpurdma_copy_pages(dst, bad, src, good, ARRAY_SIZE(good), 100, NULL, &request));
        }
    }
    must_refuse(ERANGE, "page 0", gpurdma_copy_pages(dst, good, src, good, 2, 1001, NULL, &request));
    must_refuse(ERANGE, "overflow", gpurdma_copy_pages(dst, good, src, good, 2, 1ULL << 63, NULL, &request));
    must_refuse(E2BIG, "split", gpurdma_copy_pages(dst, good, src, good, 1 << 30, 1, NULL, &request));
    require(request == 7);

    must(copy_now(client, dst, 1000, src, 2000, 0, NULL));
    must(gpurdma_copy_pages(dst, NULL, src, NULL, 0, 100, NULL, &request));
    must(result_of(client, request));
    buffer_expect_all(target, 1);
    must(gpurdma_copy_pages(dst, good, src, good, ARRAY_SIZE(good), 100, NULL, &request));
    must(result_of(client, request));
    buffer_expect(target, 900, 100, 2, 900);
}

static void overlap_is_found_through_every_alias(void)
{
    gpurdma_client *client = client_open(node), *other = client_open(node);
    struct buffer *buffer = buffer_new(client, MEMORY_MALLOC, 1000, 1);
    const char *token = share(buffer->region, READ_WRITE);
    gpurdma_region *whole = buffer->region, *tail = register_range(client, buffer->address + 500, 500);
    gpurdma_region *own = attach(client, token), *first = attach(other, token),
                   *second = attach(other, token);

    must_refuse(EINVAL, "overlap", gpurdma_copy(whole, 99, whole, 0, 100, NULL, NULL));
    must_refuse(EINVAL, "overlap", gpurdma_copy(tail, 0, whole, 401, 100, NULL, NULL));
    must_refuse(EINVAL, "overlap", gpurdma_copy(own, 550, tail, 0, 100, NULL, NULL));
    must_refuse(EINVAL, "overlap", gpurdma_copy(first, 0, second, 99, 100, NULL, NULL));
    const uint64_t to[] = {0, 200}, from[] = {400, 299};
    must_refuse(EINVAL, "overlap", gpurdma_copy_pages(whole, to, own, from, 2, 100, NULL, NULL));
    must_refuse(EINVAL, "different clients", gpurdma_copy(whole, 0, first, 500, 100, NULL, NULL));
    buffer_expect_all(buffer, 1);

    must(copy_now(client, tail, 0, own, 400, 100, NULL));
    buffer_expect(buffer, 500, 100, 1, 400);
    must(gpurdma_revoke(whole, token));
    must_fail(EKEYREVOKED, copy_now(client, own, 0, whole, 0, 100, NULL));
}

static void options_are_checked(void)
{
    gpurdma_client *client = client_open(node), *other = client_open(node);
    struct buffer *buffer = buffer_new(client, MEMORY_SHARED, 64, 0);
    gpurdma_region *region = buffer->region, *foreign = buffer_new(other, MEMORY_SHARED, 64, 0)->region;
    gpurdma_region *readable = buffer_attach(client, buffer, GPURDMA_READ);
    const unsigned set = GPURDMA_SIGNAL_SET;
    const struct {
        int error;
        const char *words;
        const struct gpurdma_copy_opts *opts;
    } rows[] = {
        {EINVAL, "flags 0x40000000", OPTS(.flags = 0x40000002)},
        {EINVAL, "priority 2", OPTS(.priority = 2)},
        {EINVAL, "channels 0x100", OPTS(.avoid_channels = 0x101)},
        {EINVAL, "choose one", OPTS(.flags = GPURDMA_PACK_DST | GPURDMA_NO_PACK_DST)},
        {EINVAL, "another client", OPTS(.queue = gpurdma_default_queue(other))},
        {EINVAL, "signal 3", OPTS(.signal = 3, .signal_region = region)},
        {EINVAL, "signal_region", OPTS(.signal = set)},
        {EINVAL, "another client", OPTS(.signal = set, .signal_region = foreign)},
        {EINVAL, "not aligned", OPTS(.signal = set, .signal_region = region, .signal_offset = 4)},
        {ERANGE, "signal region", OPTS(.signal = set, .signal_region = region, .signal_offset = 64)},
        {EACCES, "GPURDMA_WRITE", OPTS(.signal = set, .signal_region = readable)},
        {EINVAL, "sizeof", &(struct gpurdma_copy_opts){0}},
    };
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++)
        must_refuse(rows[i].error, rows[i].words, gpurdma_copy(region, 0, region, 8, 8, rows[i].opts, NULL));

    uint64_t previous;
    must_refuse(EACCES, "GPURDMA_WRITE", gpurdma_copy(readable, 0, region, 8, 8, NULL, NULL));
    must_refuse(EACCES, "GPURDMA_WRITE", gpurdma_fetch_add(readable, 0, 1, NULL, NULL, NULL));
    must_refuse(EINVAL, "not aligned", gpurdma_compare_swap(region, 1, 0, 1, NULL, NULL, NULL));
    must_refuse(EINVAL, "previous", gpurdma_fetch_add(region, 0, 1, &previous, NULL, NULL));
    must_refuse(EINVAL, "gpurdma_attach", gpurdma_watch(region, NULL, NULL));
    buffer_expect_all(buffer, 0);
    must(copy_now(client, region, 0, region, 8, 8, OPTS(.timeout_ms = UINT64_MAX)));
}

static void structs_may_be_older_or_newer(void)
{
    gpurdma_client *client = client_open(node);
    gpurdma_region *region = buffer_new(client, MEMORY_SHARED, 64, 0)->region;
    struct {
        struct gpurdma_copy_opts known;
        uint64_t future;
    } opts = {{.size = sizeof(opts), .context = &opts}, 1};
    must_refuse(EINVAL, "upgrade", gpurdma_copy(region, 0, region, 8, 8, &opts.known, NULL));
    opts.future = 0;
    opts.known.reserved = 1;
    must_refuse(EINVAL, "upgrade", gpurdma_copy(region, 0, region, 8, 8, &opts.known, NULL));
    opts.known.reserved = 0;
    struct {
        struct gpurdma_completion known;
        uint64_t future;
    } newer = {{.size = sizeof(newer)}, 1};
    gpurdma_request request = copy_start(region, 0, region, 8, 8, &opts.known);
    must(gpurdma_wait_completion(client, request, PATIENCE_MS, &newer.known));
    require(newer.known.size == sizeof(newer) && newer.known.context == &opts && newer.future == 0);

    opts.known.size = offsetof(struct gpurdma_copy_opts, queue);
    opts.known.signal = 99;
    struct gpurdma_completion older = {.size = offsetof(struct gpurdma_completion, bytes), .bytes = 77};
    request = copy_start(region, 0, region, 8, 8, &opts.known);
    must(gpurdma_wait_completion(client, request, PATIENCE_MS, &older));
    require(older.request == request && older.context == &opts && older.bytes == 77);

    struct gpurdma_region_info info = {.size = offsetof(struct gpurdma_region_info, ways), .ways = 99};
    must(gpurdma_query(region, &info));
    require(info.bytes == 64 && info.device == GPURDMA_HOST && info.ways == 99);
}

static void a_range_inside_an_allocation_is_shared_and_outlives_it(void)
{
    gpurdma_client *client = client_open(node);
    struct buffer *source = buffer_new(client, MEMORY_SHARED, PAGE, 1);
    gpurdma_region *whole, *part;
    void *address;
    must(gpurdma_alloc(client, GPURDMA_HOST, 4 * PAGE, &address, &whole));
    uint8_t *inside = (uint8_t *)address + PAGE + 3;
    must(gpurdma_register(client, inside, PAGE, GPURDMA_REGISTER_NO_STAGED, &part));
    require(region_info(part).ways == GPURDMA_WAY_SHARED);
    must(gpurdma_release(whole));
    must(copy_now(client, part, 0, source->region, 0, PAGE, NULL));
    require(pattern_match(inside, PAGE, 1, 0) == PAGE && inside[-1] == 0 && inside[PAGE] == 0);
    must(gpurdma_release(part));
    require(msync(address, PAGE, MS_ASYNC) < 0 && errno == ENOMEM);
}

static void unmap_three_pages(void *address)
{
    munmap(address, 3 * PAGE);
}

static void memory_is_used_only_as_it_is_protected(void)
{
    uint8_t *pages = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED);
    cleanup_add(unmap_three_pages, pages);
    pattern_fill(pages, 2 * PAGE, 1, 0);
    must_sys(mprotect(pages + PAGE, PAGE, PROT_READ));
    must_sys(mprotect(pages + 2 * PAGE, PAGE, PROT_NONE));
    gpurdma_client *client = client_open(node), *peer = client_open(node);

    gpurdma_region *region = NULL;
    must_refuse(EINVAL, "not mapped", gpurdma_register(client, pages, 2 * PAGE + 1, 0, &region));
    must_refuse(EINVAL, "size is 0", gpurdma_register(client, pages, 0, 0, &region));
    must_refuse(EINVAL, "flags", gpurdma_register(client, pages, 1, 2, &region));
    must_refuse(ERANGE, "overflow", gpurdma_register(client, pages, SIZE_MAX, 0, &region));
    must_refuse(EOPNOTSUPP, "gpurdma_alloc",
                gpurdma_register(client, pages, PAGE, GPURDMA_REGISTER_NO_STAGED, &region));
    must_refuse(ENOMEM, "allocate less",
                gpurdma_alloc(client, GPURDMA_HOST, SIZE_MAX, &(void *){0}, &region));
    require(!region);
    require(region_info(register_range(client, pages, PAGE)).access == READ_WRITE);

    region = register_range(client, pages, 2 * PAGE);
    require(region_info(region).access == GPURDMA_READ && region_info(region).ways == GPURDMA_WAY_STAGED);
    must_refuse(EACCES, "read-only", gpurdma_copy(region, 0, region, PAGE, 8, NULL, NULL));
    struct buffer *theirs = buffer_new(peer, MEMORY_SHARED, 2 * PAGE, 2);
    char token[GPURDMA_TOKEN_MAX];
    must_fail(EACCES, gpurdma_share(region, READ_WRITE, token)
                          ?: copy_now(peer, attach(peer, token), 0, theirs->region, 0, 2 * PAGE, NULL));
    must(copy_now(peer, theirs->region, 0, attach(peer, share(region, GPURDMA_READ)), 0, 2 * PAGE, NULL));
    buffer_expect_all(theirs, 1);
}

static size_t regions_in_daemon(void)
{
    return daemon_number(node, "regions");
}

/* More regions, and more descriptors, than one call to the daemon takes. */
static void a_batch_is_registered_whole_or_not_at_all(void)
{
    enum { COUNT = 6000, SHARED = 700, SIZE = 16 };
    uint8_t *private = scoped_alloc(COUNT * SIZE);
    gpurdma_client *client = client_open(node);
    struct buffer *shared = buffer_new(client, MEMORY_SHARED, SHARED * SIZE, 0);
    struct buffer *source = buffer_new(client, MEMORY_SHARED, COUNT * SIZE, 1);
    struct gpurdma_range *ranges = scoped_alloc(COUNT * sizeof(*ranges));
    gpurdma_region **regions = scoped_alloc(COUNT * sizeof(gpurdma_region *));
    for (size_t i = 0; i < COUNT; i++)
        ranges[i] = (struct gpurdma_range){(i < SHARED ? shared->address : private) + i * SIZE, SIZE};

    size_t before = regions_in_daemon();
    ranges[COUNT - 1].size = 0;
    must_refuse(EINVAL, "range 5999:", gpurdma_register_batch(client, ranges, COUNT, 0, regions));
    require(!regions[0] && regions_in_daemon() == before);
    ranges[COUNT - 1].size = SIZE;
    must(gpurdma_register_batch(client, ranges, COUNT, 0, regions));
    require(regions_in_daemon() == before + COUNT);
    for (size_t i = 0; i < COUNT; i++)
        must(copy_now(client, regions[i], 0, source->region, i * SIZE, SIZE, NULL));
    for (size_t i = 0; i < COUNT; i++)
        require(pattern_match(ranges[i].address, SIZE, 1, i * SIZE) == SIZE);
}

static void a_set_is_shared_in_order_and_revoked_as_one(void)
{
    gpurdma_client *owner = client_open(node), *client = client_open(node);
    gpurdma_region *set[3], *attached[3];
    for (size_t i = 0; i < 3; i++)
        set[i] = buffer_new(owner, i == 1 ? MEMORY_MALLOC : MEMORY_SHARED, 100 * (i + 1), i + 1)->region;
    struct buffer *target = buffer_new(client, MEMORY_SHARED, 300, 0);
    char token[GPURDMA_TOKEN_MAX];
    must_refuse(EINVAL, "different clients",
                gpurdma_share_set((gpurdma_region *[]){set[0], target->region}, 2, READ_WRITE, token));
    must_refuse(EINVAL, "access", gpurdma_share_set(set, 3, 0, token));
    must(gpurdma_share_set(set, 3, GPURDMA_READ, token));
    require(gpurdma_token_regions(token) == 3);
    must_refuse(EBADMSG, "damaged", gpurdma_token_regions(token + 1));
    must_refuse(EINVAL, "gpurdma_attach_set", gpurdma_attach(client, token, attached));

    must(gpurdma_attach_set(client, scoped_text(" %s\n", token), 0, attached, 3));
    for (size_t i = 0; i < 3; i++) {
        must(copy_now(client, target->region, 0, attached[i], 0, 100 * (i + 1), NULL));
        buffer_expect(target, 0, 100 * (i + 1), i + 1, 0);
    }
    must_refuse(ERANGE, "of 200 bytes", gpurdma_copy(target->region, 0, attached[1], 0, 201, NULL, NULL));
    must_refuse(EINVAL, "attached", gpurdma_share(attached[0], GPURDMA_READ, token));
    must(gpurdma_release(attached[0]));
    must(copy_now(client, target->region, 0, attached[1], 0, 1, NULL));

    must_refuse(EINVAL, "another", gpurdma_revoke(buffer_new(owner, MEMORY_SHARED, 1, 0)->region, token));
    must(gpurdma_revoke(set[2], token));
    must_refuse(EINVAL, "revoked already", gpurdma_revoke(set[0], token));
    must_refuse(EKEYREVOKED, "token", copy_now(client, target->region, 0, attached[1], 0, 1, NULL));
}

static void an_attach_need_not_wait(void)
{
    gpurdma_client *owner = client_open(node), *client = client_open(node);
    gpurdma_region *set[] = {buffer_new(owner, MEMORY_SHARED, 100, 1)->region,
                             buffer_new(owner, MEMORY_SHARED, 200, 2)->region};
    struct buffer *target = buffer_new(client, MEMORY_SHARED, 300, 0);
    char token[GPURDMA_TOKEN_MAX];
    must(gpurdma_share_set(set, 2, GPURDMA_READ, token));
    const char *revoked = share(set[0], GPURDMA_READ);
    must(gpurdma_revoke(set[0], revoked));

    /* More messages than the socket holds. */
    gpurdma_region *attached[2] = {0}, *dead = NULL;
    freeze(node->pid);
    int status = gpurdma_attach_set(client, revoked, GPURDMA_ATTACH_NO_WAIT, &dead, 1);
    for (int i = 0; i < 3000 && status == 0; i++)
        status = gpurdma_attach_set(client, token, GPURDMA_ATTACH_NO_WAIT, attached, 2);
    gpurdma_request request = 0;
    status = status ?: gpurdma_copy(target->region, 0, attached[1], 0, 200, NULL, &request);
    thaw(node->pid);
    must(status);
    must(result_of(client, request));
    buffer_expect(target, 0, 200, 2, 0);

    must_fail(ERANGE, gpurdma_copy(target->region, 0, attached[0], 0, 101, NULL, NULL));
    must_fail(ERANGE, result_of(client, copy_start(target->region, 0, attached[1], 0, 201, NULL)));
    must_fail(EKEYREVOKED, result_of(client, copy_start(target->region, 0, dead, 0, 1, NULL)));
    must(gpurdma_release(dead));
    require(region_info(attached[1]).bytes == 200);
}

static bool child_is_refused(gpurdma_client *client, gpurdma_region *region, gpurdma_request request)
{
    struct gpurdma_completion completion = {.size = sizeof(completion)};
    char token[GPURDMA_TOKEN_MAX];
    const int results[] = {
        gpurdma_copy(region, 0, region, 8, 8, NULL, NULL),
        gpurdma_fetch_add(region, 0, 1, NULL, NULL, NULL),
        gpurdma_wait(client, request, 0),
        gpurdma_cancel(client, request),
        gpurdma_queue_poll(gpurdma_default_queue(client), &completion, 1, 0),
        gpurdma_share(region, READ_WRITE, token),
        gpurdma_lease_open(client, &(uint64_t){0}),
        gpurdma_release(region),
    };
    for (size_t i = 0; i < ARRAY_SIZE(results); i++)
        if (results[i] != -ECHILD)
            return false;
    return true;
}

static void handles_do_not_survive_a_fork(void)
{
    gpurdma_client *client = client_open(node);
    struct buffer *source = buffer_new(client, MEMORY_SHARED, PAGE, 1);
    struct buffer *target = buffer_new(client, MEMORY_MALLOC, PAGE, 2);
    gpurdma_request request = copy_start(target->region, 0, source->region, 0, 100, NULL);
    pid_t pid = (pid_t)must_sys(fork());
    if (pid == 0) {
        bool refused = child_is_refused(client, source->region, request);
        gpurdma_close(client);
        _exit(!refused);
    }
    int status;
    must_sys(waitpid(pid, &status, 0));
    require(status == 0);
    must(result_of(client, request));
    must(copy_now(client, target->region, 0, source->region, 0, PAGE, NULL));
    buffer_expect_all(target, 1);
}

static size_t shared_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    require(maps);
    size_t count = 0;
    for (char line[1024]; fgets(line, sizeof(line), maps);)
        count += strstr(line, "memfd:") != NULL;
    fclose(maps);
    return count;
}

static size_t inheritable_descriptors(void)
{
    size_t count = 0;
    for (int fd = 0; fd < 1024; fd++)
        count += fcntl(fd, F_GETFD) == 0;
    return count;
}

/* Leaves it all to gpurdma_close, a request that is not retired included. */
static void use_everything(gpurdma_client *client, uint8_t *private)
{
    gpurdma_region *shared, *staged = register_range(client, private, PAGE);
    must(gpurdma_alloc(client, GPURDMA_HOST, PAGE, &(void *){0}, &shared));
    char token[GPURDMA_TOKEN_MAX];
    must(gpurdma_share(staged, READ_WRITE, token));
    must(gpurdma_lease_open(client, &(uint64_t){0}));
    must(gpurdma_queue_fd(gpurdma_default_queue(client)));
    const uint64_t offsets[] = {0, 200};
    must(gpurdma_copy_pages(attach(client, token), offsets, shared, offsets, 2, 100, NULL, NULL));
}

static void closing_leaves_nothing_behind(void)
{
    uint8_t *private = scoped_alloc(PAGE);
    size_t descriptors = open_descriptors(getpid()), mappings = shared_mappings();
    size_t inheritable = inheritable_descriptors();
    for (int round = 0; round < 200; round++) {
        gpurdma_client *client = client_open(node);
        use_everything(client, private);
        require(shared_mappings() > mappings && inheritable_descriptors() == inheritable);
        client_close(client);
    }
    require(open_descriptors(getpid()) == descriptors && shared_mappings() == mappings);
}

int main(int argc, char **argv)
{
    node = daemon_start(&(struct daemon_options){.local = true});
    const struct test_case cases[] = {
        CASE(open_names_the_socket),
        CASE(ranges_are_checked_at_the_call),
        CASE(overlap_is_found_through_every_alias),
        CASE(options_are_checked),
        CASE(structs_may_be_older_or_newer),
        CASE(a_range_inside_an_allocation_is_shared_and_outlives_it),
        CASE(memory_is_used_only_as_it_is_protected),
        CASE(a_batch_is_registered_whole_or_not_at_all),
        CASE(a_set_is_shared_in_order_and_revoked_as_one),
        CASE(an_attach_need_not_wait),
        CASE(handles_do_not_survive_a_fork),
        CASE(closing_leaves_nothing_behind),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
