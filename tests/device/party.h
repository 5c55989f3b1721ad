/* A party is a client with data, notifications and device queues, on which it performs scripts. */
#pragma once

#include <pthread.h>

#include "tests/device/script.h"
#include "tests/support/buffer.h"
#include "tests/support/client.h"

#define PARTY_WORDS 128U

enum { OWN, FAR, FAR_WORDS, OWN_WORDS, PARTY_REGIONS };

#define STEP(what, who, ...)                                                                                 \
    {                                                                                                        \
        .action = DO_##what, .scope = BY_##who, __VA_ARGS__                                                  \
    }
#define SCRIPT(times, ...) (&(struct script){.rounds = (times), .steps = {__VA_ARGS__}})
#define TO_FAR .dst = FAR, .src = OWN, .words = FAR_WORDS
#define EACH(bytes) .size = (bytes), .stride = (bytes)

struct device_party {
    gpurdma_client *client;
    struct buffer *data, *words; /* zeroed */
    gpurdma_region *regions[PARTY_REGIONS];
    gpurdma_device *device;
    struct gpurdma_device_view view;
    bool on_gpu;
};

/* With GPU data a kernel performs its scripts, and else host threads do. */
struct device_party *device_party_new(const struct daemon *daemon, enum memory kind, size_t bytes);
/* Attaches the other's regions, and opens the queues. A depth of 0 is the default. */
void device_party_open(struct device_party *party, const struct device_party *other, unsigned queues,
                       unsigned depth);

struct performance {
    const struct device_party *party;
    struct script script;
    unsigned blocks, threads;
    struct step_result *results;
    void *stream;
    struct host_thread *host_threads;
};

struct performance *performance_start(const struct device_party *party, const struct script *script,
                                      unsigned blocks, unsigned threads);
bool performance_has_ended(struct performance *performance);
struct performance *performance_finish(struct performance *performance);
struct performance *perform(const struct device_party *party, const struct script *script, unsigned blocks,
                            unsigned threads);

/* Every thread that took the step had this status. */
void expect_status(const struct performance *performance, unsigned step, int status);
void expect_success(const struct performance *performance);
/* Of all threads. */
uint64_t sum_of(const struct performance *performance, unsigned step);

/* Each round, the first party's threads fill their bytes and put them with a notification; the second's check
 * them as soon as they see it, and answer. Returns how many words were wrong. */
uint64_t count_stale_words(const struct device_party *sender, const struct device_party *receiver,
                           enum scope scope, unsigned rounds, unsigned blocks, unsigned threads,
                           uint64_t bytes_each);

/* With CUDA. Loading a kernel waits for those that run, so all are loaded at once. */
void kernel_launch(const char *name, unsigned blocks, unsigned threads, void *stream, void **parameters);
void kernels_load(void);

/* The threads' words of the buffer, which lie stride bytes apart, are the pattern's of that round. */
void expect_round(const struct buffer *buffer, size_t offset, size_t count, size_t stride, unsigned round);

/* Runs both ranks of an example from client-lib/examples/kernels, and returns what rank 1 printed. */
const char *run_example(const char *name, const struct daemon *first, const struct daemon *second,
                        const char *const *arguments);
