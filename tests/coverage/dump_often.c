/* The agent always ends by being killed, so for make coverage it writes its counts as it goes. */
#include <pthread.h>
#include <unistd.h>

#define INTERVAL_US 100000

void __gcov_dump(void);
void __gcov_reset(void);

static void *dump_often(void *unused)
{
    for (;;) {
        usleep(INTERVAL_US);
        __gcov_dump();
        __gcov_reset();
    }
    return unused;
}

__attribute__((constructor)) static void start_dumping(void)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, dump_often, NULL) == 0)
        pthread_detach(thread);
}
