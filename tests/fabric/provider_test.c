/* The provider's objects and messages, through libfabric's own calls. */
#include <pthread.h>
#include <rdma/fi_collective.h>

#include "tests/fabric/station.h"

#define MESSAGE_CAPS (FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE)
#define STATION(daemon, ...) station_new(daemon, (struct station_options){__VA_ARGS__})

static struct daemon *near, *far;

struct couple {
    struct station *sender, *receiver;
    fi_addr_t to, from;
};

static struct couple couple_new(const struct daemon *receiving, struct station_options options)
{
    options.caps |= MESSAGE_CAPS;
    struct couple couple = {.sender = station_new(near, options),
                            .receiver = station_new(receiving, options)};
    couple.to = station_meet(couple.sender, couple.receiver);
    couple.from = station_meet(couple.receiver, couple.sender);
    return couple;
}

static struct fi_info offer(const struct fi_info *hints, struct fi_domain_attr *domain)
{
    struct fi_info *info;
    must(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info));
    assert_string_equal(info->fabric_attr->prov_name, "gpurdma");
    struct fi_info copy = *info;
    *domain = *info->domain_attr;
    fi_freeinfo(info);
    return copy;
}

static void getinfo_honours_hints(void)
{
    const uint64_t always = FI_LOCAL_COMM | FI_REMOTE_COMM;
    struct fi_domain_attr domain;
    setenv("GPURDMA_SOCKET", near->socket, 1);
    require(offer(NULL, &domain).caps & FI_HMEM);
    assert_int_equal(offer(hints_new(FI_TAGGED), &domain).caps, FI_TAGGED | FI_SEND | FI_RECV | always);
    assert_int_equal(domain.mr_mode, 0);
    assert_int_equal(domain.threading, FI_THREAD_SAFE);

    struct fi_info *hints = hints_new(FI_RMA | FI_WRITE), *info;
    hints->mode = FI_CONTEXT;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_HMEM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->av_type = FI_AV_MAP;
    assert_int_equal(offer(hints, &domain).caps, FI_RMA | FI_WRITE | always);
    assert_int_equal(offer(hints, &domain).mode, 0);
    assert_int_equal(domain.mr_mode, FI_MR_VIRT_ADDR);
    assert_int_equal(domain.threading, FI_THREAD_DOMAIN);
    assert_int_equal(domain.av_type, FI_AV_MAP);

    struct fi_info *refused[7];
    for (size_t i = 0; i < ARRAY_SIZE(refused); i++)
        refused[i] = hints_new(FI_MSG);
    refused[0]->caps |= FI_ATOMIC;
    refused[1]->ep_attr->type = FI_EP_MSG;
    refused[2]->tx_attr->msg_order = FI_ORDER_WAW;
    refused[3]->tx_attr->inject_size = MIB;
    refused[4]->addr_format = FI_SOCKADDR_IN;
    refused[5]->domain_attr->cq_data_size = 16;
    refused[6]->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    for (size_t i = 0; i < ARRAY_SIZE(refused); i++)
        must_fail(FI_ENODATA, fi_getinfo(API_VERSION, NULL, NULL, 0, refused[i], &info));
    setenv("GPURDMA_SOCKET", scratch_path("nobody.sock"), 1);
    must_fail(FI_ENODATA, fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &info));
}

