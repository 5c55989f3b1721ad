/* Files as regions, here and on a peer. */
#include <fcntl.h>
#include <linux/magic.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include "tests/support/disk.h"
#include "tests/support/jam.h"
#include "tests/support/support.h"

#define SIZE (3 * MIB + 4099)
#define LEAD 777 /* bytes of the file before its region */
#define PAGE (4 * KIB)
#define SYS_CACHESTAT 451
#define SENDINGS 12

enum { FILE_SEED = 10, MEMORY_SEED };

static struct daemon *here, *there;

/* The requester is always here. */
struct route {
    bool file_is_far, memory_is_far;
    enum memory memory;
};

static gpurdma_region *file_for(gpurdma_client *client, const struct daemon *daemon, const char *path,
                                uint64_t offset, uint64_t size)
{
    int fd = disk_open(path, O_RDWR);
    if (daemon == here)
        return disk_register(client, fd, offset, size);
    return attach(client, share(disk_register(client_open(daemon), fd, offset, size), READ_WRITE));
}

static void expect_error_names(const char *words)
{
    if (!strstr(gpurdma_last_error(), words))
        fail_because("'%s' lacks '%s'", gpurdma_last_error(), words);
}

static const struct span {
    uint64_t in_file, in_other, size;
} spans[] = {{0, 0, 1}, {4095, 3, 4098}, {13, 70001, 2 * MIB + 5}, {SIZE - 9, SIZE - 9, 9}, {0, 0, SIZE}};

static void expect_written(const char *path, struct span span, uint64_t seed, uint64_t position)
{
    uint64_t begin = LEAD + span.in_file, end = begin + span.size;
    disk_expect(path, 0, begin, FILE_SEED, 0);
    disk_expect(path, begin, span.size, seed, position);
    disk_expect(path, end, LEAD + SIZE + LEAD - end, FILE_SEED, end);
}

static void check_pages(gpurdma_client *client, gpurdma_region *file, const char *path,
                        gpurdma_region *memory, const struct buffer *buffer)
{
    enum { COUNT = 1500, BYTES = 1001 };
    uint64_t scattered[COUNT], adjacent[COUNT], others[COUNT];
    gpurdma_request request;
    random_offsets(scattered, COUNT, SIZE / BYTES, BYTES, 1);
    random_offsets(others, COUNT, SIZE / BYTES, BYTES, 2);
    for (size_t i = 0; i < COUNT; i++)
        adjacent[i] = i * BYTES; /* so that one run of the file has more pieces than one system call takes */

    buffer_fill(buffer, MEMORY_SEED);
    must(gpurdma_copy_pages(file, adjacent, memory, scattered, COUNT, BYTES, NULL, &request));
    must(result_of(client, request));
    for (size_t i = 0; i < COUNT; i++)
        disk_expect(path, LEAD + adjacent[i], BYTES, MEMORY_SEED, scattered[i]);

    disk_fill(disk_open(path, O_WRONLY), LEAD + SIZE, FILE_SEED);
    must(gpurdma_copy_pages(memory, others, file, scattered, COUNT, BYTES, NULL, &request));
    must(result_of(client, request));
    uint8_t *bytes = scoped_alloc(SIZE);
    buffer_read(buffer, 0, bytes, SIZE);
    for (size_t i = 0; i < COUNT; i++)
        require(pattern_match(bytes + others[i], BYTES, FILE_SEED, LEAD + scattered[i]) == BYTES);
}

