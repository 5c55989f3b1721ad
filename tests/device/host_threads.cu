/* The device header, compiled for host threads. */
#include "tests/device/performer.cuh"

void perform_on_host(const gpurdma_device_view *view, const script *work, uint64_t *memory,
                     step_result *results, unsigned block, unsigned thread, unsigned threads)
{
    performer{*view, *work, memory, block, thread, threads, 0, 0}.perform<gpurdma::thread, gpurdma::thread>(
        results);
}

int post_values_on_host(const gpurdma_device_view *view, unsigned index, uint64_t window_words,
                        uint64_t count)
{
    gpurdma::queue queue(*view, index);
    for (uint64_t i = 0; i < count; i++)
        if (int status = queue.put_value({0, 8 * (index * window_words + (i & (window_words - 1)))}, i + 1))
            return status;
    return queue.wait();
}
