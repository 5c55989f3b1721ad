#include "tests/fabric/station.h"

void stations_find_provider(void)
{
    setenv("FI_PROVIDER_PATH", beside_program("../lib"), 1);
    setenv("FI_PROVIDER", "gpurdma", 1);
}

static void free_info(void *info)
{
    fi_freeinfo(info);
}

struct fi_info *hints_new(uint64_t caps)
{
    struct fi_info *hints = cleanup_add(free_info, fi_allocinfo());
    hints->caps = caps;
    hints->ep_attr->type = FI_EP_RDM;
    return hints;
}

static void close_fid(void *fid)
{
    must(fi_close(fid));
}

void fid_scoped(struct fid *fid)
{
    cleanup_add(close_fid, fid);
}

static struct fid_cq *cq_new(const struct station *station, const struct station_options *options)
{
    struct fid_cq *cq;
    struct fi_cq_attr attr = {.format = options->format ? options->format : FI_CQ_FORMAT_TAGGED,
                              .wait_obj = options->wait};
    must(fi_cq_open(station->domain, &attr, &cq, NULL));
    fid_scoped(&cq->fid);
    return cq;
}

static struct fid_cntr *counter_new(const struct station *station)
{
    struct fid_cntr *counter;
    must(fi_cntr_open(station->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    fid_scoped(&counter->fid);
    return counter;
}

static void open_endpoint(struct station *station, const struct station_options *options)
{
    must(fi_endpoint(station->domain, station->info, &station->ep, NULL));
    fid_scoped(&station->ep->fid);
    must(fi_ep_bind(station->ep, &station->av->fid, 0));
    must(fi_ep_bind(station->ep, &station->tx->fid, FI_TRANSMIT | options->bind_flags));
    must(fi_ep_bind(station->ep, &station->rx->fid, FI_RECV | options->bind_flags));
    if (options->counters) {
        must(fi_ep_bind(station->ep, &station->sent->fid, FI_SEND | FI_WRITE | FI_READ));
        must(fi_ep_bind(station->ep, &station->received->fid, FI_RECV));
    }
    must(fi_enable(station->ep));
}

struct station *station_new(const struct daemon *daemon, struct station_options options)
{
    struct station *station = scoped_alloc(sizeof(*station));
    struct fi_info *hints = hints_new(options.caps);
    hints->domain_attr->mr_mode = options.mr_mode;
    setenv("GPURDMA_SOCKET", daemon->socket, 1);
    must(fi_getinfo(API_VERSION, NULL, NULL, 0, hints, &station->info));
    cleanup_add(free_info, station->info);
    must(fi_fabric(station->info->fabric_attr, &station->fabric, NULL));
    fid_scoped(&station->fabric->fid);
    must(fi_domain(station->fabric, station->info, &station->domain, NULL));
    fid_scoped(&station->domain->fid);
    must(fi_av_open(station->domain, &(struct fi_av_attr){.type = options.av_type}, &station->av, NULL));
    fid_scoped(&station->av->fid);
    station->tx = cq_new(station, &options);
    station->rx = cq_new(station, &options);
    if (options.counters) {
        station->sent = counter_new(station);
        station->received = counter_new(station);
    }
    open_endpoint(station, &options);
    return station;
}

fi_addr_t station_meet(const struct station *station, const struct station *other)
{
    char name[FI_NAME_MAX];
    size_t size = sizeof(name);
    fi_addr_t address;
    must(fi_getname(&other->ep->fid, name, &size));
    require(fi_av_insert(station->av, name, 1, &address, 0, NULL) == 1);
    return address;
}

static ssize_t read_next(struct fid_cq *cq, struct fi_cq_tagged_entry *entry)
{
    ssize_t count;
    wait_until((count = fi_cq_read(cq, entry, 1)) != -FI_EAGAIN);
    return count;
}

struct fi_cq_tagged_entry expect_entry(struct fid_cq *cq, void *context)
{
    struct fi_cq_tagged_entry entry = {0};
    struct fi_cq_err_entry error = {0};
    if (read_next(cq, &entry) != 1) {
        fi_cq_readerr(cq, &error, 0);
        fail_because("%s: %s", fi_strerror(error.err),
                     fi_cq_strerror(cq, error.prov_errno, error.err_data, NULL, 0));
    }
    assert_ptr_equal(entry.op_context, context);
    return entry;
}

struct fi_cq_err_entry expect_failure(struct fid_cq *cq, void *context, int error)
{
    struct fi_cq_tagged_entry entry;
    struct fi_cq_err_entry failure = {0};
    must_fail(FI_EAVAIL, read_next(cq, &entry));
    require(fi_cq_readerr(cq, &failure, 0) == 1);
    assert_string_equal(fi_strerror(failure.err), fi_strerror(error));
    assert_ptr_equal(failure.op_context, context);
    require(*fi_cq_strerror(cq, failure.prov_errno, failure.err_data, NULL, 0));
    return failure;
}

void expect_empty(struct fid_cq *cq)
{
    struct fi_cq_tagged_entry entry;
    must_fail(FI_EAGAIN, fi_cq_read(cq, &entry, 1));
}

uint8_t *bytes_new(size_t size, uint64_t seed)
{
    uint8_t *bytes = scoped_alloc(size + 1);
    pattern_fill(bytes, size, seed, 0);
    return bytes;
}

void expect_bytes(const void *bytes, size_t size, uint64_t seed, uint64_t position)
{
    assert_int_equal(pattern_match(bytes, size, seed, position), size);
}
