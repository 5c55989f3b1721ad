/* Which of the valid words somebody meant to type. */
#pragma once

#include <stddef.h>

/* Set typed and zero the rest, then offer each valid word. */
struct nearest {
    const char *typed;
    char word[64];
    size_t distance;
};

void nearest_offer(struct nearest *nearest, const char *word);