static void misuse_is_refused(void)
{
    struct station *station = STATION(near, .caps = FI_MSG);
    fi_addr_t self = station_meet(station, station), damaged;
    uint8_t *bytes = bytes_new(4096, 1);
    struct fid_ep *ep;
    struct fid_pep *passive;
    must_fail(FI_ENOSYS, fi_atomic(station->ep, bytes, 1, NULL, self, 0, 0, FI_UINT64, FI_SUM, NULL));
    must_fail(FI_ENOSYS, fi_barrier(station->ep, self, NULL));
    must_fail(FI_ENOSYS, fi_connect(station->ep, bytes, NULL, 0));
    must_fail(FI_ENOSYS, fi_scalable_ep(station->domain, station->info, &ep, NULL));
    must_fail(FI_ENOSYS, fi_passive_ep(station->fabric, station->info, &passive, NULL));
    must_fail(FI_EOPNOTSUPP, fi_write(station->ep, bytes, 1, NULL, self, 0, 0, NULL));
    must_fail(FI_EINVAL, fi_send(station->ep, bytes, 1, NULL, self + 1, NULL));
    must_fail(FI_EMSGSIZE, fi_inject(station->ep, bytes, station->info->tx_attr->inject_size + 1, self));
    must_fail(FI_EBADFLAGS, fi_sendmsg(station->ep, &(struct fi_msg){.addr = self}, FI_FENCE));
    must_fail(FI_EINVAL, fi_sendv(station->ep, (void *)bytes, NULL, 100, self, NULL));
    require(fi_av_insert(station->av, bytes, 1, &damaged, 0, NULL) == 1);
    must_fail(FI_EINVAL, fi_send(station->ep, bytes, 1, NULL, damaged, NULL));
    must_fail(FI_EBUSY, fi_close(&station->rx->fid));
    must_fail(FI_EBUSY, fi_close(&station->av->fid));
    must_fail(FI_EBUSY, fi_close(&station->domain->fid));
    must_fail(FI_EBUSY, fi_close(&station->fabric->fid));

    must(fi_endpoint(station->domain, station->info, &ep, NULL));
    fid_scoped(&ep->fid);
    must_fail(FI_EOPBADSTATE, fi_recv(ep, bytes, 1, NULL, FI_ADDR_UNSPEC, NULL));
    must_fail(FI_ENOAV, fi_enable(ep));
    must(fi_ep_bind(ep, &station->av->fid, 0));
    must_fail(FI_ENOCQ, fi_enable(ep));
    size_t size = 1;
    must_fail(FI_ETOOSMALL, fi_getname(&ep->fid, bytes, &size));
    assert_int_equal(size, GPURDMA_ADDRESS_BYTES);
}

static void address_vectors_count_up_and_reuse(void)
{
    enum { COUNT = 200 };
    struct station *station = STATION(near, .caps = FI_MSG, .av_type = FI_AV_TABLE);
    uint8_t *names = bytes_new(COUNT * GPURDMA_ADDRESS_BYTES, 1), name[FI_NAME_MAX];
    fi_addr_t indexes[COUNT];
    assert_int_equal(fi_av_insert(station->av, names, COUNT, indexes, 0, NULL), COUNT);
    for (size_t i = 0; i < COUNT; i++)
        assert_int_equal(indexes[i], i);
    size_t size = sizeof(name);
    must(fi_av_lookup(station->av, 70, name, &size));
    expect_bytes(name, size, 1, 70 * size);
    must(fi_av_remove(station->av, &indexes[70], 1, 0));
    must_fail(FI_EINVAL, fi_av_lookup(station->av, 70, name, &size));
    assert_int_equal(station_meet(station, station), 70);
    assert_int_equal(station_meet(station, station), COUNT);
    char text[16];
    size = sizeof(text);
    require(strncmp(fi_av_straddr(station->av, name, text, &size), "gpurdma://", 10) == 0 && size > 128);
}

enum form { PLAIN, VECTOR, MSG, DATA, INJECT, INJECT_DATA, FORMS };
#define TAG 0x8000000000000007ULL
#define REMOTE_DATA 0xfedcba9876543210ULL

