/* Failing and waiting. On the thread that runs a case, a failure ends the case; elsewhere, the process. */
#pragma once

#include "proto/basics.h"

/* How long anything that should happen may take, on a loaded machine or in a guest. */
#define PATIENCE_MS 60000

_Noreturn void fail_at(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Makes this thread's failures call the handler, which does not return. NULL restores the default. */
void set_failure_handler(void (*handler)(void));

#define fail_because(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define require(condition) ((condition) ? (void)0 : fail_because("not true: %s", #condition))

#define expect_text(text, part) expect_text_at(__FILE__, __LINE__, text, part)
void expect_text_at(const char *file, int line, const char *text, const char *part);

/* For calls that return a negative errno: must(gpurdma_share(...)), must_fail(ERANGE, gpurdma_copy(...)). */
#define must(call) must_at(__FILE__, __LINE__, #call, (call))
#define must_fail(error, call) must_fail_at(__FILE__, __LINE__, #call, (error), (call))
/* For calls that return -1 and set errno. */
#define must_sys(call) must_sys_at(__FILE__, __LINE__, #call, (call))

int must_at(const char *file, int line, const char *call, int result);
void must_fail_at(const char *file, int line, const char *call, int error, int result);
long must_sys_at(const char *file, int line, const char *call, long result);

/* Zeroed memory for free(). */
void *must_alloc(size_t size) __attribute__((returns_nonnull));

void sleep_ms(uint64_t milliseconds);
uint64_t ms_since(uint64_t clock_now_then);

#define wait_until(condition) wait_within(PATIENCE_MS, condition)
#define wait_within(limit_ms, condition)                                                                     \
    for (uint64_t wait_began = clock_now(); !(condition);)                                                   \
    wait_a_little(__FILE__, __LINE__, #condition, wait_began, limit_ms)

void wait_a_little(const char *file, int line, const char *condition, uint64_t began, uint64_t limit_ms);
