#include "tests/support/rails.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/xattr.h>

#include "tests/support/buffer.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/client.h"
#include "tests/support/scratch.h"

#define WITH_SBIN "PATH=$PATH:/usr/sbin:/sbin; "
#define MESH_BYTES KIB
#define CONNECTIONS_EACH_PEER 4 /* for control, and for each priority */

const char *cabling_problem(void)
{
    static const char trial[] =
        "unshare -Urn sh -c '" WITH_SBIN "ip link add name one type veth peer name two && "
        "tc qdisc add dev one root tbf rate 1gbit burst 1m latency 9ms'";
    return run_program(WORDS("sh", "-c", trial), NULL).status
               ? "this machine gives no network namespace with veth and tbf"
               : NULL;
}

static pid_t hold(const char *const *launcher)
{
    pid_t pid = process_start(words_join(launcher, WORDS("sleep", "3600")), NULL)->pid;
    wait_until(strcmp(file_text(scoped_text("/proc/%d/comm", pid)), "sleep\n") == 0);
    return pid;
}

const char *const *cabling_enter(const struct cabling *cabling, unsigned end)
{
    return words_join(WORDS("nsenter", "-U", "-n", "--preserve-credentials", "-t",
                            scoped_text("%d", cabling->holders[end])),
                      NULL);
}

void cabling_run(const struct cabling *cabling, unsigned end, const char *command)
{
    const char *script = scoped_text(WITH_SBIN "%s", command);
    struct output output =
        run_program(words_join(cabling_enter(cabling, end), WORDS("sh", "-ec", script)), NULL);
    if (output.status)
        fail_because("%s: %s", command, output.err);
}

struct cabling cabling_new(void)
{
    struct cabling cabling = {{hold(WORDS("unshare", "-Urn"))}};
    cabling.holders[1] = hold(words_join(cabling_enter(&cabling, 0), WORDS("unshare", "-n")));
    for (unsigned cable = 0; cable < CABLES; cable++) {
        cabling_run(&cabling, 0,
                    scoped_text("ip link add name rail%u type veth peer name rail%u netns %d", cable, cable,
                                cabling.holders[1]));
        for (unsigned end = 0; end < 2; end++)
            cabling_run(&cabling, end,
                        scoped_text("ip address add 10.77.%u.%u/24 dev rail%u; ip link set rail%u up", cable,
                                    end + 1, cable, cable));
    }
    return cabling;
}

void cabling_shape(const struct cabling *cabling, unsigned cable, unsigned megabits)
{
    for (unsigned end = 0; end < 2; end++)
        cabling_run(cabling, end,
                    scoped_text("tc qdisc replace dev rail%u root tbf rate %umbit burst 256k limit 8m", cable,
                                megabits));
}

struct daemon *cabling_daemon(const struct cabling *cabling, unsigned end, const char *const *arguments)
{
    return daemon_start(&(struct daemon_options){.listen = scoped_text("10.77.0.%u:0", end + 1),
                                                 .launcher = cabling_enter(cabling, end),
                                                 .arguments = arguments});
}

uint64_t rail_number(const struct daemon *daemon, const char *rail, const char *key)
{
    uint64_t mark = cleanup_mark();
    json_t *rows = json_at(daemon_report(daemon, "rails"), "rails");
    for (size_t i = 0; i < json_array_size(rows); i++) {
        json_t *row = json_array_get(rows, i);
        if (strcmp(json_text_at(row, "name"), rail) != 0)
            continue;
        json_t *value = json_at(row, key);
        uint64_t number = json_is_boolean(value) ? json_is_true(value) : json_number_at(row, key);
        cleanup_to(mark);
        return number;
    }
    fail_because("the daemon has no rail %s", rail);
}

unsigned tcp_connections(const struct daemon *daemon)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "/proc/%d/fd", daemon->pid);
    DIR *folder = opendir(path);
    require(folder);
    unsigned count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char protocol[32];
        snprintf(path, sizeof(path), "/proc/%d/fd/%s", daemon->pid, entry->d_name);
        count += getxattr(path, "system.sockprotoname", protocol, sizeof(protocol)) > 3 &&
                 memcmp(protocol, "TCP", 3) == 0;
    }
    closedir(folder);
    return count - 1;
}

struct mesh mesh_start(unsigned count, const char *const *arguments)
{
    struct rlimit files;
    must_sys(getrlimit(RLIMIT_NOFILE, &files));
    files.rlim_cur = files.rlim_max;
    must_sys(setrlimit(RLIMIT_NOFILE, &files));
    struct mesh mesh = {count, scoped_alloc(count * sizeof(void *))};
    for (unsigned i = 0; i < count; i++)
        mesh.daemons[i] = daemon_start(&(struct daemon_options){.arguments = arguments});
    return mesh;
}

static void get_from_all(const struct buffer *own, const char *const *tokens, unsigned count)
{
    gpurdma_request *requests = scoped_alloc(count * sizeof(*requests));
    for (unsigned i = 0; i < count; i++) {
        gpurdma_region *region;
        must(gpurdma_attach_set(own->client, tokens[i], GPURDMA_ATTACH_NO_WAIT, &region, 1));
        requests[i] = copy_start(own->region, (i + 1) * MESH_BYTES, region, 0, MESH_BYTES, NULL);
    }
    for (unsigned i = 0; i < count; i++) {
        must(result_of(own->client, requests[i]));
        buffer_expect(own, (i + 1) * MESH_BYTES, MESH_BYTES, i + 1, 0);
    }
}

void mesh_add_round(const struct mesh *mesh)
{
    struct buffer **buffers = scoped_alloc(mesh->count * sizeof(void *));
    const char **tokens = scoped_alloc(mesh->count * sizeof(void *));
    for (unsigned i = 0; i < mesh->count; i++) {
        buffers[i] =
            buffer_new(client_open(mesh->daemons[i]), MEMORY_SHARED, (mesh->count + 1) * MESH_BYTES, i + 1);
        tokens[i] = share(buffers[i]->region, GPURDMA_READ);
    }
    for (unsigned i = 0; i < mesh->count; i++)
        get_from_all(buffers[i], tokens, mesh->count);
    for (unsigned i = 0; i < mesh->count; i++)
        wait_until(tcp_connections(mesh->daemons[i]) == (mesh->count - 1) * CONNECTIONS_EACH_PEER);
}
