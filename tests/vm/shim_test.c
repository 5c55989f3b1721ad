/* Each check of the verbs shim bites, over real queue pairs, and lets correct use through. */
#include "tests/cuda/dmabuf.h"
#include "tests/vm/loopback.h"

#include <jansson.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { PAGE = 4096, SIZE = 4 * PAGE, DEPTH = 8, INLINE = 32, SIGNAL = IBV_SEND_SIGNALED };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };
enum { GPU_OFFSET = PAGE + 7, GPU_LENGTH = 2 * PAGE + 100 };
#define GPU_IOVA 0x7100000007ULL

static const struct ibv_qp_cap capacities = {DEPTH, DEPTH, 2, 2, INLINE};

static struct {
    struct loopback link;
    struct ibv_mr *host_mr, *gpu_mr;
    unsigned char host[SIZE], *gpu;
    int dmabuf, backing, keeper, violations, counters;
} rig;

/* A work request between a local address and the start of rig.host. */
struct work {
    struct ibv_send_wr request;
    struct ibv_sge piece;
};

/* Hands out rig.backing as the double's keeper does, so that this test needs no CUDA Toolkit. */
static void *serve_backing(void *unused)
{
    for (int link; (link = accept(rig.keeper, NULL, NULL)) >= 0; close(link)) {
        uint64_t word;
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
        struct iovec data = {&word, sizeof word};
        struct msghdr reply = {
            .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
        struct cmsghdr *header = (struct cmsghdr *)control;
        *header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(header), &rig.backing, sizeof(int));
        if (recv(link, &word, sizeof word, 0) > 0)
            sendmsg(link, &reply, MSG_NOSIGNAL);
    }
    return unused;
}

static void make_dmabuf(void)
{
    rig.backing = memfd_create("gpu", 0);
    assert_int_equal(ftruncate(rig.backing, SIZE), 0);
    rig.gpu = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, rig.backing, 0);
    assert_true(rig.gpu != MAP_FAILED);
    struct {
        struct double_dmabuf head;
        struct double_extent extents[2];
    } contents = {{DOUBLE_DMABUF_MAGIC, SIZE, getpid()}, {{1, 0, SIZE / 2}, {1, SIZE / 2, SIZE / 2}}};
    rig.dmabuf = memfd_create("dmabuf", 0);
    assert_int_equal(write(rig.dmabuf, &contents, sizeof contents), sizeof contents);

    struct sockaddr_un address = double_keeper_address(getpid());
    rig.keeper = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    assert_int_equal(bind(rig.keeper, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(rig.keeper, 1), 0);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, serve_backing, NULL), 0);
    pthread_detach(thread);
}

static int capture(const char *variable)
{
    char path[64];
    int fd = memfd_create(variable, 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    setenv(variable, path, 1);
    return fd;
}

static const char *drain(int fd)
{
    static char text[4096];
    ssize_t size = pread(fd, text, sizeof text - 1, 0);
    text[size > 0 ? size : 0] = '\0';
    assert_int_equal(ftruncate(fd, 0), 0);
    return text;
}

static void expect_violation(const char *words)
{
    assert_non_null(strstr(drain(rig.violations), words));
}

static int set_up_group(void **state)
{
    (void)state;
    rig.violations = capture("CUDA_DOUBLE_VIOLATIONS");
    rig.counters = capture("VERBS_SHIM_COUNTERS");
    make_dmabuf();
    return 0;
}

static struct ibv_mr *register_gpu(uint64_t offset, size_t length, uint64_t iova, int access)
{
    return ibv_reg_dmabuf_mr(rig.link.pd, offset, length, iova, rig.dmabuf, access);
}

static void connect_with_cq(int cq_size)
{
    loopback_open(&rig.link, capacities, cq_size);
    rig.host_mr = ibv_reg_mr(rig.link.pd, rig.host, SIZE, ACCESS);
    rig.gpu_mr = register_gpu(GPU_OFFSET, GPU_LENGTH, GPU_IOVA, ACCESS);
    assert_true(rig.host_mr && rig.gpu_mr);
    drain(rig.counters);
}

static void connect_pairs(void)
{
    connect_with_cq(2 * DEPTH);
}

static int tear_down(void **state)
{
    (void)state;
    const char *switches[] = {"VERBS_SHIM_MAX_MSG",    "VERBS_SHIM_MAX_MR",    "VERBS_SHIM_MAX_QP_WR",
                              "VERBS_SHIM_MAX_SGE",    "VERBS_SHIM_NO_DMABUF", "VERBS_SHIM_MAX_INLINE",
                              "VERBS_SHIM_BREAK_EVERY"};
    for (size_t i = 0; i < sizeof switches / sizeof *switches; i++)
        unsetenv(switches[i]);
    assert_int_equal(ibv_dereg_mr(rig.host_mr), 0);
    assert_int_equal(ibv_dereg_mr(rig.gpu_mr), 0);
    loopback_close(&rig.link);
    assert_string_equal(drain(rig.violations), "");
    return 0;
}

static void describe(struct work *work, enum ibv_wr_opcode opcode, struct ibv_sge piece, unsigned flags)
{
    work->piece = piece;
    work->request = (struct ibv_send_wr){.wr_id = piece.length,
                                         .sg_list = &work->piece,
                                         .num_sge = 1,
                                         .opcode = opcode,
                                         .send_flags = flags,
                                         .wr.rdma = {(uintptr_t)rig.host, rig.host_mr->rkey}};
}

static struct ibv_sge in_host(uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)rig.host + SIZE - length, length, rig.host_mr->lkey};
}

