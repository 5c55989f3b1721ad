/* Everything for a system test, cmocka included. Helpers fail the case rather than return errors, and what
 * they make is closed, stopped or freed when the case ends.
 *
 *   static void put_arrives(void)
 *   {
 *       struct daemon *a = daemon_start(NULL), *b = daemon_start(NULL);
 *       gpurdma_client *client = client_open(a);
 *       struct buffer *source = buffer_new(client, MEMORY_SHARED, MIB, 1);
 *       struct buffer *target = buffer_new(client_open(b), MEMORY_MALLOC, MIB, 2);
 *       gpurdma_region *far = buffer_attach(client, target, READ_WRITE);
 *       must(copy_now(client, far, 0, source->region, 0, MIB, NULL));
 *       buffer_expect(target, 0, MIB, 1, 0);
 *   }
 *
 *   int main(int argc, char **argv)
 *   {
 *       const struct test_case cases[] = {CASE(put_arrives)};
 *       return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
 *   }
 */
#pragma once

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/buffer.h"
#include "tests/support/cases.h"
#include "tests/support/check.h"
#include "tests/support/child.h"
#include "tests/support/cleanup.h"
#include "tests/support/client.h"
#include "tests/support/daemon.h"
#include "tests/support/matrix.h"
#include "tests/support/owner.h"
#include "tests/support/pattern.h"
#include "tests/support/process.h"
#include "tests/support/relay.h"
#include "tests/support/scene.h"
#include "tests/support/scratch.h"
