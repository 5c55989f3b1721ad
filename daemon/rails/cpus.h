/* The CPUs of the engine and of the rails' threads. */
#pragma once

#include <sched.h>

#include "daemon/node.h"
#include "proto/cause.h"

/* "4-7,12". Needs no lock. */
bool cpus_parse(const char *text, cpu_set_t *cpus);
bool cpus_want_threads(const struct node *node);
int cpus_place_engine(struct node *node, struct failure *failure);
/* Names it, and gives it those of the engine's CPUs that are near the rail, or all of them if too few are. */
void cpus_place_rail_thread(const struct node *node, unsigned rail, pthread_t thread);
