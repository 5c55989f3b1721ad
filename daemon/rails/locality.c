#include "daemon/rails/locality.h"

#include <dirent.h>
#include <hwloc.h>
#include <hwloc/glibc-sched.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <sys/syscall.h>

#include "daemon/rails/nics.h"

#define GPUS_MAX 32
#define NUMA_NODES_MAX 64

struct locality {
    unsigned gpu_count;
    uint8_t gpus[GPUS_MAX][16];
    struct nic_place {
        cpu_set_t cpus; /* empty if the NIC is not found */
        uint8_t to_gpu[GPUS_MAX], to_memory[NUMA_NODES_MAX];
    } nics[NICS_MAX];
};

struct home home_of_memory(const void *address)
{
    int id;
    bool known = syscall(SYS_get_mempolicy, &id, NULL, 0, address, MPOL_F_NODE | MPOL_F_ADDR) == 0;
    return (struct home){.numa_id = known && id < NUMA_NODES_MAX ? id + 1 : 0};
}

struct home home_of_gpu(const uint8_t *uuid, size_t size)
{
    struct home home = {0};
    if (size == sizeof(home.gpu))
        memcpy(home.gpu, uuid, size);
    return home;
}

/* From a line such as "GPU UUID: GPU-5ba0d2a6-...", since the daemon cannot ask CUDA. */
static bool read_uuid(const char *folder, const char *gpu, uint8_t uuid[16])
{
    char path[PATH_MAX], line[256];
    snprintf(path, sizeof(path), "%s/%s/information", folder, gpu);
    FILE *file = fopen(path, "re");
    unsigned count = 0;
    while (file && !count && fgets(line, sizeof(line), file)) {
        const char *at = strncmp(line, "GPU UUID:", strlen("GPU UUID:")) == 0 ? strchr(line, '-') : NULL;
        for (; at && count < 16 && strspn(at += *at == '-', "0123456789abcdef") >= 2; at += 2)
            uuid[count++] = (uint8_t)strtoul((char[]){at[0], at[1], 0}, NULL, 16);
    }
    if (file)
        fclose(file);
    return count == 16;
}

static void find_gpus(struct locality *locality, hwloc_topology_t topology, const char *folder,
                      hwloc_obj_t gpus[GPUS_MAX])
{
    DIR *entries = opendir(folder);
    if (!entries)
        return;
    for (const struct dirent *entry; locality->gpu_count < GPUS_MAX && (entry = readdir(entries));) {
        unsigned next = locality->gpu_count;
        gpus[next] = hwloc_get_pcidev_by_busidstring(topology, entry->d_name);
        locality->gpu_count += gpus[next] && read_uuid(folder, entry->d_name, locality->gpus[next]);
    }
    closedir(entries);
}

static hwloc_obj_t find_nic(hwloc_topology_t topology, const struct nic *nic)
{
    size_t length = nic->channel == CHANNEL_VERBS ? strcspn(nic->name, ":") : strlen(nic->name);
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_osdev(topology, device));)
        if (device->name && strlen(device->name) == length && strncmp(device->name, nic->name, length) == 0)
            return device;
    return NULL;
}

static enum distance between_devices(hwloc_topology_t topology, hwloc_obj_t a, hwloc_obj_t b)
{
    for (hwloc_obj_t above_a = a; hwloc_obj_type_is_io(above_a->type); above_a = above_a->parent)
        for (hwloc_obj_t above_b = b; hwloc_obj_type_is_io(above_b->type); above_b = above_b->parent)
            if (above_a == above_b)
                return DISTANCE_NEAR;
    return hwloc_bitmap_intersects(hwloc_get_non_io_ancestor_obj(topology, a)->nodeset,
                                   hwloc_get_non_io_ancestor_obj(topology, b)->nodeset)
               ? DISTANCE_SAME_SOCKET
               : DISTANCE_FAR;
}

static void place_nic(struct nic_place *place, hwloc_topology_t topology, hwloc_obj_t device,
                      const hwloc_obj_t *gpus, unsigned gpu_count)
{
    hwloc_obj_t around = hwloc_get_non_io_ancestor_obj(topology, device);
    hwloc_cpuset_to_glibc_sched_affinity(topology, around->cpuset, &place->cpus, sizeof(place->cpus));
    for (unsigned id = 0; id < NUMA_NODES_MAX; id++)
        place->to_memory[id] = hwloc_bitmap_isset(around->nodeset, id) ? DISTANCE_NEAR : DISTANCE_FAR;
    for (unsigned i = 0; i < gpu_count; i++)
        place->to_gpu[i] = between_devices(topology, device, gpus[i]);
}

static void place_all(struct locality *locality, hwloc_topology_t topology, const struct nics *nics,
                      const char *gpus_folder)
{
    hwloc_obj_t gpus[GPUS_MAX];
    find_gpus(locality, topology, gpus_folder, gpus);
    for (unsigned i = 0; i < nics->count; i++) {
        hwloc_obj_t device = find_nic(topology, &nics->at[i]);
        if (device)
            place_nic(&locality->nics[i], topology, device, gpus, locality->gpu_count);
    }
}

struct locality *locality_load(const struct nics *nics, const char *gpus_folder)
{
    hwloc_topology_t topology;
    if (hwloc_topology_init(&topology) < 0)
        return NULL;
    hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED |
                                           HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    struct locality *locality = hwloc_topology_load(topology) == 0 ? calloc(1, sizeof(*locality)) : NULL;
    if (locality)
        place_all(locality, topology, nics, gpus_folder);
    hwloc_topology_destroy(topology);
    return locality;
}

void locality_free(struct locality *locality)
{
    free(locality);
}

enum distance locality_distance(const struct locality *locality, const struct home *home, unsigned rail)
{
    if (!locality)
        return DISTANCE_NEAR;
    if (home->numa_id)
        return locality->nics[rail].to_memory[home->numa_id - 1];
    for (unsigned i = 0; i < locality->gpu_count; i++)
        if (memcmp(locality->gpus[i], home->gpu, sizeof(home->gpu)) == 0)
            return locality->nics[rail].to_gpu[i];
    return DISTANCE_NEAR;
}

bool locality_cpus(const struct locality *locality, unsigned rail, cpu_set_t *cpus)
{
    if (!locality || !CPU_COUNT(&locality->nics[rail].cpus))
        return false;
    *cpus = locality->nics[rail].cpus;
    return true;
}
