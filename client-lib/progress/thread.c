/* The progress thread, which drives while the program does not, and the threads that do the chores. */
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client-lib/progress/drive.h"
#include "client-lib/progress/retire.h"

#define EVENTS_MAX 64
#define STAND_BY_MS_MAX 4
#define UNPOLLED_MAX 4 /* times in a row that a program may be found to look but not to poll */

struct chore_thread {
    struct progress *progress;
    struct list chores;
    sem_t due;
    pthread_t thread;
    bool started;
};

struct progress_threads {
    pthread_t driving;
    bool has_driving;
    struct chore_thread choring, gpu_choring;
    int epoll, wake;
    bool roused;
    uint64_t sleep_until;
    struct fd_watch inner_queue;
    struct fd_watch **watches; /* by descriptor, since an event can outlive its watch */
    size_t watch_capacity;
};

int progress_watch(struct progress *progress, struct fd_watch *watch)
{
    struct progress_threads *threads = progress->threads;
    if ((size_t)watch->fd >= threads->watch_capacity) {
        size_t capacity = 2 * (size_t)watch->fd + 16;
        struct fd_watch **watches = reallocarray(threads->watches, capacity, sizeof(struct fd_watch *));
        if (!watches)
            return fail_memory();
        while (threads->watch_capacity < capacity)
            watches[threads->watch_capacity++] = NULL;
        threads->watches = watches;
    }
    struct epoll_event event = {.events = EPOLLIN | EPOLLRDHUP | EPOLLET, .data.fd = watch->fd};
    if (epoll_ctl(threads->epoll, EPOLL_CTL_ADD, watch->fd, &event) < 0)
        return fail_system(errno, "watch a descriptor");
    threads->watches[watch->fd] = watch;
    return 0;
}

void progress_unwatch(struct progress *progress, struct fd_watch *watch)
{
    struct progress_threads *threads = progress->threads;
    if ((size_t)watch->fd >= threads->watch_capacity || threads->watches[watch->fd] != watch)
        return;
    epoll_ctl(threads->epoll, EPOLL_CTL_DEL, watch->fd, NULL);
    threads->watches[watch->fd] = NULL;
}

void progress_rouse_thread(struct progress *progress)
{
    struct progress_threads *threads = progress->threads;
    progress->armed = false;
    if (!threads->roused && threads->sleep_until)
        eventfd_write(threads->wake, 1);
    threads->roused = true;
}

void alarm_set(struct progress *progress, struct alarm *alarm, uint64_t when)
{
    struct progress_threads *threads = progress->threads;
    heap_insert(&progress->alarms, &alarm->node, when);
    if (when < threads->sleep_until) {
        threads->sleep_until = when;
        eventfd_write(threads->wake, 1);
    }
}

void alarm_clear(struct progress *progress, struct alarm *alarm)
{
    heap_remove(&progress->alarms, &alarm->node);
}

static bool fire_alarms(struct progress *progress, uint64_t now)
{
    bool fired = false;
    for (struct heap_node *due; (due = heap_take_up_to(&progress->alarms, now)); fired = true) {
        struct alarm *alarm = container_of(due, struct alarm, node);
        alarm->fire(alarm);
    }
    return fired;
}

/* Gives up the lock for at most timeout_ms (-1: no limit). Returns whether a watch or an alarm fired. */
static bool await_events(struct progress *progress, int timeout_ms)
{
    struct progress_threads *threads = progress->threads;
    uint64_t now = clock_now();
    uint64_t until = timeout_ms < 0 ? UINT64_MAX : now + (uint64_t)timeout_ms * MILLISECOND;
    if (progress->alarms.least && progress->alarms.least->key < until) {
        until = MAX(progress->alarms.least->key, now);
        timeout_ms = (int)MIN((until - now + MILLISECOND - 1) / MILLISECOND, INT32_MAX);
    }
    threads->sleep_until = timeout_ms ? until : 0;
    progress_unlock(progress);
    struct epoll_event events[EVENTS_MAX];
    int count = epoll_wait(threads->epoll, events, EVENTS_MAX, timeout_ms);
    progress_lock(progress);
    threads->sleep_until = 0;

    bool fired = false;
    for (int i = 0; i < count; i++) {
        size_t fd = (size_t)events[i].data.fd;
        struct fd_watch *watch = fd < threads->watch_capacity ? threads->watches[fd] : NULL;
        if (watch)
            watch->ready(watch, events[i].events);
        fired |= watch != NULL;
    }
    return fire_alarms(progress, clock_now()) || fired;
}

