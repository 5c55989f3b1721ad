/* The two-guest rig itself: each rail carries RDMA between the guests. */
#include <setjmp.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdint.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

/* rping writes, reads and compares. The server's id shows as listening before the client is let go. */
static const char exchange[] =
    "own=GUEST_ADDR$0 peer=GUEST_PEER$0 ready=$GUEST_SHARE/listening.$0\n"
    "if ((GUEST_INDEX == 0)); then\n"
    "    rping -s -V -C 5 -a ${!own} &\n"
    "    until rdma resource show cm_id | grep -q \"rxe$0.*LISTEN\"; do sleep 0.1; done\n"
    "    touch $ready && wait $!\n"
    "else\n"
    "    until [[ -e $ready ]]; do sleep 0.1; done\n"
    "    [[ $(rping -c -V -v -C 5 -a ${!peer} | grep -c 'ping data') == 5 ]]\n"
    "fi\n";

static void a_rail_carries_rdma(void **rail)
{
    char *arguments[] = {"bash", "-c", (char *)exchange, *rail, NULL};
    pid_t child;
    int status;
    assert_int_equal(posix_spawnp(&child, "bash", NULL, NULL, arguments, environ), 0);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        {"rail_0_carries_rdma", a_rail_carries_rdma, .initial_state = "0"},
        {"rail_1_carries_rdma", a_rail_carries_rdma, .initial_state = "1"},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
