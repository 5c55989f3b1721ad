/* The doctor's checks of ports, drivers and the PCIe tree, all read from /sys, /proc and /dev. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client-lib/ctl/doctor.h"
#include "proto/basics.h"

#define GIDS_MAX 256
#define ROCE_FULL_MTU 4200 /* 4096 bytes and RoCE's headers */
#define NVIDIA_VENDOR "0x10de"
#define DISPLAY_CLASS "0x03"

#define CONFIG_BYTES 4096
#define EXTENDED_CAPABILITIES 0x100
#define CAPABILITY_ACS 0x000d
#define ACS_CONTROL 6
#define ACS_REDIRECTS 0x000c /* of peer-to-peer requests and completions */

struct line {
    char text[256];
};

struct path {
    char text[PATH_MAX];
};

typedef void visitor(struct doctor *doctor, const char *folder, const char *name);

__attribute__((format(printf, 1, 2))) static struct path path_of(const char *format, ...)
{
    struct path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof(path.text), format, arguments);
    va_end(arguments);
    return path;
}

/* Empty if it cannot be read. */
static struct line first_line(const char *folder, const char *name)
{
    struct line line = {""};
    FILE *file = fopen(path_of("%s/%s", folder, name).text, "re");
    if (file && fgets(line.text, sizeof(line.text), file))
        line.text[strcspn(line.text, "\n")] = '\0';
    if (file)
        fclose(file);
    return line;
}

static long number_in(const char *folder, const char *name)
{
    return strtol(first_line(folder, name).text, NULL, 10);
}

static bool exists(const char *folder, const char *name)
{
    return access(path_of("%s/%s", folder, name).text, F_OK) == 0;
}

