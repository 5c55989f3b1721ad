#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#include "proto/basics.h"
#include "proto/keyfile.h"

#define DIGITS "00112233445566778899aabbccddeeff00112233445566778899AABBCCDDEEFF"
#define LINE "gpurdma-key-1 " DIGITS

static int set_up(void **state)
{
    char *path = *state = strdup("/tmp/gpurdma-key.XXXXXX");
    return path ? close(mkstemp(path)) : -1;
}

static int tear_down(void **state)
{
    unlink(*state);
    free(*state);
    return 0;
}

/* Returns the failure, whose cause is CAUSE_NONE if the key was read. */
static struct failure read_as(const char *path, const char *text, mode_t mode)
{
    unlink(path);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
    assert_int_equal(chmod(path, mode), 0);
    struct failure failure = {0};
    uint8_t key[KEYFILE_KEY_BYTES] = {0};
    int error = keyfile_read(path, key, &failure);
    for (size_t i = 0; i < sizeof(key); i++)
        assert_int_equal(key[i], error ? 0 : i % 16 * 0x11);
    assert_null(strstr(failure.text, "001122"));
    return failure;
}

static void a_written_key_is_read_back_and_never_replaced(void **state)
{
    uint8_t key[KEYFILE_KEY_BYTES] = {1, 0xfe, [31] = 0xa0}, other[KEYFILE_KEY_BYTES] = {0};
    struct failure failure;
    unlink(*state);
    assert_int_equal(keyfile_read(*state, other, &failure), -EINVAL);
    assert_non_null(strstr(failure.text, "keygen"));
    assert_int_equal(keyfile_write(*state, key, &failure), 0);
    assert_int_equal(keyfile_write(*state, other, &failure), -EINVAL);
    assert_int_equal(keyfile_read(*state, other, &failure), 0);
    assert_memory_equal(other, key, sizeof(key));
}

static void what_editors_add_is_tolerated(void **state)
{
    static const char *const texts[] = {LINE, "\xef\xbb\xbf" LINE "\r\n", "# ours\n\n \t" LINE " \n\n # end",
                                        ("gpurdma-key-1 \t " DIGITS)};
    for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
        assert_string_equal(read_as(*state, texts[i], 0600).text, "");
}

static void damage_and_later_formats_are_named(void **state)
{
    static const char *const texts[][2] = {
        {"# nothing\n", "holds no key"},
        {DIGITS, "does not begin"},
        {"gpurdma-key-1 001122", "64 hex"},
        {LINE "0", "64 hex"},
        {LINE " x", "64 hex"},
        {LINE "\n" LINE, "more lines"},
        {"gpurdma-key-12 other", "version 12"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(texts); i++) {
        struct failure failure = read_as(*state, texts[i][0], 0600);
        assert_non_null(strstr(failure.text, texts[i][1]));
    }
}

static void loose_modes_are_refused(void **state)
{
    static const mode_t modes[] = {0604, 0620, 0602};
    for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
        struct failure failure = read_as(*state, LINE, modes[i]);
        assert_non_null(strstr(failure.text, "chmod 600"));
    }
    assert_int_equal(read_as(*state, LINE, 0440).cause, CAUSE_NONE);
}

static void a_fifo_is_refused_without_blocking(void **state)
{
    struct failure failure;
    uint8_t key[KEYFILE_KEY_BYTES];
    unlink(*state);
    assert_int_equal(mkfifo(*state, 0600), 0);
    assert_int_equal(keyfile_read(*state, key, &failure), -EINVAL);
    assert_non_null(strstr(failure.text, "not a regular file"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_written_key_is_read_back_and_never_replaced, set_up, tear_down),
        cmocka_unit_test_setup_teardown(what_editors_add_is_tolerated, set_up, tear_down),
        cmocka_unit_test_setup_teardown(damage_and_later_formats_are_named, set_up, tear_down),
        cmocka_unit_test_setup_teardown(loose_modes_are_refused, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_fifo_is_refused_without_blocking, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
