/* The provider's reads and writes. The target makes no call while they run. */
#include "tests/fabric/station.h"

#define SIZE MIB
#define REMOTE_ACCESS (FI_REMOTE_READ | FI_REMOTE_WRITE)
#define KEY 0xc0ffee0000000001ULL

static struct daemon *near, *far;

struct mode {
    struct daemon **target_daemon;
    int mr_mode;
};

static const struct mode offsets = {&far, 0}, offsets_on_one_node = {&near, 0};
static const struct mode virtual_addresses = {&far, FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED};

struct sides {
    struct station *initiator, *target;
    fi_addr_t to;
};

struct window {
    struct fid_mr *mr;
    uint64_t base, key;
};

static struct sides sides_new(const struct mode *mode, uint64_t caps)
{
    const struct station_options options = {
        .caps = FI_RMA | caps, .mr_mode = mode->mr_mode, .counters = true};
    struct sides sides = {.target = station_new(*mode->target_daemon, options)};
    sides.initiator = station_new(near, options);
    sides.to = station_meet(sides.initiator, sides.target);
    return sides;
}

static struct window window_new(const struct station *station, void *bytes, size_t size, uint64_t access,
                                uint64_t key)
{
    struct window window;
    const struct fi_mr_attr attr = {.mr_iov = &(struct iovec){bytes, size},
                                    .iov_count = 1,
                                    .access = access,
                                    .requested_key = key,
                                    .iface = station->info->caps & FI_HMEM ? FI_HMEM_CUDA : FI_HMEM_SYSTEM};
    must(fi_mr_regattr(station->domain, &attr, 0, &window.mr));
    fid_scoped(&window.mr->fid);
    window.key = fi_mr_key(window.mr);
    window.base = station->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)bytes : 0;
    return window;
}

static void writes_and_reads_arrive(const void *mode)
{
    struct sides sides = sides_new(mode, 0);
    struct fid_ep *ep = sides.initiator->ep;
    struct fid_cq *cq = sides.initiator->tx;
    uint8_t *remote = bytes_new(SIZE, 0), *source = bytes_new(SIZE, 1), *back = bytes_new(SIZE, 0);
    struct window window = window_new(sides.target, remote, SIZE, REMOTE_ACCESS, KEY);
    void *desc = fi_mr_desc(window_new(sides.initiator, source, SIZE, FI_WRITE, 0).mr);

    must(fi_write(ep, source + 1, SIZE - 9, desc, sides.to, window.base + 5, window.key, source));
    assert_int_equal(expect_entry(cq, source).flags, FI_RMA | FI_WRITE);
    expect_bytes(remote, 5, 0, 0);
    expect_bytes(remote + 5, SIZE - 9, 1, 1);
    expect_bytes(remote + SIZE - 4, 4, 0, 0);

    const struct iovec scattered[] = {{back + 5000, 3000}, {NULL, 0}, {back, 2000}};
    must(fi_readv(ep, scattered, NULL, 3, sides.to, window.base + 5, window.key, back));
    assert_int_equal(expect_entry(cq, back).flags, FI_RMA | FI_READ);
    expect_bytes(back + 5000, 3000, 1, 1);
    expect_bytes(back, 2000, 1, 3001);

    const struct iovec gathered[] = {{source + 9000, 7}, {source, 5000}};
    const struct fi_rma_iov range = {window.base, 5007, window.key};
    must(fi_writemsg(ep,
                     &(struct fi_msg_rma){gathered, (void *[]){desc, desc}, 2, sides.to, &range, 1, NULL, 0},
                     FI_DELIVERY_COMPLETE));
    expect_entry(cq, NULL);
    must(fi_read(ep, back, 5007, NULL, sides.to, window.base, window.key, NULL));
    expect_entry(cq, NULL);
    expect_bytes(back, 7, 1, 9000);
    expect_bytes(back + 7, 5000, 1, 0);
    must(fi_write(ep, NULL, 0, NULL, sides.to, window.base + SIZE, window.key, NULL));
    expect_entry(cq, NULL);

    enum { INJECTIONS = 1000 };
    for (uint64_t i = 0, value; i < INJECTIONS; i++) {
        pattern_fill(&value, sizeof(value), 2, 8 * i);
        wait_until(fi_inject_write(ep, &value, 8, sides.to, window.base + 8 * i, window.key) != -FI_EAGAIN);
    }
    must(fi_cntr_wait(sides.initiator->sent, 5 + INJECTIONS, PATIENCE_MS));
    expect_bytes(remote, 8 * INJECTIONS, 2, 0);
    expect_empty(cq);
    expect_empty(sides.target->rx);
}

