#include "tests/gpu/probes/probe.h"

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    void (*run)(void);
} probes[] = {
    {"ipc-users", probe_ipc_users},
    {"ipc-namespaces", probe_ipc_namespaces},
    {"dmabuf-export", probe_dmabuf_export},
    {"neighbours", probe_neighbours},
    {"costs", probe_costs},
    {"host-ring", probe_host_ring},
    {"latency", probe_latency},
    {"stream-wait", probe_stream_wait},
    {"exporter-end", probe_exporter_end},
    {"fault", probe_fault},
};

int main(int argc, char **argv)
{
    const char *name = argc == 2 ? argv[1] : "";
    setvbuf(stdout, NULL, _IOLBF, 0); /* workers print to the same place */
    if (strcmp(name, "--worker") == 0)
        return worker_main();
    if (strcmp(name, "--list") == 0) {
        for (size_t i = 0; i < ARRAY_SIZE(probes); i++)
            puts(probes[i].name);
        return 0;
    }
    for (size_t i = 0; i < ARRAY_SIZE(probes); i++) {
        if (strcmp(name, probes[i].name) == 0) {
            worker_stop(worker_start()); /* without a working GPU, fail rather than answer nothing */
            probes[i].run();
            return 0;
        }
    }
    fputs("usage: gpu_probes --list | NAME\n"
          "Prints what CUDA device 0 does. Exits with 1 if there is no GPU or the probe breaks down.\n",
          stderr);
    return 2;
}
