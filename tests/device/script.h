/* A script of calls on device queues, which a kernel or host threads perform. Block b uses queue b, and
 * counts its notifications from b on. A thread's id counts through all blocks. */
#pragma once

#include <gpurdma.h>

#define SCRIPT_STEPS 12

enum scope { BY_THREAD, BY_WARP, BY_BLOCK, BY_LEADER /* thread 0 of each block alone */ };

enum action {
    DO_END,
    DO_PUT, /* each thread at its id times the stride */
    DO_GET,
    DO_PUT_NOTIFY,
    DO_PUT_VALUE, /* the pattern's word for its id */
    DO_PUT_VALUE_NOTIFY,
    DO_NOTIFY,
    DO_WAIT,
    DO_WAIT_TICKET, /* for its last post */
    DO_TEST,
    DO_WAIT_SOME, /* adds the number found to the sum */
    DO_TEST_SOME,
    DO_RESET, /* adds the count to the sum */
    DO_FILL, /* size bytes of the memory for each thread, from dst on; a block's threads take turns by word */
    DO_VERIFY, /* the same words; adds how many are wrong to the sum */
};

struct step {
    uint32_t action, scope;
    uint32_t dst, src, words; /* regions */
    uint32_t sender;          /* 1 + a region; 0 is anyone */
    uint32_t every;           /* if not 0, only one thread in so many has bytes to put */
    uint32_t count;           /* 0 is 1 */
    uint64_t dst_offset, src_offset, size, stride, round_stride, word;
    uint64_t timeout_ns; /* 0 is the script's */
};

struct script {
    uint32_t rounds;
    uint32_t queue_shift; /* block b uses queue b >> queue_shift instead */
    uint64_t timeout_ns;
    struct step steps[SCRIPT_STEPS];
};

/* One thread's, for one step. The rounds end with the first in which it has an error. */
struct step_result {
    int64_t status;
    uint64_t sum;
};

#define SCRIPT_PATTERN(round, word) (((uint64_t)(round) + 1) * 0x9e3779b97f4a7c15ULL + (word))

#ifdef __cplusplus
extern "C" {
#endif

/* host_threads.cu: the header's code on the host, where every scope is a thread's. */
void perform_on_host(const struct gpurdma_device_view *view, const struct script *script, uint64_t *memory,
                     struct step_result *results, unsigned block, unsigned thread, unsigned threads);
/* Puts the numbers from 1 to count into the words of a window of region 0 in turn, and waits for them. */
int post_values_on_host(const struct gpurdma_device_view *view, unsigned queue, uint64_t window_words,
                        uint64_t count);

#ifdef __cplusplus
}
#endif
