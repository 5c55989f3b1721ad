/* Built without sanitizers, which would take the turn-taking itself for races. */
#include "tests/device/threads.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "tests/cuda/double.h"

#define STACK_BYTES (128 * KIB)
#define THREADS_MAX 1024U
#define NAP_US 30
#define TSAN_WITHOUT_ORDER 1U

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#define IF_PRESENT __attribute__((weak, visibility("default")))
IF_PRESENT void *__tsan_get_current_fiber(void);
IF_PRESENT void *__tsan_create_fiber(unsigned flags);
IF_PRESENT void __tsan_destroy_fiber(void *fiber);
IF_PRESENT void __tsan_switch_to_fiber(void *fiber, unsigned flags);
IF_PRESENT void __tsan_acquire(void *address);
IF_PRESENT void __tsan_release(void *address);
IF_PRESENT void __asan_unpoison_memory_region(const volatile void *address, size_t size);
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

/* Nobody can be more than one round ahead, so each round's results have one of two places. */
struct barrier {
    unsigned members, arrived, round;
    unsigned votes[2];
    uint64_t values[2][WARP_THREADS];
};

struct context {
    void *registers[5];
    void *tsan;
};

struct thread {
    struct block block;
    struct context context;
    unsigned number;
    bool begun, ended, paused;
    const struct barrier *waits_at;
    unsigned round;
};

struct crew {
    struct context scheduler;
    void (*body)(void *const *parameters);
    void *const *parameters;
    struct thread *current;
    struct barrier block, warps[THREADS_MAX / WARP_THREADS];
    char begin, end; /* for ThreadSanitizer to order by */
    unsigned count;
    struct thread threads[];
};

static __thread struct crew *crew;

static void release(void *address)
{
    if (__tsan_release)
        __tsan_release(address);
}

static void acquire(void *address)
{
    if (__tsan_acquire)
        __tsan_acquire(address);
}

static void announce_switch(const struct context *to)
{
    if (to->tsan)
        __tsan_switch_to_fiber(to->tsan, TSAN_WITHOUT_ORDER);
}

/* Unlike swapcontext, the builtins make no system call. */
static __attribute__((noinline, noreturn)) void resume(struct context *to)
{
    announce_switch(to);
    __builtin_longjmp(to->registers, 1);
}

static __attribute__((noinline)) void give_way(void)
{
    if (!__builtin_setjmp(crew->current->context.registers))
        resume(&crew->scheduler);
}

struct block *thread_self(void)
{
    return &crew->current->block;
}

static void open_if_complete(struct barrier *barrier)
{
    if (barrier->arrived && barrier->arrived == barrier->members) {
        barrier->arrived = 0;
        barrier->votes[++barrier->round % 2] = 0;
    }
}

/* Returns the place of the round's results. */
static unsigned meet(struct barrier *barrier, bool orders_memory)
{
    struct thread *self = crew->current;
    unsigned place = barrier->round % 2;
    if (orders_memory)
        release(&barrier->votes[place]);
    self->waits_at = barrier;
    self->round = barrier->round;
    barrier->arrived++;
    open_if_complete(barrier);
    give_way(); /* the last to come too, so that it is not always the first to leave */
    if (orders_memory)
        acquire(&barrier->votes[place]);
    return place;
}

unsigned thread_sync_block(bool vote)
{
    crew->block.votes[crew->block.round % 2] += vote;
    return crew->block.votes[meet(&crew->block, true)];
}

static struct barrier *warp_of(uint32_t lanes)
{
    struct barrier *warp = &crew->warps[crew->current->number / WARP_THREADS];
    if (lanes != ~0U >> (WARP_THREADS - warp->members))
        block_fault(thread_self(), "a warp's operation does not name exactly its lanes");
    return warp;
}

void thread_sync_warp(uint32_t lanes)
{
    meet(warp_of(lanes), true);
}

uint64_t thread_shuffle(uint32_t lanes, uint64_t value, unsigned from)
{
    struct barrier *warp = warp_of(lanes);
    if (from >= warp->members)
        block_fault(thread_self(), "a shuffle reads a lane that does not exist");
    warp->values[warp->round % 2][crew->current->number % WARP_THREADS] = value;
    return warp->values[meet(warp, false)][from];
}

