/* gpurdma for kernels: copy, notify and wait, with no host code of the program involved. A kernel posts
 * entries to a queue from gpurdma_device_open; the daemon drains it, and rings the NIC's doorbell.
 *
 *   __global__ void send(gpurdma_device_view view, uint64_t bytes)
 *   {
 *       gpurdma::queue queue(view, blockIdx.x);
 *       if (threadIdx.x == 0 && queue.put_notify({FAR, 0}, {NEAR, 0}, bytes, {FAR_WORDS, 0}) == 0)
 *           queue.wait();
 *   }
 *
 * Every call returns 0 or a negative errno, and takes a scope: thread (the default), warp or block. All
 * threads of the scope make the call together, and all get the same results. In a put or a get each thread
 * brings an entry of its own, or none if its size is 0; they are written in parallel and published once.
 * Every other argument must be the same in all of them.
 *
 * An entry reads what its scope wrote before the call. Entries are not ordered, except that a notification is
 * delivered after the data of all entries before it in the queue. After a successful wait or test the scope
 * sees the data, by ordinary loads: not by __ldg, nor through a const __restrict__ pointer.
 *
 * The first entry that fails stops its queue until gpurdma_device_reset. Later ones may or may not have
 * happened; no notification follows data that failed. Besides the errors of a copy:
 *
 *   ETIMEDOUT        the timeout passed; a post that timed out has posted nothing
 *   EINPROGRESS      a test found the work unfinished
 *   E2BIG            one call has more entries than the queue is deep
 *   EINVAL           no such queue, region or notification
 *   EPROTONOSUPPORT  the queues have another format than this header
 *
 * It needs sm_70 and C++11. With a host compiler it serves host threads, in the scope thread. */
#ifndef GPURDMA_DEVICE_CUH
#define GPURDMA_DEVICE_CUH

#include <errno.h>

#include "gpurdma.h"

#include "gpurdma/device_scopes.cuh"

namespace gpurdma
{

struct place {
    unsigned region; /* an index into the regions of gpurdma_device_opts */
    uint64_t offset;
};

struct notification {
    unsigned region; /* the receiver's notifications */
    uint64_t index;  /* of a word in them */
};

typedef uint64_t ticket; /* stands for a call's entries, and all before them in the queue */

constexpr uint64_t forever = ~uint64_t(0);
constexpr unsigned anyone = ~0U;

/* A value with no state of its own: make one in every thread. */
class queue
{
  public:
    /* The timeout holds for each call that waits, for room or for anything else. */
    GPURDMA_INLINE queue(const gpurdma_device_view &view, unsigned index, uint64_t timeout_ns = forever)
        : view_(view), index_(index), timeout_(timeout_ns)
    {
    }

    /* The same queue with another timeout: queue.within(1000).wait(). */
    GPURDMA_INLINE queue within(uint64_t timeout_ns) const
    {
        return queue(view_, index_, timeout_ns);
    }

    template <class Scope = thread>
    GPURDMA_INLINE int put(place dst, place src, uint64_t size, ticket *done = nullptr) const
    {
        return post<Scope>(copy(dst, src, size), entry(), done);
    }

    /* A copy like put: either side of either may be on another node. */
    template <class Scope = thread>
    GPURDMA_INLINE int get(place dst, place src, uint64_t size, ticket *done = nullptr) const
    {
        return put<Scope>(dst, src, size, done);
    }

    /* Puts the value's lowest size bytes, 8 at most, which travel in the entry. */
    template <class Scope = thread>
    GPURDMA_INLINE int put_value(place dst, uint64_t value, unsigned size = 8, ticket *done = nullptr) const
    {
        return post<Scope>(inline_put(dst, value, size), entry(), done);
    }

    /* Adds count, which is not 0, to the notification: once for the whole scope. */
    template <class Scope = thread>
    GPURDMA_INLINE int notify(notification to, uint32_t count = 1, ticket *done = nullptr) const
    {
        return post<Scope>(entry(), notice(to, count), done);
    }

