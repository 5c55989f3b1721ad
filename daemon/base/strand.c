#include "daemon/node.h"

static void run_current(struct work *turn)
{
    struct work *work = container_of(turn, struct strand, turn)->current;
    work->run(work);
}

static void finish_current(struct work *turn);

static void start_next(struct strand *strand)
{
    if (!(strand->current = list_pop(&strand->waiting, struct work, finished.link)))
        return;
    strand->node->workers.busy_strands++;
    work_start(strand->node, &strand->turn, run_current, finish_current);
}

static void finish_current(struct work *turn)
{
    struct strand *strand = container_of(turn, struct strand, turn);
    struct work *work = strand->current;
    strand->node->workers.busy_strands--;
    start_next(strand);
    work->done(work); /* the last may free the strand */
}

void strand_init(struct strand *strand, struct node *node)
{
    *strand = (struct strand){.node = node};
    list_init(&strand->waiting);
}

void strand_start(struct strand *strand, struct work *work, void (*run)(struct work *),
                  void (*done)(struct work *))
{
    work->run = run;
    work->done = done;
    list_append(&strand->waiting, &work->finished.link);
    if (!strand->current)
        start_next(strand);
}
