/* scarcity.so: fails the watched code's calls for memory, descriptors and threads, as the ledger says. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/scarcity/ledger.h"

#define EXPORTED __attribute__((visibility("default")))
#define CALLER site_of((uintptr_t)__builtin_return_address(0))
#define NEXT(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))
#define SEAL 0x5ca2c17e5ca2c17eULL
#define POISON_BYTES (16 * KIB)

/* glibc's own, which need no dlsym: that allocates. */
void *real_calloc(size_t count, size_t size) __asm__("__libc_calloc");
void *real_realloc(void *block, size_t size) __asm__("__libc_realloc");
void *real_memalign(size_t alignment, size_t size) __asm__("__libc_memalign");
void real_free(void *block) __asm__("__libc_free");

/* Ends each block of the watched code. */
struct tag {
    uint64_t seal, index;
};

static struct ledger own_ledger, *ledger = &own_ledger;
static struct {
    uintptr_t base, size;
} modules[ARRAY_SIZE(watched_modules)];

struct ledger *scarcity_ledger(void)
{
    return ledger;
}

static int note_module(struct dl_phdr_info *info, size_t size, void *unused)
{
    (void)size, (void)unused;
    const char *name = *info->dlpi_name ? basename(info->dlpi_name) : program_invocation_short_name;
    for (size_t i = 0; i < ARRAY_SIZE(modules); i++) {
        if (strncmp(name, watched_modules[i], strlen(watched_modules[i])) != 0)
            continue;
        modules[i].base = info->dlpi_addr;
        for (const ElfW(Phdr) *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++)
            if (part->p_type == PT_LOAD)
                modules[i].size = part->p_vaddr + part->p_memsz;
    }
    return 0;
}