static void copies_with_memory(const void *argument)
{
    const struct route *route = argument;
    if (route->memory == MEMORY_GPU && gpu_problem())
        skip_because(gpu_problem());
    gpurdma_client *client = client_open(here);
    const char *path = disk_new(LEAD + SIZE + LEAD, FILE_SEED);
    gpurdma_region *file = file_for(client, route->file_is_far ? there : here, path, LEAD, SIZE);
    struct buffer *buffer =
        buffer_new(route->memory_is_far ? client_open(there) : client, route->memory, SIZE, 0);
    gpurdma_region *memory =
        route->memory_is_far ? buffer_attach(client, buffer, READ_WRITE) : buffer->region;
    for (const struct span *span = spans; span < spans + ARRAY_SIZE(spans); span++) {
        uint64_t end = span->in_other + span->size;
        buffer_fill(buffer, MEMORY_SEED);
        must(copy_now(client, memory, span->in_other, file, span->in_file, span->size, NULL));
        buffer_expect(buffer, 0, span->in_other, MEMORY_SEED, 0);
        buffer_expect(buffer, span->in_other, span->size, FILE_SEED, LEAD + span->in_file);
        buffer_expect(buffer, end, SIZE - end, MEMORY_SEED, end);

        buffer_fill(buffer, MEMORY_SEED);
        must(copy_now(client, file, span->in_file, memory, span->in_other, span->size, NULL));
        expect_written(path, *span, MEMORY_SEED, span->in_other);
        disk_fill(disk_open(path, O_WRONLY), LEAD + SIZE, FILE_SEED);
    }
    check_pages(client, file, path, memory, buffer);
}

static void copies_between_files(void)
{
    gpurdma_client *client = client_open(here);
    const char *source = disk_new(SIZE, MEMORY_SEED);
    for (unsigned far = 0; far < 4; far++) {
        const char *path = disk_new(LEAD + SIZE + LEAD, FILE_SEED);
        gpurdma_region *src = file_for(client, far & 1 ? there : here, source, 0, 0);
        gpurdma_region *dst = file_for(client, far & 2 ? there : here, path, LEAD, SIZE);
        must(copy_now(client, dst, spans[2].in_file, src, spans[2].in_other, spans[2].size, NULL));
        expect_written(path, spans[2], MEMORY_SEED, spans[2].in_other);
    }
}

/* 0 also where the kernel does not tell. */
static uint64_t unwritten_pages(int fd)
{
    uint64_t range[2] = {0}, pages[5] = {0};
    syscall(SYS_CACHESTAT, fd, range, pages, 0);
    return pages[1] + pages[2];
}

static void durable_copy_is_synced_before_its_signal(const void *argument)
{
    const struct daemon *daemon = *(struct daemon *const *)argument;
    gpurdma_client *client = client_open(here);
    const char *path = disk_new(0, 0);
    int fd = disk_open(path, O_RDWR);
    gpurdma_region *file = file_for(client, daemon, path, LEAD, SIZE);
    struct buffer *source = buffer_new(client, MEMORY_SHARED, SIZE, MEMORY_SEED);
    struct buffer *word = buffer_new(client, MEMORY_SHARED, PAGE, 0);
    uint64_t syncs = daemon_counter(daemon, "file_syncs");
    must(copy_now(client, file, 0, source->region, 0, SIZE, NULL));
    require(daemon_counter(daemon, "file_syncs") == syncs);

    gpurdma_request request = copy_start(file, 0, source->region, 0, SIZE,
                                         OPTS(.flags = GPURDMA_DURABLE, .signal = GPURDMA_SIGNAL_SET,
                                              .signal_region = word->region, .signal_value = 1));
    for (uint64_t began = clock_now(); !buffer_word(word, 0); sched_yield())
        require(ms_since(began) < PATIENCE_MS);
    require(unwritten_pages(fd) == 0 || strstr(region_info(file).why, "in memory"));
    require(daemon_counter(daemon, "file_syncs") == syncs + 1);
    must(result_of(client, request));
    disk_expect(path, LEAD, SIZE, MEMORY_SEED, 0);
}

