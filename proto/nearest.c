#include "proto/nearest.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "proto/basics.h"

#define LETTERS_MAX 63

/* How many letters must be added, dropped, changed or swapped. */
static size_t edit_distance(const char *from, const char *to)
{
    unsigned char cost[LETTERS_MAX + 1][LETTERS_MAX + 1];
    size_t rows = strnlen(from, LETTERS_MAX), columns = strnlen(to, LETTERS_MAX);
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t best = MAX(i, j);
            if (i && j) {
                bool differ = tolower((unsigned char)from[i - 1]) != tolower((unsigned char)to[j - 1]);
                best = MIN(MIN(cost[i - 1][j], cost[i][j - 1]) + 1, cost[i - 1][j - 1] + differ);
            }
            if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1])
                best = MIN(best, cost[i - 2][j - 2] + 1U);
            cost[i][j] = (unsigned char)best;
        }
    }
    return cost[rows][columns];
}

void nearest_offer(struct nearest *nearest, const char *word)
{
    /* A word that was cut short or had something added is nearer than its letters say. */
    bool contained = strlen(nearest->typed) > 2 && (strcasestr(word, nearest->typed) ||
                                                    (strlen(word) > 2 && strcasestr(nearest->typed, word)));
    size_t distance = edit_distance(nearest->typed, word) * (contained ? 1 : 4);
    if (*nearest->word && distance >= nearest->distance)
        return;
    snprintf(nearest->word, sizeof(nearest->word), "%s", word);
    nearest->distance = distance;
}
