/* Which users and namespaces can import each other's GPU memory? */
#include "tests/gpu/probes/probe.h"

#include <sched.h>

#define NOBODY 65534
#define SOMEBODY 65533

static void try_imports(const char *label, struct isolation from, struct isolation to)
{
    struct worker exporter;
    struct worker importer;
    if (!worker_start_isolated(&exporter, from, label))
        return;
    if (worker_start_isolated(&importer, to, label)) {
        for (enum memory_kind kind = LEGACY; kind <= VMM; kind++) {
            struct box box = new_box(kind, CHUNK, "%s, %s", label, kind_name(kind));
            worker_run(exporter, export_memory, &box);
            worker_run(importer, report_import, &box);
        }
        worker_stop(importer);
    }
    worker_stop(exporter);
}

void probe_ipc_users(void)
{
    struct isolation own = {0};
    struct isolation nobody = {.uid = NOBODY};
    try_imports("one user", own, own);
    try_imports("between two ordinary users", (struct isolation){.uid = SOMEBODY}, nobody);
    try_imports("from root to an ordinary user", own, nobody);
    try_imports("from an ordinary user to root", nobody, own);
}

void probe_ipc_namespaces(void)
{
    static const struct {
        const char *label;
        struct isolation exporter;
    } cases[] = {
        {"exporter with its own PID namespace", {0, CLONE_NEWPID}},
        {"exporter with its own IPC namespace", {0, CLONE_NEWIPC}},
        {"exporter with its own network namespace", {0, CLONE_NEWNET}},
        {"exporter with its own /dev/shm", {0, CLONE_NEWNS}},
        {"exporter with all four and another user",
         {NOBODY, CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNET | CLONE_NEWNS}},
    };
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        try_imports(cases[i].label, cases[i].exporter, (struct isolation){0});
}