static struct ibv_sge in_gpu(uint32_t length)
{
    return (struct ibv_sge){GPU_IOVA, length, rig.gpu_mr->lkey};
}

static int submit(struct work *work)
{
    struct ibv_send_wr *bad;
    return ibv_post_send(rig.link.near->qp, &work->request, &bad);
}

static int post(enum ibv_wr_opcode opcode, struct ibv_sge piece, unsigned flags)
{
    struct work work;
    describe(&work, opcode, piece, flags);
    return submit(&work);
}

static void expect_completion(uint64_t id, enum ibv_wc_status status)
{
    struct ibv_wc completion = next_completion(rig.link.near_cq);
    assert_int_equal(completion.status, status);
    assert_int_equal(completion.wr_id, id);
}

static void complete(enum ibv_wr_opcode opcode, struct ibv_sge piece, unsigned flags)
{
    assert_int_equal(post(opcode, piece, flags | SIGNAL), 0);
    expect_completion(piece.length, IBV_WC_SUCCESS);
}

static int post_receive(void)
{
    struct ibv_sge piece = in_host(PAGE);
    struct ibv_recv_wr request = {.wr_id = UINT64_MAX, .sg_list = &piece, .num_sge = 1}, *bad;
    return ibv_post_recv(rig.link.far->qp, &request, &bad);
}

static json_int_t final_counter(const char *name)
{
    rdma_destroy_qp(rig.link.near);
    json_t *counters = json_loads(drain(rig.counters), 0, NULL);
    assert_true(json_is_integer(json_object_get(counters, name)));
    json_int_t value = json_integer_value(json_object_get(counters, name));
    json_decref(counters);
    return value;
}

static void unsignalled_slots_are_freed_only_by_a_later_poll(void **state)
{
    (void)state;
    connect_pairs();
    assert_int_equal(post_receive(), 0);
    for (int i = 0; i < DEPTH - 1; i++)
        assert_int_equal(post(IBV_WR_RDMA_WRITE, in_host(8), 0), 0);
    assert_int_equal(post(IBV_WR_SEND, in_host(9), SIGNAL), 0);
    assert_int_equal(next_completion(rig.link.far_cq).wr_id, UINT64_MAX);
    assert_int_equal(post(IBV_WR_RDMA_WRITE, in_host(8), 0), ENOMEM);
    expect_violation("queue overflow");

    expect_completion(9, IBV_WC_SUCCESS);
    for (int i = 0; i < DEPTH - 1; i++)
        assert_int_equal(post(IBV_WR_RDMA_WRITE, in_host(8), 0), 0);
    complete(IBV_WR_RDMA_WRITE, in_host(10), 0);
}

