/* Deals faults from a shuffled deck, so that every kind comes within a minute, and heals each in its time.
 * Faults overlap, but never two on one daemon, agent, relay or client. */
#pragma once

#include "tests/chaos/cluster.h"

struct havoc;

struct havoc *havoc_new(struct cluster *cluster);
/* Strikes once, unless all that the next card could strike is struck already. */
void havoc_strike(struct havoc *havoc);
/* Heals what is due, checks that no daemon has died by itself, and returns how many faults last. */
unsigned havoc_tend(struct havoc *havoc);
uint64_t havoc_count(const struct havoc *havoc, enum fault_kind kind);
