/* gpurdmactl doctor, on made-up trees of /sys, /proc and /dev. */
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/support/expect.h"
#include "tests/support/support.h"

/* A GPU and a RoCE NIC under one bridge, whose capabilities are AER and then ACS. */
static const char healthy_node[] =
    "cd \"$0\"; put() { mkdir -p \"${1%/*}\"; echo \"$2\" >\"$1\"; }\n"
    "bridge=sys/devices/pci0000:00/0000:00:01.0; gpu=$bridge/0000:01:00.0; nic=$bridge/0000:02:00.0\n"
    "port=sys/class/infiniband/mlx5_0/ports/1\n"
    "acs() { { head -c 256 /dev/zero; printf '\\1\\0\\1\\24'; head -c 60 /dev/zero;\n"
    "          printf \"\\15\\0\\1\\0\\37\\0$1\\0\"; head -c 3768 /dev/zero; } >$bridge/config; }\n"
    "for card in $gpu $nic; do\n"
    "    put $card/config ''; put $card/current_link_width 16; put $card/max_link_width 16\n"
    "done\n"
    "acs '\\1'; put $gpu/vendor 0x10de; put $gpu/class 0x030200\n"
    "put $port/state '4: ACTIVE'; put $port/link_layer Ethernet; put $port/rate '100 Gb/sec'\n"
    "put $port/gids/1 fe80:0000:0000:0000:0000:0000:0000:0001; put $port/gid_attrs/types/1 'RoCE v2'\n"
    "put $port/gids/3 0000:0000:0000:0000:0000:ffff:c000:0201; put $port/gid_attrs/types/3 'RoCE v2'\n"
    "put $port/gid_attrs/ndevs/3 eth2; put sys/class/net/eth2/mtu 9000\n"
    "mkdir -p sys/bus/pci/devices; ln -s \"$0/$gpu\" \"$0/$nic\" sys/bus/pci/devices/\n"
    "ln -s \"$0/$nic\" sys/class/infiniband/mlx5_0/device\n"
    "put dev/infiniband/rdma_cm ''; put dev/nvidia-uvm ''; put proc/sys/kernel/osrelease 6.1.0-18-amd64\n"
    "put proc/driver/nvidia/version 'NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65'\n"
    "eval \"$1\"";

static const char *make_node(const char *damage)
{
    const char *root = scratch_folder("root");
    output_of_success(run_program(WORDS("bash", "-ec", healthy_node, root, damage), NULL));
    return root;
}

/* Every warning and failure, as lines of "verdict check: finding -> remedy". */
static const char *complaints(const struct daemon *daemon, const char *const *words, const char *left_out)
{
    static char text[8192];
    struct output output = daemon_ctl(daemon, words_join(WORDS("--json", "doctor"), words));
    json_t *report = json_parse(output.out), *checks = json_at(report, "checks");
    bool failed = false;
    *text = '\0';
    for (size_t i = 0; i < json_array_size(checks); i++) {
        json_t *row = json_array_get(checks, i);
        const char *verdict = json_text_at(row, "verdict"), *check = json_text_at(row, "check");
        failed |= !strcmp(verdict, "failed");
        if ((!strcmp(verdict, "failed") || !strcmp(verdict, "warning")) && !strstr(left_out, check))
            snprintf(text + strlen(text), sizeof(text) - strlen(text), "%s %s: %s -> %s\n", verdict, check,
                     json_text_at(row, "finding"), json_text_at(row, "remedy"));
    }
    assert_int_equal(output.status, failed);
    assert_int_equal(json_is_true(json_at(report, "healthy")), !failed);
    return text;
}

