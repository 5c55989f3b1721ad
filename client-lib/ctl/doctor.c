/* gpurdmactl doctor: the checks that ask the daemon, and the verdict. */
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "client-lib/ctl/connection.h"
#include "client-lib/ctl/doctor.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"
#include "proto/keyfile.h"
#include "proto/number.h"
#include "proto/text.h"

#define DESCRIPTORS_WANTED 16384
#define LOCKED_BYTES_NEEDED (128 * MIB) /* the default pool, and as much again for regions */

void doctor_note(struct doctor *doctor, const char *check, enum verdict verdict, const char *remedy,
                 const char *format, ...)
{
    static const char *const verdicts[] = {"ok", "skipped", "warning", "failed"};
    char finding[CELL_MAX], mend[CELL_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding, sizeof(finding), format, arguments);
    va_end(arguments);
    text_clean(finding, sizeof(finding), finding);
    text_clean(mend, sizeof(mend), remedy ? remedy : "");
    json_array_append_new(doctor->findings,
                          json_pack("{ss ss ss ss?}", "check", check, "verdict", verdicts[verdict], "finding",
                                    finding, "remedy", remedy ? mend : NULL));
}

static const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* Errors are worded as "the cause; the remedy". */
static void note_error(struct doctor *doctor, const char *check, const char *subject, const char *error)
{
    const char *remedy = strrchr(error, ';');
    doctor_note(doctor, check, VERDICT_FAILED,
                remedy ? remedy + 1 + (remedy[1] == ' ') : "see the daemon's log", "%s%s%.*s", subject,
                *subject ? ": " : "", (int)(remedy ? remedy - error : INT_MAX), error);
}

static void check_limits(struct doctor *doctor, const json_t *limits)
{
    const json_t *locked = json_object_get(limits, "locked_bytes");
    char size[32];
    format_size(size, sizeof(size), json_number_value(locked));
    if (!json_is_integer(locked))
        doctor_note(doctor, "memlock", VERDICT_OK, NULL, "the daemon may lock any amount of memory");
    else if (!doctor->rdma_devices)
        doctor_note(doctor, "memlock", VERDICT_OK, NULL,
                    "the daemon may lock %s, and pins nothing without RDMA", size);
    else
        doctor_note(doctor, "memlock",
                    json_number_value(locked) < LOCKED_BYTES_NEEDED ? VERDICT_FAILED : VERDICT_WARNING,
                    "set LimitMEMLOCK=infinity in its unit, or start it after 'ulimit -l unlimited'",
                    "the daemon may lock only %s, which bounds the host memory that RDMA can reach", size);

    long long descriptors = json_integer_value(json_object_get(limits, "descriptors"));
    bool few = descriptors < DESCRIPTORS_WANTED;
    doctor_note(doctor, "descriptors", few ? VERDICT_WARNING : VERDICT_OK,
                few ? "raise LimitNOFILE= in its unit, or 'ulimit -Hn' before it starts" : NULL,
                "the daemon may open %lld descriptors", descriptors);
}

static void check_key(struct doctor *doctor, const json_t *status)
{
    const char *name = text_at(status, "key_file");
    char path[PATH_MAX];
    uint8_t key[KEYFILE_KEY_BYTES];
    struct failure failure;
    if (*name == '/')
        snprintf(path, sizeof(path), "%s", name);
    else
        snprintf(path, sizeof(path), "/proc/%lld/cwd/%s", json_integer_value(json_object_get(status, "pid")),
                 name);
    if (!*text_at(status, "listen"))
        doctor_note(doctor, "key", VERDICT_SKIPPED, "to reach other nodes, set listen and key-file",
                    "the daemon serves this node only");
    else if (!*name || (access(path, R_OK) < 0 && errno == EACCES))
        doctor_note(doctor, "key", VERDICT_SKIPPED, "run this as root",
                    "this user may not read the key file");
    else if (keyfile_read(path, key, &failure) < 0)
        note_error(doctor, "key", "the next start would fail", failure.text);
    else
        doctor_note(doctor, "key", VERDICT_OK, NULL, "%s is a valid key that others cannot read", name);
    explicit_bzero(key, sizeof(key));
}

static void check_devices(struct doctor *doctor, const json_t *devices)
{
    size_t rails = json_array_size(json_object_get(devices, "rails"));
    size_t gpus = json_array_size(json_object_get(devices, "gpus"));
    if (doctor->rdma_devices && !rails)
        doctor_note(
            doctor, "rails", VERDICT_WARNING,
            "give each port's network interface an address (IPoIB on InfiniBand), check the settings listen, "
            "verbs and rdma-devices, and restart the daemon",
            "the daemon uses no RDMA device: %s", text_at(devices, "rail_note"));
    else if (rails)
        doctor_note(doctor, "rails", VERDICT_OK, NULL, "RDMA rails of the daemon: %zu", rails);
    if (gpus < doctor->gpus)
        doctor_note(doctor, "gpus", VERDICT_WARNING,
                    "see that nvidia-smi works as the daemon's user, then restart the daemon",
                    "the daemon's agent sees %zu of %u GPUs. %s", gpus, doctor->gpus,
                    text_at(devices, "gpu_note"));
    else if (gpus)
        doctor_note(doctor, "gpus", VERDICT_OK, NULL, "GPUs of the daemon's agent: %zu", gpus);
}

