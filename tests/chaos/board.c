#include "tests/chaos/board.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/pattern.h"

const char *const fault_names[FAULT_KINDS] = {
    [FAULT_DAEMON_KILLED] = "daemon killed", [FAULT_DAEMON_RESTARTED] = "daemon restarted",
    [FAULT_DAEMON_FROZEN] = "daemon frozen", [FAULT_AGENT_KILLED] = "agent killed",
    [FAULT_AGENT_FROZEN] = "agent frozen",   [FAULT_LINKS_CUT] = "links cut",
    [FAULT_LINKS_FRAYED] = "links frayed",   [FAULT_LINKS_STALLED] = "links stalled",
    [FAULT_CLIENT_KILLED] = "client killed", [FAULT_CLIENT_CLOSED] = "client closed",
    [FAULT_CLIENT_FROZEN] = "client frozen"};

const char *const work_names[WORK_KINDS] = {[WORK_PUT] = "puts",
                                            [WORK_GET] = "gets",
                                            [WORK_PAGES] = "copies of pages",
                                            [WORK_THIRD_PARTY] = "third-party copies",
                                            [WORK_SHARED] = "copies with shared memory",
                                            [WORK_MALLOC] = "copies with malloc memory",
                                            [WORK_GPU] = "copies with GPU memory",
                                            [WORK_SIGNAL] = "signals",
                                            [WORK_ATOMIC] = "atomics",
                                            [WORK_REVOCATION] = "revocations",
                                            [WORK_REFUSAL] = "refusals",
                                            [WORK_MESSAGE] = "messages",
                                            [WORK_COLLECTIVE] = "collectives"};

const char *const activity_names[ACTIVITIES] = {"lending", "borrowing", "sending", "receiving", "collecting"};

struct board *board_map(const char *path)
{
    int fd = must_sys(open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    must_sys(ftruncate(fd, sizeof(struct board)));
    struct board *board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(board != MAP_FAILED);
    close(fd);
    return board;
}

void board_start_rush(struct board *board, uint64_t milliseconds)
{
    board->rush_until = clock_now() + milliseconds * MILLISECOND;
    board->pulse++;
    syscall(SYS_futex, &board->pulse, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

bool board_is_rushing(const struct board *board)
{
    return clock_now() < board->rush_until;
}

void board_rest(struct board *board, uint64_t nanoseconds)
{
    struct timespec limit = {(time_t)(nanoseconds / SECOND), (long)(nanoseconds % SECOND)};
    syscall(SYS_futex, &board->pulse, FUTEX_WAIT, board->pulse, &limit, NULL, 0);
}

uint64_t random_below(uint64_t *state, uint64_t limit)
{
    return random_next(state) % limit;
}

bool one_in(uint64_t *state, uint64_t count)
{
    return random_below(state, count) == 0;
}

uint64_t random_size(uint64_t *state, uint64_t limit)
{
    uint64_t bound = limit >> random_below(state, one_in(state, 2) ? 4 : 20);
    return 1 + random_below(state, MAX(bound, 1));
}
