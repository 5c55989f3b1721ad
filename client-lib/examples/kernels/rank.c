#include "rank.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define WORD_COUNT 64
#define COUNT_MAX 100000000U

extern const char kernel_image[];

void quit(const char *why)
{
    fprintf(stderr, "%s\n", why);
    _exit(1);
}

static void must(int status)
{
    if (status < 0)
        quit(gpurdma_last_error());
}

void must_cuda(CUresult result)
{
    const char *name = "an unknown CUDA error";
    if (!result)
        return;
    cuGetErrorName(result, &name);
    quit(name);
}

double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void keep_patience(double began)
{
    if (microseconds() - began > PATIENCE_NS / 1e3)
        quit("the other rank does not answer; start both, with the same arguments and an empty folder");
}

static int parse_number(const char *text, unsigned least, unsigned most, unsigned *number)
{
    char *end;
    unsigned long parsed = strtoul(text, &end, 10);
    *number = (unsigned)parsed;
    return *text && !*end && parsed >= least && parsed <= most;
}

void rank_parse(struct rank *rank, int argc, char **argv, const char *usage, unsigned *count, unsigned *size,
                unsigned size_max)
{
    if (argc < 3 || argc > (size ? 5 : 4) || !parse_number(argv[1], 0, 1, &rank->number) ||
        (argc > 3 && !parse_number(argv[3], 1, COUNT_MAX, count)) ||
        (argc > 4 && !parse_number(argv[4], 1, size_max, size))) {
        fprintf(stderr, "usage: %s 0|1 FOLDER %s\nBoth ranks must see the folder.\n", argv[0], usage);
        exit(2);
    }
    rank->folder = argv[2];
}

/* A link's text appears at once and whole. Each rank removes what it has read. */
static void exchange(struct rank *rank, const char *own, char theirs[GPURDMA_TOKEN_MAX])
{
    char path[PATH_MAX];
    ssize_t length;
    snprintf(path, sizeof(path), "%s/%u.%u", rank->folder, rank->number, rank->meetings);
    if (symlink(own, path) < 0) {
        perror(path);
        quit("name an empty folder that only you can read");
    }
    snprintf(path, sizeof(path), "%s/%u.%u", rank->folder, 1 - rank->number, rank->meetings++);
    for (double began = microseconds(); (length = readlink(path, theirs, GPURDMA_TOKEN_MAX - 1)) < 0;
         usleep(100))
        keep_patience(began);
    theirs[length] = '\0';
    unlink(path);
}

void rank_meet(struct rank *rank)
{
    char ignored[GPURDMA_TOKEN_MAX];
    exchange(rank, "here", ignored);
}

static void load_kernels(struct rank *rank, int ordinal)
{
    CUdevice device;
    CUcontext context;
    must_cuda(cuInit(0));
    must_cuda(cuDeviceGet(&device, ordinal));
    must_cuda(cuDevicePrimaryCtxRetain(&context, device));
    must_cuda(cuCtxSetCurrent(context));
    must_cuda(cuModuleLoadData(&rank->module, kernel_image));
    must_cuda(cuMemAlloc(&rank->outcome, sizeof(struct outcome)));
    must_cuda(cuMemsetD8(rank->outcome, 0, sizeof(struct outcome)));
}

void rank_open(struct rank *rank, int device, size_t bytes, unsigned queues)
{
    char token[GPURDMA_TOKEN_MAX], peers[GPURDMA_TOKEN_MAX];
    gpurdma_region *words;
    if (device != GPURDMA_HOST)
        load_kernels(rank, device);
    must(gpurdma_open(NULL, &rank->client));
    must(gpurdma_alloc(rank->client, device, bytes, &rank->data, &rank->regions[OWN_DATA]));
    must(gpurdma_alloc(rank->client, GPURDMA_HOST, WORD_COUNT * sizeof(uint64_t), (void **)&rank->words,
                       &words));
    must(gpurdma_share_set((gpurdma_region *[]){rank->regions[OWN_DATA], words}, 2, GPURDMA_WRITE, token));
    exchange(rank, token, peers);
    must(gpurdma_attach_set(rank->client, peers, 0, &rank->regions[PEER_DATA], 2));

    struct gpurdma_device_opts opts = {.size = sizeof(opts),
                                       .device = device,
                                       .format = GPURDMA_DEVICE_FORMAT,
                                       .queue_count = queues,
                                       .regions = rank->regions,
                                       .region_count = REGION_COUNT,
                                       .notifications = words};
    if (device != GPURDMA_HOST)
        must(gpurdma_device_open(rank->client, &opts, &rank->device, &rank->view));
}

void rank_close(struct rank *rank)
{
    rank_meet(rank);
    gpurdma_close(rank->client);
}

void rank_launch(struct rank *rank, const char *kernel, unsigned blocks, unsigned threads, void **parameters)
{
    CUfunction function;
    must_cuda(cuModuleGetFunction(&function, rank->module, kernel));
    must_cuda(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, NULL, parameters, NULL));
    must_cuda(cuStreamSynchronize(NULL));
}

void rank_check_outcome(struct rank *rank)
{
    struct outcome outcome;
    must_cuda(cuMemcpyDtoH(&outcome, rank->outcome, sizeof(outcome)));
    for (unsigned queue = 0; queue < rank->view.queue_count; queue++)
        must(gpurdma_device_status(rank->device, queue, NULL));
    if (outcome.status)
        quit(strerror(-outcome.status));
    if (outcome.wrong)
        quit("a kernel saw wrong data");
}

void rank_put(struct rank *rank, uint64_t to, uint64_t from, uint64_t bytes, unsigned word)
{
    struct gpurdma_copy_opts opts = {.size = sizeof(opts),
                                     .signal = GPURDMA_SIGNAL_ADD,
                                     .signal_region = rank->regions[PEER_WORDS],
                                     .signal_offset = word * sizeof(uint64_t),
                                     .signal_value = 1};
    must(gpurdma_copy(rank->regions[PEER_DATA], to, rank->regions[OWN_DATA], from, bytes, &opts, NULL));
}

void rank_await(struct rank *rank, unsigned word, uint64_t count)
{
    struct gpurdma_completion failure = {.size = sizeof(failure)};
    for (double began = microseconds(); __atomic_load_n(&rank->words[word], __ATOMIC_ACQUIRE) < count;
         sched_yield()) {
        if (gpurdma_queue_poll(gpurdma_default_queue(rank->client), &failure, 1, 0) > 0)
            quit(failure.cause);
        keep_patience(began);
    }
}
