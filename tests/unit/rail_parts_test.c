/* The cipher of TCP streams, the distances between devices, and the patterns that choose rails. */
#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

#include "daemon/channels/tcp/cipher.h"
#include "daemon/pairs/mirror.h"
#include "daemon/peers/link.h"
#include "daemon/rails/cpus.h"
#include "daemon/rails/locality.h"
#include "daemon/rails/nics.h"

#define TEXT "the first piece, and the second"

static const uint8_t secret[KEY_BYTES] = {1, 2, 3};

static void seal_text(struct cipher *sealer)
{
    struct iovec pieces[] = {{TEXT, 16}, {NULL, 0}, {&TEXT[16], sizeof(TEXT) - 16}};
    assert_true(cipher_seal(sealer, pieces, sizeof(TEXT)));
}

/* Returns how many plain bytes come of the wire's, or the error. */
static int unsealed(const uint8_t *wire, size_t size, uint64_t first_record)
{
    struct cipher opener = {.records = first_record};
    struct buffer plain = {0};
    assert_true(cipher_open(&opener, secret, false) && buffer_append(&opener.wire, wire, size));
    int status = cipher_unseal(&opener, &plain);
    int count = (int)buffer_size(&plain);
    for (size_t at = 0; at < buffer_size(&plain); at += sizeof(TEXT))
        assert_memory_equal(buffer_front(&plain) + at, TEXT, sizeof(TEXT));
    cipher_close(&opener);
    buffer_free(&plain);
    return status < 0 && !count ? status : count;
}

static void only_the_records_as_sealed_are_opened(void **state)
{
    (void)state;
    struct cipher sealer = {0};
    assert_true(cipher_open(&sealer, secret, true));
    seal_text(&sealer);
    size_t record = buffer_size(&sealer.wire);
    seal_text(&sealer);
    uint8_t *wire = buffer_front(&sealer.wire);
    assert_int_equal(unsealed(wire, 2 * record, 0), 2 * sizeof(TEXT));
    assert_int_equal(unsealed(wire, record - 1, 0), 0);
    assert_int_equal(unsealed(wire + record, record, 0), -EBADMSG);
    assert_memory_not_equal(wire + 4, wire + record + 4, 16);
    for (size_t bit = 0; bit < 8 * record; bit++) {
        wire[bit / 8] ^= 1 << bit % 8;
        assert_true(unsealed(wire, 2 * record, 0) <= 0);
        wire[bit / 8] ^= 1 << bit % 8;
    }

    /* An opener that begins at the second key's first record has never had the first key. */
    buffer_consume(&sealer.wire, 2 * record);
    sealer.records = RECORDS_EACH_KEY;
    seal_text(&sealer);
    assert_int_equal(unsealed(buffer_front(&sealer.wire), record, RECORDS_EACH_KEY), sizeof(TEXT));
    cipher_close(&sealer);
}

#define SETS(set)                                                                                            \
    "cpuset=\"" set "\" complete_cpuset=\"" set "\" nodeset=\"" set "\" complete_nodeset=\"" set "\""
#define PACKAGE(index, set, bridges)                                                                         \
    "<object type=\"Package\" " SETS(set) ">\n<object type=\"NUMANode\" os_index=\"" index                   \
                                          "\" " SETS(set) "/>\n"                                             \
                                                          "<object type=\"PU\" os_index=\"" index            \
                                                          "\" " SETS(set) "/>\n" bridges "</object>\n"
#define BRIDGE(bus, devices)                                                                                 \
    "<object type=\"Bridge\" bridge_type=\"0-1\" depth=\"0\" bridge_pci=\"0000:[" bus "-" bus                \
    "]\">\n" devices "</object>\n"
#define DEVICE(id, class, inside)                                                                            \
    "<object type=\"PCIDev\" pci_busid=\"0000:" id                                                           \
    ".0\" pci_type=\"" class " [0001:0001] [0000:0000] 00\">\n" inside "</object>\n"
#define NIC(id, name, type)                                                                                  \
    DEVICE(id, "0207", "<object type=\"OSDev\" name=\"" name "\" osdev_type=\"" type "\"/>\n")

/* clang-format off */
static const char machine[] =
    "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">\n"
    "<object type=\"Machine\" " SETS("0x3") " allowed_cpuset=\"0x3\" allowed_nodeset=\"0x3\">\n"
    PACKAGE("0", "0x1", BRIDGE("10", DEVICE("10:00", "0302", "") NIC("10:01", "mlx5_0", "3"))
                        BRIDGE("20", NIC("20:00", "mlx5_1", "3")))
    PACKAGE("1", "0x2", BRIDGE("30", NIC("30:00", "eth2", "2")))
    "</object>\n</topology>\n";
/* clang-format on */

static const char *in_folder(const char *folder, const char *name)
{
    static char path[4200];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    return path;
}

