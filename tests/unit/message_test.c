#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "proto/control.pb-c.h"
#include "proto/message.h"

struct pair {
    int writer, socket;
    struct message_reader reader;
    struct message message;
    int fds_before;
};

static int count_fds(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    if (!folder)
        return -1;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static int set_up(void **state)
{
    struct pair *pair = *state = test_calloc(1, sizeof(*pair));
    int ends[2];
    pair->fds_before = count_fds();
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    pair->writer = ends[0];
    pair->socket = ends[1];
    return 0;
}

/* No case may leak a descriptor. */
static int tear_down(void **state)
{
    struct pair *pair = *state;
    message_free(&pair->message);
    message_reader_free(&pair->reader);
    close(pair->writer);
    close(pair->socket);
    int leaked = count_fds() - pair->fds_before;
    test_free(pair);
    return leaked;
}

static int read_reply(struct pair *pair)
{
    message_free(&pair->message);
    return message_read(&pair->reader, pair->socket, &ctl__reply__descriptor, 4 * MIB, &pair->message);
}

static const Ctl__Reply *received(const struct pair *pair)
{
    return (const Ctl__Reply *)pair->message.body;
}

static void send_reply(struct pair *pair, uint64_t serial, size_t fd_count)
{
    Ctl__Reply reply = CTL__REPLY__INIT;
    int fds[600] = {0};
    for (size_t i = 0; i < fd_count; i++)
        fds[i] = pair->writer;
    reply.serial = serial;
    assert_int_equal(message_send(pair->writer, &reply.base, fds, fd_count), 0);
}

static void send_bytes(struct pair *pair, const void *bytes, size_t size)
{
    assert_int_equal(write(pair->writer, bytes, size), size);
}

static void descriptors_stay_with_their_message(void **state)
{
    static const size_t counts[] = {0, 1, 253, 0, 254, 506, 507, 2};
    struct pair *pair = *state;
    for (size_t i = 0; i + 1 < ARRAY_SIZE(counts); i++) {
        send_reply(pair, 0, counts[i]); /* packs to no bytes at all */
        send_reply(pair, 1, counts[i + 1]);
        for (size_t serial = 0; serial < 2; serial++) {
            assert_int_equal(read_reply(pair), 0);
            assert_int_equal(received(pair)->serial, serial);
            assert_int_equal(pair->message.fd_count, counts[i + serial]);
        }
        assert_int_equal(read_reply(pair), -EAGAIN);
    }
}

static struct outgoing *with_numbered_fds(const Ctl__Reply *reply, size_t count)
{
    int fds[300] = {0};
    for (size_t i = 0; i < count; i++)
        fds[i] = eventfd(i + 1, 0);
    struct outgoing *outgoing = outgoing_new(&reply->base, fds, count);
    for (size_t i = 0; i < count; i++)
        close(fds[i]);
    assert_non_null(outgoing);
    return outgoing;
}

static void a_large_message_crosses_a_full_socket_in_order(void **state)
{
    struct pair *pair = *state;
    Ctl__Reply reply = CTL__REPLY__INIT;
    unsigned short seed[3] = {1};
    reply.json = test_calloc(1, 3 * MIB + 1);
    for (size_t i = 0; i < 3 * MIB; i++)
        reply.json[i] = 'a' + nrand48(seed) % 26;
    struct outgoing *outgoing = with_numbered_fds(&reply, 300);
    int sending = outgoing_send(outgoing, pair->writer), reading;
    assert_int_equal(sending, -EAGAIN);
    while ((reading = read_reply(pair)) == -EAGAIN && sending == -EAGAIN)
        sending = outgoing_send(outgoing, pair->writer);
    assert_int_equal(sending, 0);
    assert_int_equal(reading, 0);
    assert_string_equal(received(pair)->json, reply.json);
    for (size_t i = 0; i < 300; i++) {
        int fd = message_take_fd(&pair->message, i);
        eventfd_t number;
        assert_int_equal(fcntl(fd, F_GETFD), FD_CLOEXEC);
        assert_int_equal(eventfd_read(fd, &number), 0);
        assert_int_equal(number, i + 1);
        close(fd);
    }
    assert_int_equal(message_take_fd(&pair->message, 0), -1);
    assert_int_equal(message_take_fd(&pair->message, 300), -1);
    outgoing_free(outgoing);
    test_free(reply.json);
}

static void a_message_may_come_byte_by_byte(void **state)
{
    struct pair *pair = *state;
    Ctl__Reply reply = CTL__REPLY__INIT;
    reply.token = "slowly";
    struct outgoing *outgoing = with_numbered_fds(&reply, 0);
    for (size_t i = 0; i < outgoing->size; i++) {
        assert_int_equal(read_reply(pair), -EAGAIN);
        send_bytes(pair, outgoing->bytes + i, 1);
    }
    assert_int_equal(read_reply(pair), 0);
    assert_string_equal(received(pair)->token, "slowly");
    outgoing_free(outgoing);
}

static void an_announced_size_is_not_allocated(void **state)
{
    struct pair *pair = *state;
    send_bytes(pair, &(struct message_header){4 * MIB, 0}, sizeof(struct message_header));
    assert_int_equal(read_reply(pair), -EAGAIN);
    assert_in_range(pair->reader.capacity, 0, 4096);
    shutdown(pair->writer, SHUT_WR);
    assert_int_equal(read_reply(pair), -ECONNRESET);
}

static void bad_headers_and_bodies_are_refused(void **state)
{
    struct pair *pair = *state;
    static const struct message_header headers[] = {{4 * MIB + 1, 0}, {0, MESSAGE_FDS_MAX + 1}, {0, 1}};
    for (size_t i = 0; i < ARRAY_SIZE(headers); i++) {
        send_bytes(pair, &headers[i], sizeof(headers[i]));
        assert_int_equal(read_reply(pair), -EBADMSG);
    }
    send_bytes(pair, "\2\0\0\0\0\0\0\0\xff\xff", 10);
    assert_int_equal(read_reply(pair), -EBADMSG);

    struct outgoing *outgoing = with_numbered_fds(&(Ctl__Reply)CTL__REPLY__INIT, 2);
    outgoing->bytes[offsetof(struct message_header, fd_count)] = 1;
    assert_int_equal(outgoing_send(outgoing, pair->writer), 0);
    assert_int_equal(read_reply(pair), -EBADMSG);
    outgoing_free(outgoing);
}

static void running_out_of_descriptors_loses_only_them(void **state)
{
    struct pair *pair = *state;
    struct rlimit limit;
    send_reply(pair, 1, 400);
    send_reply(pair, 2, 1);
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){200, limit.rlim_max}), 0);
    int result = read_reply(pair);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(result, 0);
    assert_true(pair->message.fds_lost);
    assert_int_equal(pair->message.fd_count, 0);
    assert_int_equal(read_reply(pair), 0);
    assert_false(pair->message.fds_lost);
    assert_int_equal(pair->message.fd_count, 1);
}

