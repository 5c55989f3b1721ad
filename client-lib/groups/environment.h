/* What torchrun, mpirun and Slurm tell a process about its job. */
#pragma once

#include <gpurdma.h>

#include "proto/token.h"

struct launch {
    int rank, size;
    char name[ADDRESS_MAX + GPURDMA_NAME_MAX]; /* for gpurdma_group_join */
};

/* Rank 0's daemon is taken to listen on the same port as this node's, which is 0 if it does not listen. */
int launch_from_environment(const char *name, unsigned port, struct launch *launch);
