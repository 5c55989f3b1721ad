/* The file that CUDA_DOUBLE_TURNS names. Through it a test makes each CUDA call of a process fail in its
 * turn, one a round, until a round has none left. Calls are told apart by their stacks, so that polling does
 * not make the rounds endless; each place fails at its first visit, and in another round at its second. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define TURN_PLACES_MAX 4096U
#define TURN_VISITS 2U
/* What a call that fails only once returns. The product expects it nowhere. */
#define TURN_ERROR CUDA_ERROR_SYSTEM_NOT_READY
#define TURN_ERROR_NAME "CUDA_ERROR_SYSTEM_NOT_READY"

struct turns {
    /* The test's. It begins a round by clearing `failed`, counting `round` up and setting `armed`. */
    uint32_t round;
    bool armed;
    bool lasting;    /* the failure is a fault of the process */
    uint32_t stride; /* if not 0, only one call in so many fails */

    /* The double's. */
    uint32_t calls;
    char failed[64]; /* the call of this round */
    int32_t pid;     /* of the latest caller, and all that it has of CUDA: */
    uint64_t objects;
    struct turn_place {
        uint64_t stack;
        uint32_t round, visits, failures;
    } places[TURN_PLACES_MAX];
};
