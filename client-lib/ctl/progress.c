#include "client-lib/ctl/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "proto/number.h"

#define REDRAW_INTERVAL (100 * MILLISECOND)
#define BAR_MAX 40
#define FIGURES_WIDTH 58

static int terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

static void format_time_left(char *text, size_t size, uint64_t bytes, double rate)
{
    uint64_t seconds = rate > 0 ? (uint64_t)MIN((double)bytes / rate + 0.5, 1e9) : 0;
    if (rate > 0)
        snprintf(text, size, "%" PRIu64 ":%02" PRIu64, seconds / 60, seconds % 60);
    else
        snprintf(text, size, "-:--");
}

static void draw(struct progress *progress, uint64_t done)
{
    progress->drawn = clock_now();
    double rate = (double)done * SECOND / (double)MAX(progress->drawn - progress->began, 1);
    char moved[16], total[16], speed[16], left[32], bar[BAR_MAX + 1] = "", line[192];
    format_size(moved, sizeof(moved), (double)done);
    format_size(total, sizeof(total), (double)progress->total);
    format_size(speed, sizeof(speed), rate);
    format_time_left(left, sizeof(left), progress->total - done, rate);

    int columns = terminal_columns(), width = MAX(0, MIN(columns - FIGURES_WIDTH, BAR_MAX));
    memset(bar, '#', done * width / progress->total);
    snprintf(line, sizeof(line), "%3" PRIu64 "%% [%-*s] %9s of %s  %9s/s  %s left",
             done * 100 / progress->total, width, bar, moved, total, speed, left);
    int length = MIN(columns - 1, width + FIGURES_WIDTH); /* a line that wraps could not be redrawn */
    fprintf(stderr, "\r%-*.*s", length, length, line);
}

struct progress progress_start(uint64_t total)
{
    return (struct progress){.shown = total && isatty(STDERR_FILENO), .total = total, .began = clock_now()};
}

void progress_update(struct progress *progress, uint64_t done)
{
    if (progress->shown && clock_now() - progress->drawn >= REDRAW_INTERVAL)
        draw(progress, done);
}

void progress_end(struct progress *progress, uint64_t done)
{
    if (!progress->shown)
        return;
    draw(progress, done);
    fputc('\n', stderr);
}
