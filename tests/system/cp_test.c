/* gpurdmactl cp. */
#include <fcntl.h>
#include <pty.h>
#include <sys/stat.h>

#include "tests/support/disk.h"
#include "tests/support/support.h"

#define SIZE (5 * MIB + 321)

enum { SOURCE_SEED = 10, OLD_SEED };

static struct daemon *here, *there;

static void cp(const char *const *arguments)
{
    struct output output = daemon_ctl(here, words_join(WORDS("cp"), arguments));
    if (output.status || *output.out || *output.err)
        fail_because("cp ended with status %d and said: %s%s", output.status, output.out, output.err);
}

static void cp_fails(int status, const char *words, const char *const *arguments)
{
    struct output output = daemon_ctl(here, words_join(WORDS("cp"), arguments));
    if (output.status != status || !strstr(output.err, words))
        fail_because("cp ended with status %d, and '%s' should have '%s'", output.status, output.err, words);
}

static const char *const *cp_command(const char *source, const char *destination)
{
    return words_join(
        WORDS(beside_program("../bin/gpurdmactl"), "--socket", here->socket, "cp", source, destination),
        NULL);
}

static void copies_in_all_directions(const void *argument)
{
    const struct daemon *daemon = *(struct daemon *const *)argument;
    struct buffer *first = buffer_new(client_open(daemon), MEMORY_SHARED, SIZE, OLD_SEED);
    struct buffer *second = buffer_new(client_open(daemon), MEMORY_MALLOC, SIZE, OLD_SEED);
    const char *one = share(first->region, READ_WRITE), *two = share(second->region, READ_WRITE);
    const char *fresh = scratch_path("fresh"), *longer = disk_new(2 * SIZE, OLD_SEED);
    cp(WORDS(disk_new(SIZE, SOURCE_SEED), one));
    buffer_expect_all(first, SOURCE_SEED);
    cp(WORDS(one, two, "--priority", "bulk"));
    buffer_expect_all(second, SOURCE_SEED);
    cp(WORDS(two, fresh));
    disk_expect_all(fresh, SIZE, SOURCE_SEED);
    cp(WORDS(fresh, longer));
    disk_expect_all(longer, SIZE, SOURCE_SEED);
    cp(WORDS(disk_new(0, 0), longer));
    disk_expect_all(longer, 0, 0);
}

static void offsets_keep_the_rest(void)
{
    const char *source = disk_new(SIZE, SOURCE_SEED), *destination = disk_new(SIZE, OLD_SEED);
    cp(WORDS(source, destination, "--size", "3", "--src-offset", "1K", "--dst-offset", "1M"));
    disk_expect(destination, 0, MIB, OLD_SEED, 0);
    disk_expect(destination, MIB, 3, SOURCE_SEED, KIB);
    disk_expect(destination, MIB + 3, SIZE - MIB - 3, OLD_SEED, MIB + 3);

    struct buffer *buffer = buffer_new(client_open(there), MEMORY_SHARED, SIZE, OLD_SEED);
    const char *token = share(buffer->region, READ_WRITE);
    cp(WORDS(source, token, "--src-offset", "7", "--dst-offset", "5"));
    buffer_expect(buffer, 5, SIZE - 7, SOURCE_SEED, 7);
    cp(WORDS(token, destination, "--src-offset", "5", "--size", "2M"));
    require(disk_size(destination) == 2 * MIB);
    disk_expect(destination, 0, 2 * MIB, SOURCE_SEED, 7);
}

static void durable_copy_to_a_peers_file_reports_json(void)
{
    const char *path = disk_new(0, 0);
    const char *token =
        share(disk_register(client_open(there), disk_open(path, O_WRONLY), 0, SIZE), GPURDMA_WRITE);
    uint64_t syncs = daemon_counter(there, "file_syncs");
    json_t *result = json_parse(
        daemon_ctl(here, WORDS("--json", "cp", "--durable", disk_new(SIZE, SOURCE_SEED), token)).out);
    require(json_number_at(result, "bytes") == SIZE && json_is_true(json_at(result, "durable")));
    assert_string_equal(json_text_at(result, "path.1"), "tcp");
    require(daemon_counter(there, "file_syncs") > syncs);
    disk_expect_all(path, SIZE, SOURCE_SEED);
}

