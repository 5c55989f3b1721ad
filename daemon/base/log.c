#include "daemon/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <strings.h>

#include "proto/basics.h"
#include "proto/text.h"

static const char *const level_names[] = {"error", "warning", "info", "debug"};
static enum log_level threshold = LOG_LEVEL_INFO;

bool log_set_level(const char *name)
{
    for (size_t i = 0; i < ARRAY_SIZE(level_names); i++) {
        if (strcasecmp(name, level_names[i]) == 0) {
            threshold = (enum log_level)i;
            return true;
        }
    }
    return false;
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
    fprintf(stderr, "gpurdmad: %s: %s\n", level_names[level], text);
}