/* Until the drivers are armed, or the program has taken over. */
static void drive(struct progress *progress)
{
    struct spin *spin = &progress_client(progress)->requests.spin;
    uint32_t looks = progress->looks + progress->polls;
    uint64_t busy_at = clock_now(), events_at = busy_at;
    while (!progress->quit) {
        progress->armed = progress->threads->roused = false;
        bool worked = progress_drive(progress);
        uint64_t now = clock_now();
        if (progress->looks + progress->polls != looks && !progress->sleepers && !progress->handed_over)
            return;
        if (worked)
            busy_at = now;
        else if ((now - busy_at >= YIELD_TIME || !spin_pays(spin, now)) && progress_arm(progress))
            return;
        if (now - events_at >= MILLISECOND) {
            events_at = now;
            await_events(progress, 0);
        } else if (worked) {
            progress_let_others_in(progress);
        } else {
            progress_unlock(progress);
            progress_give_way(spin, busy_at, now);
            progress_lock(progress);
        }
    }
}

/* While the program polls, nothing is armed, so that nobody makes system calls to wake this thread. It then
 * only looks in now and again, to see whether the program has gone on to other things, or only
 * waits for what is over already. */
static void *driving_thread(void *argument)
{
    struct progress *progress = argument;
    progress_lock(progress);
    for (int stand_by_ms = 1, unpolled = 0; !progress->quit;) {
        uint32_t looks = progress->looks, polls = progress->polls;
        bool fired = await_events(progress, progress->threads->roused ? 0
                                            : progress->armed         ? -1
                                                                      : stand_by_ms);
        unpolled = progress->polls == polls ? unpolled + 1 : 0;
        bool neglected = unpolled >= (progress->looks == looks ? 1 : UNPOLLED_MAX);
        if (fired || progress->threads->roused || (!progress->armed && neglected)) {
            drive(progress);
            stand_by_ms = 1;
            unpolled = 0;
        } else {
            stand_by_ms = MIN(stand_by_ms + 1, STAND_BY_MS_MAX);
        }
    }
    progress_unlock(progress);
    return NULL;
}

static void *choring_thread(void *argument)
{
    struct chore_thread *own = argument;
    for (bool quit = false; !quit;) {
        while (sem_wait(&own->due) < 0)
            continue;
        progress_lock(own->progress);
        struct chore *chore = list_pop(&own->chores, struct chore, link);
        quit = !chore && own->progress->quit;
        progress_unlock(own->progress);
        if (chore)
            chore->run(chore);
    }
    return NULL;
}

static int chores_start(struct chore_thread *own, struct progress *progress, const char *name)
{
    if (own->started)
        return 0;
    own->progress = progress;
    list_init(&own->chores);
    sem_init(&own->due, 0, 0);
    int status = thread_start(&own->thread, name, choring_thread, own);
    own->started = status == 0;
    return status;
}

static void chores_add(struct chore_thread *own, struct chore *chore)
{
    list_append(&own->chores, &chore->link);
    sem_post(&own->due);
}

static void chores_finish(struct chore_thread *own)
{
    if (!own->started)
        return;
    sem_post(&own->due);
    pthread_join(own->thread, NULL);
}

