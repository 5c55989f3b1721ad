#include "tests/support/cases.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/process.h"

static uint64_t case_mark;
static bool case_failed;

static void fail_case(void)
{
    fail();
}

static void run_case(void **state)
{
    const struct test_case *test = *state;
    case_mark = cleanup_mark();
    case_failed = true;
    set_failure_handler(fail_case);
    if (test->run)
        test->run();
    else
        test->run_with(test->argument);
    cleanup_to(case_mark);
    case_failed = false;
}

/* Processes go first, since closing a client waits for a frozen daemon. */
static int clear_away(void **state)
{
    (void)state;
    set_failure_handler(NULL);
    if (case_failed) {
        processes_show_logs();
        processes_kill_since(case_mark);
        cleanup_to(case_mark);
    }
    return 0;
}

void skip_because(const char *reason)
{
    printf("%s\n", reason);
    cleanup_to(case_mark);
    case_failed = false;
    skip();
    abort();
}

static void show_logs_and_end(int number)
{
    processes_show_logs();
    _exit(128 + number);
}

void need_descriptors(unsigned count)
{
    struct rlimit limit;
    must_sys(getrlimit(RLIMIT_NOFILE, &limit));
    if (limit.rlim_max < count)
        skip_because("the hard limit on descriptors is too low");
    must_sys(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}));
}

void need_address_space(void)
{
#ifdef __SANITIZE_THREAD__
    skip_because("ThreadSanitizer leaves too little address space");
#endif
}

int run_cases(const struct test_case *cases, size_t count, int argc, char **argv)
{
    struct CMUnitTest *tests = scoped_alloc(count * sizeof(*tests));
    for (size_t i = 0; i < count; i++)
        tests[i] = (struct CMUnitTest){cases[i].name, run_case, NULL, clear_away, (void *)&cases[i]};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    setvbuf(stdout, NULL, _IOLBF, 0);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = show_logs_and_end}, NULL);
    int failed = _cmocka_run_group_tests(argv[0], tests, count, NULL, NULL);
    cleanup_to(0);
    return failed != 0;
}
