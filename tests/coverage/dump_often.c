/* The agent always ends by being killed, so for make coverage it writes its counts as it goes. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#define INTERVAL_US 100000

void __gcov_dump(void);
void __gcov_reset(void);

static void *dump_often(void *unused)
{
    for (;;) {
        usleep(INTERVAL_US);
        /* A child writes them: tests freeze the agent, which must not then hold the files' locks. */
        pid_t writer = fork();
        if (writer == 0) {
            __gcov_dump();
            _exit(0);
        }
        if (writer > 0) {
            __gcov_reset();
            waitpid(writer, NULL, 0);
        }
    }
    return unused;
}

__attribute__((constructor)) static void start_dumping(void)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, dump_often, NULL) == 0)
        pthread_detach(thread);
}
