#include "tests/bench/table.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/bench/nodes.h"
#include "tests/support/cleanup.h"

#define COLUMNS "%-44s %14s %26s %7s %12s"

static const struct {
    const char *name;
    int decimals;
    bool less_is_better;
} units[] = {
    [MIB_PER_SECOND] = {"MiB/s", 0, false}, [MILLION_PER_SECOND] = {"M/s", 3, false},
    [MICROSECONDS] = {"us", 1, true},       [PERCENT] = {"%", 2, true},
    [WRITES] = {"writes", 3, true},         [NANOSECONDS] = {"ns", 0, true},
    [MEBIBYTES] = {"MiB", 1, true},         [PLAIN_BYTES] = {"B", 0, true},
};

/* NAN where there is no figure. */
struct medians {
    double ours, peers;
    unsigned setting; /* the peer's best */
    const char *note;
};

static int compare_figures(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double quantile(double *figures, unsigned count, double share)
{
    qsort(figures, count, sizeof(*figures), compare_figures);
    double place = share * (count - 1);
    return (figures[(unsigned)floor(place)] + figures[(unsigned)ceil(place)]) / 2;
}

static double median(double *figures, unsigned count)
{
    return quantile(figures, count, 0.5);
}

static bool is_better(const struct row *row, double figure, double other)
{
    return units[row->unit].less_is_better ? figure < other : figure > other;
}

static const char *figure_text(const struct row *row, double figure)
{
    int decimals = units[row->unit].decimals + (row->unit == MIB_PER_SECOND && figure < 100) +
                   2 * (row->unit == MICROSECONDS && figure < 1);
    return isnan(figure) ? "-" : scoped_text("%.*f %s", decimals, figure, units[row->unit].name);
}

static double noted(const struct row *row, const struct method *method, const char *who, double figure)
{
    if (method->verbose && !method->rehearsal)
        fprintf(stderr, "    %s: %s\n", who, figure_text(row, figure));
    return figure;
}

/* Runs the peer at its settings from first up to end, which may be none. */
static struct medians run_series(const struct row *row, const struct method *method, bool pinned,
                                 unsigned first, unsigned end)
{
    double ours[PAIRS_MAX], peers[PEER_SETTINGS_MAX][PAIRS_MAX];
    struct series series = {
        .work = row->work, .pinned = pinned, .rehearsal = method->rehearsal, .note = scoped_alloc(NOTE_MAX)};
    uint64_t mark = cleanup_mark();
    move_to_node(&series, 0);
    series.rig = row->prepare(&series);
    for (unsigned pair = 0; pair < method->pairs; pair++) {
        ours[pair] = noted(row, method, "gpurdma", row->measure(&series));
        for (unsigned setting = first; setting < end; setting++)
            peers[setting][pair] = noted(row, method, scoped_text("%s, setting %u", row->peer->name, setting),
                                         row->peer->measure(&series, setting));
    }
    cleanup_to(mark);
    struct medians medians = {median(ours, method->pairs), NAN, first, series.note};
    for (unsigned setting = first; setting < end; setting++) {
        double figure = median(peers[setting], method->pairs);
        if (setting == first || is_better(row, figure, medians.peers))
            medians = (struct medians){medians.ours, figure, setting, series.note};
    }
    return medians;
}

static const char *target_text(const struct row *row)
{
    if (!row->peer)
        return scoped_text("%c %g %s", units[row->unit].less_is_better ? '<' : '>', row->target,
                           units[row->unit].name);
    return scoped_text("%s %gx", units[row->unit].less_is_better ? "<=" : ">=", row->target);
}

static bool meets_target(const struct row *row, struct medians medians)
{
    if (!row->peer)
        return is_better(row, medians.ours, row->target);
    return !is_better(row, row->target, medians.ours / medians.peers);
}

static void print_line(const struct row *row, const char *title, struct medians medians, const char *verdict)
{
    const char *peers =
        row->peer ? scoped_text("%s %s", row->peer->name, figure_text(row, medians.peers)) : "-";
    double times = medians.ours / medians.peers;
    const char *ratio = isnan(medians.peers) ? "-" : scoped_text("%.*fx", times < 0.1 ? 4 : 2, times);
    const char *ours = figure_text(row, medians.ours);
    if (verdict)
        printf(COLUMNS "  %s\n", title, ours, peers, ratio, target_text(row), verdict);
    else
        printf("%-44s %14s %26s %7s\n", title, ours, peers, ratio);
    if (*medians.note)
        printf("  (%s)\n", medians.note);
}

void print_heading(void)
{
    printf(COLUMNS "\n", "work", "gpurdma", "peer", "ratio", "target");
}

static void print_without_verdict(const struct row *row, struct medians medians, const char *reason)
{
    print_line(row, row->title, medians, "not measured");
    printf("  (%s)\n", reason);
}

void print_not_measured(const struct row *row, const char *reason)
{
    print_without_verdict(row, (struct medians){NAN, NAN, 0, ""}, reason);
}

void measure_row(const struct row *row, const struct method *method)
{
    const char *problem = row->peer && row->peer->problem ? row->peer->problem() : NULL;
    unsigned settings = row->peer && !problem ? MAX(row->peer->settings, 1) : 0;
    struct medians pinned = run_series(row, method, true, 0, settings);
    if (method->rehearsal) {
        print_not_measured(row, problem ?: "rehearsed: the work ran and its bytes were right");
        return;
    }
    if (problem || method->pairs < PAIRS_DEFAULT)
        print_without_verdict(row, pinned, problem ?: "too few pairs for a verdict");
    else
        print_line(row, row->title, pinned, meets_target(row, pinned) ? "met" : "MISSED");
    if (row->peer && !method->pinned_only)
        print_line(row, "  unpinned",
                   run_series(row, method, false, pinned.setting, settings ? pinned.setting + 1 : 0), NULL);
}
