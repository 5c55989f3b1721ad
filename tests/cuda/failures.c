/* The failures that the switches FAIL and TURNS ask for. */
#include "tests/cuda/memory.h"
#include "tests/cuda/turns.h"

#include <execinfo.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define STACK_FRAMES 9
#define PLACE_IN_PAGE 0xfffU /* of an address, what is the same in every process */

/* These fail only on a bad argument or after a fault. */
#define SURE_CALLS                                                                                           \
    "cuGetErrorName,cuCtxPopCurrent,cuThreadExchangeStreamCaptureMode,cuDevicePrimaryCtxRelease,"            \
    "cuMemRelease,cuMemFree,cuMemFreeHost,cuMemUnmap,cuMemAddressFree,cuMemHostUnregister,"                  \
    "cuIpcCloseMemHandle,cuStreamDestroy,cuEventDestroy,cuModuleUnload,cuUserObjectRelease"

/* The entries are NAME=CODE, NAME=CODE@N (the Nth call) or NAME=CODE@N+ (from it on). */
static CUresult listed_failure(const char *name, size_t length)
{
    static long calls[1024]; /* indexed by the entry's place in the list */
    const char *entry = list_lookup(settings()->fail, name, length);
    if (!entry)
        return CUDA_SUCCESS;
    size_t place = (size_t)(entry - settings()->fail);
    if (*entry != '=' || place >= ARRAY_SIZE(calls))
        die("CUDA_DOUBLE_FAIL must be a short list of NAME=CODE[@N[+]]");

    char *end;
    CUresult code = (CUresult)strtol(entry + 1, &end, 10);
    if (*end != '@')
        return code;
    long first = strtol(end + 1, &end, 10);
    long nth = ++calls[place];
    return nth == first || (nth > first && *end == '+') ? code : CUDA_SUCCESS;
}

static struct turns *turns_file(void)
{
    static struct turns *turns;
    if (turns || !settings()->turns)
        return turns;
    int fd = open(settings()->turns, O_RDWR | O_CLOEXEC);
    turns = mmap(NULL, sizeof *turns, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (turns == MAP_FAILED)
        die("cannot map the file named by CUDA_DOUBLE_TURNS");
    close(fd);
    return turns;
}

static struct turn_place *place_of_caller(struct turns *turns)
{
    void *frames[STACK_FRAMES];
    uint64_t stack = 1;
    for (int i = backtrace(frames, STACK_FRAMES); i-- > 0;)
        stack = (stack ^ ((uintptr_t)frames[i] & PLACE_IN_PAGE)) * 0x100000001b3U | 1ULL << 63;
    for (size_t i = 0; i < TURN_PLACES_MAX; i++) {
        struct turn_place *place = &turns->places[(stack + i) % TURN_PLACES_MAX];
        place->stack = place->stack ?: stack;
        if (place->stack == stack)
            return place;
    }
    die("CUDA is called from more than %u places", TURN_PLACES_MAX);
}

static CUresult failure_in_turn(const char *name, size_t length)
{
    struct turns *turns = turns_file();
    if (!turns || !__atomic_load_n(&turns->armed, __ATOMIC_ACQUIRE) || list_lookup(SURE_CALLS, name, length))
        return CUDA_SUCCESS;
    struct turn_place *place = place_of_caller(turns);
    place->visits = place->round == turns->round ? place->visits + 1 : 1;
    place->round = turns->round;
    if (place->visits <= place->failures || place->visits > TURN_VISITS)
        return CUDA_SUCCESS;
    place->failures = place->visits;
    if (turns->stride && turns->calls++ % turns->stride)
        return CUDA_SUCCESS;
    snprintf(turns->failed, sizeof turns->failed, "%.*s", (int)length, name);
    __atomic_store_n(&turns->armed, false, __ATOMIC_RELEASE);
    return turns->lasting ? (process.fault = CUDA_ERROR_ILLEGAL_ADDRESS) : TURN_ERROR;
}

CUresult injected_failure(const char *name, size_t length)
{
    return listed_failure(name, length) ?: failure_in_turn(name, length);
}

bool turn_has_failed(void)
{
    return turns_file() && turns_file()->failed[0];
}

void turns_count_objects(void)
{
    struct turns *turns = turns_file();
    if (!turns)
        return;
    uint64_t objects = ranges.count + spans.count + backings.count;
    for (size_t gpu = 0; gpu < MAX_GPUS; gpu++)
        objects += process.contexts[gpu].retains + process.contexts[gpu].objects;
    __atomic_store_n(&turns->pid, getpid(), __ATOMIC_RELAXED);
    __atomic_store_n(&turns->objects, objects, __ATOMIC_RELEASE);
}
