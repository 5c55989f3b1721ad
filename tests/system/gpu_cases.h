/* What the GPU tests share. They run on the CUDA double and on a real GPU alike. */
#pragma once

#include "tests/support/gpu_memory.h"
#include "tests/support/support.h"

static inline void need_gpu(void)
{
    if (gpu_problem())
        skip_because(gpu_problem());
}

#ifdef HAVE_CUDA
#include "gpu-agent/driver.h"

static inline bool on_double(void)
{
    char name[64] = "";
    need_gpu();
    must_cuda(cuda_driver()->cuDeviceGetName(name, sizeof(name), 0));
    return strcmp(name, "CUDA double") == 0;
}

static inline void need_double(void)
{
    if (!on_double())
        skip_because("needs the CUDA double's switches");
}

/* A daemon for its own node, with the double's switches, which a real driver ignores. */
static inline struct daemon *local_daemon(const char *const *environment)
{
    need_gpu();
    return daemon_start(&(struct daemon_options){.local = true, .environment = environment});
}

/* Counts the lines of the double's trace that hold the text. */
static inline unsigned count_in_file(const char *path, const char *text)
{
    unsigned count = 0;
    char *all = file_text(path);
    for (char *line; (line = strsep(&all, "\n"));)
        count += strstr(line, text) != NULL;
    return count;
}

#else

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(need_gpu)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
