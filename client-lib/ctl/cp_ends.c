#include "client-lib/ctl/cp_ends.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define OPEN_FLAGS (O_CLOEXEC | O_NOCTTY | O_NONBLOCK) /* a FIFO is refused, not waited for */

/* A damaged token must not become the name of a new file. */
static bool is_token(struct end *end)
{
    char digits[8];
    int length = 0;
    if (token_parse(end->name, &end->token) == CAUSE_NONE)
        return true;
    return sscanf(end->name, " gpurdma%7[0-9].%n", digits, &length) == 1 && length && !strchr(end->name, '/');
}

static int fail_system(const char *action, const struct end *end, const char *remedy, struct failure *failure)
{
    int error = errno;
    failure_set(failure, CAUSE_FILE_FAILED, "cannot %s %.200s: %s; %s", action, end->name, strerror(error),
                remedy);
    return -error;
}

/* Tokens are secrets, so they are named by their role. */
static int fail_about(const char *subject, int error, const char *text, struct failure *failure)
{
    failure_set(failure, CAUSE_INVALID, "%.120s: %s", subject, text);
    return error;
}

static int check_fit(const char *subject, uint64_t has, uint64_t offset, uint64_t size,
                     struct failure *failure)
{
    if (range_fits(offset, size, has))
        return 0;
    return failure_set(failure, CAUSE_RANGE,
                       "%.200s has %" PRIu64 " bytes, too few for %" PRIu64 " at offset %" PRIu64
                       "; lower --size or the offset",
                       subject, has, size, offset);
}

static int attach(struct end *end, gpurdma_client *client, unsigned access, struct gpurdma_region_info *info,
                  struct failure *failure)
{
    const char *subject = access == GPURDMA_READ ? "the source token" : "the destination token";
    *info = (struct gpurdma_region_info){.size = sizeof(*info)};
    end->start = end->offset;
    int error = gpurdma_attach(client, end->name, &end->region);
    if (error || (error = gpurdma_query(end->region, info)))
        return fail_about(subject, error, gpurdma_last_error(), failure);
    if (info->access & access)
        return 0;
    return fail_about(subject, -EACCES, cause_text(access == GPURDMA_READ ? CAUSE_NO_READ : CAUSE_NO_WRITE),
                      failure);
}

static int examine(struct end *end, struct failure *failure)
{
    struct failure refusal;
    int error = file_examine(end->fd, &end->facts, &refusal);
    return error ? fail_about(end->name, error, refusal.text, failure) : 0;
}

static int register_file(struct end *end, gpurdma_client *client, uint64_t size, struct failure *failure)
{
    int error = size ? gpurdma_register_file(client, end->fd, end->offset, size, &end->region) : 0;
    return error ? fail_about(end->name, error, gpurdma_last_error(), failure) : 0;
}

static int open_source_file(struct end *source, struct failure *failure)
{
    if ((source->fd = open(source->name, O_RDONLY | OPEN_FLAGS)) < 0)
        return fail_system("open", source, "name a file that you may read, or a token", failure);
    char byte;
    int error = examine(source, failure);
    if (!error && !source->facts.size && pread(source->fd, &byte, 1, 0) > 0)
        return fail_about(source->name, -EINVAL, "the file does not tell its size; copy it to a disk first",
                          failure);
    return error;
}

int source_open(struct end *source, gpurdma_client *client, uint64_t *size, struct failure *failure)
{
    struct gpurdma_region_info info = {0};
    bool token = is_token(source);
    int error =
        token ? attach(source, client, GPURDMA_READ, &info, failure) : open_source_file(source, failure);
    if (error)
        return error;
    uint64_t has = token ? info.bytes : source->facts.size;
    uint64_t wanted = *size ? *size : has - MIN(has, source->offset);
    error =
        check_fit(token ? "the source token's region" : source->name, has, source->offset, wanted, failure);
    if (!error && !token)
        error = register_file(source, client, wanted, failure);
    if (!error)
        *size = wanted;
    return error;
}

