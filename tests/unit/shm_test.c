#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "proto/shm.h"

static void a_memfd_keeps_its_size(void **state)
{
    (void)state;
    int fd = shm_create("test", 8192);
    assert_true(fd >= 0);
    assert_int_equal(fcntl(fd, F_GETFD), FD_CLOEXEC);
    assert_int_equal(ftruncate(fd, 4096), -1);
    assert_int_equal(ftruncate(fd, 16384), -1);
    assert_true(shm_is_safe(fd, 4096, 4096));
    assert_false(shm_is_safe(fd, 4096, 4097));
    assert_false(shm_is_safe(fd, UINT64_MAX, 2));
    close(fd);
    assert_int_equal(shm_create("test", UINT64_MAX), -ENOMEM);
}

static void only_a_sealed_memfd_is_safe(void **state)
{
    (void)state;
    int fd = memfd_create("test", MFD_ALLOW_SEALING), ends[2];
    assert_int_equal(ftruncate(fd, 4096), 0);
    assert_int_equal(fcntl(fd, F_ADD_SEALS, F_SEAL_GROW), 0);
    assert_false(shm_is_safe(fd, 0, 4096));
    assert_int_equal(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
    assert_true(shm_is_safe(fd, 0, 4096));
    assert_int_equal(pipe(ends), 0);
    assert_false(shm_is_safe(ends[0], 0, 0));
    assert_false(shm_is_safe(-1, 0, 0));
    close(fd);
    close(ends[0]);
    close(ends[1]);
}

static void mappings_share_bytes_and_suit_huge_pages(void **state)
{
    (void)state;
    uint64_t offset = 3 * sysconf(_SC_PAGESIZE), size = 5 * MIB + 1;
    int fd = shm_create("test", offset + size);
    char *whole = shm_map(fd, 0, offset + size), *part = shm_map(fd, offset, size);
    assert_non_null(whole);
    assert_non_null(part);
    assert_int_equal((uintptr_t)whole % (2 * MIB), 0);
    assert_int_equal((uintptr_t)part % (2 * MIB), offset);
    part[size - 1] = 7;
    assert_int_equal(whole[offset + size - 1], 7);
    assert_null(shm_map(fd, 1, size));
    assert_int_equal(errno, EINVAL);
    assert_null(shm_map(-1, 0, size));
    assert_int_equal(errno, EBADF);
    assert_null(shm_map(fd, 0, UINT64_MAX));
    munmap(whole, offset + size);
    munmap(part, size);
    close(fd);
}

static void a_child_does_not_inherit_a_mapping(void **state)
{
    (void)state;
    int fd = shm_create("test", 4096), status;
    void *address = shm_map(fd, 0, 4096);
    assert_int_equal(msync(address, 4096, MS_ASYNC), 0);
    pid_t child = fork();
    if (!child)
        _exit(msync(address, 4096, MS_ASYNC) ? errno : 0);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(WEXITSTATUS(status), ENOMEM);
    munmap(address, 4096);
    close(fd);
}

static void commit_gives_all_memory_and_changes_no_byte(void **state)
{
    (void)state;
    uint64_t size = 5 * MIB + 100;
    int fd = shm_create("test", size);
    char *address = shm_map(fd, 0, size);
    assert_non_null(address);
    address[0] = address[3 * MIB] = 9;
    assert_int_equal(shm_commit(address, size), 0);
    struct stat status;
    assert_int_equal(fstat(fd, &status), 0);
    assert_true((uint64_t)status.st_blocks * 512 >= size);
    uint64_t sum = 0;
    for (uint64_t i = 0; i < size; i++)
        sum += address[i];
    assert_int_equal(sum, 18);
    munmap(address, size);
    close(fd);
}

static void *set_and_wake(void *word)
{
    usleep(10000); /* lets the waiter fall asleep; the test holds either way */
    __atomic_store_n((uint32_t *)word, 1, __ATOMIC_RELEASE);
    futex_wake_all(word);
    return NULL;
}

static void a_wait_ends_by_timeout_change_or_wake(void **state)
{
    (void)state;
    uint32_t word = 0;
    uint64_t start = clock_now();
    futex_wait(&word, 0, 2 * MILLISECOND);
    assert_true(clock_now() - start >= 2 * MILLISECOND);
    futex_wait(&word, 5, UINT64_MAX);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, set_and_wake, &word), 0);
    while (!__atomic_load_n(&word, __ATOMIC_ACQUIRE))
        futex_wait(&word, 0, UINT64_MAX);
    assert_int_equal(pthread_join(thread, NULL), 0);
}

static void random_bytes_reach_the_end(void **state)
{
    (void)state;
    uint8_t one[1000] = {0}, other[1000] = {0};
    random_fill(one, sizeof(one));
    random_fill(other, sizeof(other));
    assert_int_not_equal(memcmp(one + 984, other + 984, 16), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_memfd_keeps_its_size),
        cmocka_unit_test(only_a_sealed_memfd_is_safe),
        cmocka_unit_test(mappings_share_bytes_and_suit_huge_pages),
        cmocka_unit_test(a_child_does_not_inherit_a_mapping),
        cmocka_unit_test(commit_gives_all_memory_and_changes_no_byte),
        cmocka_unit_test(a_wait_ends_by_timeout_change_or_wake),
        cmocka_unit_test(random_bytes_reach_the_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