static void direct_io_is_for_durable_writes_and_cold_reads(void)
{
    gpurdma_client *client = client_open(here);
    const char *path = disk_new(0, 0);
    gpurdma_region *file = file_for(client, here, path, 0, 2 * MIB);
    uint64_t range[2] = {0}, pages[5];
    if (strstr(region_info(file).why, "buffered I/O only") ||
        syscall(SYS_CACHESTAT, disk_open(path, O_RDWR), range, pages, 0) < 0)
        skip_because("the scratch folder has no direct I/O, or the kernel no cachestat");
    struct buffer *buffer = buffer_new(client, MEMORY_SHARED, 4 * MIB, MEMORY_SEED);
    uint64_t direct = daemon_counter(here, "file_direct_bytes"), all = daemon_counter(here, "file_bytes");
    must(copy_now(client, file, 0, buffer->region, 0, 2 * MIB, OPTS(.flags = GPURDMA_DURABLE)));
    require(daemon_counter(here, "file_direct_bytes") == direct + 2 * MIB);
    must(copy_now(client, buffer->region, 2 * MIB, file, 0, 2 * MIB, NULL));
    require(daemon_counter(here, "file_direct_bytes") == direct + 4 * MIB);
    buffer_expect(buffer, 2 * MIB, 2 * MIB, MEMORY_SEED, 0);

    must(copy_now(client, file, 0, buffer->region, PAGE, 2 * MIB, NULL));
    must(copy_now(client, buffer->region, 2 * MIB, file, 0, MIB, NULL));
    require(daemon_counter(here, "file_direct_bytes") == direct + 4 * MIB);
    require(daemon_counter(here, "file_bytes") == all + 7 * MIB);
    buffer_expect(buffer, 2 * MIB, MIB, MEMORY_SEED, PAGE);
}

/* Returns how many of the file's bytes its daemon has sent without a copy. */
static uint64_t send_file(const struct daemon *daemon, const struct daemon *peer, bool by_get)
{
    gpurdma_client *owner = client_open(daemon), *receiver = client_open(peer);
    const char *path = disk_new(LEAD + SIZE, FILE_SEED);
    gpurdma_region *file = disk_register(owner, disk_open(path, O_RDONLY), LEAD, SIZE);
    struct buffer *buffer = buffer_new(receiver, MEMORY_SHARED, SIZE, 0);
    gpurdma_region *dst = by_get ? buffer->region : buffer_attach(owner, buffer, GPURDMA_WRITE);
    gpurdma_region *src = by_get ? attach(receiver, share(file, GPURDMA_READ)) : file;
    uint64_t before = daemon_counter(daemon, "tcp_zero_copy_bytes");
    /* More chunks than there can be loans, so that one that is never ended shows. */
    for (unsigned i = 0; i < SENDINGS; i++)
        must(copy_now(by_get ? receiver : owner, dst, 0, src, 0, SIZE, NULL));
    disk_fill(disk_open(path, O_WRONLY), LEAD + SIZE, MEMORY_SEED);
    buffer_expect(buffer, 0, SIZE, FILE_SEED, LEAD);
    return (daemon_counter(daemon, "tcp_zero_copy_bytes") - before) / SENDINGS;
}

static void only_a_requesters_own_file_is_sent_without_a_copy(void)
{
    struct statfs system;
    must_sys(statfs(disk_new(0, 0), &system));
    if (system.f_type != EXT4_SUPER_MAGIC && system.f_type != TMPFS_MAGIC)
        skip_because("the scratch folder is neither on ext4 nor on tmpfs");
    assert_in_range(send_file(here, there, false), SIZE - SIZE / 16, SIZE);
    assert_int_equal(send_file(here, there, true), 0);
    struct daemon *threaded =
        daemon_start(&(struct daemon_options){.arguments = WORDS("--rail-threads", "yes")});
    assert_in_range(send_file(threaded, there, false), SIZE - SIZE / 16, SIZE);
    struct daemon *secret =
        daemon_start(&(struct daemon_options){.arguments = WORDS("--tcp-encryption", "yes")});
    assert_int_equal(send_file(here, secret, false), 0);
}