static void remote_data_follows_its_bytes(const void *mode)
{
    enum { WRITES = 600, BYTES = 1500 }; /* more than the target has notices posted */
    struct sides sides = sides_new(mode, FI_SOURCE);
    struct fid_ep *ep = sides.initiator->ep;
    fi_addr_t from = station_meet(sides.target, sides.initiator), source_address;
    uint8_t *remote = bytes_new(SIZE, 0), *source = bytes_new(SIZE, 1), *seen = bytes_new(WRITES, 0);
    struct window window = window_new(sides.target, remote, SIZE, FI_REMOTE_WRITE, KEY);
    void *desc = fi_mr_desc(window_new(sides.initiator, source, SIZE, FI_WRITE, 0).mr);
    for (uint64_t i = 0; i < WRITES; i++)
        must(fi_writedata(ep, source + i * BYTES, BYTES, desc, i, sides.to, window.base + i * BYTES,
                          window.key, NULL));
    for (size_t i = 0; i < WRITES; i++) {
        struct fi_cq_tagged_entry entry = expect_entry(sides.target->rx, NULL);
        assert_int_equal(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        require(entry.data < WRITES && !seen[entry.data]++ && entry.len == BYTES);
        expect_bytes(remote + entry.data * BYTES, BYTES, 1, entry.data * BYTES);
    }
    must(fi_cntr_wait(sides.initiator->sent, WRITES, PATIENCE_MS));
    for (size_t size = 0; size < 2; size++) {
        struct fi_cq_tagged_entry entry;
        must(fi_inject_writedata(ep, "x", size, UINT64_MAX, sides.to, window.base, window.key));
        assert_int_equal(fi_cq_sreadfrom(sides.target->rx, &entry, 1, &source_address, NULL, PATIENCE_MS), 1);
        require(entry.data == UINT64_MAX && entry.len == size && source_address == from);
    }
    assert_int_equal(remote[0], 'x');
}

static void expect_write_refused(const struct sides *sides, uint64_t address, uint64_t key, int error)
{
    must(fi_writedata(sides->initiator->ep, "12345678", 8, NULL, 0, sides->to, address, key, NULL));
    expect_failure(sides->initiator->tx, NULL, error);
}

static void keys_reach_only_their_own_region(const void *mode)
{
    struct sides sides = sides_new(mode, 0);
    uint8_t *remote = bytes_new(300, 1), byte;
    struct window middle = window_new(sides.target, remote + 100, 100, FI_REMOTE_WRITE, KEY);
    struct window readable = window_new(sides.target, remote, 100, FI_REMOTE_READ, KEY + 1);
    struct window local = window_new(sides.target, remote, 300, FI_READ | FI_WRITE | FI_RECV, KEY + 2);
    expect_write_refused(&sides, middle.base + 93, middle.key, FI_EACCES);
    expect_write_refused(&sides, middle.base - 1, middle.key, FI_EACCES);
    expect_write_refused(&sides, middle.base, middle.key ^ (1ULL << 40), FI_EKEYREJECTED);
    expect_write_refused(&sides, readable.base, readable.key, FI_EACCES);
    expect_write_refused(&sides, local.base, local.key, FI_EKEYREJECTED);
    must(fi_read(sides.initiator->ep, &byte, 1, NULL, sides.to, middle.base, middle.key, NULL));
    expect_failure(sides.initiator->tx, NULL, FI_EACCES);

    cleanup_now(&middle.mr->fid);
    expect_write_refused(&sides, middle.base, middle.key, FI_EKEYREJECTED);
    expect_bytes(remote, 300, 1, 0);
    expect_empty(sides.target->rx);
    assert_int_equal(fi_cntr_readerr(sides.initiator->sent), 7);
    cleanup_now(&sides.target->ep->fid);
    ssize_t status = fi_write(sides.initiator->ep, "x", 1, NULL, sides.to, 0, KEY + 3, NULL);
    if (status == 0)
        expect_failure(sides.initiator->tx, NULL, FI_ENOTCONN);
    else
        must_fail(FI_ENOTCONN, status);
}

static void a_key_can_be_used_again(void)
{
    struct sides sides = sides_new(&offsets, 0);
    static const size_t sizes[] = {100, 100, 5000, 10};
    uint8_t *source = bytes_new(5000, 1);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        uint8_t *remote = bytes_new(sizes[i], 0);
        struct window window = window_new(sides.target, remote, sizes[i], REMOTE_ACCESS, KEY);
        struct fid_mr *twin;
        must_fail(FI_ENOKEY,
                  fi_mr_reg(sides.target->domain, source, 1, REMOTE_ACCESS, 0, KEY, 0, &twin, NULL));
        must(fi_writedata(sides.initiator->ep, source, sizes[i], NULL, i, sides.to, 0, KEY, NULL));
        assert_int_equal(expect_entry(sides.target->rx, NULL).data,
                         i); /* while the initiator makes no call */
        expect_bytes(remote, sizes[i], 1, 0);
        expect_entry(sides.initiator->tx, NULL);
        cleanup_now(&window.mr->fid);
    }
}

