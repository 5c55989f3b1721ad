#include "daemon/base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>

#include "proto/basics.h"
#include "proto/text.h"

#define TEXT_MAX 1024

struct entry {
    struct iovec fields[12];
    int count;
    char bytes[4 * TEXT_MAX];
    size_t used;
};

const char *const log_level_names[] = {"error", "warning", "info", "debug", NULL};
static _Atomic enum log_level threshold = LOG_LEVEL_INFO;
static bool to_journal;

void log_open(void)
{
    const char *journal = getenv("JOURNAL_STREAM");
    char own[48];
    struct stat status;
    if (!journal || fstat(STDERR_FILENO, &status) < 0)
        return;
    snprintf(own, sizeof(own), "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    to_journal = !strcmp(own, journal);
}

void log_set_level(enum log_level level)
{
    threshold = level;
}

enum log_level log_level(void)
{
    return threshold;
}

__attribute__((format(printf, 2, 3))) static void add_field(struct entry *entry, const char *format, ...)
{
    char *field = entry->bytes + entry->used;
    size_t room = sizeof(entry->bytes) - entry->used;
    if (!room)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(field, room, format, arguments);
    va_end(arguments);
    text_clean(field, room, field);
    entry->fields[entry->count++] = (struct iovec){field, strlen(field)};
    entry->used += strlen(field) + 1;
}

static bool send_to_journal(enum log_level level, const struct log_fields *fields, const char *text)
{
    static const int priorities[] = {LOG_ERR, LOG_WARNING, LOG_INFO, LOG_DEBUG};
    struct entry entry = {0};
    add_field(&entry, "MESSAGE=%s", text);
    add_field(&entry, "PRIORITY=%d", priorities[level]);
    add_field(&entry, "SYSLOG_IDENTIFIER=gpurdmad");
    add_field(&entry, "CODE_FILE=%s", fields->file);
    add_field(&entry, "CODE_LINE=%d", fields->line);
    if (fields->client) {
        add_field(&entry, "GPURDMA_CLIENT=%llu", (unsigned long long)fields->client);
        add_field(&entry, "GPURDMA_CLIENT_PID=%d", (int)fields->pid);
        add_field(&entry, "GPURDMA_CLIENT_UID=%u", (unsigned)fields->uid);
        add_field(&entry, "GPURDMA_JOB=%s", fields->job);
    }
    if (fields->peer)
        add_field(&entry, "GPURDMA_PEER=%s", fields->peer);
    if (fields->rail)
        add_field(&entry, "GPURDMA_RAIL=%s", fields->rail);
    return sd_journal_sendv(entry.fields, entry.count) == 0;
}

void log_with(enum log_level level, const struct log_fields *fields, const char *format, ...)
{
    if (level > threshold)
        return;
    int error = errno;
    char text[TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    text_clean(text, sizeof(text), text);
    if (!to_journal || !send_to_journal(level, fields, text))
        fprintf(stderr, "gpurdmad: %s: %s\n", log_level_names[level], text);
    errno = error;
}