static ssize_t send_in_form(const struct couple *couple, enum form form, bool tagged, uint8_t *bytes,
                            size_t size)
{
    struct fid_ep *ep = couple->sender->ep;
    fi_addr_t to = couple->to;
    const struct iovec iov[] = {{bytes, size / 3}, {NULL, 0}, {bytes + size / 3, size - size / 3}};
    switch (form) {
    case PLAIN:
        return tagged ? fi_tsend(ep, bytes, size, NULL, to, TAG, bytes)
                      : fi_send(ep, bytes, size, NULL, to, bytes);
    case VECTOR:
        return tagged ? fi_tsendv(ep, iov, NULL, 3, to, TAG, bytes) : fi_sendv(ep, iov, NULL, 3, to, bytes);
    case MSG:
        return tagged ? fi_tsendmsg(ep, &(struct fi_msg_tagged){iov, NULL, 3, to, TAG, 0, bytes, 0},
                                    FI_TRANSMIT_COMPLETE)
                      : fi_sendmsg(ep, &(struct fi_msg){iov, NULL, 3, to, bytes, 0}, FI_DELIVERY_COMPLETE);
    case DATA:
        return tagged ? fi_tsenddata(ep, bytes, size, NULL, REMOTE_DATA, to, TAG, bytes)
                      : fi_senddata(ep, bytes, size, NULL, REMOTE_DATA, to, bytes);
    case INJECT:
        return tagged ? fi_tinject(ep, bytes, size, to, TAG) : fi_inject(ep, bytes, size, to);
    default:
        return tagged ? fi_tinjectdata(ep, bytes, size, REMOTE_DATA, to, TAG)
                      : fi_injectdata(ep, bytes, size, REMOTE_DATA, to);
    }
}

static ssize_t receive_in_form(struct fid_ep *ep, enum form form, bool tagged, uint8_t *bytes, size_t size)
{
    const fi_addr_t any = FI_ADDR_UNSPEC;
    const struct iovec iov[] = {{bytes, size / 2}, {bytes + size / 2, size - size / 2}};
    if (form == VECTOR)
        return tagged ? fi_trecvv(ep, iov, NULL, 2, any, TAG, 0, bytes)
                      : fi_recvv(ep, iov, NULL, 2, any, bytes);
    if (form == MSG)
        return tagged ? fi_trecvmsg(ep, &(struct fi_msg_tagged){iov, NULL, 2, any, TAG ^ 3, 3, bytes, 0}, 0)
                      : fi_recvmsg(ep, &(struct fi_msg){iov, NULL, 2, any, bytes, 0}, 0);
    return tagged ? fi_trecv(ep, bytes, size, NULL, any, TAG, 0, bytes)
                  : fi_recv(ep, bytes, size, NULL, any, bytes);
}

static void check_form(const struct couple *couple, enum form form, bool tagged, size_t size)
{
    uint64_t kind = tagged ? FI_TAGGED : FI_MSG, seed = size + form + 1;
    uint8_t *source = bytes_new(size, seed), *target = bytes_new(size + 8, 0);
    must(receive_in_form(couple->receiver->ep, form, tagged, target, size + 8));
    must(send_in_form(couple, form, tagged, source, size));
    if (form >= INJECT)
        memset(source, 0, size);
    else
        assert_int_equal(expect_entry(couple->sender->tx, source).flags, FI_SEND | kind);
    struct fi_cq_tagged_entry entry = expect_entry(couple->receiver->rx, target);
    bool has_data = form == DATA || form == INJECT_DATA;
    assert_int_equal(entry.flags, FI_RECV | kind | (has_data ? FI_REMOTE_CQ_DATA : 0));
    assert_int_equal(entry.data, has_data ? REMOTE_DATA : 0);
    assert_int_equal(entry.tag, tagged ? TAG : 0);
    assert_int_equal(entry.len, size);
    expect_bytes(target, size, seed, 0);
    expect_bytes(target + size, 8, 0, 0);
    expect_empty(couple->sender->tx);
}

static void every_form_arrives(const void *receiving)
{
    static const size_t sizes[] = {0, 9, 1024, 70001, MIB + 3};
    struct couple couple = couple_new(*(struct daemon *const *)receiving, (struct station_options){0});
    for (enum form form = PLAIN; form < FORMS; form++)
        for (size_t i = 0; i < 2 * ARRAY_SIZE(sizes); i++)
            if (form < INJECT || sizes[i / 2] <= couple.sender->info->tx_attr->inject_size)
                check_form(&couple, form, i % 2, sizes[i / 2]);
}

