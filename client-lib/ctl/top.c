/* Rates by job, client, peer and rail, from the differences between the daemon's running totals. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include "client-lib/ctl/connection.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"

#define ENTER_SCREEN "\033[?1049h\033[?25l\033[?7l" /* also hides the cursor, and cuts long lines */
#define LEAVE_SCREEN "\033[?7h\033[?25h\033[?1049l"
#define CLEAR_SCREEN "\033[H\033[J"
#define REQUEST_COLUMNS "bytes_per_s", "requests_per_s", "requests_in_flight", "failed_requests", "bytes"
#define TRAFFIC_COLUMNS "bytes_sent_per_s", "bytes_received_per_s", "bytes_sent", "bytes_received"

static const struct view {
    const char *rows;
    const char *identity[4];
    const char *columns[10];
} views[] = {
    {"jobs", {"job", "uid", "socket_name"}, {"uid", "clients", REQUEST_COLUMNS, "job"}},
    {"clients", {"client"}, {"client", "pid", "uid", REQUEST_COLUMNS, "job"}},
    {"peers", {"node"}, {"peer", "up", TRAFFIC_COLUMNS}},
    {"rails", {"name", "address"}, {"name", "channel", "drained", TRAFFIC_COLUMNS}},
    {"visitors", {"job", "uid", "node"}, {"peer", "uid", "bytes_per_s", "bytes", "job"}},
};

struct top {
    const struct options *options;
    const struct view *view; /* NULL for all */
    bool on_screen, has_keys;
    struct termios terminal;
    json_t *before, *frame;
};

static volatile sig_atomic_t interrupted;

static void interrupt(int number)
{
    (void)number;
    interrupted = true;
}

/* "job" or "jobs". */
static const struct view *find_view(const char *name)
{
    for (const struct view *view = views; view < views + ARRAY_SIZE(views); view++)
        if (strlen(name) + 1 >= strlen(view->rows) && !strncasecmp(name, view->rows, strlen(name)))
            return view;
    return NULL;
}

static double number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static const json_t *find_row(const struct view *view, const json_t *rows, const json_t *row)
{
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *other = json_array_get(rows, i);
        const char *const *key = view->identity;
        while (*key && json_equal(json_object_get(row, *key), json_object_get(other, *key)))
            key++;
        if (!*key)
            return other;
    }
    return NULL;
}

static void add_rates(json_t *row, const json_t *before, double seconds)
{
    static const char *const totals[] = {"bytes", "requests", "failed_requests", "bytes_sent",
                                         "bytes_received"};
    for (size_t i = 0; i < ARRAY_SIZE(totals); i++) {
        char key[40];
        double gain = number(row, totals[i]) - number(before, totals[i]);
        snprintf(key, sizeof(key), "%s_per_s", totals[i]);
        if (json_object_get(row, totals[i]))
            json_object_set_new(row, key, json_real(MAX(gain, 0) / seconds));
    }
}

static int busier_first(const void *left, const void *right)
{
    static const char *const keys[][2] = {{"bytes_per_s", "bytes_sent_per_s"},
                                          {"requests_per_s", "bytes_received_per_s"},
                                          {"clients", "up"},
                                          {"bytes", "bytes_sent"}};
    const json_t *a = *(json_t *const *)left, *b = *(json_t *const *)right;
    for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
        double difference =
            number(b, keys[i][0]) + number(b, keys[i][1]) - number(a, keys[i][0]) - number(a, keys[i][1]);
        if (difference != 0)
            return difference > 0 ? 1 : -1;
    }
    return 0;
}

static json_t *rated_rows(const struct view *view, const json_t *now, const json_t *before, double seconds)
{
    const json_t *rows = json_object_get(now, view->rows);
    size_t count = json_array_size(rows);
    json_t **order = calloc(count + 1, sizeof(json_t *)), *sorted = json_array();
    if (!order)
        return sorted;
    for (size_t i = 0; i < count; i++) {
        order[i] = json_array_get(rows, i);
        add_rates(order[i], find_row(view, json_object_get(before, view->rows), order[i]), seconds);
    }
    qsort(order, count, sizeof(json_t *), busier_first);
    for (size_t i = 0; i < count; i++)
        json_array_append(sorted, order[i]);
    free(order);
    return sorted;
}

/* There is no frame after the first sample, nor after a restart of the daemon, whose totals begin anew. */
static int sample(struct top *top, struct failure *failure)
{
    json_t *now;
    int error = connection_ask(top->options->socket, "usage", &now, failure);
    json_decref(top->frame);
    top->frame = NULL;
    if (error)
        return error;
    double seconds = (number(now, "clock_ns") - number(top->before, "clock_ns")) / SECOND;
    if (seconds > 0 &&
        json_equal(json_object_get(now, "started_ns"), json_object_get(top->before, "started_ns"))) {
        top->frame = json_pack("{sf sO?}", "seconds", seconds, "omitted", json_object_get(now, "omitted"));
        for (const struct view *view = views; view < views + ARRAY_SIZE(views); view++)
            json_object_set_new(top->frame, view->rows, rated_rows(view, now, top->before, seconds));
    }
    json_decref(top->before);
    top->before = now;
    return 0;
}

