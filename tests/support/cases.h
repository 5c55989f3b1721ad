/* Runs cases under cmocka; the only part of the support that needs it. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

struct test_case {
    const char *name;
    void (*run)(void);
    void (*run_with)(const void *argument);
    const void *argument;
};

#define CASE(function) ((struct test_case){.name = #function, .run = (function)})
#define CASE_WITH(title, function, pointer)                                                                  \
    ((struct test_case){.name = (title), .run_with = (function), .argument = (pointer)})

/* Returns main's status. argv[1], if given, is a pattern with * that chooses cases. A failed case shows the
 * logs of its processes. What main made before this call, such as daemons, serves all cases. */
int run_cases(const struct test_case *cases, size_t count, int argc, char **argv);

_Noreturn void skip_because(const char *reason);
/* These skip the case unless a process can have so many descriptors, or map terabytes. */
void need_descriptors(unsigned count);
void need_address_space(void);