static void rma_reaches_gpu_memory(void)
{
    if (gpu_problem())
        skip_because(gpu_problem());
    gpurdma_client *client = client_open(near);
    struct buffer *local = buffer_new(client, MEMORY_GPU_INTERIOR, SIZE, 1),
                  *remote = buffer_new(client, MEMORY_GPU_INTERIOR, SIZE, 2);
    struct sides sides = sides_new(&virtual_addresses, FI_HMEM);
    struct window window = window_new(sides.target, remote->address, SIZE, REMOTE_ACCESS, 0);
    void *desc = fi_mr_desc(window_new(sides.initiator, local->address, SIZE, FI_READ | FI_WRITE, 0).mr);
    struct fid_ep *ep = sides.initiator->ep;
    must(fi_write(ep, local->address, SIZE / 2, desc, sides.to, window.base, window.key, NULL));
    must(fi_read(ep, local->address + SIZE / 2, SIZE / 2, desc, sides.to, window.base + SIZE / 2, window.key,
                 NULL));
    must(fi_cntr_wait(sides.initiator->sent, 2, PATIENCE_MS));
    buffer_expect(remote, 0, SIZE / 2, 1, 0);
    buffer_expect(local, SIZE / 2, SIZE / 2, 2, SIZE / 2);
    must(fi_inject_write(ep, local->address + 64, 64, sides.to, window.base, window.key));
    buffer_fill(local, 0);
    must(fi_cntr_wait(sides.initiator->sent, 3, PATIENCE_MS));
    buffer_expect(remote, 0, 64, 1, 64);
}

int main(int argc, char **argv)
{
    stations_find_provider();
    near = daemon_start(NULL);
    far = daemon_start(NULL);
    const struct test_case cases[] = {
        CASE_IN(writes_and_reads_arrive, offsets),
        CASE_IN(writes_and_reads_arrive, offsets_on_one_node),
        CASE_IN(writes_and_reads_arrive, virtual_addresses),
        CASE_IN(remote_data_follows_its_bytes, offsets_on_one_node),
        CASE_IN(remote_data_follows_its_bytes, virtual_addresses),
        CASE_IN(keys_reach_only_their_own_region, offsets),
        CASE_IN(keys_reach_only_their_own_region, virtual_addresses),
        CASE(a_key_can_be_used_again),
        CASE(rma_reaches_gpu_memory),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
