#include "daemon/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <strings.h>

#include "proto/basics.h"
#include "proto/text.h"

const char *const log_level_names[] = {"error", "warning", "info", "debug", NULL};
static _Atomic enum log_level threshold = LOG_LEVEL_INFO;

void log_set_level(enum log_level level)
{
    threshold = level;
}

enum log_level log_level(void)
{
    return threshold;
}

void log_line(enum log_level level, const char *format, ...)
{
    if (level > threshold)
        return;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    text_clean(text, sizeof(text), text);
    fprintf(stderr, "gpurdmad: %s: %s\n", log_level_names[level], text);
}
