/* Durable copies through a daemon whose every sync fails. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "tests/support/disk.h"
#include "tests/support/support.h"

#define PIECE (300 * KIB)
#define LAUNCH "--exec-without-sync"

static int exec_without_sync(char **command)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fdatasync, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EIO),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    must_sys(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    must_sys(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ARRAY_SIZE(rules), rules}));
    return (int)must_sys(execv(*command, command));
}

/* All bytes have been written by then, and the other part succeeds. */
static void one_parts_failed_sync_fails_the_copy(const void *setting)
{
    struct daemon *failing =
        daemon_start(&(struct daemon_options){.launcher = WORDS(beside_program("failed_sync_test"), LAUNCH)});
    gpurdma_client *owner = client_open(failing);
    gpurdma_client *client =
        client_open(((const struct setting *)setting)->two_daemons ? daemon_start(NULL) : failing);
    const char *path = disk_new(PIECE, FAR_SEED);
    gpurdma_region *file =
        attach(client, share(disk_register(owner, disk_open(path, O_RDWR), 0, 0), READ_WRITE));
    gpurdma_region *memory =
        buffer_attach(client, buffer_new(owner, MEMORY_SHARED, PIECE, FAR_SEED), READ_WRITE);
    struct buffer *word = buffer_new(client, MEMORY_SHARED, sizeof(uint64_t), 0);
    struct gpurdma_layout src = {.size = sizeof(src),
                                 .region = buffer_new(client, MEMORY_SHARED, 2 * PIECE, NEAR_SEED)->region,
                                 .bytes = 2 * PIECE};

    for (uint64_t place = 0; place < 2; place++) {
        struct gpurdma_piece pieces[] = {{place ? memory : file, 0, PIECE},
                                         {place ? file : memory, 0, PIECE}};
        struct gpurdma_layout dst = {
            .size = sizeof(dst), .kind = GPURDMA_LAYOUT_PIECES, .count = 2, .pieces = pieces};
        gpurdma_request request;
        must(gpurdma_copy_layout(&dst, &src,
                                 OPTS(.flags = GPURDMA_DURABLE, .signal = GPURDMA_SIGNAL_SET,
                                      .signal_region = word->region, .signal_value = 1),
                                 &request));
        struct gpurdma_completion done = completion_of(client, request);
        must_fail(EIO, done.status);
        require(done.bytes < (place + 1) * PIECE);
        assert_int_equal(buffer_word(word, 0), 0);
        disk_expect(path, 0, PIECE, NEAR_SEED, place * PIECE);
        must(gpurdma_copy_layout(&dst, &src, NULL, &request));
        must(result_of(client, request));
    }
    expect_text(daemon_log(failing), "cannot sync");
}

int main(int argc, char **argv)
{
    if (argc > 2 && strcmp(argv[1], LAUNCH) == 0)
        return exec_without_sync(argv + 2);
    const struct test_case cases[] = {CASES_SHARED(one_parts_failed_sync_fails_the_copy)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
