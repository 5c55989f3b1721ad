/* The examples of networking from kernels, which check their own results, between two nodes. */
#include "tests/device/party.h"
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA

static void the_examples_run(void)
{
    need_gpu();
    struct daemon *first = daemon_start(NULL), *second = daemon_start(NULL);
    require(strstr(run_example("kernel_ping_pong", first, second, WORDS("6", "300")), "1200 bytes one way"));
    require(strstr(run_example("kernel_matrix", first, second, WORDS("10", "3")), "a batch of 3"));
    require(strstr(run_example("kernel_halo", first, second, WORDS("7")), "a step"));
    require(daemon_counter(first, "device_entries") && daemon_counter(second, "device_entries"));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(the_examples_run)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