static void print_view(const struct view *view, const json_t *frame, size_t room)
{
    json_t *rows = json_copy(json_object_get(frame, view->rows));
    size_t count = json_array_size(rows);
    while (json_array_size(rows) > room)
        json_array_remove(rows, json_array_size(rows) - 1);
    printf(count > room ? "\n%s: %zu, of which the busiest\n" : "\n%s: %zu\n", view->rows, count);
    if (count)
        print_table(rows, view->columns, "");
    json_decref(rows);
}

static void print_frame(const struct top *top, const struct failure *trouble)
{
    size_t room = SIZE_MAX;
    struct winsize window;
    if (top->on_screen) {
        int lines = ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_row ? window.ws_row : 24;
        int each = (lines - 2) / (top->view ? 1 : (int)ARRAY_SIZE(views)) - 3;
        room = (size_t)MAX(each, 1);
        puts(CLEAR_SCREEN
             "gpurdmactl top    j jobs   c clients   p peers   r rails   v visitors   a all   q quit");
        print_line(trouble->cause ? trouble->text : "");
    }
    json_t *shown = json_copy(top->frame);
    for (const struct view *view = views; shown && view < views + ARRAY_SIZE(views); view++) {
        if (top->view && top->view != view)
            json_object_del(shown, view->rows);
        else if (!top->options->json)
            print_view(view, shown, room);
    }
    if (shown && top->options->json)
        print_json(shown);
    json_decref(shown);
    fflush(stdout);
}

static void take_key(struct top *top, char key)
{
    interrupted |= key == 'q';
    if (key == 'a')
        top->view = NULL;
    for (const struct view *view = views; view < views + ARRAY_SIZE(views); view++)
        if (key == view->rows[0])
            top->view = view;
}

static void await_next(struct top *top, const struct failure *trouble)
{
    uint64_t until = clock_now() + (uint64_t)(top->options->seconds * SECOND);
    for (uint64_t now; !interrupted && (now = clock_now()) < until;) {
        struct pollfd input = {top->has_keys ? STDIN_FILENO : -1, POLLIN, 0};
        char key;
        if (poll(&input, 1, (int)((until - now) / MILLISECOND) + 1) <= 0)
            continue;
        if (read(STDIN_FILENO, &key, 1) != 1) {
            interrupted = true;
            return;
        }
        take_key(top, key);
        print_frame(top, trouble);
    }
}

static void enter_screen(struct top *top)
{
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    for (size_t i = 0; i < ARRAY_SIZE(endings); i++)
        sigaction(endings[i], &(struct sigaction){.sa_handler = interrupt}, NULL);
    signal(SIGTSTP, SIG_IGN); /* the shell would be left with this screen */
    top->on_screen = true;
    top->has_keys = tcgetattr(STDIN_FILENO, &top->terminal) == 0;
    struct termios keys = top->terminal;
    keys.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    keys.c_cc[VMIN] = 1;
    if (top->has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    fputs(ENTER_SCREEN, stdout);
}

/* It goes on while the daemon is away. */
static void run_live(struct top *top)
{
    struct failure trouble = {0};
    enter_screen(top);
    while (!interrupted) {
        print_frame(top, &trouble);
        await_next(top, &trouble);
        if (!interrupted && sample(top, &trouble) == 0)
            trouble.cause = CAUSE_NONE;
    }
    fputs(LEAVE_SCREEN, stdout);
    if (top->has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &top->terminal);
}

static int run_counted(struct top *top, struct failure *failure)
{
    int error = 0;
    for (int shown = 0; !error && shown < top->options->count && !ferror(stdout);
         shown += top->frame != NULL) {
        await_next(top, failure);
        error = sample(top, failure);
        print_frame(top, failure);
    }
    return error;
}

int verb_top(const struct options *options, struct failure *failure)
{
    struct top top = {options, .view = options->operand ? find_view(options->operand) : NULL};
    if (options->operand && !top.view)
        return failure_set(failure, CAUSE_INVALID,
                           "top takes job, client, peer, rail or visitor, not '%.60s'", options->operand);
    const char *terminal = getenv("TERM");
    bool live = isatty(STDOUT_FILENO) && terminal && strcmp(terminal, "dumb") != 0 && !options->json &&
                !(options->given & OPTION_COUNT);
    int error = sample(&top, failure);
    if (!error && live)
        run_live(&top);
    else if (!error)
        error = run_counted(&top, failure);
    json_decref(top.before);
    json_decref(top.frame);
    return error;
}
