/* Verified traffic between two parties. */
#pragma once

#include "tests/support/party.h"

void party_aim(struct party *party, const struct gpurdma_address *address);

/* A message of one word, with tag 0. The word outlives the request. */
gpurdma_request word_send(const struct party *party, const uint64_t *word);
gpurdma_request word_receive(const struct party *party, uint64_t *word);

struct traffic {
    unsigned count, max_bytes;
    bool may_fail; /* still nothing comes twice or out of order, and each send that succeeds comes */
    unsigned interval;
    void (*disturb)(void *argument); /* before every interval-th send, with many under way */
    void *argument;
};

/* Sends messages of many sizes, and checks each. Returns how many sends failed. */
unsigned parties_stream(const struct party *from, const struct party *to, struct traffic traffic);
