/* Debian's programs, unmodified, over the provider and two daemons. */
#include <netinet/in.h>
#include <sys/socket.h>

#include "tests/fabric/mpirun.h"

#define PYTHON "/usr/bin/python3"

static struct daemon *daemons[2];

struct traffic {
    uint64_t sent[2], received[2];
};

static struct traffic traffic_now(void)
{
    struct traffic traffic;
    for (size_t i = 0; i < 2; i++) {
        traffic.sent[i] =
            daemon_counter(daemons[i], "tcp_bytes_sent") + daemon_counter(daemons[i], "pair_bytes_sent");
        traffic.received[i] = daemon_counter(daemons[i], "tcp_bytes_received") +
                              daemon_counter(daemons[i], "pair_bytes_received");
    }
    return traffic;
}

static void expect_traffic_each_way(const struct traffic *before, uint64_t bytes)
{
    struct traffic now = traffic_now();
    for (size_t i = 0; i < 2; i++) {
        assert_in_range(now.sent[i] - before->sent[i], bytes, UINT64_MAX);
        assert_in_range(now.received[i] - before->received[i], bytes, UINT64_MAX);
        wait_until(daemon_number(daemons[i], "clients") == 0);
    }
}

/* Only a line's first words count. A matrix of 80 in blocks of 16, on a grid of 2 by 2. */
static const char hpcc_input[] =
    "\n\nHPL.out\n8\n1\n80\n1\n16\n0\n1\n2\n2\n16.0\n1\n2\n1\n4\n1\n2\n1\n1\n1\n1\n1\n1\n"
    "2\n64\n0\n0\n1\n8\n\n0\n0\n0\n0\n";

static void hpcc_passes_its_verification(void)
{
    need_program("hpcc");
    const char *folder = scratch_folder("hpcc");
    must_sys(rename(scratch_file("input", hpcc_input), scoped_text("%s/hpccinf.txt", folder)));
    struct traffic before = traffic_now();
    mpirun_finish(mpirun_start(daemons, 2, folder, WORDS("hpcc")));
    const char *report = file_text(scoped_text("%s/hpccoutf.txt", folder));
    static const char *const lines[] = {"\nSuccess=1\n",
                                        "\nCommWorldProcs=4\n",
                                        "\nHPL_N=80\n",
                                        "\nMPIRandomAccess_Errors=0\n",
                                        "\nMPIRandomAccess_LCG_Errors=0\n",
                                        " 1 tests completed and passed residual checks",
                                        " 5 tests completed and passed residual checks"};
    for (size_t i = 0; i < ARRAY_SIZE(lines); i++)
        if (!strstr(report, lines[i]) || strstr(report, "FAILED"))
            fail_because("no '%s', or a failure, in:\n%s", lines[i], report);
    expect_traffic_each_way(&before, 4 * MIB);
}

static void netpipe_passes_its_integrity_check(void)
{
    struct traffic before = traffic_now();
    struct process *jobs[] = {netpipe_start(daemons, 4 * MIB, 3),
                              netpipe_start((struct daemon *[]){daemons[1], daemons[0]}, 4 * MIB, 3)};
    for (size_t i = 0; i < ARRAY_SIZE(jobs); i++)
        netpipe_finish(jobs[i]);
    expect_traffic_each_way(&before, 2 * 3 * 3 * MIB);
}

static void mpi4py_script_passes(void)
{
    if (access(PYTHON, X_OK) != 0 || run_program(WORDS(PYTHON, "-c", "import mpi4py"), NULL).status != 0)
        skip_because("python3-mpi4py is not installed; run scripts/install-deps test");
    struct traffic before = traffic_now();
    const char *printed =
        mpirun_finish(mpirun_start(daemons, 2, scratch_folder("python"),
                                   WORDS(PYTHON, "-m", "mpi4py", beside_program("mpi_checks.py"))));
    assert_int_equal(occurrences(printed, "all checks passed"), 4);
    expect_traffic_each_way(&before, 4 * MIB);
}

static const char *free_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = (int)must_sys(socket(AF_INET, SOCK_STREAM, 0));
    must_sys(bind(fd, (struct sockaddr *)&address, sizeof(address)));
    must_sys(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}));
    close(fd);
    return scoped_text("%u", ntohs(address.sin_port));
}

static void fi_pingpong_runs(const void *kind)
{
    need_program("fi_pingpong");
    const char *port = free_port();
    const char *const *command =
        WORDS("fi_pingpong", "-p", "gpurdma", "-e", "rdm", "-m", kind, "-c", "-I", "10", "-S", "262144");
    struct traffic before = traffic_now();
    struct process *server =
        process_start(words_join(command, WORDS("-B", port)), provider_environment(daemons[0]));
    wait_until(*run_program(WORDS("ss", "-Hltn", "sport", "=", port), NULL).out || process_has_ended(server));
    struct output client =
        run_program(words_join(command, WORDS("-P", port, "127.0.0.1")), provider_environment(daemons[1]));
    if (client.status != 0 || !strstr(client.out, "256k"))
        fail_because("fi_pingpong ended with %d:\n%s%s", client.status, client.out, client.err);
    assert_int_equal(process_wait(server), 0);
    expect_traffic_each_way(&before, 10 * 256 * KIB);
}

int main(int argc, char **argv)
{
    for (size_t i = 0; i < 2; i++)
        daemons[i] = daemon_start(&(struct daemon_options){.arguments = WORDS("--peer-timeout", "40000")});
    const struct test_case cases[] = {
        CASE_WITH("fi_pingpong_runs/msg", fi_pingpong_runs, "msg"),
        CASE_WITH("fi_pingpong_runs/tagged", fi_pingpong_runs, "tagged"),
        CASE(netpipe_passes_its_integrity_check),
        CASE(mpi4py_script_passes),
        CASE(hpcc_passes_its_verification),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
