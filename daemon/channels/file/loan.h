/* A loan is a chunk's first bytes as references to the page cache, in a pipe. TCP sends them from there, and
 * the rest from the chunk's slot, so a cached file is sent without a copy. */
#pragma once

#include "proto/basics.h"

struct node;

/* Zero it to begin. */
struct loan {
    bool allowed;
    bool has_pipe;
    int pipe;       /* the end to read from */
    uint32_t bytes; /* that are in it */
};

/* Lets the next read of a file make the loan, unless too many are about. */
void loan_allow(struct node *node, struct loan *loan);
void loan_end(struct node *node, struct loan *loan);

/* These two need no lock, and can block. */
bool file_can_lend(int fd);
/* Lends as many of the bytes as it can, which may be none. */
void loan_make(struct loan *loan, int fd, uint64_t position, uint64_t bytes);
