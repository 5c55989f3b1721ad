/* The tokens that this client has given out.  */
#pragma once

#include "client-lib/calls.h"
#include "client-lib/region.h"
#include "proto/token.h"

/* These three need the mutex. */

/* The own region that a token's member stands for, or NULL if the token is not live, or is another's. */
gpurdma_region *grants_region(gpurdma_client *client, const struct grant_id *id, uint32_t member);
/* Forgets every grant of which the region is a member. */
void grants_drop_region(gpurdma_region *region);
int grants_restate(gpurdma_client *client);

/* A token for these pieces of own regions alone. Its copies' offsets count from the regions' starts. */
int grant_share_pieces(const struct gpurdma_piece *pieces, size_t count, unsigned access,
                       char token[GPURDMA_TOKEN_MAX]);

/* Sharing and revoking without a wait. `done` is called by the control thread. If they return false, or it is
 * told of a failure, nothing has changed, and the call that waits can be made instead. */
struct grant_call {
    struct call call;
    struct grant *grant;
    char token[GPURDMA_TOKEN_MAX];
    void (*done)(struct grant_call *call, bool succeeded);
};

bool grant_share_soon(struct grant_call *call, const struct gpurdma_piece *pieces, size_t count,
                      unsigned access);
bool grant_revoke_soon(struct grant_call *call, gpurdma_client *client);

/* Parses a caller's token, or sets the last error. */
int token_read(const char *text, struct token *token);
