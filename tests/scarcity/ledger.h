/* The memory that scarcity.so shares with the test that steers it. Each program has its own, in the file
 * $TEST_SCARCITY.PROGRAM. */
#pragma once

#include "proto/basics.h"

#define LEDGER_VARIABLE "TEST_SCARCITY"
#define LEDGER_SITES 1024

/* The code whose calls fail, and whose memory is counted. Besides the product, these are the libraries whose
 * failures it has to handle. */
static const char *const watched_modules[] = {"gpurdmad",      "gpurdma-agent", "libgpurdma",
                                              "libprotobuf-c", "libevent_core", "libevent_openssl"};

/* A site is a call's place: its module's index, above its offset there. It is never 0. */
#define SITE_MODULE_SHIFT 32

struct ledger {
    int64_t countdown;   /* the call that takes it to 0 fails */
    uint64_t lasts_ns;   /* and so does every call for this long */
    uint64_t ends_at;    /* clock_now() */
    uint64_t first_site; /* of the first call that failed, or 0 */
    struct {
        uint64_t site;
        int64_t blocks; /* allocated there, and not freed */
    } held[LEDGER_SITES];
};

/* For a program that is linked with scarcity.so. */
__attribute__((visibility("default"))) struct ledger *scarcity_ledger(void);