static void a_chain_is_posted_up_to_its_bad_request(void **state)
{
    (void)state;
    connect_pairs();
    struct work good, wide;
    describe(&good, IBV_WR_RDMA_WRITE, in_host(5), SIGNAL);
    describe(&wide, IBV_WR_RDMA_WRITE, in_host(6), SIGNAL);
    good.request.next = &wide.request;
    wide.request.sg_list = (struct ibv_sge[]){in_host(1), in_host(1), in_host(1)};
    wide.request.num_sge = 3;
    struct ibv_send_wr *bad = NULL;
    assert_int_equal(ibv_post_send(rig.link.near->qp, &good.request, &bad), EINVAL);
    assert_ptr_equal(bad, &wide.request);
    expect_violation("scatter entries");
    expect_completion(5, IBV_WC_SUCCESS);
}

static void a_cq_must_hold_every_outstanding_request(void **state)
{
    (void)state;
    connect_with_cq(2);
    for (int i = 0; i < rig.link.near_cq->cqe; i++) {
        assert_int_equal(post(IBV_WR_RDMA_WRITE, in_host(8), 0), 0);
        assert_int_equal(post_receive(), 0);
    }
    assert_string_equal(drain(rig.violations), "");
    assert_int_equal(post_receive(), 0);
    expect_violation("CQ overrun");
    complete(IBV_WR_RDMA_WRITE, in_host(8), 0);
    expect_violation("CQ overrun");
}

