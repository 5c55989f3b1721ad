#include "client-lib/error.h"

#include <gpurdma.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "proto/text.h"

static _Thread_local const char *last_error;
static _Thread_local char formatted[768];

const char *gpurdma_last_error(void)
{
    return last_error ? last_error : "";
}

void error_point(const char *text)
{
    last_error = text;
}

void error_format(const char *format, ...)
{
    char text[sizeof(formatted)]; /* an argument may be the previous error */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    text_clean(formatted, sizeof(formatted), text);
    last_error = formatted;
}

void error_system(int error, const char *what)
{
    char buffer[128];
    const char *remedy = error == EMFILE ? "raise this process's limit on descriptors (ulimit -n)"
                                         : "check this process's limits and the free memory";
    error_format("cannot %s: %s; %s", what, strerror_r(error, buffer, sizeof(buffer)), remedy);
}
