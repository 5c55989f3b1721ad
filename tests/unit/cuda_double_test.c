/* Shows that each rule which the CUDA double models bites. The cases are in tests/cuda/cases/. */
#include "tests/cuda/cases/rig.h"

#include <stdlib.h>

#include "gpu-agent/kernels/image.h"

static void skip_for_lack_of_nvcc(void **state)
{
    (void)state;
    skip();
}

static int run_group(const char *name, const struct test_case *cases)
{
    size_t count = 0;
    while (cases[count].name)
        count++;
    struct CMUnitTest *tests = calloc(count + 1, sizeof *tests);
    if (!tests)
        return 1;
    CMUnitTestFunction run =
        cases == kernel_cases && !layout_kernels_image ? skip_for_lack_of_nvcc : run_case;
    for (size_t i = 0; i < count; i++)
        tests[i] =
            (struct CMUnitTest){.name = cases[i].name, .test_func = run, .initial_state = (void *)&cases[i]};
    int failures = _cmocka_run_group_tests(name, tests, count, NULL, NULL);
    free(tests);
    return failures;
}

int main(void)
{
    int failures = run_group("process", process_cases);
    failures += run_group("memory", memory_cases);
    failures += run_group("sharing", sharing_cases);
    failures += run_group("stream", stream_cases);
    failures += run_group("graph", graph_cases);
    failures += run_group("kernel", kernel_cases);
    return failures != 0;
}
