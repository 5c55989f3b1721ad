/* One thread's part in a script. */
#pragma once

#include <gpurdma_device.cuh>

#include "tests/device/script.h"

struct performer {
    const gpurdma_device_view &view;
    const script &work;
    uint64_t *memory;
    unsigned block, thread, threads;
    unsigned round;
    gpurdma::ticket last;

    GPURDMA_INLINE uint64_t id() const
    {
        return uint64_t(block) * threads + thread;
    }

    GPURDMA_INLINE void touch_memory(const step &now, uint64_t &wrong) const
    {
        uint64_t words = threads * now.size / 8, *first = memory + now.dst_offset / 8;
        for (uint64_t i = block * words + thread; i < (block + 1) * words; i += threads) {
            if (now.action == DO_FILL)
                first[i] = SCRIPT_PATTERN(round, i);
            else
                wrong += first[i] != SCRIPT_PATTERN(round, i);
        }
    }

    template <class Scope> GPURDMA_INLINE int act(const step &now, uint64_t &value)
    {
        gpurdma::queue queue(view, block >> work.queue_shift,
                             now.timeout_ns ? now.timeout_ns : work.timeout_ns);
        uint64_t shift = id() * now.stride + round * now.round_stride;
        uint64_t size = now.every && thread % now.every ? 0 : now.size;
        gpurdma::place dst = {now.dst, now.dst_offset + shift}, src = {now.src, now.src_offset + shift};
        gpurdma::notification to = {now.words, now.word + block};
        uint32_t count = now.count ? now.count : 1;
        switch (now.action) {
        case DO_PUT:
            return queue.put<Scope>(dst, src, size, &last);
        case DO_GET:
            return queue.get<Scope>(dst, src, size, &last);
        case DO_PUT_NOTIFY:
            return queue.put_notify<Scope>(dst, src, size, to, count, &last);
        case DO_PUT_VALUE:
            return queue.put_value<Scope>(dst, SCRIPT_PATTERN(round, id()), unsigned(size), &last);
        case DO_PUT_VALUE_NOTIFY:
            return queue.put_value_notify<Scope>(dst, SCRIPT_PATTERN(round, id()), unsigned(size), to, count,
                                                 &last);
        case DO_NOTIFY:
            return queue.notify<Scope>(to, count, &last);
        case DO_WAIT:
            return queue.wait<Scope>();
        case DO_WAIT_TICKET:
            return queue.wait<Scope>(last);
        case DO_TEST:
            return queue.test<Scope>(last);
        case DO_WAIT_SOME:
            return queue.wait_some<Scope>(to.index, count, &value, now.sender - 1);
        case DO_TEST_SOME:
            return queue.test_some<Scope>(to.index, count, &value, now.sender - 1);
        case DO_RESET:
            return queue.reset<Scope>(to.index, &value);
        default:
            touch_memory(now, value);
            return 0;
        }
    }

    template <class Warp, class Block> GPURDMA_INLINE void perform(step_result *results)
    {
        results += id() * SCRIPT_STEPS;
        bool failed = false;
        for (round = 0; round < work.rounds && !failed; round++) {
            for (unsigned i = 0; i < SCRIPT_STEPS && work.steps[i].action; i++) {
                const step &now = work.steps[i];
                uint64_t value = 0;
                if (now.scope == BY_LEADER && thread)
                    continue;
                int status = now.scope == BY_WARP    ? act<Warp>(now, value)
                             : now.scope == BY_BLOCK ? act<Block>(now, value)
                                                     : act<gpurdma::thread>(now, value);
                results[i].status = status;
                results[i].sum += value;
                failed |= status != 0;
            }
        }
    }
};