/* The bad copy is submitted between two good ones, and carries a signal that must not be given. */
static void expect_lone_failure(struct buffer *buffer, gpurdma_region *file, bool write, int error,
                                const char *words)
{
    gpurdma_client *client = buffer->client;
    struct buffer *other = buffer_new(client, MEMORY_SHARED, 3 * PAGE, 0);
    gpurdma_request before = copy_start(other->region, PAGE, file, 0, PAGE, NULL);
    gpurdma_request bad =
        copy_start(write ? file : buffer->region, PAGE, write ? buffer->region : file, PAGE, SIZE - PAGE,
                   OPTS(.signal = GPURDMA_SIGNAL_SET, .signal_region = other->region, .signal_value = 1));
    gpurdma_request after = copy_start(other->region, 2 * PAGE, file, 0, PAGE, NULL);
    struct gpurdma_completion failed = completion_of(client, bad);
    assert_int_equal(failed.status, -error);
    require(strstr(failed.cause, words) && buffer_word(other, 0) == 0);
    must(result_of(client, before));
    must(result_of(client, after));
    buffer_expect(other, PAGE, PAGE, FILE_SEED, 0);
    buffer_expect(other, 2 * PAGE, PAGE, FILE_SEED, 0);
}

static void full_and_short_files_fail_their_request_alone(void)
{
    struct daemon *limited = daemon_start(NULL);
    gpurdma_client *owner = client_open(limited), *peer = client_open(here);
    const char *path = disk_new(SIZE, FILE_SEED);
    gpurdma_region *own = disk_register(owner, disk_open(path, O_RDWR), 0, 0);
    gpurdma_region *far = attach(peer, share(own, READ_WRITE));
    struct buffer *owners = buffer_new(owner, MEMORY_SHARED, SIZE, 0),
                  *peers = buffer_new(peer, MEMORY_SHARED, SIZE, 0);
    must(copy_now(peer, peers->region, 0, far, 0, SIZE,
                  NULL)); /* the limit would keep the pool from being made */

    must_sys(truncate(path, MIB + 5));
    expect_lone_failure(owners, own, false, ENODATA, "file ends");
    expect_lone_failure(peers, far, false, ENODATA, "file ends");
    assert_int_equal(copy_now(owner, buffer_attach(owner, peers, GPURDMA_WRITE), 0, own, PAGE, MIB, NULL),
                     -ENODATA);
    const char *line = scoped_text("cannot read %s", path), *first = strstr(daemon_log(limited), line);
    require(first && !strstr(first + 1, line));

    must_sys(prlimit(limited->pid, RLIMIT_FSIZE, &(struct rlimit){2 * MIB, 2 * MIB}, NULL));
    expect_lone_failure(owners, own, true, ENOSPC, "disk is full");
    expect_lone_failure(peers, far, true, ENOSPC, "disk is full");
    require(strstr(daemon_log(limited), scoped_text("cannot write %s: %s", path, strerror(EFBIG))));
}

/* They wait in the ring of a frozen daemon, so that it takes them as one batch. */
static void small_reads_past_the_end_fail_alone(void)
{
    gpurdma_client *client = client_open(here);
    gpurdma_request requests[32];
    struct buffer *buffer = buffer_new(client, MEMORY_SHARED, ARRAY_SIZE(requests) * KIB, 0);
    gpurdma_region *file = file_for(client, here, disk_new(PAGE, FILE_SEED), 0, 2 * PAGE);
    freeze(here->pid);
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        requests[i] = copy_start(buffer->region, i * KIB, file, i == 7 ? PAGE : i, KIB, NULL);
    thaw(here->pid);
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++) {
        assert_int_equal(result_of(client, requests[i]), i == 7 ? -ENODATA : 0);
        buffer_expect(buffer, i * KIB, KIB, i == 7 ? 0 : FILE_SEED, i);
    }
}

