/* The tokens that this client has given out. Everything here needs the mutex. */
#pragma once

#include "client-lib/region.h"
#include "proto/token.h"

/* The own region that a token's member stands for, or NULL if the token is not live, or is another's. */
gpurdma_region *grants_region(gpurdma_client *client, const struct grant_id *id, uint32_t member);
/* Forgets every grant of which the region is a member. */
void grants_drop_region(gpurdma_region *region);
int grants_restate(gpurdma_client *client);

/* Parses a caller's token, or sets the last error. Needs no lock. */
int token_read(const char *text, struct token *token);