void progress_add_chore(struct progress *progress, struct chore *chore)
{
    chores_add(&progress->threads->choring, chore);
}

/* In a process that may have no more threads, the other one has to do. */
void progress_add_gpu_chore(struct progress *progress, struct chore *chore)
{
    struct progress_threads *threads = progress->threads;
    bool has_own = chores_start(&threads->gpu_choring, progress, "gpurdma-gpu") == 0;
    chores_add(has_own ? &threads->gpu_choring : &threads->choring, chore);
}

static void drain_inner_queue(struct fd_watch *watch, uint32_t events)
{
    (void)events;
    queue_drain(watch->fd);
}

void progress_init(struct progress *progress)
{
    list_init(&progress->drivers);
    locals_init(&progress->locals);
}

static void free_threads(struct progress_threads *threads)
{
    if (!threads)
        return;
    if (threads->epoll >= 0)
        close(threads->epoll);
    if (threads->wake >= 0)
        close(threads->wake);
    free(threads->watches);
    free(threads);
}

static int make_threads(struct progress *progress, int inner_fd)
{
    struct progress_threads *threads = calloc(1, sizeof(*threads));
    if (!threads)
        return fail_memory();
    progress->threads = threads;
    threads->inner_queue = (struct fd_watch){inner_fd, drain_inner_queue};
    threads->epoll = epoll_create1(EPOLL_CLOEXEC);
    threads->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    /* Edge-triggered, so it need never be read. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.fd = threads->wake};
    int status = threads->epoll < 0 || threads->wake < 0 ||
                         epoll_ctl(threads->epoll, EPOLL_CTL_ADD, threads->wake, &event) < 0
                     ? fail_system(errno, "create the progress thread's descriptors")
                     : progress_watch(progress, &threads->inner_queue);
    if (status < 0) {
        free_threads(threads);
        progress->threads = NULL;
    }
    return status;
}

/* After a failure, the next call goes on from there. */
static int start_threads(struct progress *progress, int inner_fd)
{
    int status = progress->threads ? 0 : make_threads(progress, inner_fd);
    if (status < 0)
        return status;
    struct progress_threads *threads = progress->threads;
    if (!threads->has_driving &&
        (status = thread_start(&threads->driving, "gpurdma-drive", driving_thread, progress)) < 0)
        return status;
    threads->has_driving = true;
    if ((status = chores_start(&threads->choring, progress, "gpurdma-chores")) < 0)
        return status;
    __atomic_store_n(&progress->started, true, __ATOMIC_RELEASE);
    progress->news = true; /* threads that wait for the rings alone have more to wait for now */
    return 0;
}

int progress_start(gpurdma_client *client)
{
    struct progress *progress = &client->progress;
    if (progress_is_started(progress))
        return 0;
    int inner_fd = gpurdma_queue_fd(&client->requests.queues[INNER_QUEUE]);
    if (inner_fd < 0)
        return inner_fd;
    progress_lock(progress);
    int status = start_threads(progress, inner_fd);
    progress_unlock(progress);
    return status;
}

static struct driver *newest_driver(struct progress *progress)
{
    progress_lock(progress);
    struct driver *driver =
        list_empty(&progress->drivers) ? NULL : container_of(progress->drivers.prev, struct driver, link);
    progress_unlock(progress);
    return driver;
}

void progress_stop(struct progress *progress)
{
    struct progress_threads *threads = progress->threads;
    if (!threads)
        return;
    for (struct driver *driver; (driver = newest_driver(progress));)
        driver->close(driver);
    progress_lock(progress);
    progress->quit = true;
    eventfd_write(threads->wake, 1);
    progress_unlock(progress);
    chores_finish(&threads->gpu_choring);
    chores_finish(&threads->choring);
    if (threads->has_driving)
        pthread_join(threads->driving, NULL);
}

void progress_free(struct progress *progress)
{
    free_threads(progress->threads);
    locals_free(&progress->locals);
}
