/* A host name with two addresses, in network and mount namespaces of the test's own. */
#include "tests/support/rails.h"
#include "tests/support/support.h"

#define SIZE (64 * KIB)
#define NAME "twofold.test"

static const char *const addresses[] = {"10.77.0.2", "10.77.1.2"};

struct rig {
    struct cabling cabling;
    const char *hosts;
};

static struct rig rig_new(void)
{
    if (cabling_problem())
        skip_because(cabling_problem());
    const char *table = scoped_text("%s " NAME "\n%s " NAME "\n", addresses[0], addresses[1]);
    return (struct rig){cabling_new(), scratch_file("hosts", table)};
}

static struct daemon *start_at(const struct rig *rig, unsigned end, const char *host, const char *advertise)
{
    const char *const *with_hosts =
        WORDS("unshare", "-m", "sh", "-c", "mount --bind \"$0\" /etc/hosts && exec \"$@\"", rig->hosts);
    return daemon_start(
        &(struct daemon_options){.listen = scoped_text("%s:0", host),
                                 .advertise = advertise,
                                 .environment = WORDS("RESOLV_MULTI=on"),
                                 .launcher = words_join(cabling_enter(&rig->cabling, end), with_hosts)});
}

static void expect_reach(const struct daemon *near, const struct daemon *far)
{
    struct buffer *source = buffer_new(client_open(far), MEMORY_SHARED, SIZE, FAR_SEED);
    struct buffer *copy = buffer_new(client_open(near), MEMORY_SHARED, SIZE, NEAR_SEED);
    must(copy_now(copy->client, copy->region, 0, buffer_attach(copy->client, source, GPURDMA_READ), 0, SIZE,
                  NULL));
    buffer_expect_all(copy, FAR_SEED);
}

/* Each far daemon listens on one of the addresses, so however they are sorted, one's first address refuses.
 */
static void the_next_address_is_tried_when_the_first_refuses(void)
{
    struct rig rig = rig_new();
    struct daemon *near = start_at(&rig, 0, "10.77.0.1", NULL);
    for (size_t i = 0; i < ARRAY_SIZE(addresses); i++) {
        struct daemon *far = start_at(&rig, 1, addresses[i], NAME ":0");
        expect_reach(near, far);
        expect_text(json_text_at(daemon_report(far, "status"), "advertise"), NAME);
        daemon_stop(far);
    }
}

static void a_daemon_listens_on_every_address_of_its_name(void)
{
    struct rig rig = rig_new();
    struct daemon *near = start_at(&rig, 0, "10.77.0.1", NULL), *far = start_at(&rig, 1, NAME, NULL);
    for (size_t i = 0; i < ARRAY_SIZE(addresses); i++) {
        const char *address = scoped_text("%s%s", addresses[i], strrchr(far->address, ':'));
        assert_int_equal(daemon_ctl(near, WORDS("ping", address)).status, 0);
    }
    expect_reach(near, far);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(the_next_address_is_tried_when_the_first_refuses),
                                      CASE(a_daemon_listens_on_every_address_of_its_name)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