    template <class Scope = thread>
    GPURDMA_INLINE int put_notify(place dst, place src, uint64_t size, notification to, uint32_t count = 1,
                                  ticket *done = nullptr) const
    {
        return post<Scope>(copy(dst, src, size), notice(to, count), done);
    }

    template <class Scope = thread>
    GPURDMA_INLINE int put_value_notify(place dst, uint64_t value, unsigned size, notification to,
                                        uint32_t count = 1, ticket *done = nullptr) const
    {
        return post<Scope>(inline_put(dst, value, size), notice(to, count), done);
    }

    /* Returns 0 once the ticket's bytes are in place and its notifications delivered. */
    template <class Scope = thread> GPURDMA_INLINE int wait(ticket done) const
    {
        return by_leader<Scope>([&] { return await(done, timeout_); });
    }

    /* The same for all that has been posted to the queue so far. */
    template <class Scope = thread> GPURDMA_INLINE int wait() const
    {
        return by_leader<Scope>([&] { return await(detail::load_gpu(counter(RESERVED)), timeout_); });
    }

    /* These two never wait. */
    template <class Scope = thread> GPURDMA_INLINE int test(ticket done) const
    {
        return unfinished(within(0).template wait<Scope>(done));
    }

    template <class Scope = thread> GPURDMA_INLINE int test() const
    {
        return unfinished(within(0).template wait<Scope>());
    }

    /* Waits until one of count notifications from first on is pending, and sets *found, unless that is NULL.
     * It stays pending until it is reset. With none pending, the wait fails once this queue has stopped or
     * the sender is gone: name one of its regions, or with anyone, lose any region. */
    template <class Scope = thread>
    GPURDMA_INLINE int wait_some(uint64_t first, uint64_t count, uint64_t *found = nullptr,
                                 unsigned sender = anyone) const
    {
        int status = check_notifications(first, count);
        if (status || (sender != anyone && sender >= view_.region_count))
            return status ? status : -EINVAL;
        detail::patience patience(timeout_);
        for (unsigned looks = timeout_ ? 1 : 0;; looks++, detail::pause()) {
            /* Ahead of the look, so that a sender's last notification is found rather than its absence. */
            if (looks % LOOKS_EACH_CHECK == 0)
                status = by_leader<Scope>([&] { return obstacle(sender, patience); });
            uint64_t at = Scope::rank();
            while (at < count && !is_pending(first + at))
                at += Scope::size();
            if (Scope::choose(at < count, at)) {
                if (found)
                    *found = first + at;
                return 0;
            }
            if (status)
                return status;
        }
    }

    template <class Scope = thread>
    GPURDMA_INLINE int test_some(uint64_t first, uint64_t count, uint64_t *found = nullptr,
                                 unsigned sender = anyone) const
    {
        return unfinished(within(0).template wait_some<Scope>(first, count, found, sender));
    }

    /* Takes all that has been added to a notification since its last reset, and sets *count, unless that is
     * NULL, to the sum. Of several that reset at once, each gets its own part, which may be 0. */
    template <class Scope = thread> GPURDMA_INLINE int reset(uint64_t index, uint64_t *count = nullptr) const
    {
        if (int status = check_notifications(index, 1))
            return status;
        uint64_t taken = 0;
        if (Scope::rank() == 0) {
            uint64_t sum = detail::acquire_system(view_.notifications + 8 * index);
            uint64_t before = detail::fetch_max(view_.consumed + 8 * index, sum);
            taken = sum > before ? sum - before : 0;
        }
        Scope::choose(Scope::rank() == 0, taken);
        if (count)
            *count = taken;
        return 0;
    }

  private:
    enum { COPY = 1, PUT_VALUE, NOTIFY };
    enum { CLAIMED, RESERVED, KNOWN_PROGRESS }; /* a queue's counters, in the poster's own memory */
    enum { ALARM_WORDS, ALARM_ANY, ALARM_REGIONS };
    enum { ENTRY_BYTES = 32, LINE_BYTES = 64, STATUS_BITS = 16, LOOKS_EACH_CHECK = 16 };

