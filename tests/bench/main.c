/* Prints gpurdma beside its peers, one row a target. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/bare_gpu.h"
#include "tests/bench/table.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scratch.h"

#define GUEST_LIMIT_MS 600000

static const struct {
    const char *group;
    const struct rows *rows;
} parts[] = {
    // clang-format off
    {"copy", &copy_rows},
    {"copy", &verbs_rows},
    {"copy", &idle_rows},
    {"copy", &gpu_rows},
    {"planner", &layout_rows},
    {"planner", &priority_rows},
    {"planner", &file_rows},
    {"planner", &choice_rows},
    {"planner", &gpu_layout_rows},
    {"messages", &small_message_rows},
    {"kernel", &kernel_rows},
    {"collectives", &collective_rows},
    {"service", &service_rows},
    {"messages", &large_message_rows},
    {"service", &rail_rows},
    {"service", &scaling_rows},
    // clang-format on
};

struct choices {
    struct method method;
    const char *group, *only;
    const char *guest_script;
    bool gpu_only, list;
};

static _Noreturn void usage(FILE *out, int status)
{
    fputs("usage: bench [OPTION]... [GROUP]\n"
          "  --only TEXT      the rows whose work contains TEXT, or the one that equals it\n"
          "  --gpu            the rows that need a GPU\n"
          "  --guests SCRIPT  also run the guest rows, through scripts/guest\n"
          "  --pairs N        how many pairs to measure, 1 to 99; a verdict takes 5, the default\n"
          "  --pinned         leave out the unpinned runs\n"
          "  --verbose        print every measurement to standard error\n"
          "  --rehearse       do and check a little of each row's work, also on the CUDA double; no figures\n"
          "  --list           name the rows\n"
          "UCX is taken from $UCX_PREFIX, else PATH, else the build folder. A missed target leaves the\n"
          "status 0; work that fails or gives wrong bytes makes it 1.\n",
          out);
    exit(status);
}

static unsigned parse_pairs(const char *text)
{
    char *end;
    long pairs = strtol(text, &end, 10);
    if (*end || pairs < 1 || pairs > PAIRS_MAX)
        usage(stderr, 2);
    return pairs;
}

static struct choices parse_arguments(int argc, char **argv)
{
    static const struct option options[] = {
        {"only", required_argument, NULL, 'o'},   {"gpu", no_argument, NULL, 'g'},
        {"guests", required_argument, NULL, 'G'}, {"pairs", required_argument, NULL, 'n'},
        {"pinned", no_argument, NULL, 'p'},       {"verbose", no_argument, NULL, 'v'},
        {"rehearse", no_argument, NULL, 'r'},     {"list", no_argument, NULL, 'l'},
        {"help", no_argument, NULL, 'h'},         {0},
    };
    struct choices choices = {.method.pairs = PAIRS_DEFAULT};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == 'h' || option == '?')
            usage(option == 'h' ? stdout : stderr, option == 'h' ? 0 : 2);
        if (option == 'o')
            choices.only = optarg;
        if (option == 'G')
            choices.guest_script = optarg;
        if (option == 'n')
            choices.method.pairs = parse_pairs(optarg);
        choices.gpu_only |= option == 'g';
        choices.list |= option == 'l';
        choices.method.pinned_only |= option == 'p';
        choices.method.verbose |= option == 'v';
        choices.method.rehearsal |= option == 'r';
    }
    if (argc - optind > 1)
        usage(stderr, 2);
    choices.group = argv[optind];
    if (choices.method.rehearsal)
        choices.method.pairs = 1;
    return choices;
}

static void check_group(const char *group)
{
    const char *known = "";
    for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
        if (strcmp(parts[i].group, group) == 0)
            return;
        if (!strstr(known, parts[i].group))
            known = scoped_text("%s %s", known, parts[i].group);
    }
    fprintf(stderr, "bench: there is no group '%s'; choose from:%s; or run make bench B=python\n", group,
            known);
    exit(2);
}

/* Returns the chosen rows, ended by NULL. */
static const struct row **choose_rows(const struct choices *choices)
{
    size_t total = 0, count = 0;
    for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
        total += parts[i].rows->count;
    const struct row **chosen = scoped_alloc((total + 1) * sizeof(void *));
    for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
        if (choices->group && strcmp(parts[i].group, choices->group) != 0)
            continue;
        for (size_t j = 0; j < parts[i].rows->count; j++) {
            const struct row *row = &parts[i].rows->rows[j];
            if ((choices->gpu_only && row->place != ON_GPU) || !strstr(row->title, choices->only ?: ""))
                continue;
            if (choices->only && strcmp(row->title, choices->only) == 0) {
                chosen[0] = row;
                chosen[1] = NULL;
                return chosen;
            }
            chosen[count++] = row;
        }
    }
    return chosen;
}

static bool in_guest(void)
{
    return getenv("GUEST_ADDR0");
}

/* Runs this program in a guest, where it prints the row and no heading. */
static void measure_in_guest(const struct row *row, const struct choices *choices)
{
    const struct method *method = &choices->method;
    const char *const *command =
        WORDS(choices->guest_script, "one", "--timeout", scoped_text("%d", GUEST_LIMIT_MS / 1000), "--",
              beside_program("bench"), "--only", row->title, "--pairs", scoped_text("%u", method->pairs));
    command = words_join(command, method->rehearsal ? WORDS("--rehearse") : NULL);
    command = words_join(command, method->pinned_only ? WORDS("--pinned") : NULL);
    command = words_join(command, method->verbose ? WORDS("--verbose") : NULL);
    struct process *guest = process_start(command, NULL);
    wait_within(2 * GUEST_LIMIT_MS, process_has_ended(guest));
    if (guest->status != 0)
        fail_because("the guest ended with status %d", guest->status);
    fputs(file_text(guest->log), stdout);
}

static const char *gpu_obstacle(const struct method *method)
{
    if (gpu_problem())
        return gpu_problem();
    return gpu_is_double() && !method->rehearsal ? "the CUDA double says nothing about speed" : NULL;
}

static void run_row(const struct row *row, const struct choices *choices)
{
    const char *obstacle = row->place == ON_GPU ? gpu_obstacle(&choices->method) : NULL;
    if (obstacle)
        print_not_measured(row, obstacle);
    else if (row->place != IN_GUEST || in_guest())
        measure_row(row, &choices->method);
    else if (choices->guest_script)
        measure_in_guest(row, choices);
    else
        print_not_measured(row, "make bench GUESTS=1 runs it");
}

/* UCX spins and so suffers more from a busy machine than gpurdma does, which would flatter the ratios. */
static void warn_if_busy(void)
{
    double load;
    if (getloadavg(&load, 1) == 1 && load > (double)sysconf(_SC_NPROCESSORS_ONLN) / 2)
        printf("The load average is %.1f; other work on this machine distorts the figures.\n", load);
}

int main(int argc, char **argv)
{
    struct choices choices = parse_arguments(argc, argv);
    if (choices.group)
        check_group(choices.group);
    const struct row **rows = choose_rows(&choices);
    if (!*rows) {
        fputs("bench: no row matches; --list names them\n", stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!choices.list && !in_guest()) {
        warn_if_busy();
        print_heading();
    }
    for (; *rows; rows++) {
        if (choices.list)
            puts((*rows)->title);
        else
            run_row(*rows, &choices);
    }
    cleanup_to(0);
    return 0;
}
