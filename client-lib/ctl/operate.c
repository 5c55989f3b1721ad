/* The verbs that steer the daemon, through its admin socket. */
#include <stdio.h>

#include "client-lib/ctl/connection.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"

static int operate(const struct options *options, void (*print)(json_t *answer), struct failure *failure)
{
    struct connection connection;
    int error = connection_open(&connection, options->socket, failure);
    if (error)
        return error;
    json_t *answer;
    error = connection_operate(&connection, options->verb, options->operand, &answer, failure);
    connection_close(&connection);
    if (error)
        return error;
    print_answer(answer, options->json, print);
    return 0;
}

static void print_reload(json_t *answer)
{
    char text[CELL_MAX];
    format_field(text, answer, "changed");
    if (json_array_size(json_object_get(answer, "changed")))
        printf("reloaded; changed: %s\n", text);
    else
        puts("reloaded; no setting changed");
    format_field(text, answer, "needs_restart");
    if (json_array_size(json_object_get(answer, "needs_restart")))
        printf("these keep their old values until a restart: %s\n", text);
}

static void print_level(json_t *answer)
{
    char text[CELL_MAX];
    format_field(text, answer, "log_level");
    puts(text);
}

static void print_kicked(json_t *answer)
{
    char client[CELL_MAX], pid[CELL_MAX], job[CELL_MAX];
    format_field(client, answer, "client");
    format_field(pid, answer, "pid");
    format_field(job, answer, "job");
    printf("kicked client %s (pid %s, job %s)\n", client, pid, job);
}

int verb_reload(const struct options *options, struct failure *failure)
{
    return operate(options, print_reload, failure);
}

int verb_log_level(const struct options *options, struct failure *failure)
{
    return operate(options, print_level, failure);
}

int verb_kick(const struct options *options, struct failure *failure)
{
    return operate(options, print_kicked, failure);
}

int verb_drain(const struct options *options, struct failure *failure)
{
    return operate(options, print_rails, failure);
}