static void refusals_write_nothing(void)
{
    const char *old = disk_new(SIZE, OLD_SEED), *source = disk_new(SIZE, SOURCE_SEED);
    const char *absent = scratch_path("absent"), *alias = scratch_path("alias"), *fifo = scratch_path("fifo");
    struct buffer *small = buffer_new(client_open(there), MEMORY_SHARED, MIB, OLD_SEED);
    const char *token = share(small->region, READ_WRITE), *damaged = scoped_text("%.30s", token);
    must_sys(link(old, alias));
    must_sys(mkfifo(fifo, 0600));
    cp_fails(1, "same file", WORDS(old, alias));
    cp_fails(1, "same token", WORDS(token, token));
    cp_fails(1, "No such file", WORDS(absent, old));
    cp_fails(1, "regular file", WORDS(fifo, old));
    cp_fails(1, "its size", WORDS("/proc/self/status", old));
    cp_fails(1, "Is a directory", WORDS(source, scratch_folder("folder")));
    cp_fails(1, "damaged", WORDS(damaged, old));
    cp_fails(1, "damaged", WORDS(source, damaged));
    cp_fails(1, "allow reading", WORDS(share(small->region, GPURDMA_WRITE), old));
    cp_fails(1, "allow writing", WORDS(source, share(small->region, GPURDMA_READ), "--size", "1"));
    cp_fails(1, "too few", WORDS(source, token));
    cp_fails(1, "too few", WORDS(source, old, "--size", "6M"));
    cp_fails(1, "too few", WORDS(source, absent, "--src-offset", "6M"));
    cp_fails(1, "leave out --durable", WORDS(source, token, "--size", "1", "--durable"));
    cp_fails(2, "needs SRC DST", WORDS(source));
    cp_fails(2, "--priority takes", WORDS(source, old, "--priority", "high"));
    disk_expect_all(old, SIZE, OLD_SEED);
    buffer_expect_all(small, OLD_SEED);
    require(access(absent, F_OK) < 0 && access(damaged, F_OK) < 0);
}

static void small_disk_is_refused(void)
{
    const char *folder = scratch_folder("small");
    const char *const *on_small_disk =
        WORDS("unshare", "-rm", "sh", "-c", "mount -t tmpfs -o size=1m none \"$0\" && exec \"$@\"", folder);
    if (run_program(words_join(on_small_disk, WORDS("true")), NULL).status)
        skip_because("no tmpfs can be mounted in a user namespace");
    const char *const *command = cp_command(disk_new(SIZE, SOURCE_SEED), scoped_text("%s/copy", folder));
    uint64_t before = daemon_counter(here, "file_bytes");
    struct output output = run_program(words_join(on_small_disk, command), NULL);
    require(output.status == 1 && strstr(output.err, "No space left") &&
            daemon_counter(here, "file_bytes") == before);
}

static void terminal_gets_a_progress_bar(void)
{
    int master, terminal;
    char text[64 * KIB] = "";
    must_sys(openpty(&master, &terminal, NULL, NULL, &(struct winsize){.ws_col = 70}));
    struct process *process = process_start_with(
        cp_command(disk_new(SIZE, SOURCE_SEED), scratch_path("copy")), NULL, terminal, STDERR_FILENO);
    close(terminal);
    for (ssize_t used = 0, got; (got = read(master, text + used, sizeof(text) - 1 - used)) > 0;)
        used += got;
    close(master);
    require(process_wait(process) == 0);
    const char *last = strstr(text, "\r100% [############]");
    if (!strstr(text, "\r  0% [ ") || !last || !strstr(last, "B/s  0:00 left") ||
        strcspn(last + 1, "\r") >= 70)
        fail_because("the terminal got: %s", text);
}

static void interruption_cancels_and_removes_the_new_file(void)
{
    struct relay *relay = relay_start();
    struct buffer *far =
        buffer_new(client_open(daemon_start_behind(relay, NULL)), MEMORY_SHARED, SIZE, SOURCE_SEED);
    const char *path = scratch_path("copy");
    relay_stall_after(relay, SIZE / 2);
    struct process *process = process_start(cp_command(share(far->region, GPURDMA_READ), path), NULL);
    wait_until(relay_state(relay).stalled);
    require(access(path, F_OK) == 0);
    process_signal(process, SIGINT);
    require(process_wait(process) == 1 && access(path, F_OK) < 0);
    require(strstr(file_text(process->log), "interrupted"));
}

int main(int argc, char **argv)
{
    here = daemon_start(NULL);
    there = daemon_start(NULL);
    const struct test_case cases[] = {
        CASE_IN(copies_in_all_directions, here),
        CASE_IN(copies_in_all_directions, there),
        CASE(offsets_keep_the_rest),
        CASE(durable_copy_to_a_peers_file_reports_json),
        CASE(refusals_write_nothing),
        CASE(small_disk_is_refused),
        CASE(terminal_gets_a_progress_bar),
        CASE(interruption_cancels_and_removes_the_new_file),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
