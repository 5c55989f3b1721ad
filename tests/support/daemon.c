#include "tests/support/daemon.h"

#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/keyfile.h"
#include "proto/message.h"
#include "proto/shm.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scratch.h"

const char *new_key_file(void)
{
    const char *path = scratch_path("key");
    uint8_t key[KEYFILE_KEY_BYTES];
    struct failure failure;
    random_fill(key, sizeof(key));
    if (keyfile_write(path, key, &failure) < 0)
        fail_because("%s", failure.text);
    return path;
}

static const char *common_key_file(void)
{
    static char path[PATH_MAX];
    if (!*path)
        snprintf(path, sizeof(path), "%s", new_key_file());
    return path;
}

static const char *default_listen_address(void)
{
    const char *host = getenv("TEST_LISTEN_HOST") ?: getenv("GUEST_ADDR0") ?: "127.0.0.1";
    return strchr(host, ':') ? scoped_text("[%s]:0", host) : scoped_text("%s:0", host);
}

static const char *const *with_option(const char *const *words, const char *option, const char *value)
{
    return value ? words_join(words, WORDS(option, value)) : words;
}

static const char *const *command_line(const struct daemon *daemon)
{
    const struct daemon_options *options = &daemon->options;
    const char *const *words = words_join(options->launcher, WORDS(beside_program("../bin/gpurdmad")));
    words = with_option(words, "--socket", daemon->socket);
    words = with_option(words, "--log-level", getenv("TEST_LOG_LEVEL"));
    if (!options->local) {
        words = with_option(words, "--listen", daemon->address ?: options->listen ?: default_listen_address());
        words = with_option(words, "--key-file", options->key_file ?: common_key_file());
        words = with_option(words, "--advertise", options->advertise);
    }
    if (!options->verbs)
        words = words_join(words, WORDS("--verbs", "no"));
    return words_join(words, options->arguments);
}

static bool accepts(const struct daemon *daemon)
{
    if (process_has_ended(daemon->process))
        fail_because("gpurdmad ended at its start, with status %d", daemon->process->status);
    int socket = socket_connect(daemon->socket);
    if (socket >= 0)
        close(socket);
    return socket >= 0;
}

static void await_service(struct daemon *daemon)
{
    daemon->pid = daemon->process->pid;
    struct output output;
    /* The socket accepts before the daemon serves, and in a guest that can outlast gpurdmactl's patience. */
    wait_until(accepts(daemon) && (output = daemon_ctl(daemon, WORDS("--json", "status"))).status == 0);
    json_t *status = json_parse(output.out);
    if (!daemon->options.local && !daemon->address)
        daemon->address = json_text_at(status, "listen");
}

static void stop_with(struct daemon *daemon, int signal)
{
    /* In this order: a late SIGCONT cancels the stop that LeakSanitizer waits for at the exit. */
    process_signal(daemon->process, SIGCONT);
    process_signal(daemon->process, signal);
    int status = process_wait(daemon->process);
    if (status != 0)
        fail_because("gpurdmad[%d] ended with status %d", daemon->pid, status);
}

static void stop_if_running(void *object)
{
    struct daemon *daemon = object;
    if (!daemon->process->ended)
        daemon_stop(daemon);
}

struct daemon *daemon_start(const struct daemon_options *options)
{
    struct daemon *daemon = scoped_alloc(sizeof(*daemon));
    if (options)
        daemon->options = *options;
    daemon->options.arguments = words_join(daemon->options.arguments, NULL);
    daemon->options.environment = words_join(daemon->options.environment, NULL);
    daemon->options.launcher = words_join(daemon->options.launcher, NULL);
    daemon->socket = scratch_path("sock");
    daemon->process = process_start(command_line(daemon), daemon->options.environment);
    await_service(daemon);
    return cleanup_add(stop_if_running, daemon);
}

void daemon_stop(struct daemon *daemon)
{
    stop_with(daemon, SIGINT);
}

void daemon_stop_for_restart(struct daemon *daemon)
{
    stop_with(daemon, SIGTERM);
}

void daemon_kill(struct daemon *daemon)
{
    process_kill(daemon->process);
}

void daemon_start_again(struct daemon *daemon)
{
    process_start_again(daemon->process, command_line(daemon), daemon->options.environment);
    await_service(daemon);
}

void daemon_restart(struct daemon *daemon)
{
    daemon_stop_for_restart(daemon);
    daemon_start_again(daemon);
}

char *daemon_log(const struct daemon *daemon)
{
    return file_text(daemon->process->log);
}

struct output daemon_ctl(const struct daemon *daemon, const char *const *arguments)
{
    const char *program = beside_program("../bin/gpurdmactl");
    return run_program(words_join(WORDS(program, "--socket", daemon->socket), arguments), NULL);
}

json_t *daemon_report(const struct daemon *daemon, const char *verb)
{
    struct output output = daemon_ctl(daemon, WORDS("--json", verb));
    if (output.status != 0)
        fail_because("gpurdmactl %s ended with status %d: %s%s", verb, output.status, output.out, output.err);
    return json_parse(output.out);
}

uint64_t daemon_number(const struct daemon *daemon, const char *path)
{
    uint64_t mark = cleanup_mark(), number = json_number_at(daemon_report(daemon, "status"), path);
    cleanup_to(mark);
    return number;
}

uint64_t daemon_counter(const struct daemon *daemon, const char *name)
{
    return daemon_number(daemon, scoped_text("counters.%s", name));
}

static void free_json(void *json)
{
    json_decref(json);
}

json_t *json_parse(const char *text)
{
    json_error_t error;
    json_t *json = json_loads(text, JSON_REJECT_DUPLICATES, &error);
    if (!json)
        fail_because("not JSON (%s): %s", error.text, text);
    return cleanup_add(free_json, json);
}

json_t *json_at(json_t *json, const char *path)
{
    while (json && *path) {
        size_t length = strcspn(path, ".");
        json = json_is_array(json) ? json_array_get(json, strtoul(path, NULL, 10))
                                   : json_object_getn(json, path, length);
        path += length + (path[length] == '.');
    }
    return json;
}

static json_t *typed_at(json_t *json, const char *path, json_type type)
{
    json_t *found = json_at(json, path);
    if (!found || json_typeof(found) != type)
        fail_because("%s is missing or has another type in %s", path,
                     (char *)cleanup_add(free, json_dumps(json, JSON_ENCODE_ANY)));
    return found;
}

uint64_t json_number_at(json_t *json, const char *path)
{
    return json_integer_value(typed_at(json, path, JSON_INTEGER));
}

const char *json_text_at(json_t *json, const char *path)
{
    return json_string_value(typed_at(json, path, JSON_STRING));
}