    struct entry {
        uint64_t header, target, source, size; /* without a header, it is none */
    };

    gpurdma_device_view view_;
    unsigned index_;
    uint64_t timeout_;

    /* An index that does not fit stays invalid. */
    static GPURDMA_INLINE uint64_t header(uint64_t op, unsigned dst, unsigned src)
    {
        return op << 8 | uint64_t(dst < 0xffff ? dst : 0xffff) << 16 |
               uint64_t(src < 0xffff ? src : 0xffff) << 32;
    }

    static GPURDMA_INLINE entry copy(place dst, place src, uint64_t size)
    {
        return {size ? header(COPY, dst.region, src.region) : 0, dst.offset, src.offset, size};
    }

    static GPURDMA_INLINE entry inline_put(place dst, uint64_t value, unsigned size)
    {
        return {size ? header(PUT_VALUE, dst.region, 0) : 0, dst.offset, value, size};
    }

    static GPURDMA_INLINE entry notice(notification to, uint32_t count)
    {
        return {header(NOTIFY, to.region, 0), to.index, count, 0};
    }

    static GPURDMA_INLINE int status_of(uint64_t word)
    {
        return -int(word & 0xff);
    }

    static GPURDMA_INLINE bool has_reached(uint64_t progress, uint64_t entries)
    {
        return int64_t(((progress >> STATUS_BITS) - entries) << STATUS_BITS) >= 0;
    }

    static GPURDMA_INLINE int unfinished(int status)
    {
        return status == -ETIMEDOUT ? -EINPROGRESS : status;
    }

    GPURDMA_INLINE uint64_t counter(unsigned which) const
    {
        return view_.counters + uint64_t(index_) * LINE_BYTES + 8 * which;
    }

    GPURDMA_INLINE uint64_t read_progress() const
    {
        return detail::acquire_system(view_.progress + uint64_t(index_) * LINE_BYTES);
    }

    GPURDMA_INLINE int check() const
    {
        return view_.format != GPURDMA_DEVICE_FORMAT ? -EPROTONOSUPPORT
               : index_ < view_.queue_count          ? 0
                                                     : -EINVAL;
    }

    GPURDMA_INLINE int check_notifications(uint64_t first, uint64_t count) const
    {
        bool fits = count && count <= view_.notification_count && first <= view_.notification_count - count;
        return check() ? check() : fits ? 0 : -EINVAL;
    }

    /* The barriers put the scope's posts before the leader's step, and pass on what that has acquired. */
    template <class Scope, class Step> GPURDMA_INLINE int by_leader(Step step) const
    {
        if (check())
            return check();
        Scope::sync();
        uint64_t error = Scope::rank() == 0 ? uint64_t(-step()) : 0;
        Scope::choose(Scope::rank() == 0, error);
        return -int(error);
    }

    GPURDMA_INLINE int await(ticket done, uint64_t timeout) const
    {
        for (detail::patience patience(timeout);; detail::pause()) {
            uint64_t progress = read_progress();
            if (has_reached(progress, done))
                return 0;
            if (status_of(progress)) {
                detail::release_gpu(counter(KNOWN_PROGRESS), progress); /* so that posts fail too */
                return status_of(progress);
            }
            if (patience.is_over())
                return -ETIMEDOUT;
        }
    }

    GPURDMA_INLINE bool is_pending(uint64_t index) const
    {
        return detail::acquire_system(view_.notifications + 8 * index) >
               detail::load_gpu(view_.consumed + 8 * index);
    }

