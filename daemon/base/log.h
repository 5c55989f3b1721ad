/* One line a call, from any thread, with or without the lock: on standard error, or with fields of its own in
 * the journal if that is where standard error leads. Control characters are replaced, so arguments may be
 * untrusted. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum log_level { LOG_LEVEL_ERROR, LOG_LEVEL_WARNING, LOG_LEVEL_INFO, LOG_LEVEL_DEBUG };

extern const char *const log_level_names[]; /* ends with NULL */

/* What a line is about, for the journal. */
struct log_fields {
    const char *file;
    int line;
    uint64_t client; /* 0 for none; else with the next three */
    pid_t pid;
    uid_t uid;
    const char *job;
    const char *peer, *rail; /* or NULL */
};

/* Before there are threads. */
void log_open(void);
void log_set_level(enum log_level level);
enum log_level log_level(void);
void log_with(enum log_level level, const struct log_fields *fields, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#define LOG_FIELDS(...) (&(struct log_fields){.file = __FILE__, .line = __LINE__, __VA_ARGS__})
#define LOG_CLIENT(who)                                                                                      \
    LOG_FIELDS(.client = (who)->id, .pid = (who)->pid, .uid = (who)->uid, .job = (who)->job)

#define log_line(level, ...) log_with(level, LOG_FIELDS(), __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_line(LOG_LEVEL_DEBUG, __VA_ARGS__)