static void visit_entries(struct doctor *doctor, const char *folder, const char *below, visitor *visit)
{
    struct dirent **entries = NULL;
    int count = scandir(path_of("%s/%s", folder, below).text, &entries, NULL, versionsort);
    for (int i = 0; i < count; i++) {
        if (*entries[i]->d_name != '.')
            visit(doctor, path_of("%s/%s/%s", folder, below, entries[i]->d_name).text, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
}

static bool is_routable(const char *gid)
{
    return *gid && gid[strspn(gid, "0:")] && strncmp(gid, "fe80:", 5) != 0;
}

static void check_mtu(struct doctor *doctor, const char *port, const char *interface)
{
    long mtu = number_in(path_of("%s/sys/class/net/%s", doctor->root, interface).text, "mtu");
    if (!mtu)
        doctor_note(doctor, "mtu", VERDICT_SKIPPED, "run this in the host's network namespace",
                    "the interface of %s cannot be seen", port);
    else if (mtu < ROCE_FULL_MTU)
        doctor_note(doctor, "mtu", VERDICT_WARNING,
                    path_of("run 'ip link set %s mtu %d' on every node, and allow as much on the switches",
                            interface, ROCE_FULL_MTU)
                        .text,
                    "%s (%s) has MTU %ld, too little for RoCE packets of 4096 bytes", port, interface, mtu);
    else
        doctor_note(doctor, "mtu", VERDICT_OK, NULL, "%s (%s) has MTU %ld", port, interface, mtu);
}

static void check_roce(struct doctor *doctor, const char *folder, const char *port)
{
    for (int i = 0; i < GIDS_MAX; i++) {
        struct line gid = first_line(folder, path_of("gids/%d", i).text);
        if (is_routable(gid.text) &&
            strstr(first_line(folder, path_of("gid_attrs/types/%d", i).text).text, "v2")) {
            doctor_note(doctor, "gids", VERDICT_OK, NULL, "%s has the RoCE v2 GID %s", port, gid.text);
            check_mtu(doctor, port, first_line(folder, path_of("gid_attrs/ndevs/%d", i).text).text);
            return;
        }
    }
    doctor_note(doctor, "gids", VERDICT_FAILED,
                "give its network interface, which 'rdma link' names, an address that is not link-local",
                "%s has no RoCE v2 GID that peers can reach", port);
}

static void check_port(struct doctor *doctor, const char *folder, const char *number)
{
    struct path device = path_of("%.*s", (int)(strlen(folder) - strlen(number) - strlen("/ports/")), folder);
    struct path port = path_of("%s:%s", strrchr(device.text, '/') + 1, number);
    struct line state = first_line(folder, "state");
    if (!strstr(state.text, "ACTIVE")) {
        doctor_note(doctor, "ports", VERDICT_WARNING,
                    strstr(state.text, "INIT") ? "start a subnet manager, such as opensm, on the fabric"
                                               : "check its cable, and bring its network interface up",
                    "%s is not active: its state is '%s'", port.text, state.text);
        return;
    }
    doctor_note(doctor, "ports", VERDICT_OK, NULL, "%s is active, at %s", port.text,
                first_line(folder, "rate").text);
    if (!strcmp(first_line(folder, "link_layer").text, "Ethernet") &&
        !strstr(first_line(device.text, "node_type").text, "RNIC"))
        check_roce(doctor, folder, port.text);
}

/* The speed says nothing, since an idle GPU lowers it. */
static void check_width(struct doctor *doctor, const char *folder, const char *name)
{
    long width = number_in(folder, "current_link_width"), most = number_in(folder, "max_link_width");
    if (width > 0 && width < most)
        doctor_note(doctor, "pcie-width", VERDICT_WARNING,
                    "seat the card again, or move it to a slot that has all its lanes",
                    "%s runs on %ld of its %ld PCIe lanes", name, width, most);
    else if (width > 0)
        doctor_note(doctor, "pcie-width", VERDICT_OK, NULL, "%s runs on all its %ld PCIe lanes", name, width);
}

static enum verdict judge_bridge(const char *folder)
{
    uint8_t config[CONFIG_BYTES] = {0};
    int fd = open(path_of("%s/config", folder).text, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read(fd, config, sizeof(config));
    if (fd >= 0)
        close(fd);
    if (size < EXTENDED_CAPABILITIES)
        return VERDICT_SKIPPED;
    unsigned at = EXTENDED_CAPABILITIES;
    for (int steps = 0; steps < CONFIG_BYTES / 8 && at >= EXTENDED_CAPABILITIES && at + 8 <= CONFIG_BYTES;
         steps++) {
        uint32_t header;
        memcpy(&header, config + at, sizeof(header));
        if ((header & 0xffff) == CAPABILITY_ACS)
            return config[at + ACS_CONTROL] & ACS_REDIRECTS ? VERDICT_WARNING : VERDICT_OK;
        at = header >> 20 & ~3U;
    }
    return VERDICT_OK;
}

/* Every bridge between the device and the CPU counts. */
static void check_acs(struct doctor *doctor, const char *folder, const char *name)
{
    char bridge[PATH_MAX];
    enum verdict worst = VERDICT_OK;
    if (!doctor->gpus || !doctor->rdma_devices || !realpath(folder, bridge) || !exists(bridge, "config"))
        return;
    for (char *slash; (slash = strrchr(bridge, '/'));) {
        *slash = '\0';
        if (!exists(bridge, "config") || !strrchr(bridge, '/'))
            break;
        const char *address = strrchr(bridge, '/') + 1;
        enum verdict verdict = judge_bridge(bridge);
        worst = MAX(worst, verdict);
        if (verdict == VERDICT_WARNING)
            doctor_note(
                doctor, "acs", verdict,
                path_of("unless virtual machines share these devices, turn ACS off in the firmware, or run "
                        "'setpci -s %s ECAP_ACS+6.w=0' at each boot",
                        address)
                    .text,
                "the bridge %s sends the peer-to-peer traffic of %s through the CPU", address, name);
    }
    if (worst == VERDICT_SKIPPED)
        doctor_note(doctor, "acs", worst, "run this as root", "the bridges above %s cannot be read", name);
    else if (worst == VERDICT_OK)
        doctor_note(doctor, "acs", worst, NULL, "no bridge above %s redirects peer-to-peer traffic", name);
}

static void check_rdma_device(struct doctor *doctor, const char *folder, const char *name)
{
    struct path card = path_of("%s/device", folder);
    visit_entries(doctor, folder, "ports", check_port);
    check_width(doctor, card.text, name);
    check_acs(doctor, card.text, name);
    if (doctor->gpus && !exists(card.text, "config"))
        doctor_note(doctor, "dma-buf", VERDICT_WARNING, "use a NIC with RDMA in hardware",
                    "%s is made in software and cannot reach GPU memory, so GPU copies are staged", name);
}

static bool is_gpu(const char *folder)
{
    return !strcmp(first_line(folder, "vendor").text, NVIDIA_VENDOR) &&
           !strncmp(first_line(folder, "class").text, DISPLAY_CLASS, strlen(DISPLAY_CLASS));
}

static void check_gpu(struct doctor *doctor, const char *folder, const char *address)
{
    if (!is_gpu(folder))
        return;
    struct path name = path_of("GPU %s", address);
    check_width(doctor, folder, name.text);
    check_acs(doctor, folder, name.text);
}

static void count_gpu(struct doctor *doctor, const char *folder, const char *name)
{
    (void)name;
    doctor->gpus += is_gpu(folder);
}

static void count_rdma_device(struct doctor *doctor, const char *folder, const char *name)
{
    (void)folder, (void)name;
    doctor->rdma_devices++;
}

static void check_rdma_driver(struct doctor *doctor)
{
    if (!doctor->rdma_devices)
        doctor_note(doctor, "ports", VERDICT_SKIPPED,
                    "if this node has an RDMA NIC, install rdma-core and load its driver",
                    "there is no RDMA device, so peers are reached over TCP");
    else if (!exists(doctor->root, "dev/infiniband/rdma_cm"))
        doctor_note(doctor, "driver", VERDICT_FAILED,
                    "run 'modprobe -a ib_uverbs rdma_ucm'; give a container /dev/infiniband",
                    "/dev/infiniband/rdma_cm is missing");
    else
        doctor_note(doctor, "driver", VERDICT_OK, NULL, "the kernel's RDMA interfaces are loaded");
}

static void check_dmabuf(struct doctor *doctor, const char *driver)
{
    struct line release = first_line(doctor->root, "proc/sys/kernel/osrelease");
    if (strverscmp(release.text, "5.12") < 0)
        doctor_note(doctor, "dma-buf", VERDICT_WARNING, "upgrade to Linux 5.12 or later",
                    "Linux %s cannot hand GPU memory to a NIC, so GPU copies are staged", release.text);
    else if (!strstr(driver, "Open Kernel Module"))
        doctor_note(doctor, "dma-buf", VERDICT_WARNING, "install NVIDIA's open kernel modules",
                    "NVIDIA's proprietary modules export no dma-buf, so GPU copies are staged");
    else
        doctor_note(doctor, "dma-buf", VERDICT_OK, NULL,
                    "the kernel and the driver allow it; 'gpurdmactl regions' shows whether a GPU does");
}

static void check_gpu_driver(struct doctor *doctor)
{
    struct line driver = first_line(doctor->root, "proc/driver/nvidia/version");
    if (!doctor->gpus)
        doctor_note(doctor, "driver", VERDICT_SKIPPED, NULL, "there is no NVIDIA GPU");
    else if (!*driver.text)
        doctor_note(doctor, "driver", VERDICT_FAILED, "install NVIDIA's driver, and run 'modprobe nvidia'",
                    "there are GPUs, and no driver for them is loaded");
    else if (!exists(doctor->root, "dev/nvidia-uvm"))
        doctor_note(doctor, "driver", VERDICT_FAILED,
                    "run 'nvidia-modprobe -u -c 0', then restart the daemon",
                    "/dev/nvidia-uvm, which CUDA needs, is missing");
    else
        doctor_note(doctor, "driver", VERDICT_OK, NULL, "%s", driver.text);
    if (doctor->gpus && doctor->rdma_devices && *driver.text)
        check_dmabuf(doctor, driver.text);
}

void doctor_check_node(struct doctor *doctor)
{
    visit_entries(doctor, doctor->root, "sys/class/infiniband", count_rdma_device);
    visit_entries(doctor, doctor->root, "sys/bus/pci/devices", count_gpu);
    check_rdma_driver(doctor);
    check_gpu_driver(doctor);
    visit_entries(doctor, doctor->root, "sys/class/infiniband", check_rdma_device);
    visit_entries(doctor, doctor->root, "sys/bus/pci/devices", check_gpu);
}
