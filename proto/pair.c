#include "proto/pair.h"

#include <sys/socket.h>

static uint64_t take_word(uint64_t *word) // NOLINT(readability-non-const-parameter): it is exchanged
{
    return shared_check(word) ? __atomic_exchange_n(word, 0, __ATOMIC_SEQ_CST) : 0;
}

void slot_set_take(struct slot_set *set, void (*visit)(void *owner, uint32_t slot), void *owner)
{
    for (uint32_t i = 0; i < ARRAY_SIZE(set->summary); i++) {
        for (uint64_t words = take_word(&set->summary[i]); words; words &= words - 1) {
            uint32_t word = i * 64 + (uint32_t)__builtin_ctzll(words);
            for (uint64_t bits = take_word(&set->bits[word]); bits; bits &= bits - 1)
                visit(owner, word * 64 + (uint32_t)__builtin_ctzll(bits));
        }
    }
}

void slot_set_clear(struct slot_set *set)
{
    for (size_t i = 0; i < ARRAY_SIZE(set->summary); i++)
        take_word(&set->summary[i]);
    for (size_t i = 0; i < ARRAY_SIZE(set->bits); i++)
        take_word(&set->bits[i]);
}

bool note_send(int socket, const struct note *note, const int *fds, size_t fd_count)
{
    alignas(struct cmsghdr) char control[CMSG_SPACE(MEETING_FDS * sizeof(int))] = {0};
    struct iovec piece = {(void *)note, sizeof(*note)};
    struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
    if (fd_count) {
        message.msg_control = control;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
        struct cmsghdr *header = (struct cmsghdr *)control;
        header->cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(header), fds, fd_count * sizeof(int));
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof(*note);
}
