/* gpurdmactl: looks at a daemon and steers it, tests the way to a peer, and makes cluster keys. */
#include <errno.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"
#include "proto/nearest.h"
#include "proto/text.h"

#define EXIT_USAGE 2
#define MEASURING_OPTIONS (OPTION_SECONDS | OPTION_CHANNEL)

static const struct verb {
    const char *name;
    int (*run)(const struct options *options, struct failure *failure);
    const char *operand; /* in brackets if it may be left out; two are separated by a space */
    unsigned options;
    const char *summary;
} verbs[] = {
    {"status", verb_status, "", 0, "the daemon's state and counters (the default)"},
    {"top", verb_top, "[job|client|peer|rail|visitor]", OPTION_COUNT | OPTION_SECONDS,
     "rates, live on a terminal"},
    {"recent", verb_recent, "", 0, "the latest slow and failed requests"},
    {"doctor", verb_doctor, "[HOST:PORT]", OPTION_ROOT,
     "check the node, the daemon and its peers, or that one"},
    {"clients", verb_clients, "", 0, "the programs that use the daemon"},
    {"regions", verb_regions, "", 0, "their memory, the ways to it, and why"},
    {"names", verb_names, "", 0, "the names that programs have published, or wait for"},
    {"peers", verb_peers, "", 0, "other nodes and the connections to them"},
    {"rails", verb_rails, "", 0, "this node's ways to them, with their traffic"},
    {"tenants", verb_tenants, "", 0, "each tenant's use of its quotas"},
    {"metrics", verb_metrics, "", 0, "what Prometheus would be given"},
    {"devices", verb_devices, "", 0, "RDMA rails and GPUs"},
    {"trace", verb_trace, "", 0, "the latest hops of staged copies, with their times"},
    {"transfers", verb_transfers, "", 0, "the requests that are running"},
    {"topology", verb_topology, "", OPTION_DOT, "memories, channels with their costs, devices and peers"},
    {"explain", verb_explain, "SRC DST", OPTION_SIZE | OPTION_SRC_PIECE | OPTION_DST_PIECE,
     "a copy's plan; a side is a token, shared, malloc, gpu:N or a file"},
    {"calibrate", verb_calibrate, "[TOKEN]", OPTION_SIZE | OPTION_GPU | OPTION_FOLDER,
     "measure the planner's costs; the network's with the token's region, which is overwritten"},
    {"cp", verb_cp, "SRC DST",
     OPTION_SIZE | OPTION_SRC_OFFSET | OPTION_DST_OFFSET | OPTION_DURABLE | OPTION_PRIORITY,
     "copy between files and tokens"},
    {"ping", verb_ping, "HOST:PORT", OPTION_COUNT, "a round trip from this node's daemon to another"},
    {"reload", verb_reload, "", 0, "have the daemon read its settings again"},
    {"log-level", verb_log_level, "[LEVEL]", 0, "show or set it: error, warning, info or debug"},
    {"kick", verb_kick, "CLIENT", 0, "end a client's requests and connection for good"},
    {"drain", verb_drain, "RAIL", 0, "move the traffic off a rail"},
    {"undrain", verb_drain, "RAIL", 0, "let it back"},
    {"keygen", verb_keygen, "FILE", 0, "write a new cluster key, mode 0600"},
    {"rekey", verb_rekey, "add|use|drop FILE", 0,
     "change the cluster key without a pause, in these three steps"},
    {"bench", verb_bench, "[TOKEN]", OPTION_SERVE | OPTION_GPU | OPTION_SIZE | MEASURING_OPTIONS,
     "measure copies with the token's region, which is overwritten, or within this node"},
};

static void print_help(void)
{
    puts("usage: gpurdmactl [--socket PATH] [--json] [VERB]\n\nVerbs:");
    for (const struct verb *verb = verbs; verb < verbs + ARRAY_SIZE(verbs); verb++)
        printf("  %s %-*s %s\n", verb->name, 25 - (int)strlen(verb->name), verb->operand, verb->summary);
    puts("\nOptions:\n"
         "  --socket PATH         default: $GPURDMA_SOCKET, then " DEFAULT_SOCKET "\n"
         "  --json                print the result, or the error, as a JSON object\n"
         "  --help, --version\n"
         "\nOptions of top:\n"
         "  --seconds N           between samples (default 1)\n"
         "  --count N             print so many and end; the default, 1, unless it is live\n"
         "\nOptions of doctor:\n"
         "  --root PATH           read sys, proc and dev there, as where a container has the host's\n"
         "\nOptions of topology:\n"
         "  --dot                 print it for Graphviz\n"
         "\nOptions of explain:\n"
         "  --size SIZE           of the copy; default: what the tokens and files hold, else 64M\n"
         "  --src-piece SIZE      the source is scattered in pieces of this size\n"
         "  --dst-piece SIZE      and so is the destination\n"
         "\nOptions of calibrate:\n"
         "  --folder PATH         also measure a temporary file there\n"
         "  --gpu N               the GPU to measure (default 0, if there is one)\n"
         "  --size SIZE           of the large copies (default 32M)\n"
         "\nOptions of cp:\n"
         "  --size SIZE           default: all of the source from its offset on\n"
         "  --src-offset SIZE     where to start reading\n"
         "  --dst-offset SIZE     where to start writing; the rest of a file is then kept\n"
         "  --durable             succeed only once the bytes are on stable storage\n"
         "  --priority NAME       bulk, normal (the default) or urgent\n"
         "\nOptions of ping:\n"
         "  --count N             how many round trips (default 1)\n"
         "\nOptions of bench:\n"
         "  --serve               offer a region: print its token, and wait until interrupted\n"
         "  --gpu N               use this GPU's memory, not the host's\n"
         "  --size SIZE           of the large copies; default: the token's region, else 64M\n"
         "  --seconds N           for each of the six measurements (default 1)\n"
         "  --channel tcp|verbs   fail rather than use another\n"
         "\nExit status: 0 on success, 1 on failure, 2 for a mistake in the command line.");
}

