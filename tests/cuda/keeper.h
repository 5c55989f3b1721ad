/* The sending half of the keeper's protocol; dmabuf.h has the rest. */
#pragma once

#include "tests/cuda/dmabuf.h"

/* Sends a word and count (1 or 2) fds. */
static inline bool double_send_fds(int link, uint64_t word, const int *fds, size_t count)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))] = {0};
    struct iovec data = {&word, sizeof word};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = CMSG_SPACE(count * sizeof(int))};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(count * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), fds, count * sizeof(int));
    return TEMP_FAILURE_RETRY(sendmsg(link, &message, MSG_NOSIGNAL)) > 0;
}
