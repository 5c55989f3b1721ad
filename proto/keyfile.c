#include "proto/keyfile.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAME "gpurdma-key-"
#define LABEL NAME "1"
#define KEY_DIGITS ((size_t)2 * KEYFILE_KEY_BYTES)
#define FILE_BYTES_MAX 16384
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define SPACE " \t"
#define REMEDY "copy the cluster's key file again, or make one with 'gpurdmactl keygen FILE'"

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static int cannot_read(const char *path, struct failure *failure)
{
    return failure_set(failure, CAUSE_INVALID, "cannot read the key file %s: %s; %s", path, strerror(errno),
                       errno == EACCES ? "give it to the user that runs gpurdmad" : REMEDY);
}

/* No message quotes the file, since it may hold most of a key. */
static int malformed(const char *path, const char *fault, struct failure *failure)
{
    return failure_set(failure, CAUSE_INVALID, "the key file %s %s; " REMEDY, path, fault);
}

static int read_text(int fd, const char *path, char text[FILE_BYTES_MAX + 1], struct failure *failure)
{
    struct stat status;
    if (fstat(fd, &status))
        return cannot_read(path, failure);
    if (!S_ISREG(status.st_mode))
        return malformed(path, "is not a regular file", failure);
    if (status.st_mode & (S_IROTH | S_IWOTH | S_IWGRP))
        return failure_set(failure, CAUSE_INVALID,
                           "the key file %s has mode %04o, so other users can %s it; run 'chmod 600' on it",
                           path, status.st_mode & ALLPERMS, status.st_mode & S_IROTH ? "read" : "write");
    if (status.st_size > FILE_BYTES_MAX)
        return malformed(path, "is too large to be one", failure);
    ssize_t size = TEMP_FAILURE_RETRY(read(fd, text, FILE_BYTES_MAX));
    if (size < 0)
        return cannot_read(path, failure);
    text[size] = '\0';
    return strlen(text) == (size_t)size ? 0 : malformed(path, "is not ASCII or UTF-8 text", failure);
}

/* Returns the next line that is neither blank nor a comment, or NULL. */
static const char *next_line(char **rest)
{
    for (const char *line; (line = strsep(rest, "\r\n"));) {
        line += strspn(line, SPACE);
        if (*line && *line != '#')
            return line;
    }
    return NULL;
}

static unsigned hex_value(char digit)
{
    return digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10;
}

static int parse(char *text, const char *path, uint8_t key[KEYFILE_KEY_BYTES], struct failure *failure)
{
    if (starts_with(text, BYTE_ORDER_MARK))
        text += strlen(BYTE_ORDER_MARK);
    const char *line = next_line(&text);
    if (!line)
        return malformed(path, "holds no key", failure);
    long version = starts_with(line, NAME) ? strtol(line + strlen(NAME), NULL, 10) : 0;
    if (version > 1)
        return failure_set(failure, CAUSE_VERSION,
                           "the key file %s has format version %ld, from a later release; upgrade gpurdma",
                           path, version);
    if (!starts_with(line, LABEL) || !strspn(line + strlen(LABEL), SPACE))
        return malformed(path, "does not begin with '" LABEL " '", failure);
    const char *digits = line + strlen(LABEL) + strspn(line + strlen(LABEL), SPACE);
    if (strspn(digits, "0123456789abcdefABCDEF") != KEY_DIGITS ||
        digits[KEY_DIGITS + strspn(digits + KEY_DIGITS, SPACE)])
        return malformed(path, "does not have exactly 64 hex digits after '" LABEL "'", failure);
    if (next_line(&text))
        return malformed(path, "has more lines after its key", failure);
    for (size_t i = 0; i < KEYFILE_KEY_BYTES; i++)
        key[i] = hex_value(digits[2 * i]) << 4 | hex_value(digits[2 * i + 1]);
    return 0;
}

int keyfile_read(const char *path, uint8_t key[KEYFILE_KEY_BYTES], struct failure *failure)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK); /* a FIFO must not block */
    if (fd < 0)
        return cannot_read(path, failure);
    char text[FILE_BYTES_MAX + 1] = "";
    int error = read_text(fd, path, text, failure);
    close(fd);
    if (!error)
        error = parse(text, path, key, failure);
    explicit_bzero(text, sizeof(text));
    return error;
}

static int write_key(int fd, const uint8_t key[KEYFILE_KEY_BYTES])
{
    char digits[KEY_DIGITS + 1];
    for (size_t i = 0; i < KEYFILE_KEY_BYTES; i++)
        snprintf(digits + 2 * i, 3, "%02x", key[i]);
    bool failed = fchmod(fd, 0600) || dprintf(fd, LABEL " %s\n", digits) < 0 || fsync(fd);
    explicit_bzero(digits, sizeof(digits));
    return failed ? -errno : 0;
}

/* Makes the new name outlast a crash, where the folder can be opened. */
static void sync_folder(const char *path)
{
    char *copy = strdup(path);
    int fd = copy ? open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    free(copy);
    if (fd < 0)
        return;
    fsync(fd);
    close(fd);
}

int keyfile_write(const char *path, const uint8_t key[KEYFILE_KEY_BYTES], struct failure *failure)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 && errno == EEXIST)
        return failure_set(
            failure, CAUSE_INVALID,
            "%s exists already, and a cluster may depend on it; remove it, or name another file", path);
    if (fd < 0)
        return failure_set(failure, CAUSE_INVALID,
                           "cannot create %s: %s; name a file in a folder that you may write", path,
                           strerror(errno));
    int error = write_key(fd, key);
    close(fd);
    if (error) {
        unlink(path);
        return failure_set(failure, CAUSE_INVALID, "cannot write %s: %s; check its file system's free space",
                           path, strerror(-error));
    }
    sync_folder(path);
    return 0;
}