static void access_is_the_descriptors(void)
{
    gpurdma_client *client = client_open(here);
    const char *path = disk_new(PAGE, FILE_SEED);
    struct buffer *buffer = buffer_new(client, MEMORY_SHARED, PAGE, MEMORY_SEED);
    gpurdma_region *readable = disk_register(client, disk_open(path, O_RDONLY), 0, 0);
    gpurdma_region *writable = disk_register(client, disk_open(path, O_WRONLY), 0, 0);
    char token[GPURDMA_TOKEN_MAX];
    require(region_info(readable).access == GPURDMA_READ && region_info(writable).access == GPURDMA_WRITE);
    must_fail(EACCES, copy_now(client, readable, 0, buffer->region, 0, PAGE, NULL));
    expect_error_names("not open for writing");
    must_fail(EACCES, copy_now(client, buffer->region, 0, writable, 0, PAGE, NULL));
    must_fail(EACCES, gpurdma_share(readable, READ_WRITE, token));
    must_fail(EACCES, gpurdma_share(writable, GPURDMA_READ, token));
    disk_expect_all(path, PAGE, FILE_SEED);
    must(copy_now(client, writable, 0, buffer->region, 1, 100, NULL));
    must(copy_now(client, buffer->region, 200, readable, 0, 100, NULL));
    buffer_expect(buffer, 200, 100, MEMORY_SEED, 1);
}

static void expect_refusal(gpurdma_client *client, int fd, uint64_t offset, uint64_t size, int error,
                           const char *words)
{
    gpurdma_region *region = NULL;
    must_fail(error, gpurdma_register_file(client, fd, offset, size, &region));
    expect_error_names(words);
    require(!region);
}

static void unfit_descriptors_are_refused(void)
{
    gpurdma_client *client = client_open(here);
    const char *path = disk_new(PAGE, FILE_SEED);
    expect_refusal(client, -1, 0, 0, EINVAL, "not open");
    expect_refusal(client, disk_open(path, O_WRONLY | O_APPEND), 0, 0, EINVAL, "without O_APPEND");
    expect_refusal(client, disk_open(path, O_PATH), 0, 0, EINVAL, "without O_PATH");
    expect_refusal(client, disk_open("/dev/null", O_RDWR), 0, 1, EINVAL, "regular file");
    expect_refusal(client, disk_open(scratch_folder("folder"), O_RDONLY), 0, 1, EINVAL, "regular file");
    expect_refusal(client, disk_open("/proc/self/comm", O_RDWR), 0, 1, EINVAL, "interface of the kernel");
    expect_refusal(client, disk_open(path, O_RDONLY), 1, PAGE, ERANGE, "cannot grow");
    expect_refusal(client, disk_open(path, O_RDWR), PAGE, 0, EINVAL, "pass the size");
    expect_refusal(client, disk_open(path, O_RDWR), INT64_MAX, 1, ERANGE, "overflow");
    must_sys(chmod(path, S_ISUID | 0600));
    expect_refusal(client, disk_open(path, O_RDWR), 0, 0, EINVAL, "set-user-ID");
}

static void files_hold_no_words_and_overlap_by_their_bytes(void)
{
    gpurdma_client *client = client_open(here);
    const char *path = disk_new(3 * PAGE, FILE_SEED);
    gpurdma_region *front = file_for(client, here, path, 0, 2 * PAGE),
                   *back = file_for(client, here, path, PAGE, 0);
    uint64_t previous;
    must_fail(EINVAL, fetch_add_now(client, front, 0, 1, &previous));
    must_fail(EINVAL, fetch_add_now(client, file_for(client, there, path, 0, 0), 0, 1, &previous));
    must_fail(EINVAL, copy_now(client, back, 0, front, 1, PAGE, NULL));
    must_fail(EINVAL, copy_now(client, back, 0, attach(client, share(front, READ_WRITE)), 1, PAGE, NULL));
    disk_expect_all(path, 3 * PAGE, FILE_SEED);
    must(copy_now(client, back, 0, front, 0, PAGE, NULL));
    disk_expect(path, PAGE, PAGE, FILE_SEED, 0);
}

