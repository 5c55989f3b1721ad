/* What every fuzzer has. It defines the first three functions, and entry.c connects them to libFuzzer. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "proto/basics.h"

void fuzz_open(void);
/* Calls seed for each input to start from, and checks that they got as far as they are meant to. */
void fuzz_sow(void);
void fuzz_one(const uint8_t *bytes, size_t size);

/* Runs the input, and writes it to the folder in $FUZZ_SEEDS. */
void seed(const void *bytes, size_t size);

#define invariant(condition) ((condition) ? (void)0 : violated(__FILE__, __LINE__, #condition))
_Noreturn void violated(const char *file, int line, const char *condition);

/* Copies the input's front into value, padded with zeros, and moves past it. */
void take(void *value, size_t value_size, const uint8_t **bytes, size_t *size);
/* A memory file of mode 0600 with these contents. The next call replaces them. */
const char *as_file(const void *bytes, size_t size);

/* sandbox.c. The monotonic clock is the fuzzer's own: it moves a little at each reading, and by this. */
void clock_skip(uint64_t nanoseconds);
/* Random bytes repeat themselves after this. */
void random_restart(void);
/* Without the lock: does what was given to the workers, and returns whether there was anything. */
bool workers_catch_up(void);

/* Lines are plain, and every handshake gives this session with a key of zeros. */
#define SESSION_ID 0x5e55
#define KEY_ID 1