static void sending_fails_without_a_signal_or_a_leak(void **state)
{
    struct pair *pair = *state;
    Ctl__Reply reply = CTL__REPLY__INIT;
    assert_null(outgoing_new(&reply.base, (int[]){pair->writer, -1}, 2));
    assert_int_equal(errno, EBADF);
    shutdown(pair->socket, SHUT_RD);
    assert_int_equal(message_send(pair->writer, &reply.base, NULL, 0), -EPIPE);
}

static void the_socket_is_given_or_set_or_the_default(void **state)
{
    (void)state;
    char path[200] = "";
    setenv("GPURDMA_SOCKET", "set", 1);
    assert_string_equal(socket_path("given"), "given");
    assert_string_equal(socket_path(NULL), "set");
    setenv("GPURDMA_SOCKET", "", 1);
    assert_string_equal(socket_path(NULL), DEFAULT_SOCKET);
    assert_int_equal(socket_connect(path), -ENOENT);
    memset(path, 'x', sizeof(path) - 1);
    assert_int_equal(socket_connect(path), -ENAMETOOLONG);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(descriptors_stay_with_their_message, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_large_message_crosses_a_full_socket_in_order, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_message_may_come_byte_by_byte, set_up, tear_down),
        cmocka_unit_test_setup_teardown(an_announced_size_is_not_allocated, set_up, tear_down),
        cmocka_unit_test_setup_teardown(bad_headers_and_bodies_are_refused, set_up, tear_down),
        cmocka_unit_test_setup_teardown(running_out_of_descriptors_loses_only_them, set_up, tear_down),
        cmocka_unit_test_setup_teardown(sending_fails_without_a_signal_or_a_leak, set_up, tear_down),
        cmocka_unit_test_setup_teardown(the_socket_is_given_or_set_or_the_default, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
