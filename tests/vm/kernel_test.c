/* Kernels and streams on the double, whose memory the NIC reaches directly, over real queue pairs. */
#include "tests/device/party.h"
#include "tests/system/stream_cases.h"

#ifdef HAVE_CUDA

static void exchange_on_a_stream(const struct device_party *near, const struct device_party *far)
{
    enum { BYTES = 8192, WORD = 8 * (PARTY_WORDS - 1), SEED = 7 };
    struct lane *lane = lane_new();
    lane_stall(lane);
    lane_fill(lane, near->data->address, BYTES, SEED);
    must(gpurdma_copy(near->regions[FAR], 0, near->regions[OWN], 0, BYTES,
                      ON(lane, .require_channels = GPURDMA_CHANNEL_VERBS, .signal = GPURDMA_SIGNAL_ADD,
                         .signal_region = near->regions[FAR_WORDS], .signal_offset = WORD, .signal_value = 1),
                      NULL));
    must(gpurdma_wait_signal(far->words->region, WORD, 1, far->regions[FAR], ON(lane), NULL));
    uint8_t *put = lane_look(lane, far->data->address, BYTES);
    must(gpurdma_copy(near->regions[OWN], BYTES, near->regions[FAR], 0, BYTES,
                      ON(lane, .require_channels = GPURDMA_CHANNEL_VERBS), NULL));
    uint8_t *got = lane_look(lane, near->data->address + BYTES, BYTES);
    lane_go_on(lane);
    lane_finish(lane);
    expect_no_failure(near->client);
    expect_no_failure(far->client);
    expect_pattern(put, BYTES, SEED, 0);
    expect_pattern(got, BYTES, SEED, 0);
}

static void kernels_and_streams_talk_over_verbs(void)
{
    enum { BLOCKS = 2, THREADS = 8, BACK = 32768 };
    need_gpu();
    struct daemon_options options = {.verbs = true,
                                     .arguments = WORDS("--peer-timeout", "40000", "--staging-bytes", "8M"),
                                     .environment = WORDS("CUDA_DOUBLE_SM_DELAY_US=3600000000")};
    struct daemon *first = daemon_start(&options), *second = daemon_start(&options);
    struct device_party *near = device_party_new(first, MEMORY_GPU, 64 * KIB),
                        *far = device_party_new(second, MEMORY_GPU, 64 * KIB);
    device_party_open(near, far, BLOCKS, 64);
    device_party_open(far, near, BLOCKS, 64);
    require(region_info(far->data->region).ways & GPURDMA_WAY_DIRECT);
    must(copy_now(near->client, near->regions[FAR], 0, near->regions[OWN], 0, 8,
                  OPTS(.require_channels = GPURDMA_CHANNEL_VERBS)));

    assert_int_equal(count_stale_words(near, far, BY_BLOCK, 3, BLOCKS, THREADS, 512), 0);
    struct performance *performance = perform(
        near,
        SCRIPT(1, STEP(PUT_VALUE, WARP, TO_FAR, .dst_offset = BACK, EACH(8)), STEP(WAIT, WARP),
               STEP(GET, BLOCK, .dst = OWN, .src = FAR, .dst_offset = BACK, .src_offset = BACK, EACH(8)),
               STEP(WAIT_TICKET, BLOCK), STEP(VERIFY, BLOCK, .dst_offset = BACK, .size = 8)),
        BLOCKS, THREADS);
    expect_success(performance);
    assert_int_equal(sum_of(performance, 4), 0);
    exchange_on_a_stream(near, far);
    json_t *counters = json_at(daemon_report(first, "status"), "counters");
    require(json_number_at(counters, "verbs_bytes_written") >= 3 * BLOCKS * THREADS * 512);
    require(json_number_at(counters, "verbs_bytes_read") && json_number_at(counters, "verbs_flushes"));
    assert_int_equal(json_number_at(counters, "tcp_bytes_sent") + json_number_at(counters, "gpu_bytes"), 0);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(kernels_and_streams_talk_over_verbs)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
