/* The tokens that this client has attached. Everything here needs the mutex. */
#pragma once

#include "client-lib/region.h"
#include "proto/token.h"

struct attachment {
    struct list link;
    struct token token;
    char text[TOKEN_TEXT_MAX];
    uint64_t since; /* CLOCK_MONOTONIC */
    uint32_t unreleased;
    gpurdma_region *regions[]; /* token.count of them, NULL once released */
};

/* Frees the attachment with its last region. */
void attachment_drop_region(gpurdma_region *region);
int attachments_restate(gpurdma_client *client);
