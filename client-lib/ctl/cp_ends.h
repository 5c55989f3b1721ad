/* The two ends of cp, each a file or a token. */
#pragma once

#include <gpurdma.h>

#include "proto/file.h"
#include "proto/token.h"

struct end {
    const char *name; /* as it was typed */
    uint64_t offset;  /* of the copy, in the file or in the token's region */

    gpurdma_region *region; /* NULL for a file from or to which nothing is copied */
    uint64_t start;         /* of the copy, in the region */

    int fd; /* -1 for a token */
    struct file_facts facts;
    bool created;
    struct token token;
};

/* Sets *size, if it is 0, to all that follows the offset. */
int source_open(struct end *source, gpurdma_client *client, uint64_t *size, struct failure *failure);
/* Changes no byte of an existing file, nor its length. */
int destination_open(struct end *destination, const struct end *source, gpurdma_client *client, uint64_t size,
                     bool durable, struct failure *failure);
/* After the copy. With cut, a file then ends where the copy does. */
int destination_finish(const struct end *destination, uint64_t size, bool cut, bool durable,
                       struct failure *failure);
/* After a failure, once the daemon has let go. */
void destination_abandon(const struct end *destination);
void end_close(const struct end *end);