    /* A kernel that waits will soon post, so it also keeps the daemon attentive. */
    GPURDMA_INLINE int obstacle(unsigned sender, detail::patience &patience) const
    {
        uint64_t alarm = sender == anyone ? uint64_t(ALARM_ANY) : ALARM_REGIONS + uint64_t(sender);
        detail::store_system(view_.attention, detail::now());
        int status = status_of(read_progress());
        if (!status)
            status = status_of(detail::acquire_system(view_.alarms + 8 * ALARM_WORDS));
        if (!status)
            status = status_of(detail::acquire_system(view_.alarms + 8 * alarm));
        return !status && patience.is_over() ? -ETIMEDOUT : status;
    }

    GPURDMA_INLINE bool claim(unsigned count, uint64_t progress) const
    {
        if (has_reached(progress, detail::fetch_add(counter(CLAIMED), count) + count - view_.depth))
            return true;
        detail::fetch_add(counter(CLAIMED), -uint64_t(count));
        return false;
    }

    /* Those who wait only look, so that they do not keep each other out with claims that are taken back. */
    GPURDMA_INLINE int await_room(unsigned count, uint64_t &progress) const
    {
        for (detail::patience patience(timeout_);; detail::pause()) {
            uint64_t known = progress;
            if ((progress = read_progress()) != known)
                detail::release_gpu(counter(KNOWN_PROGRESS), progress);
            if (status_of(progress))
                return status_of(progress);
            if (has_reached(progress, detail::load_gpu(counter(CLAIMED)) + count - view_.depth) &&
                claim(count, progress))
                return 0;
            if (patience.is_over())
                return -ETIMEDOUT;
        }
    }

    /* Room is claimed before slots are taken, so a poster that gives up leaves no hole. */
    GPURDMA_INLINE int reserve(unsigned count, uint64_t &first) const
    {
        if (count > view_.depth)
            return -E2BIG;
        uint64_t progress = detail::acquire_gpu(counter(KNOWN_PROGRESS));
        if (status_of(progress))
            return status_of(progress);
        if (!claim(count, progress))
            if (int status = await_room(count, progress))
                return status;
        first = detail::fetch_add(counter(RESERVED), count);
        /* The slots are free, but it may have been another poster that saw so. */
        while (!has_reached(progress, first + count - view_.depth))
            progress = read_progress();
        return 0;
    }

    GPURDMA_INLINE uint64_t slot(uint64_t number) const
    {
        return view_.entries + (uint64_t(index_) * view_.depth + (number & (view_.depth - 1))) * ENTRY_BYTES;
    }

    GPURDMA_INLINE uint64_t tagged(const entry &what, uint64_t number) const
    {
        return what.header | (number & view_.depth ? 2 : 1);
    }

    /* The daemon reads entries in order, so holding back the first one's header hides them all. */
    GPURDMA_INLINE void write(const entry &what, uint64_t number, bool is_first) const
    {
        detail::store_pair(slot(number) + 16, what.source, what.size);
        if (is_first)
            detail::store_system(slot(number) + 8, what.target);
        else
            detail::store_pair(slot(number), tagged(what, number), what.target);
    }

    /* Each thread's own entry, and after them the scope's common one. */
    template <class Scope> GPURDMA_INLINE int post(const entry &own, const entry &common, ticket *done) const
    {
        if (check())
            return check();
        const uint64_t refused = uint64_t(1) << 63;
        const bool leads = Scope::rank() == 0;
        unsigned position, owned = Scope::count(own.header != 0, position);
        unsigned count = owned + (common.header != 0);
        uint64_t first = 0;
        if (leads)
            if (int status = reserve(count, first))
                first = refused | uint64_t(-status);
        Scope::choose(leads, first);
        if (first & refused)
            return status_of(first);

        if (own.header)
            write(own, first + position, position == 0);
        if (common.header && leads)
            write(common, first + owned, owned == 0);
        Scope::sync(); /* the one release below then covers every thread's entry and data */
        if (owned ? own.header && position == 0 : common.header && leads)
            detail::release_system(slot(first), tagged(owned ? own : common, first));
        if (done)
            *done = first + count;
        return 0;
    }
};

} // namespace gpurdma

#endif
