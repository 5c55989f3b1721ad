#include "proto/keyfile.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAME "gpurdma-key-"
#define LABEL NAME "1"
#define NEXT_LABEL "gpurdma-next-1"
#define CLUSTER_LABEL "gpurdma-cluster-1"
#define CLUSTER_DIGITS 16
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

/* Returns the digits, if so many are all that follows the label. */
static const char *digits_after(const char *line, const char *label, size_t count)
{
    const char *digits = line + strlen(label) + strspn(line + strlen(label), SPACE);
    bool exact =
        strspn(digits, "0123456789abcdefABCDEF") == count && !digits[count + strspn(digits + count, SPACE)];
    return exact ? digits : NULL;
}

static int parse_cluster(const char *line, const char *path, struct keyfile *file, struct failure *failure)
{
    const char *digits = digits_after(line, CLUSTER_LABEL, CLUSTER_DIGITS);
    if (file->cluster || !digits || !(file->cluster = strtoull(digits, NULL, 16)))
        return malformed(path, "needs one line of '" CLUSTER_LABEL "' and 16 hex digits", failure);
    return 0;
}

static int parse_key(const char *line, const char *path, struct keyfile *file, struct failure *failure)
{
    long version = starts_with(line, NAME) ? strtol(line + strlen(NAME), NULL, 10) : 0;
    if (version > 1)
        return failure_set(failure, CAUSE_VERSION,
                           "the key file %s has format version %ld, from a later release; upgrade gpurdma",
                           path, version);
    file->has_next = file->count && starts_with(line, NEXT_LABEL);
    const char *label = file->has_next ? NEXT_LABEL : LABEL;
    if (!starts_with(line, label) || !strspn(line + strlen(label), SPACE))
        return malformed(path,
                         file->count ? "has more lines that are no keys" : "does not begin with '" LABEL " '",
                         failure);
    const char *digits = digits_after(line, label, KEY_DIGITS);
    if (!digits)
        return malformed(path, "does not have exactly 64 hex digits after '" LABEL "'", failure);
    if (file->count == KEYFILE_KEYS_MAX)
        return malformed(path, "has too many keys", failure);
    for (size_t i = 0; i < KEYFILE_KEY_BYTES; i++)
        file->keys[file->count][i] = hex_value(digits[2 * i]) << 4 | hex_value(digits[2 * i + 1]);
    file->count++;
    return 0;
}

static int parse(char *text, const char *path, struct keyfile *file, struct failure *failure)
{
    if (starts_with(text, BYTE_ORDER_MARK))
        text += strlen(BYTE_ORDER_MARK);
    for (const char *line; (line = next_line(&text));) {
        int error = (starts_with(line, CLUSTER_LABEL) ? parse_cluster : parse_key)(line, path, file, failure);
        if (error)
            return error;
    }
    if (!file->count)
        return malformed(path, "holds no key", failure);
    if (file->count > 1 && !file->cluster)
        return failure_set(failure, CAUSE_INVALID,
                           "the key file %s has more lines after its key, and none that names the cluster; "
                           "remove them, and add a key with 'gpurdmactl rekey add FILE'",
                           path);
    return 0;
}

int keyfile_load(const char *path, struct keyfile *file, struct failure *failure)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK); /* a FIFO must not block */
    if (fd < 0)
        return cannot_read(path, failure);
    char text[FILE_BYTES_MAX + 1] = "";
    int error = read_text(fd, path, text, failure);
    close(fd);
    struct keyfile parsed = {0};
    if (!error && !(error = parse(text, path, &parsed, failure)))
        *file = parsed;
    explicit_bzero(text, sizeof(text));
    explicit_bzero(&parsed, sizeof(parsed));
    return error;
}

int keyfile_read(const char *path, uint8_t key[KEYFILE_KEY_BYTES], struct failure *failure)
{
    struct keyfile file;
    int error = keyfile_load(path, &file, failure);
    if (!error)
        memcpy(key, file.keys[0], KEYFILE_KEY_BYTES);
    explicit_bzero(&file, sizeof(file));
    return error;
}

static bool print_key(int fd, const char *label, const uint8_t key[KEYFILE_KEY_BYTES])
{
    char digits[KEY_DIGITS + 1];
    for (size_t i = 0; i < KEYFILE_KEY_BYTES; i++)
        snprintf(digits + 2 * i, 3, "%02x", key[i]);
    bool printed = dprintf(fd, "%s %s\n", label, digits) > 0;
    explicit_bzero(digits, sizeof(digits));
    return printed;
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
    int error = fchmod(fd, 0600) || !print_key(fd, LABEL, key) || fsync(fd) ? -errno : 0;
    close(fd);
    if (error) {
        unlink(path);
        return failure_set(failure, CAUSE_INVALID, "cannot write %s: %s; check its file system's free space",
                           path, strerror(-error));
    }
    sync_folder(path);
    return 0;
}

static bool fill_draft(int fd, const struct stat *old, const struct keyfile *file)
{
    bool filled = fchown(fd, old->st_uid, old->st_gid) == 0 && fchmod(fd, old->st_mode & ACCESSPERMS) == 0;
    for (unsigned i = 0; filled && i < file->count; i++)
        filled = print_key(fd, file->has_next && i == file->count - 1 ? NEXT_LABEL : LABEL, file->keys[i]);
    return filled && dprintf(fd, CLUSTER_LABEL " %016" PRIx64 "\n", file->cluster) > 0 && fsync(fd) == 0;
}

int keyfile_replace(const char *path, const struct keyfile *file, struct failure *failure)
{
    char real[PATH_MAX], draft[PATH_MAX + 8];
    struct stat old;
    if (!realpath(path, real) || stat(real, &old))
        return cannot_read(path, failure);
    snprintf(draft, sizeof(draft), "%s.XXXXXX", real);
    int fd = mkostemp(draft, O_CLOEXEC);
    int error = fd >= 0 && fill_draft(fd, &old, file) && rename(draft, real) == 0 ? 0 : errno;
    if (fd >= 0)
        close(fd);
    if (fd >= 0 && error)
        unlink(draft);
    if (error)
        return failure_set(failure, CAUSE_INVALID,
                           "cannot replace %s: %s; run this as its owner or root, with room in its folder",
                           path, strerror(error));
    sync_folder(real);
    return 0;
}
