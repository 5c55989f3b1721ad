/* Another process can order two threads of this one, as the daemon orders a staged server against those that
 * submit and wait. ThreadSanitizer cannot see that, so it is told where word leaves this process and comes
 * back. */
#pragma once

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#include <unistd.h>
/* Any address will do that the program and the library both know. */
#define process_order_release() __tsan_release(&environ)
#define process_order_acquire() __tsan_acquire(&environ)
#else
#define process_order_release() ((void)0)
#define process_order_acquire() ((void)0)
#endif