static void later_append_flag_redirects_nothing(void)
{
    const char *const *no_override = WORDS("setpriv", "--bounding-set=-dac_override,-dac_read_search");
    gpurdma_client *client =
        client_open(daemon_start(&(struct daemon_options){.launcher = geteuid() ? NULL : no_override}));
    struct buffer *buffer = buffer_new(client, MEMORY_SHARED, PAGE, MEMORY_SEED);
    for (int reopens = 0; reopens < 2; reopens++) {
        const char *path = disk_new(2 * PAGE, FILE_SEED);
        int fd = disk_open(path, O_RDWR);
        must_sys(fchmod(fd, reopens ? 0600 : 0));
        gpurdma_region *file = disk_register(client, fd, 0, PAGE);
        require(reopens || !strstr(region_info(file).why, "where it pays"));
        must_sys(fchmod(fd, 0600));
        must_sys(fcntl(fd, F_SETFL, O_APPEND));
        int flags = fcntl(fd, F_GETFL), status = copy_now(client, file, 0, buffer->region, 0, PAGE, NULL);
        require(status == 0 || (status == -EIO && !reopens)); /* before Linux 6.9 */
        disk_expect(path, 0, PAGE, status ? FILE_SEED : MEMORY_SEED, 0);
        require(disk_size(path) == 2 * PAGE && fcntl(fd, F_GETFL) == flags && lseek(fd, 0, SEEK_CUR) == 0);
    }
}

static void file_outlives_its_descriptor_and_a_restart(void)
{
    struct daemon *daemon = daemon_start(NULL);
    gpurdma_client *client = client_open(daemon);
    struct buffer *buffer = buffer_new(client, MEMORY_SHARED, SIZE, 0);
    const char *path = disk_new(LEAD + SIZE, FILE_SEED);
    uint64_t mark = cleanup_mark();
    gpurdma_region *file = disk_register(client, disk_open(path, O_RDONLY), LEAD, 0);
    cleanup_to(mark);
    must_sys(unlink(path));
    daemon_restart(daemon);
    must(copy_now(client, buffer->region, 0, file, 0, SIZE, NULL));
    buffer_expect(buffer, 0, SIZE, FILE_SEED, LEAD);
    require(region_info(file).ways == GPURDMA_WAY_FILE && region_info(file).bytes == SIZE);
    require(strstr(daemon_ctl(daemon, WORDS("regions")).out, " file "));

    const char *const *list =
        WORDS("ls", "-l", scoped_text("/proc/%d/fd", daemon->pid), scoped_text("/proc/%d/fd", getpid()));
    require(strstr(run_program(list, NULL).out, path));
    must(gpurdma_release(file));
    require(!strstr(run_program(list, NULL).out, path));
}

static void memory_does_not_grow_with_the_file(void)
{
    const uint64_t size = 512 * MIB, piece = 4 * MIB;
    const char *sanitizer = scoped_text("ASAN_OPTIONS=%s:quarantine_size_mb=1", getenv("ASAN_OPTIONS") ?: "");
    struct daemon *reader = daemon_start(&(struct daemon_options){.environment = WORDS(sanitizer)});
    gpurdma_client *client = client_open(reader);
    int fd = disk_open(disk_new(0, 0), O_RDWR);
    must_sys(ftruncate(fd, (off_t)size));
    gpurdma_region *file = disk_register(client, fd, 0, 0);
    struct buffer *far = buffer_new(client_open(there), MEMORY_SHARED, piece, MEMORY_SEED);
    struct gpurdma_layout src = {.size = sizeof(src), .region = file, .bytes = size};
    struct gpurdma_layout over_and_over = {.size = sizeof(src),
                                           .kind = GPURDMA_LAYOUT_STRIDED,
                                           .region = buffer_attach(client, far, READ_WRITE),
                                           .bytes = piece,
                                           .dim_count = 1,
                                           .dims = {{size / piece, 0}}};
    must(copy_now(client, over_and_over.region, 0, file, 0, piece, NULL));
    uint64_t before = peak_memory(reader->pid);
    gpurdma_request request;
    must(gpurdma_copy_layout(&over_and_over, &src, NULL, &request));
    must(result_of(client, request));
    require(daemon_counter(reader, "file_bytes") == piece + size);
    require(peak_memory(reader->pid) < before + size / 16);
    buffer_expect_all(far, 0);
}