__attribute__((constructor)) static void open_ledger(void)
{
    const char *prefix = getenv(LEDGER_VARIABLE);
    if (prefix) {
        char path[PATH_MAX];
        snprintf(path, sizeof(path), "%s.%s", prefix, program_invocation_short_name);
        int fd = open(path, O_RDWR | O_CLOEXEC);
        if ((ledger = mmap(NULL, sizeof(*ledger), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED)
            abort();
        close(fd);
        memset(ledger->held, 0, sizeof(ledger->held));
    }
    dl_iterate_phdr(note_module, NULL);
}

/* 0 if the code is not watched. */
static uint64_t site_of(uintptr_t address)
{
    for (size_t i = 0; i < ARRAY_SIZE(modules); i++)
        if (address - modules[i].base < modules[i].size)
            return i << SITE_MODULE_SHIFT | (address - modules[i].base - 1);
    return 0;
}

static bool fails(uint64_t site, int error)
{
    if (!site)
        return false;
    if (__atomic_sub_fetch(&ledger->countdown, 1, __ATOMIC_SEQ_CST) == 0) {
        __atomic_store_n(&ledger->ends_at, clock_now() + ledger->lasts_ns, __ATOMIC_SEQ_CST);
        __atomic_store_n(&ledger->first_site, site, __ATOMIC_SEQ_CST);
    } else if (!ledger->lasts_ns || clock_now() >= __atomic_load_n(&ledger->ends_at, __ATOMIC_SEQ_CST)) {
        return false;
    }
    errno = error;
    return true;
}

static struct tag *tag_of(void *block)
{
    return (struct tag *)((char *)block + malloc_usable_size(block)) - 1;
}

static size_t with_tag(uint64_t site, size_t size)
{
    return site && size < SIZE_MAX / 2 ? size + sizeof(struct tag) : size;
}

static void *count_in(uint64_t site, void *block)
{
    if (!site || !block)
        return block;
    size_t index = site % LEDGER_SITES;
    for (uint64_t found = 0; !__atomic_compare_exchange_n(&ledger->held[index].site, &found, site, false,
                                                          __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST) &&
                             found != site;
         found = 0)
        index = (index + 1) % LEDGER_SITES;
    __atomic_fetch_add(&ledger->held[index].blocks, 1, __ATOMIC_SEQ_CST);
    *tag_of(block) = (struct tag){SEAL ^ (uintptr_t)block, index};
    return block;
}

/* Returns the site that allocated it, or 0. */
static uint64_t count_out(void *block)
{
    struct tag *tag = block ? tag_of(block) : NULL;
    if (!tag || tag->seal != (SEAL ^ (uintptr_t)block))
        return 0;
    tag->seal = 0;
    __atomic_fetch_sub(&ledger->held[tag->index].blocks, 1, __ATOMIC_SEQ_CST);
    return ledger->held[tag->index].site;
}

static void *allocate(uint64_t site, size_t alignment, size_t size)
{
    return fails(site, ENOMEM) ? NULL : count_in(site, real_memalign(alignment, with_tag(site, size)));
}

static void *resize(uint64_t site, void *block, size_t size)
{
    if (fails(site, ENOMEM))
        return NULL;
    uint64_t before = count_out(block);
    void *moved = real_realloc(block, with_tag(site, size));
    if (!moved && size)
        count_in(before, block);
    return count_in(site, moved);
}

static char *duplicate(uint64_t site, const char *text, size_t length)
{
    char *copy = allocate(site, 1, length + 1);
    if (copy)
        *(char *)mempcpy(copy, text, length) = '\0';
    return copy;
}

__attribute__((format(printf, 3, 0))) static int print(uint64_t site, char **text, const char *format,
                                                       va_list arguments)
{
    char *made;
    int length = NEXT(vasprintf)(&made, format, arguments);
    if (length < 0)
        return length;
    *text = duplicate(site, made, (size_t)length);
    real_free(made);
    return *text ? length : -1;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved

EXPORTED void *malloc(size_t size)
{
    return allocate(CALLER, 1, size);
}

EXPORTED void *aligned_alloc(size_t alignment, size_t size)
{
    return allocate(CALLER, alignment, size);
}

EXPORTED int posix_memalign(void **block, size_t alignment, size_t size)
{
    void *made = allocate(CALLER, alignment, size);
    if (made)
        *block = made;
    return made ? 0 : ENOMEM;
}

EXPORTED void *calloc(size_t count, size_t size)
{
    uint64_t site = CALLER;
    if (__builtin_mul_overflow(count, size, &size))
        size = SIZE_MAX;
    return fails(site, ENOMEM) ? NULL : count_in(site, real_calloc(1, with_tag(site, size)));
}

EXPORTED void *realloc(void *block, size_t size)
{
    return resize(CALLER, block, size);
}

EXPORTED void *reallocarray(void *block, size_t count, size_t size)
{
    return resize(CALLER, block, __builtin_mul_overflow(count, size, &size) ? SIZE_MAX : size);
}

/* What is used after its end is garbage. */
EXPORTED void free(void *block)
{
    if (count_out(block))
        memset(block, 0xa5, MIN(malloc_usable_size(block), POISON_BYTES));
    real_free(block);
}

EXPORTED char *strdup(const char *text)
{
    return duplicate(CALLER, text, strlen(text));
}

EXPORTED char *strndup(const char *text, size_t limit)
{
    return duplicate(CALLER, text, strnlen(text, limit));
}

EXPORTED int vasprintf(char **text, const char *format, va_list arguments)
{
    return print(CALLER, text, format, arguments);
}

EXPORTED int asprintf(char **text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = print(CALLER, text, format, arguments);
    va_end(arguments);
    return length;
}

EXPORTED FILE *open_memstream(char **text, size_t *size)
{
    return fails(CALLER, ENOMEM) ? NULL : NEXT(open_memstream)(text, size);
}

EXPORTED void *mmap(void *place, size_t size, int protection, int flags, int fd, off_t offset)
{
    return fails(CALLER, ENOMEM) ? MAP_FAILED : NEXT(mmap)(place, size, protection, flags, fd, offset);
}

EXPORTED int memfd_create(const char *name, unsigned flags)
{
    return fails(CALLER, EMFILE) ? -1 : NEXT(memfd_create)(name, flags);
}

EXPORTED int eventfd(unsigned count, int flags)
{
    return fails(CALLER, EMFILE) ? -1 : NEXT(eventfd)(count, flags);
}

EXPORTED int epoll_create1(int flags)
{
    return fails(CALLER, EMFILE) ? -1 : NEXT(epoll_create1)(flags);
}

EXPORTED int epoll_ctl(int epoll, int operation, int fd, struct epoll_event *event)
{
    return operation == EPOLL_CTL_ADD && fails(CALLER, ENOMEM) ? -1
                                                               : NEXT(epoll_ctl)(epoll, operation, fd, event);
}

EXPORTED int socket(int domain, int type, int protocol)
{
    return fails(CALLER, EMFILE) ? -1 : NEXT(socket)(domain, type, protocol);
}

EXPORTED int socketpair(int domain, int type, int protocol, int ends[2])
{
    return fails(CALLER, EMFILE) ? -1 : NEXT(socketpair)(domain, type, protocol, ends);
}

EXPORTED int accept4(int listener, __SOCKADDR_ARG address, socklen_t *size, int flags)
{
    return fails(CALLER, EMFILE) ? -1 : NEXT(accept4)(listener, address, size, flags);
}

EXPORTED int pipe2(int ends[2], int flags)
{
    return fails(CALLER, EMFILE) ? -1 : NEXT(pipe2)(ends, flags);
}

EXPORTED int fcntl(int fd, int command, ...)
{
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    return command == F_DUPFD_CLOEXEC && fails(CALLER, EMFILE) ? -1 : NEXT(fcntl)(fd, command, argument);
}

EXPORTED int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                            void *argument)
{
    return fails(CALLER, EAGAIN) ? EAGAIN : NEXT(pthread_create)(thread, attributes, run, argument);
}

EXPORTED int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                         const posix_spawnattr_t *attributes, char *const arguments[],
                         char *const environment[])
{
    return fails(CALLER, EAGAIN) ? EAGAIN
                                 : NEXT(posix_spawn)(pid, path, actions, attributes, arguments, environment);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