uint32_t thread_ballot(uint32_t lanes, bool vote)
{
    struct barrier *warp = warp_of(lanes);
    warp->votes[warp->round % 2] |= (uint32_t)vote << crew->current->number % WARP_THREADS;
    return warp->votes[meet(warp, false)];
}

void thread_pause(void)
{
    crew->current->paused = true;
    give_way();
}

static _Noreturn void end_thread(struct block *block)
{
    (void)block;
    release(&crew->end);
    crew->current->ended = true;
    crew->block.members--;
    open_if_complete(&crew->block);
    resume(&crew->scheduler);
}

static void begin_thread(void)
{
    acquire(&crew->begin);
    crew->body(crew->parameters);
    end_thread(thread_self());
}

static __attribute__((noinline, noreturn)) void enter(struct thread *thread, char *stack)
{
    ucontext_t context;
    thread->begun = true;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(&context, begin_thread, 0);
    announce_switch(&thread->context);
    setcontext(&context);
    die("cannot start a kernel's thread");
}

static __attribute__((noinline)) void take_turn(struct thread *thread, char *stack)
{
    crew->current = thread;
    thread->paused = false;
    thread->waits_at = NULL;
    if (__builtin_setjmp(crew->scheduler.registers))
        return;
    if (thread->begun)
        resume(&thread->context);
    enter(thread, stack);
}

static bool can_run(const struct thread *thread)
{
    return !thread->ended && (!thread->waits_at || thread->waits_at->round != thread->round);
}

static void schedule(struct block *block, char *stacks)
{
    for (uint32_t shuffle = block->shuffle; crew->block.members && !block_is_doomed(block);) {
        bool ran = false, worked = false;
        shuffle = shuffle * 1664525 + 1013904223;
        for (unsigned i = 0; i < crew->count; i++) {
            unsigned number = ((shuffle >> 16) + (shuffle >> 31 ? i : crew->count - i)) % crew->count;
            if (!can_run(&crew->threads[number]))
                continue;
            take_turn(&crew->threads[number], stacks + number * STACK_BYTES);
            ran = true;
            worked |= !crew->threads[number].paused;
        }
        if (!ran)
            block_report(block, "its threads wait for each other at different barriers");
        else if (!worked)
            usleep(NAP_US);
    }
}

static void hire(const struct block *block, unsigned number)
{
    struct thread *thread = &crew->threads[number];
    struct dimensions size = block->size;
    thread->number = number;
    thread->block = *block;
    thread->block.thread =
        (struct dimensions){number % size.x, number / size.x % size.y, number / size.x / size.y};
    thread->block.leave = end_thread;
    thread->context.tsan = __tsan_create_fiber ? __tsan_create_fiber(0) : NULL;
    crew->warps[number / WARP_THREADS].members++;
}

void threads_run(const struct block *block, void (*body)(void *const *parameters), void *const *parameters)
{
    struct block own = *block;
    unsigned count = block->size.x * block->size.y * block->size.z;
    size_t bytes = count * STACK_BYTES + sizeof(*crew) + count * sizeof(struct thread);
    char *stacks =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED)
        die("no memory for a kernel's threads");
    crew = (struct crew *)(stacks + count * STACK_BYTES);
    crew->body = body;
    crew->parameters = parameters;
    crew->block.members = crew->count = count;
    crew->scheduler.tsan = __tsan_get_current_fiber ? __tsan_get_current_fiber() : NULL;
    for (unsigned number = 0; number < count; number++)
        hire(block, number);

    release(&crew->begin);
    schedule(&own, stacks);
    acquire(&crew->end);

    for (unsigned number = 0; number < count && __tsan_destroy_fiber; number++)
        __tsan_destroy_fiber(crew->threads[number].context.tsan);
    if (__asan_unpoison_memory_region)
        __asan_unpoison_memory_region(stacks, bytes);
    munmap(stacks, bytes);
}
