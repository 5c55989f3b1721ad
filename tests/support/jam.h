/* A file whose writes hang. A daemon cannot die in one, so check what was seen only after the jam has ended.
 */
#pragma once

#include "tests/support/daemon.h"

/* Why there can be no jam here, or NULL. */
const char *jam_problem(void);
/* Lasts until cleanup_now(jam), and then writes a zero at the file's start. */
struct jam *jam_start(int fd);
/* Each op that hangs has one. */
unsigned file_threads(const struct daemon *daemon);