static bool has_verbs(const json_t *peer)
{
    const json_t *connections = json_object_get(peer, "connections");
    for (size_t i = 0; i < json_array_size(connections); i++)
        if (!strcmp(text_at(json_array_get(connections, i), "channel"), "verbs"))
            return true;
    return false;
}

static void check_peers(struct doctor *doctor, const json_t *peers, bool has_rails)
{
    size_t up = 0;
    for (size_t i = 0; i < json_array_size(peers); i++) {
        const json_t *peer = json_array_get(peers, i);
        bool is_up = !strcmp(text_at(peer, "state"), "up");
        up += is_up;
        if (*text_at(peer, "error"))
            note_error(doctor, "peers", text_at(peer, "address"), text_at(peer, "error"));
        else if (is_up && has_rails && !has_verbs(peer))
            doctor_note(doctor, "peers", VERDICT_WARNING,
                        "run the doctor there, and try rping between the two nodes' RDMA addresses",
                        "%s is reached over TCP only", text_at(peer, "address"));
    }
    if (up)
        doctor_note(doctor, "peers", VERDICT_OK, NULL, "peers that are up: %zu", up);
    else if (!json_array_size(peers))
        doctor_note(doctor, "peers", VERDICT_SKIPPED, "try one with 'gpurdmactl doctor HOST:PORT'",
                    "the daemon has met no peer yet");
}

static void check_one_peer(struct doctor *doctor, struct connection *connection, const char *address)
{
    struct failure failure;
    json_t *answer;
    char channels[CELL_MAX];
    if (connection_ping(connection, address, &answer, &failure)) {
        note_error(doctor, "peers", address, failure.text);
        return;
    }
    format_field(channels, answer, "channels");
    doctor_note(doctor, "peers", VERDICT_OK, NULL, "%s has the same key, and the channels %s", address,
                channels);
    json_decref(answer);
}

static int question_daemon(struct doctor *doctor, struct connection *connection, const char *peer,
                           struct failure *failure)
{
    json_t *status = NULL, *devices = NULL, *peers = NULL;
    int error = connection_report(connection, "status", &status, failure);
    if (!error) {
        bool same = !strcmp(text_at(status, "version"), GPURDMA_VERSION);
        doctor_note(doctor, "daemon", same ? VERDICT_OK : VERDICT_WARNING,
                    same ? NULL
                         : "this gpurdmactl is " GPURDMA_VERSION "; restart the daemon after an upgrade",
                    "gpurdmad %s serves %s", text_at(status, "version"), text_at(status, "socket"));
        check_limits(doctor, json_object_get(status, "limits"));
        check_key(doctor, status);
        error = connection_report(connection, "devices", &devices, failure);
    }
    if (!error) {
        check_devices(doctor, devices);
        error = connection_report(connection, "peers", &peers, failure);
    }
    if (!error && peer)
        check_one_peer(doctor, connection, peer);
    else if (!error)
        check_peers(doctor, json_object_get(peers, "peers"),
                    json_array_size(json_object_get(devices, "rails")));
    json_decref(status);
    json_decref(devices);
    json_decref(peers);
    return error;
}

static void check_daemon(struct doctor *doctor, const struct options *options)
{
    struct connection connection;
    struct failure failure;
    int error = connection_open(&connection, options->socket, &failure);
    if (!error) {
        error = question_daemon(doctor, &connection, options->operand, &failure);
        connection_close(&connection);
    }
    if (error)
        note_error(doctor, "daemon", "", failure.text);
}

static void print_findings(const json_t *findings)
{
    for (size_t i = 0; i < json_array_size(findings); i++) {
        const json_t *row = json_array_get(findings, i);
        printf("%-8s %-12s %s\n", text_at(row, "verdict"), text_at(row, "check"), text_at(row, "finding"));
        if (*text_at(row, "remedy"))
            printf("%21s -> %s\n", "", text_at(row, "remedy"));
    }
}

int verb_doctor(const struct options *options, struct failure *failure)
{
    struct doctor doctor = {options->root ? options->root : "", .findings = json_array()};
    char sys[PATH_MAX];
    snprintf(sys, sizeof(sys), "%s/sys/class", doctor.root);
    if (access(sys, X_OK) < 0) {
        json_decref(doctor.findings);
        return failure_set(failure, CAUSE_INVALID, "cannot read %.200s: %m; mount sysfs, or check --root",
                           sys);
    }
    doctor_check_node(&doctor);
    check_daemon(&doctor, options);

    bool healthy = true;
    for (size_t i = 0; i < json_array_size(doctor.findings); i++)
        healthy &= strcmp(text_at(json_array_get(doctor.findings, i), "verdict"), "failed") != 0;
    json_t *report = json_pack("{sb so}", "healthy", healthy, "checks", doctor.findings);
    if (options->json)
        print_json(report);
    else
        print_findings(json_object_get(report, "checks"));
    json_decref(report);
    return healthy ? 0 : VERB_FAILED_QUIETLY;
}