static void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void nics_are_ranked_by_their_way_to_the_bytes(void **state)
{
    (void)state;
    char folder[4096];
    snprintf(folder, sizeof(folder), "%s/gpus.XXXXXX", getenv("TMPDIR") ?: "/tmp");
    assert_true(mkdtemp(folder) && mkdir(in_folder(folder, "0000:10:00.0"), 0700) == 0);
    write_file(in_folder(folder, "0000:10:00.0/information"),
               "Model: \t\t Some GPU-1\nGPU UUID: \t GPU-00112233-4455-6677-8899-aabbccddeeff\n");
    write_file(in_folder(folder, "machine.xml"), machine);
    setenv("HWLOC_XMLFILE", in_folder(folder, "machine.xml"), 1);
    setenv("HWLOC_PLUGINS_PATH", "", 1);

    static const struct nics nics = {.count = 4,
                                     .at = {{"mlx5_0:1", .channel = CHANNEL_VERBS},
                                            {"mlx5_1:1", .channel = CHANNEL_VERBS},
                                            {"eth2", .channel = CHANNEL_TCP},
                                            {"tcp", .channel = CHANNEL_TCP}}};
    struct locality *locality = locality_load(&nics, folder);
    assert_non_null(locality);
    struct home gpu = {0}, second_socket = {.numa_id = 2}, unknown = {0};
    for (unsigned i = 0; i < sizeof(gpu.gpu); i++)
        gpu.gpu[i] = 0x11 * i;
    static const enum distance to_gpu[] = {DISTANCE_NEAR, DISTANCE_SAME_SOCKET, DISTANCE_FAR, DISTANCE_NEAR};
    static const enum distance to_memory[] = {DISTANCE_FAR, DISTANCE_FAR, DISTANCE_NEAR, DISTANCE_NEAR};
    for (unsigned rail = 0; rail < nics.count; rail++) {
        assert_int_equal(locality_distance(locality, &gpu, rail), to_gpu[rail]);
        assert_int_equal(locality_distance(locality, &second_socket, rail), to_memory[rail]);
        assert_int_equal(locality_distance(locality, &unknown, rail), DISTANCE_NEAR);
    }
    cpu_set_t cpus;
    assert_true(locality_cpus(locality, 2, &cpus) && CPU_COUNT(&cpus) == 1 && CPU_ISSET(1, &cpus));
    assert_false(locality_cpus(locality, 3, &cpus));

    /* Of idle rails the nearest gets the chunk, and a far one gets its share of a backlog. */
    static struct nics placed;
    static struct node node = {.rail_count = 2, .nics = &placed, .options.rails.tcp_fallback = true};
    static struct link_rail rails[4];
    struct link link = {.node = &node, .state = LINK_UP, .rails = rails, .pairing = (struct pairing *)&link};
    placed = nics;
    placed.locality = locality;
    for (unsigned rail = 0; rail < nics.count; rail++) {
        lane_init(&rails[rail].lanes[0], &link, nics.at[rail].channel, rail, 0);
        rails[rail].paired = rails[rail].lanes[0].up = true;
    }
    for (unsigned chunk = 0; chunk < 10; chunk++)
        assert_true(stripe_begin(&link, CHANNEL_VERBS, 0, MIB, &gpu)->rail == 0 || chunk > 0);
    assert_int_equal(rails[0].pace.queued, 6 * MIB);
    assert_int_equal(rails[1].pace.queued, 4 * MIB);
    locality_free(locality);
}

static void without_fallback_nothing_leaves_a_dead_rdma_rail(void **state)
{
    (void)state;
    static struct nics nics = {.count = 2, .at = {{.channel = CHANNEL_VERBS}, {.channel = CHANNEL_TCP}}};
    static struct node node = {.rail_count = 1, .nics = &nics};
    static struct link_rail rails[2];
    struct link link = {.node = &node, .state = LINK_UP, .rails = rails, .pairing = (struct pairing *)&link};
    struct lane *tcp = &rails[1].lanes[PRIORITY_NORMAL];
    rails[1].paired = tcp->up = true;
    for (int given_up = 0; given_up < 2; given_up++) {
        rails[0].paired = !given_up;
        node.options.rails.tcp_fallback = false;
        assert_null(trunk_choose_lane(&link));
        assert_false(link_lane(&link, CHANNEL_VERBS, PRIORITY_NORMAL)->up);
        node.options.rails.tcp_fallback = true;
        assert_ptr_equal(trunk_choose_lane(&link), tcp);
        assert_int_equal(link_lane(&link, CHANNEL_VERBS, PRIORITY_NORMAL) == tcp, given_up);
    }
}

static void patterns_and_cpu_lists_are_read(void **state)
{
    (void)state;
    char *words[] = {"mlx5_*", "!mlx5_2", "auto"};
    struct text_list both = {words, 2}, all_but = {words + 1, 2};
    assert_true(patterns_choose(&both, "mlx5_0") && patterns_choose(&all_but, "rxe0"));
    assert_false(patterns_choose(&both, "mlx5_2") || patterns_choose(&both, "rxe0") ||
                 patterns_choose(&all_but, "mlx5_2"));
    cpu_set_t cpus;
    assert_true(cpus_parse("4-7, 12 13", &cpus) && CPU_COUNT(&cpus) == 6 && CPU_ISSET(12, &cpus));
    assert_false(cpus_parse("", &cpus) || cpus_parse("1,", &cpus) || cpus_parse("1-99999", &cpus));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_records_as_sealed_are_opened),
        cmocka_unit_test(nics_are_ranked_by_their_way_to_the_bytes),
        cmocka_unit_test(without_fallback_nothing_leaves_a_dead_rdma_rail),
        cmocka_unit_test(patterns_and_cpu_lists_are_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