static void receives_choose_kind_and_source(void)
{
    struct couple couple = couple_new(far, (struct station_options){.av_type = FI_AV_MAP});
    struct station *other = STATION(far, .caps = MESSAGE_CAPS), *receiver = couple.receiver;
    uint8_t got[3] = {0};
    must(fi_trecv(receiver->ep, &got[0], 1, NULL, couple.from, 0, ~0ULL, CONTEXT(1)));
    must(fi_trecv(receiver->ep, &got[1], 1, NULL, FI_ADDR_UNSPEC, 0, ~0ULL, CONTEXT(2)));
    must(fi_inject(couple.sender->ep, "u", 1, couple.to));
    must(fi_tinject(other->ep, "o", 1, station_meet(other, receiver), 5));

    struct fi_cq_tagged_entry entry;
    fi_addr_t source = 0;
    assert_int_equal(fi_cq_sreadfrom(receiver->rx, &entry, 1, &source, NULL, PATIENCE_MS), 1);
    require(entry.op_context == CONTEXT(2) && source == FI_ADDR_NOTAVAIL);
    must(fi_tinject(couple.sender->ep, "t", 1, couple.to, 6));
    wait_until(fi_cq_readfrom(receiver->rx, &entry, 1, &source) == 1);
    require(entry.op_context == CONTEXT(1) && source == couple.from);
    must(fi_recv(receiver->ep, &got[2], 1, NULL, FI_ADDR_UNSPEC, CONTEXT(3)));
    expect_entry(receiver->rx, CONTEXT(3));
    assert_memory_equal(got, "tou", 3);
}

