/* The thread's last error. Each function here returns the negative errno that the failing call returns. */
#pragma once

#include <errno.h>

#include "proto/cause.h"

void error_format(const char *format, ...) __attribute__((cold, format(printf, 1, 2)));
/* For outcomes too frequent to format; the text is not copied. */
void error_point(const char *text);

/* A macro, so that the compiler and the analyser see that the result is not 0. */
#define fail(status, ...) (error_format(__VA_ARGS__), (status))

static inline int fail_with(const struct failure *failure)
{
    int status = cause_status(failure->cause);
    return fail(status < 0 ? status : -EIO, "%s", failure->text);
}

static inline int fail_cause(unsigned cause)
{
    int status = cause_status(cause);
    error_point(cause_text(cause));
    return status < 0 ? status : -EIO;
}

static inline int fail_null(const char *argument)
{
    return fail(-EINVAL, "the argument '%s' is NULL; pass a valid one", argument);
}

static inline int fail_memory(void)
{
    return fail(-ENOMEM, "this process is out of memory; free some and try again");
}

/* The system refused a resource with this errno; `what` reads "create the rings". */
void error_system(int error, const char *what);

static inline int fail_system(int error, const char *what)
{
    error_system(error, what);
    return error > 0 ? -error : -EIO;
}