static int fail_same(const char *what, struct failure *failure)
{
    return failure_set(failure, CAUSE_OVERLAP,
                       "the source and the destination are the same %s; name another destination", what);
}

static int open_destination_token(struct end *destination, const struct end *source, gpurdma_client *client,
                                  uint64_t size, bool durable, struct failure *failure)
{
    struct gpurdma_region_info info;
    int error = attach(destination, client, GPURDMA_WRITE, &info, failure);
    if (error)
        return error;
    if (source->fd < 0 && !memcmp(&source->token.grant, &destination->token.grant, sizeof(struct grant_id)))
        return fail_same("token", failure);
    if (durable && !(info.ways & GPURDMA_WAY_FILE))
        return failure_set(
            failure, CAUSE_INVALID,
            "the destination token stands for memory, which cannot be made durable; leave out --durable");
    return check_fit("the destination token's region", info.bytes, destination->offset, size, failure);
}

static int open_or_create(struct end *destination, const struct end *source, struct failure *failure)
{
    mode_t mode = source->fd < 0 ? DEFFILEMODE : source->facts.mode & ACCESSPERMS;
    destination->fd = open(destination->name, O_WRONLY | O_CREAT | O_EXCL | OPEN_FLAGS, mode);
    destination->created = destination->fd >= 0;
    if (destination->fd < 0 && errno == EEXIST)
        destination->fd = open(destination->name, O_WRONLY | OPEN_FLAGS);
    if (destination->fd < 0)
        return fail_system("open", destination, "name a file that you may write, or a token", failure);
    return examine(destination, failure);
}

/* A file system that cannot reserve room reports the lack of it during the copy. */
static int reserve_room(const struct end *destination, uint64_t size, struct failure *failure)
{
    if (S_ISBLK(destination->facts.mode))
        return check_fit(destination->name, destination->facts.size, destination->offset, size, failure);
    if (size &&
        fallocate(destination->fd, FALLOC_FL_KEEP_SIZE, (off_t)destination->offset, (off_t)size) < 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG))
        return fail_system("fit the copy into", destination, "make room, or name another destination",
                           failure);
    return 0;
}

int destination_open(struct end *destination, const struct end *source, gpurdma_client *client, uint64_t size,
                     bool durable, struct failure *failure)
{
    if (is_token(destination))
        return open_destination_token(destination, source, client, size, durable, failure);
    int error = open_or_create(destination, source, failure);
    if (error)
        return error;
    if (source->fd >= 0 && source->facts.device == destination->facts.device &&
        source->facts.inode == destination->facts.inode)
        return fail_same("file", failure);
    error = register_file(destination, client, size, failure);
    return error ? error : reserve_room(destination, size, failure);
}

static int sync_folder(const struct end *destination, struct failure *failure)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s", destination->name);
    int folder = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC), error = 0;
    if (folder < 0 || fsync(folder) < 0)
        error = fail_system("sync the folder of", destination, "check that you may read it", failure);
    if (folder >= 0)
        close(folder);
    return error;
}

int destination_finish(const struct end *destination, uint64_t size, bool cut, bool durable,
                       struct failure *failure)
{
    if (destination->fd < 0 || !S_ISREG(destination->facts.mode))
        return 0;
    if (cut && ftruncate(destination->fd, (off_t)(destination->offset + size)) < 0)
        return fail_system("shorten", destination, "its old end remains after the copied bytes", failure);
    if (durable && fsync(destination->fd) < 0)
        return fail_system("sync", destination, "check its disk", failure);
    return durable && destination->created ? sync_folder(destination, failure) : 0;
}

void destination_abandon(const struct end *destination)
{
    struct stat status;
    if (destination->created)
        unlink(destination->name);
    else if (destination->region && fstat(destination->fd, &status) == 0 && S_ISREG(status.st_mode))
        (void)!ftruncate(destination->fd, status.st_size); /* gives back the room reserved past the end */
}

void end_close(const struct end *end)
{
    if (end->fd >= 0)
        close(end->fd);
}