static void stuck_file_holds_up_no_other_client(void)
{
    if (jam_problem())
        skip_because(jam_problem());
    struct daemon *daemon = daemon_start(NULL);
    gpurdma_client *stuck = client_open(daemon), *other = client_open(daemon);
    int fd = (int)must_sys(memfd_create("stuck", MFD_CLOEXEC));
    gpurdma_request requests[300];
    gpurdma_region *file = disk_register(stuck, fd, 0, ARRAY_SIZE(requests) * PAGE);
    struct buffer *source = buffer_new(stuck, MEMORY_SHARED, PAGE, MEMORY_SEED);
    struct buffer *buffer = buffer_new(other, MEMORY_SHARED, SIZE, 0);
    gpurdma_region *healthy = disk_register(other, disk_open(disk_new(SIZE, FILE_SEED), O_RDONLY), 0, 0);
    require(file_threads(daemon) == 0);

    /* The checks come after the jam, since a failure kills the daemon, which cannot die in it. */
    struct jam *jam = jam_start(fd);
    const struct gpurdma_copy_opts *unbatched = OPTS(.timeout_ms = 10ULL * PATIENCE_MS);
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        requests[i] = copy_start(file, i * PAGE, source->region, 0, PAGE, unbatched);
    for (uint64_t began = clock_now(); file_threads(daemon) < 4 && ms_since(began) < PATIENCE_MS;)
        sleep_ms(10);
    int stuck_status = gpurdma_wait(stuck, requests[0], A_WHILE_MS);
    unsigned threads = file_threads(daemon);
    int other_status =
        gpurdma_wait(other, copy_start(buffer->region, 0, healthy, 0, SIZE, NULL), PATIENCE_MS);
    cleanup_now(jam);

    assert_int_equal(stuck_status, -EINPROGRESS);
    assert_int_equal(threads, 4);
    assert_int_equal(other_status, 0);
    buffer_expect_all(buffer, FILE_SEED);
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        must(result_of(stuck, requests[i]));
    close(fd);
}

#define ROUTE(title, file_is_far, memory_is_far, memory)                                                     \
    CASE_WITH("copies_with_memory/" title, copies_with_memory,                                               \
              (&(struct route){file_is_far, memory_is_far, memory}))
#define ROUTES(title, memory)                                                                                \
    ROUTE(title, false, false, memory), ROUTE("far_" title, false, true, memory),                            \
        ROUTE(title "_far_file", true, false, memory), ROUTE("far_" title "_far_file", true, true, memory)

int main(int argc, char **argv)
{
    here = daemon_start(NULL);
    there = daemon_start(NULL);
    const struct test_case cases[] = {
        ROUTES("shared", MEMORY_SHARED),
        ROUTES("malloc", MEMORY_MALLOC),
        ROUTES("gpu", MEMORY_GPU),
        CASE(copies_between_files),
        CASE_IN(durable_copy_is_synced_before_its_signal, here),
        CASE_IN(durable_copy_is_synced_before_its_signal, there),
        CASE(direct_io_is_for_durable_writes_and_cold_reads),
        CASE(only_a_requesters_own_file_is_sent_without_a_copy),
        CASE(full_and_short_files_fail_their_request_alone),
        CASE(small_reads_past_the_end_fail_alone),
        CASE(access_is_the_descriptors),
        CASE(unfit_descriptors_are_refused),
        CASE(files_hold_no_words_and_overlap_by_their_bytes),
        CASE(later_append_flag_redirects_nothing),
        CASE(file_outlives_its_descriptor_and_a_restart),
        CASE(memory_does_not_grow_with_the_file),
        CASE(stuck_file_holds_up_no_other_client),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