static void entries_have_their_format(void)
{
    static const size_t sizes[] = {[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
                                   [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
                                   [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
                                   [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry)};
    for (enum fi_cq_format format = FI_CQ_FORMAT_CONTEXT; format < ARRAY_SIZE(sizes); format++) {
        struct station *station = STATION(near, .caps = FI_MSG, .format = format, .counters = true);
        fi_addr_t self = station_meet(station, station);
        uint8_t *entries = bytes_new(256, 1);
        for (size_t i = 1; i <= 2; i++)
            must(fi_send(station->ep, "x", 1, NULL, self, CONTEXT(i)));
        must(fi_cntr_wait(station->sent, 2, PATIENCE_MS));
        assert_int_equal(fi_cq_read(station->tx, entries, 4), 2);
        assert_memory_equal(entries + sizes[format], &(void *){CONTEXT(2)}, sizeof(void *));
        expect_bytes(entries + 2 * sizes[format], 64, 1, 2 * sizes[format]);
    }
}

static void truncation_cancel_and_a_lost_peer_are_errors(void)
{
    struct couple couple = couple_new(far, (struct station_options){0});
    struct station *receiver = couple.receiver;
    for (size_t size = 100; size <= MIB; size *= 100) {
        uint8_t *target = bytes_new(size, 0);
        must(fi_trecv(receiver->ep, target, size / 2, NULL, couple.from, 7, 0, target));
        must(fi_tsend(couple.sender->ep, bytes_new(size, 1), size, NULL, couple.to, 7, NULL));
        struct fi_cq_err_entry error = expect_failure(receiver->rx, target, FI_ETRUNC);
        require(error.len == size / 2 && error.olen == size / 2 && error.tag == 7);
        expect_bytes(target, size / 2, 1, 0);
        expect_bytes(target + size / 2, size / 2, 0, 0);
        expect_entry(couple.sender->tx, NULL);
    }
    must(fi_trecv(receiver->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, CONTEXT(1)));
    must(fi_trecv(receiver->ep, NULL, 0, NULL, couple.from, 0, 0, CONTEXT(2)));
    must(fi_cancel(&receiver->ep->fid, CONTEXT(1)));
    expect_failure(receiver->rx, CONTEXT(1), FI_ECANCELED);

    must(fi_inject(couple.sender->ep, "last", 4, couple.to));
    must(fi_recv(couple.sender->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
    cleanup_now(&couple.sender->ep->fid);
    expect_empty(couple.sender->rx);
    expect_failure(receiver->rx, CONTEXT(2), FI_ENOTCONN);
    char last[5] = "";
    must(fi_recv(receiver->ep, last, 4, NULL, FI_ADDR_UNSPEC, last));
    expect_entry(receiver->rx, last);
    assert_string_equal(last, "last");
}

static void probe(struct fid_ep *ep, uint64_t tag, void *context, uint64_t flags, void *bytes, size_t size)
{
    const struct iovec iov = {bytes, size};
    must(fi_trecvmsg(ep, &(struct fi_msg_tagged){&iov, NULL, 1, FI_ADDR_UNSPEC, tag, 0, context, 0}, flags));
}

static void messages_are_peeked_claimed_and_discarded(void)
{
    struct couple couple = couple_new(far, (struct station_options){0});
    struct fid_ep *ep = couple.receiver->ep;
    struct fid_cq *cq = couple.receiver->rx;
    struct fi_context claim;
    for (size_t size = 10; size <= MIB; size *= 100000) {
        uint8_t *source = bytes_new(size, 1), *target = bytes_new(size, 0);
        for (uint64_t tag = 1; tag <= 3; tag++)
            must(fi_tsenddata(couple.sender->ep, source, size, NULL, 40 + tag, couple.to, tag, source));
        must(fi_tinject(couple.sender->ep, NULL, 0, couple.to, 4));
        probe(ep, 4, NULL, 0, NULL, 0);
        expect_entry(cq, NULL);

        probe(ep, 1, &claim, FI_PEEK, NULL, 0);
        struct fi_cq_tagged_entry entry = expect_entry(cq, &claim);
        require(entry.len == size && entry.tag == 1 && entry.data == 41 && (entry.flags & FI_REMOTE_CQ_DATA));
        probe(ep, 1, &claim, FI_PEEK | FI_CLAIM, NULL, 0);
        expect_entry(cq, &claim);
        probe(ep, 1, NULL, FI_PEEK, NULL, 0);
        expect_failure(cq, NULL, FI_ENOMSG);
        probe(ep, 0, &claim, FI_CLAIM, target, size);
        assert_int_equal(expect_entry(cq, &claim).len, size);
        expect_bytes(target, size, 1, 0);

        probe(ep, 2, &claim, FI_PEEK | FI_DISCARD, NULL, 0);
        assert_int_equal(expect_entry(cq, &claim).tag, 2);
        probe(ep, 3, &claim, FI_PEEK | FI_CLAIM, NULL, 0);
        expect_entry(cq, &claim);
        probe(ep, 3, &claim, FI_CLAIM | FI_DISCARD, NULL, 0);
        expect_entry(cq, &claim);
        for (uint64_t tag = 1; tag <= 3; tag++) {
            probe(ep, tag, NULL, FI_PEEK, NULL, 0);
            expect_failure(cq, NULL, FI_ENOMSG);
            expect_entry(couple.sender->tx, source);
        }
    }
}

static void counters_count_what_queues_leave_out(void)
{
    struct couple couple =
        couple_new(far, (struct station_options){.bind_flags = FI_SELECTIVE_COMPLETION, .counters = true});
    struct station *sender = couple.sender, *receiver = couple.receiver;
    must(fi_send(sender->ep, NULL, 0, NULL, couple.to, CONTEXT(1)));
    must(fi_inject(sender->ep, NULL, 0, couple.to));
    must(fi_sendmsg(sender->ep, &(struct fi_msg){.addr = couple.to, .context = CONTEXT(2)},
                    FI_COMPLETION | FI_MATCH_COMPLETE));
    must(fi_cntr_wait(sender->sent, 2, PATIENCE_MS));
    must_fail(FI_ETIMEDOUT, fi_cntr_wait(sender->sent, 3, A_WHILE_MS));
    for (int i = 0; i < 4; i++)
        must(fi_recv(receiver->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, CONTEXT(3)));
    expect_entry(sender->tx, CONTEXT(2));
    assert_int_equal(fi_cntr_read(sender->sent), 3);
    must(fi_cntr_wait(receiver->received, 3, PATIENCE_MS));
    expect_empty(receiver->rx);

    must(fi_cancel(&receiver->ep->fid, CONTEXT(3)));
    must_fail(FI_EAVAIL, fi_cntr_wait(receiver->received, 4, PATIENCE_MS));
    assert_int_equal(fi_cntr_readerr(receiver->received), 1);
    expect_failure(receiver->rx, CONTEXT(3), FI_ECANCELED);
    must(fi_cntr_set(sender->sent, 10));
    must(fi_cntr_add(sender->sent, 5));
    assert_int_equal(fi_cntr_read(sender->sent), 15);
}

static void multi_receive_buffers_fill_in_turn(void)
{
    enum { SIZE = 100, STRIDE = 104, EACH = 3, ROOM = EACH * STRIDE + 50 };
    struct couple couple = couple_new(far, (struct station_options){.caps = FI_MULTI_RECV});
    struct fid_ep *ep = couple.receiver->ep;
    uint8_t *source = bytes_new((2 * EACH + 1) * SIZE, 1), *buffers[4];
    must(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){SIZE}, sizeof(size_t)));
    for (size_t i = 0; i < ARRAY_SIZE(buffers); i++) {
        const struct iovec iov = {buffers[i] = bytes_new(ROOM, 0), ROOM};
        must(fi_recvmsg(ep, &(struct fi_msg){&iov, NULL, 1, FI_ADDR_UNSPEC, buffers[i], 0},
                        i == 2 ? 0 : FI_MULTI_RECV));
    }
    for (size_t i = 0; i <= 2 * EACH; i++)
        must(fi_sendmsg(
            couple.sender->ep,
            &(struct fi_msg){&(struct iovec){source + i * SIZE, SIZE}, NULL, 1, couple.to, NULL, 0},
            FI_DELIVERY_COMPLETE));
    for (size_t i = 0; i <= 2 * EACH; i++)
        expect_entry(couple.sender->tx, NULL); /* while the receiver makes no call */
    for (size_t i = 0; i < 2 * EACH; i++) {
        struct fi_cq_tagged_entry entry = expect_entry(couple.receiver->rx, buffers[i / EACH]);
        assert_ptr_equal(entry.buf, buffers[i / EACH] + i % EACH * STRIDE);
        assert_int_equal(entry.flags, FI_RECV | FI_MSG | (i % EACH == EACH - 1 ? FI_MULTI_RECV : 0));
        expect_bytes(entry.buf, SIZE, 1, i * SIZE);
    }
    expect_entry(couple.receiver->rx, buffers[2]);
    expect_bytes(buffers[2], SIZE, 1, 2 * EACH * SIZE);
    must(fi_recv(ep, NULL, 0, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
    must(fi_cancel(&ep->fid, CONTEXT(1)));
    expect_failure(couple.receiver->rx, CONTEXT(1), FI_ECANCELED);
    must(fi_cancel(&ep->fid, buffers[3]));
    require(expect_failure(couple.receiver->rx, buffers[3], FI_ECANCELED).flags & FI_MULTI_RECV);
}

static void *read_blocking(void *cq)
{
    struct fi_cq_tagged_entry entry;
    return CONTEXT(fi_cq_sread(cq, &entry, 1, NULL, -1));
}

static void sleepers_are_woken(void)
{
    struct couple couple = couple_new(far, (struct station_options){.wait = FI_WAIT_FD});
    struct station *receiver = couple.receiver;
    struct fi_cq_tagged_entry entry;
    must_fail(FI_EAGAIN, fi_cq_sread(receiver->rx, &entry, 1, NULL, 20));
    for (int by_message = 0; by_message < 2; by_message++) {
        pthread_t thread;
        void *result;
        must(fi_recv(receiver->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
        must(-pthread_create(&thread, NULL, read_blocking, receiver->rx));
        sleep_ms(20);
        must(by_message ? fi_inject(couple.sender->ep, NULL, 0, couple.to) : fi_cq_signal(receiver->rx));
        pthread_join(thread, &result);
        assert_ptr_equal(result, CONTEXT(by_message ? 1 : -FI_EAGAIN));
    }
    struct pollfd polled = {.events = POLLIN};
    must(fi_control(&receiver->rx->fid, FI_GETWAIT, &polled.fd));
    must(fi_trywait(receiver->fabric, &(struct fid *){&receiver->rx->fid}, 1));
    assert_int_equal(poll(&polled, 1, 20), 0);
    must(fi_inject(couple.sender->ep, NULL, 0, couple.to));
    assert_int_equal(poll(&polled, 1, PATIENCE_MS), 1);
    must_fail(FI_EAGAIN, fi_trywait(receiver->fabric, &(struct fid *){&receiver->rx->fid}, 1));
    expect_entry(receiver->rx, NULL);
}

enum { THREADS = 4, ROUNDS = 300 };

struct worker {
    pthread_t thread;
    const struct couple *couple;
    uint64_t tag;
    bool arrived;
};

/* Whoever reads an entry tells its owner. */
static void *exchange(void *argument)
{
    struct worker *worker = argument;
    const struct couple *couple = worker->couple;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t value = round * THREADS + worker->tag, got = UINT64_MAX;
        must(fi_trecv(couple->receiver->ep, &got, sizeof(got), NULL, couple->from, worker->tag, 0, worker));
        must(fi_tinject(couple->sender->ep, &value, sizeof(value), couple->to, worker->tag));
        for (uint64_t began = clock_now(); !__atomic_exchange_n(&worker->arrived, false, __ATOMIC_ACQUIRE);) {
            struct fi_cq_tagged_entry entry;
            require(ms_since(began) < PATIENCE_MS);
            if (fi_cq_read(couple->receiver->rx, &entry, 1) == 1)
                __atomic_store_n(&((struct worker *)entry.op_context)->arrived, true, __ATOMIC_RELEASE);
        }
        require(got == value);
    }
    return NULL;
}

static void threads_share_an_endpoint(void)
{
    struct couple couple = couple_new(near, (struct station_options){0});
    struct worker workers[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.couple = &couple, .tag = i};
        must(-pthread_create(&workers[i].thread, NULL, exchange, &workers[i]));
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
}

static void messages_reach_gpu_memory(void)
{
    if (gpu_problem())
        skip_because(gpu_problem());
    gpurdma_client *client = client_open(near);
    struct buffer *gpus[] = {buffer_new(client, MEMORY_GPU_INTERIOR, MIB, 1),
                             buffer_new(client, MEMORY_GPU_INTERIOR, MIB, 0)};
    struct buffer *hosts[] = {buffer_new(client, MEMORY_MALLOC, MIB, 1),
                              buffer_new(client, MEMORY_MALLOC, MIB, 0)};
    struct couple couple = couple_new(far, (struct station_options){.caps = FI_HMEM});
    for (size_t size = 100; size <= MIB; size *= 100) {
        for (int way = 0; way < 3; way++) {
            struct buffer *source = way == 1 ? hosts[0] : gpus[0], *target = way == 2 ? hosts[1] : gpus[1];
            buffer_fill(source, size + way);
            must(fi_trecv(couple.receiver->ep, target->address, MIB, NULL, couple.from, 0, 0, target));
            if (size == 100) {
                must(fi_tinject(couple.sender->ep, source->address, size, couple.to, 0));
            } else {
                must(fi_tsend(couple.sender->ep, source->address, size, NULL, couple.to, 0, source));
                expect_entry(couple.sender->tx, source);
            }
            buffer_fill(source, 0);
            assert_int_equal(expect_entry(couple.receiver->rx, target).len, size);
            buffer_expect(target, 0, size, size + way, 0);
        }
    }
}

int main(int argc, char **argv)
{
    stations_find_provider();
    near = daemon_start(NULL);
    far = daemon_start(NULL);
    const struct test_case cases[] = {
        CASE(getinfo_honours_hints),
        CASE(misuse_is_refused),
        CASE(address_vectors_count_up_and_reuse),
        CASE_IN(every_form_arrives, near),
        CASE_IN(every_form_arrives, far),
        CASE(receives_choose_kind_and_source),
        CASE(entries_have_their_format),
        CASE(truncation_cancel_and_a_lost_peer_are_errors),
        CASE(messages_are_peeked_claimed_and_discarded),
        CASE(counters_count_what_queues_leave_out),
        CASE(multi_receive_buffers_fill_in_turn),
        CASE(sleepers_are_woken),
        CASE(threads_share_an_endpoint),
        CASE(messages_reach_gpu_memory),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