static int check_usage(const struct verb *verb, const struct options *options, struct failure *failure)
{
    if (options->given & ~verb->options)
        return failure_set(failure, CAUSE_INVALID, "%s does not take --%s", verb->name,
                           option_name(options->given & ~verb->options));
    if (options->operand && !*verb->operand)
        return failure_set(failure, CAUSE_INVALID, "%s takes no argument", verb->name);
    bool takes_two = strchr(verb->operand, ' ');
    if (options->second_operand && !takes_two)
        return failure_set(failure, CAUSE_INVALID, "one argument too many: '%.60s'", options->second_operand);
    if (!(takes_two ? options->second_operand : options->operand) && *verb->operand && *verb->operand != '[')
        return failure_set(failure, CAUSE_INVALID, "%s needs %s", verb->name, verb->operand);
    if (options->size && options->size < sizeof(uint64_t) && verb->run != verb_cp)
        return failure_set(failure, CAUSE_INVALID, "--size takes 8 bytes to 1 TiB for %s", verb->name);
    if ((options->given & OPTION_SERVE) && (options->operand || (options->given & MEASURING_OPTIONS)))
        return failure_set(
            failure, CAUSE_INVALID,
            "a token, --seconds and --channel are for the side that measures, not for --serve");
    return 0;
}

static const struct verb *choose_verb(const struct options *options, struct failure *failure)
{
    struct nearest nearest = {.typed = options->verb};
    for (const struct verb *verb = verbs; verb < verbs + ARRAY_SIZE(verbs); verb++) {
        if (!strcmp(verb->name, options->verb))
            return check_usage(verb, options, failure) ? NULL : verb;
        nearest_offer(&nearest, verb->name);
    }
    failure_set(failure, CAUSE_INVALID, "unknown verb '%.60s'; the nearest is '%s'", options->verb,
                nearest.word);
    return NULL;
}

static void print_failure(const struct options *options, int error, struct failure *failure)
{
    text_clean(failure->text, sizeof(failure->text), failure->text);
    if (!options->json) {
        fprintf(stderr, "gpurdmactl: %s\n", failure->text);
        return;
    }
    json_t *report = json_pack("{ss ss?}", "error", failure->text, "errno", strerrorname_np(-error));
    print_json(report);
    json_decref(report);
}

static int usage_mistake(const struct options *options, const struct failure *mistake)
{
    struct failure failure;
    print_failure(options, failure_set(&failure, CAUSE_INVALID, "%s; see 'gpurdmactl --help'", mistake->text),
                  &failure);
    return EXIT_USAGE;
}

static int run(int argc, char **argv)
{
    struct options options;
    struct failure failure = {0};
    if (options_parse(argc, argv, &options, &failure))
        return usage_mistake(&options, &failure);
    if (options.help || !strcmp(options.verb, "help")) {
        print_help();
        return EXIT_SUCCESS;
    }
    if (options.version) {
        puts(options.json ? "{\"version\": \"" GPURDMA_VERSION "\"}" : "gpurdmactl " GPURDMA_VERSION);
        return EXIT_SUCCESS;
    }
    const struct verb *verb = choose_verb(&options, &failure);
    if (!verb)
        return usage_mistake(&options, &failure);
    int error = verb->run(&options, &failure);
    if (error < 0)
        print_failure(&options, error, &failure);
    return error ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    setlocale(LC_CTYPE, "C.UTF-8"); /* for the widths of characters in tables */
    int status = run(argc, argv);
    if (!fflush(stdout) && !ferror(stdout))
        return status;
    fprintf(stderr, "gpurdmactl: cannot write the output: %s\n", strerror(errno));
    return EXIT_FAILURE;
}
