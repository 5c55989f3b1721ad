#include "tests/support/scratch.h"

#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"

static char root[PATH_MAX];
static pid_t root_owner;
static unsigned paths_made;

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    remove(path);
    return 0;
}

void scratch_remove(void)
{
    if (root_owner == getpid())
        nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static void make_root(void)
{
    const char *parent = getenv("TMPDIR");
    snprintf(root, sizeof(root), "%s/gpurdma.XXXXXX", parent && *parent ? parent : "/tmp");
    require(mkdtemp(root));
    must_sys(chmod(root, 0755)); /* some tests start processes as other users */
    root_owner = getpid();
    atexit(scratch_remove);
}

const char *scratch_path(const char *name)
{
    if (!root_owner)
        make_root();
    return scoped_text("%s/%u-%s", root, ++paths_made, name);
}

const char *scratch_folder(const char *name)
{
    const char *path = scratch_path(name);
    must_sys(mkdir(path, 0755));
    return path;
}

const char *scratch_file(const char *name, const char *contents)
{
    const char *path = scratch_path(name);
    int fd = must_sys(open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    require(write(fd, contents, strlen(contents)) == (ssize_t)strlen(contents));
    close(fd);
    return path;
}

char *file_text(const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file)
        fail_because("cannot read %s: %m", path);
    char *text = NULL;
    size_t capacity = 0;
    bool empty = getdelim(&text, &capacity, '\0', file) < 0;
    fclose(file);
    cleanup_add(free, text);
    return empty ? scoped_alloc(1) : text;
}

const char *beside_program(const char *relative)
{
    char self[PATH_MAX] = {0};
    must_sys(readlink("/proc/self/exe", self, sizeof(self) - 1));
    return scoped_text("%s/%s", dirname(self), relative);
}