static bool can_create_pair(struct ibv_qp_cap cap)
{
    struct ibv_cq *cq = rig.link.near_cq;
    struct ibv_qp_init_attr attributes = {.send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(rig.link.pd, &attributes);
    return qp && ibv_destroy_qp(qp) == 0;
}

static void lowered_limits_are_reported_and_enforced(void **state)
{
    (void)state;
    setenv("VERBS_SHIM_MAX_MSG", "1000", 1);
    setenv("VERBS_SHIM_MAX_MR", "16384", 1);
    setenv("VERBS_SHIM_MAX_QP_WR", "8", 1);
    setenv("VERBS_SHIM_MAX_SGE", "2", 1);
    setenv("VERBS_SHIM_MAX_INLINE", "32", 1);
    connect_pairs();
    struct ibv_device_attr device;
    struct ibv_device_attr_ex extended;
    struct ibv_port_attr port;
    assert_int_equal(ibv_query_device(rig.link.pd->context, &device), 0);
    assert_int_equal(ibv_query_device_ex(rig.link.pd->context, NULL, &extended), 0);
    assert_int_equal(ibv_query_port(rig.link.pd->context, 1, &port), 0);
    assert_true(device.max_mr_size == SIZE && device.max_qp_wr == DEPTH && device.max_sge == 2);
    assert_true(extended.orig_attr.max_qp_wr == DEPTH && port.max_msg_sz == 1000);

    assert_null(ibv_reg_mr(rig.link.pd, rig.host, SIZE + 1, ACCESS));
    assert_true(can_create_pair(capacities));
    assert_false(can_create_pair((struct ibv_qp_cap){DEPTH + 1, DEPTH, 2, 2, INLINE}));
    assert_false(can_create_pair((struct ibv_qp_cap){DEPTH, DEPTH, 3, 2, INLINE}));
    assert_false(can_create_pair((struct ibv_qp_cap){DEPTH, DEPTH, 2, 2, INLINE + 1}));
    complete(IBV_WR_RDMA_WRITE, in_host(1000), 0);
    assert_int_equal(post(IBV_WR_RDMA_WRITE, in_host(1001), 0), EINVAL);
    expect_violation("max_msg_sz");
    complete(IBV_WR_RDMA_WRITE, in_host(INLINE), IBV_SEND_INLINE);
    assert_int_equal(post(IBV_WR_RDMA_WRITE, in_host(INLINE + 1), IBV_SEND_INLINE), EINVAL);
    expect_violation("inline bytes");
}

static void a_read_sink_needs_remote_write(void **state)
{
    (void)state;
    connect_pairs();
    struct ibv_mr *sink = ibv_reg_mr(rig.link.pd, rig.host, SIZE, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_sge piece = in_host(8);
    complete(IBV_WR_RDMA_READ, piece, 0);
    piece.lkey = sink->lkey;
    assert_int_equal(post(IBV_WR_RDMA_READ, piece, 0), EINVAL);
    expect_violation("REMOTE_WRITE");
    assert_int_equal(ibv_dereg_mr(sink), 0);
}

static void fill(unsigned char *bytes, unsigned seed)
{
    for (size_t i = 0; i < SIZE; i++)
        bytes[i] = rand_r(&seed) >> 8;
}

static void a_dmabuf_carries_data_as_local_memory(void **state)
{
    (void)state;
    connect_pairs();
    fill(rig.gpu, 1);
    fill(rig.host, 2);
    complete(IBV_WR_RDMA_WRITE, in_gpu(GPU_LENGTH), 0);
    assert_memory_equal(rig.host, rig.gpu + GPU_OFFSET, GPU_LENGTH);

    fill(rig.host, 3);
    assert_int_equal(post(IBV_WR_RDMA_READ, in_gpu(GPU_LENGTH), 0), 0);
    complete(IBV_WR_RDMA_WRITE, in_gpu(1), IBV_SEND_FENCE);
    assert_memory_equal(rig.gpu + GPU_OFFSET, rig.host, GPU_LENGTH);
    assert_int_equal(final_counter("completions_before_flush"), 0);
}

static void a_dmabuf_is_written_at_its_iova(void **state)
{
    (void)state;
    connect_pairs();
    const uint64_t iovas[] = {GPU_OFFSET % PAGE, GPU_OFFSET, GPU_IOVA, 0xffff800000000007};
    for (size_t i = 0; i < sizeof iovas / sizeof *iovas; i++) {
        unsigned char expected[SIZE] = {0};
        memset(rig.gpu, 0, SIZE);
        fill(rig.host, i);
        memcpy(expected + GPU_OFFSET + PAGE - 13, rig.host + SIZE - 4099, 4099);
        struct ibv_mr *target = register_gpu(GPU_OFFSET, GPU_LENGTH, iovas[i], ACCESS);
        struct work work;
        describe(&work, IBV_WR_RDMA_WRITE, in_host(4099), SIGNAL);
        work.request.wr.rdma.remote_addr = iovas[i] + PAGE - 13;
        work.request.wr.rdma.rkey = target->rkey;
        assert_int_equal(submit(&work), 0);
        expect_completion(4099, IBV_WC_SUCCESS);
        assert_memory_equal(rig.gpu, expected, SIZE);
        assert_int_equal(ibv_dereg_mr(target), 0);
    }
}

static void a_dmabuf_refuses_what_hardware_refuses(void **state)
{
    (void)state;
    connect_pairs();
    assert_int_equal(post(IBV_WR_RDMA_WRITE, in_gpu(8), IBV_SEND_INLINE), EINVAL);
    expect_violation("inline send from GPU memory");
    assert_null(register_gpu(0, PAGE, 1, ACCESS));
    expect_violation("iova and offset");
    assert_null(register_gpu(0, PAGE, 0, ACCESS | IBV_ACCESS_ZERO_BASED));
    expect_violation("access flags");
    assert_true(!register_gpu(PAGE, SIZE, 0, ACCESS) && errno == EINVAL);
    setenv("VERBS_SHIM_NO_DMABUF", "1", 1);
    assert_true(!register_gpu(0, PAGE, 0, ACCESS) && errno == EOPNOTSUPP);
}

static void a_read_into_a_dmabuf_needs_a_fenced_flush_of_it(void **state)
{
    (void)state;
    connect_pairs();
    complete(IBV_WR_RDMA_READ, in_gpu(100), 0);
    complete(IBV_WR_RDMA_WRITE, in_gpu(1), 0);
    complete(IBV_WR_RDMA_WRITE, in_host(1), IBV_SEND_FENCE);
    assert_int_equal(final_counter("completions_before_flush"), 3);
    expect_violation("no fenced request flushed");
}

static void deregistering_reveals_a_missing_flush(void **state)
{
    (void)state;
    connect_pairs();
    complete(IBV_WR_RDMA_READ, in_gpu(100), 0);
    assert_int_equal(ibv_dereg_mr(rig.gpu_mr), 0);
    expect_violation("no fenced request flushed");
    rig.gpu_mr = register_gpu(0, PAGE, 0, ACCESS);
}

static void writes_without_a_closing_read_are_counted(void **state)
{
    (void)state;
    connect_pairs();
    struct work put, flush;
    describe(&put, IBV_WR_RDMA_WRITE, in_host(5), 0);
    describe(&flush, IBV_WR_RDMA_READ, in_host(1), SIGNAL);
    put.request.next = &flush.request;
    assert_int_equal(submit(&put), 0);
    expect_completion(1, IBV_WC_SUCCESS);
    complete(IBV_WR_RDMA_WRITE, in_host(5), 0);
    assert_int_equal(final_counter("writes_without_read"), 1);
}

static void a_queue_pair_breaks_on_schedule(void **state)
{
    (void)state;
    setenv("VERBS_SHIM_BREAK_EVERY", "3", 1);
    connect_pairs();
    complete(IBV_WR_RDMA_WRITE, in_host(1), 0);
    complete(IBV_WR_RDMA_WRITE, in_host(2), 0);
    assert_int_equal(post(IBV_WR_RDMA_WRITE, in_host(3), SIGNAL), 0);
    assert_int_equal(next_completion(rig.link.near_cq).wr_id, 3); /* it races with the break */
    assert_int_equal(post(IBV_WR_RDMA_WRITE, in_host(4), 0), 0);
    expect_completion(4, IBV_WC_WR_FLUSH_ERR);
    assert_int_equal(final_counter("broken"), 1);
}

static void a_destroyed_pair_leaves_no_completion(void **state)
{
    (void)state;
    connect_pairs();
    assert_int_equal(post_receive(), 0);
    complete(IBV_WR_SEND, in_host(1), 0);
    rdma_destroy_qp(rig.link.far);
    struct ibv_wc completion;
    assert_int_equal(ibv_poll_cq(rig.link.far_cq, 1, &completion), 0);
}

static void *register_as_the_engine(void *unused)
{
    pthread_setname_np(pthread_self(), "engine");
    ibv_dereg_mr(ibv_reg_mr(rig.link.pd, rig.host, PAGE, ACCESS));
    return unused;
}

static void calls_at_the_wrong_time_or_on_the_wrong_thread_are_reported(void **state)
{
    (void)state;
    connect_pairs();
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, register_as_the_engine, NULL), 0);
    pthread_join(thread, NULL);
    expect_violation("a thread that moves data");

    struct ibv_qp *qp = rig.link.near->qp;
    assert_int_equal(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RESET}, IBV_QP_STATE), 0);
    assert_int_equal(post(IBV_WR_RDMA_WRITE, in_host(1), 0), EINVAL);
    expect_violation("has been reset");

    assert_int_equal(rdma_destroy_id(rig.link.near), 0);
    expect_violation("before its queue pair");
    assert_int_equal(ibv_destroy_qp(qp), 0);
    assert_int_equal(rdma_create_id(rig.link.events, &rig.link.near, NULL, RDMA_PS_TCP), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(unsignalled_slots_are_freed_only_by_a_later_poll, tear_down),
        cmocka_unit_test_teardown(a_chain_is_posted_up_to_its_bad_request, tear_down),
        cmocka_unit_test_teardown(a_cq_must_hold_every_outstanding_request, tear_down),
        cmocka_unit_test_teardown(lowered_limits_are_reported_and_enforced, tear_down),
        cmocka_unit_test_teardown(a_read_sink_needs_remote_write, tear_down),
        cmocka_unit_test_teardown(a_dmabuf_carries_data_as_local_memory, tear_down),
        cmocka_unit_test_teardown(a_dmabuf_is_written_at_its_iova, tear_down),
        cmocka_unit_test_teardown(a_dmabuf_refuses_what_hardware_refuses, tear_down),
        cmocka_unit_test_teardown(a_read_into_a_dmabuf_needs_a_fenced_flush_of_it, tear_down),
        cmocka_unit_test_teardown(deregistering_reveals_a_missing_flush, tear_down),
        cmocka_unit_test_teardown(writes_without_a_closing_read_are_counted, tear_down),
        cmocka_unit_test_teardown(a_queue_pair_breaks_on_schedule, tear_down),
        cmocka_unit_test_teardown(a_destroyed_pair_leaves_no_completion, tear_down),
        cmocka_unit_test_teardown(calls_at_the_wrong_time_or_on_the_wrong_thread_are_reported, tear_down),
    };
    return cmocka_run_group_tests(tests, set_up_group, NULL);
}