static void each_fault_of_the_node_is_named_with_its_remedy(void)
{
    static const struct {
        const char *damage, *finding, *remedy;
    } faults[] = {
        {"put $port/state '1: DOWN'", "warning ports: mlx5_0:1 is not active", "cable"},
        {"put $port/state '2: INIT'", "warning ports", "subnet manager"},
        {"rm $port/gids/3", "failed gids: mlx5_0:1", "not link-local"},
        {"put $port/gid_attrs/types/3 'IB/RoCE v1'", "failed gids", "an address"},
        {"put sys/class/net/eth2/mtu 1500", "warning mtu: mlx5_0:1 (eth2) has MTU 1500",
         "ip link set eth2 mtu 4200"},
        {"rm dev/infiniband/rdma_cm", "failed driver", "rdma_ucm"},
        {"rm -r proc/driver", "failed driver", "modprobe nvidia"},
        {"rm dev/nvidia-uvm", "failed driver", "nvidia-modprobe"},
        {"put proc/sys/kernel/osrelease 5.4.0-150", "warning dma-buf: Linux 5.4.0", "5.12"},
        {"put proc/driver/nvidia/version 'NVIDIA UNIX x86_64 Kernel Module'", "warning dma-buf",
         "open kernel"},
        {"rm sys/class/infiniband/mlx5_0/device", "warning dma-buf: mlx5_0", "in hardware"},
        {"put $gpu/current_link_width 4", "warning pcie-width: GPU 0000:01:00.0 runs on 4 of its 16", "slot"},
        {"put $nic/current_link_width 8", "warning pcie-width: mlx5_0", "slot"},
        {"acs '\\35'", "warning acs: the bridge 0000:00:01.0", "setpci -s 0000:00:01.0"},
    };
    const char *of_the_daemon = "memlock descriptors rails gpus";
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.local = true, .arguments = WORDS("--agent", "off")});
    const char *root = make_node("");
    assert_string_equal(complaints(daemon, WORDS("--root", root), of_the_daemon), "");
    expect_text(daemon_ctl(daemon, WORDS("doctor", "--root", root)).out, "no bridge above mlx5_0 redirects");
    expect_text(daemon_ctl(daemon, WORDS("doctor", "--root", make_node("truncate -s 64 $bridge/config"))).out,
                "-> run this as root");
    for (size_t i = 0; i < ARRAY_SIZE(faults); i++) {
        const char *text = complaints(daemon, WORDS("--root", make_node(faults[i].damage)), of_the_daemon);
        expect_text(text, faults[i].finding);
        expect_text(text, faults[i].remedy);
    }
}

static void daemon_limits_key_and_peers_are_checked(void)
{
    const char *key = new_key_file(), *root = make_node("");
    struct daemon *daemon = daemon_start(
        &(struct daemon_options){.key_file = key,
                                 .arguments = WORDS("--agent", "off"),
                                 .launcher = WORDS("prlimit", "--memlock=65536", "--nofile=1024")});
    struct daemon *kin = daemon_start(&(struct daemon_options){.key_file = key}),
                  *stranger = daemon_start(NULL);
    const char *text = complaints(daemon, WORDS("--root", root, kin->address), "");
    expect_text(text, "failed memlock: the daemon may lock only 64 KiB");
    expect_text(text, "warning descriptors");
    expect_text(text, "warning rails: the daemon uses no RDMA device: verbs are turned off");
    expect_text(text, "warning gpus: the daemon's agent sees 0 of 1");
    expect_no_text(text, "failed key");
    expect_no_text(text, "failed peers");
    expect_text(complaints(daemon, WORDS("--root", root, stranger->address), ""), "failed peers");

    const char *token = share(buffer_new(client_open(kin), MEMORY_SHARED, MIB, 1)->region, GPURDMA_READ);
    gpurdma_region *region;
    daemon_stop(kin);
    assert_int_not_equal(gpurdma_attach(client_open(daemon), token, &region), 0);
    must_sys(chmod(key, 0644));
    text = complaints(daemon, WORDS("--root", root), "");
    expect_text(text, "chmod 600");
    expect_text(text, kin->address);

    daemon_stop(daemon);
    expect_text(complaints(daemon, WORDS("--root", root), ""), "failed daemon: no daemon serves");
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(each_fault_of_the_node_is_named_with_its_remedy),
        CASE(daemon_limits_key_and_peers_are_checked),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
