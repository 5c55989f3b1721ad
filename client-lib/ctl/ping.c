#include <stdio.h>

#include "client-lib/ctl/connection.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"

static void print_round_trip(const json_t *answer)
{
    char address[CELL_MAX], node[CELL_MAX], time[CELL_MAX], channels[CELL_MAX];
    format_field(address, answer, "address");
    format_field(node, answer, "node");
    format_field(time, answer, "round_trip_us");
    format_field(channels, answer, "channels");
    printf("%s, node %s: round trip %s us, channels %s\n", address, node, time, channels);
}

static int ping_once(struct connection *connection, const struct options *options, struct failure *failure)
{
    json_t *answer;
    int error = connection_ping(connection, options->operand, &answer, failure);
    if (error)
        return error;
    if (options->json)
        print_json(answer);
    else
        print_round_trip(answer);
    json_decref(answer);
    fflush(stdout);
    return 0;
}

int verb_ping(const struct options *options, struct failure *failure)
{
    struct connection connection;
    int error = connection_open(&connection, options->socket, failure);
    if (error)
        return error;
    for (int i = 0; i < options->count && !error; i++)
        error = ping_once(&connection, options, failure);
    connection_close(&connection);
    return error;
}
