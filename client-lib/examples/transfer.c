/* Moves a buffer from one process to another, on one node or two, in GPU memory where there is any.
 *
 *   transfer receive       prints a token, waits for the buffer, and checks every byte
 *   transfer send TOKEN    fills a buffer, copies it to the receiver, and prints the path and the speed
 *
 * It builds with: cc transfer.c -lgpurdma */
#include <gpurdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define SIZE (256 * MIB)
#define WORDS (SIZE / sizeof(uint64_t))

/* The receiver's one token grants two regions: the buffer, and a word that says when it is full. */
enum { BUFFER, FLAG, REGIONS };

static void check(int result)
{
    if (result < 0) {
        fprintf(stderr, "transfer: %s\n", gpurdma_last_error());
        exit(EXIT_FAILURE);
    }
}

static uint64_t expected_word(size_t index)
{
    return (index + 1) * 0x9e3779b97f4a7c15U;
}

static void print_ways(const char *role, gpurdma_region *region)
{
    struct gpurdma_region_info info = {.size = sizeof(info)};
    check(gpurdma_query(region, &info));
    printf("%s: %s memory, reached by:", role, info.device == GPURDMA_HOST ? "host" : "GPU");
    for (unsigned way = 1; way <= info.ways; way <<= 1)
        if (info.ways & way)
            printf(" %s", gpurdma_way_name(way));
    printf(*info.why ? " (%s)\n" : "\n", info.why);
}

/* The buffer to move, and host memory in which this program, which has no CUDA code, can see its bytes. */
struct buffer {
    gpurdma_region *region, *host;
    uint64_t *words;
};

static struct buffer allocate(gpurdma_client *client, const char *role)
{
    struct buffer buffer;
    void *address;
    check(gpurdma_alloc(client, GPURDMA_HOST, SIZE, &address, &buffer.host));
    buffer.words = address;
    if (gpurdma_alloc(client, 0, SIZE, &address, &buffer.region) < 0) {
        printf("%s: not using a GPU: %s\n", role, gpurdma_last_error());
        buffer.region = buffer.host;
    }
    print_ways(role, buffer.region);
    return buffer;
}

static struct gpurdma_completion copy(gpurdma_client *client, gpurdma_region *dst, gpurdma_region *src,
                                      const struct gpurdma_copy_opts *opts)
{
    struct gpurdma_completion completion = {.size = sizeof(completion)};
    gpurdma_request request;
    check(gpurdma_copy(dst, 0, src, 0, SIZE, opts, &request));
    check(gpurdma_wait_completion(client, request, -1, &completion));
    return completion;
}

static int run_receiver(gpurdma_client *client)
{
    struct buffer buffer = allocate(client, "receiver");
    gpurdma_region *regions[REGIONS] = {[BUFFER] = buffer.region};
    void *flag;
    char token[GPURDMA_TOKEN_MAX];
    check(gpurdma_alloc(client, GPURDMA_HOST, sizeof(uint64_t), &flag, &regions[FLAG]));
    check(gpurdma_share_set(regions, REGIONS, GPURDMA_WRITE, token));
    printf("token: %s\n", token);
    fflush(stdout);

    while (!__atomic_load_n((uint64_t *)flag, __ATOMIC_ACQUIRE))
        usleep(1000);

    if (buffer.region != buffer.host)
        copy(client, buffer.host, buffer.region, NULL);
    for (size_t i = 0; i < WORDS; i++)
        if (buffer.words[i] != expected_word(i)) {
            fprintf(stderr, "transfer: word %zu arrived wrong\n", i);
            return EXIT_FAILURE;
        }
    printf("receiver: all %zu bytes are correct\n", SIZE);
    return EXIT_SUCCESS;
}

static void print_outcome(const struct gpurdma_completion *completion)
{
    double seconds = (double)(completion->finished_ns - completion->started_ns) / 1e9;
    printf("path:");
    for (size_t i = 0; i < GPURDMA_HOPS_MAX && completion->path[i]; i++)
        printf("%s %s", i ? " ->" : "", gpurdma_channel_name(completion->path[i]));
    printf("\nspeed: %zu MiB in %.1f ms, %.0f MiB/s\n", SIZE / MIB, seconds * 1e3,
           (double)SIZE / MIB / seconds);
}

static int run_sender(gpurdma_client *client, const char *token)
{
    gpurdma_region *remote[REGIONS];
    check(gpurdma_attach_set(client, token, 0, remote, REGIONS));
    struct buffer buffer = allocate(client, "sender");
    for (size_t i = 0; i < WORDS; i++)
        buffer.words[i] = expected_word(i);
    if (buffer.region != buffer.host)
        copy(client, buffer.region, buffer.host, NULL);

    /* The flag is set only once every byte is visible to the receiver. */
    struct gpurdma_copy_opts opts = {
        .size = sizeof(opts), .signal = GPURDMA_SIGNAL_SET, .signal_region = remote[FLAG], .signal_value = 1};
    struct gpurdma_completion completion = copy(client, remote[BUFFER], buffer.region, &opts);
    print_outcome(&completion);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    int sending = argc == 3 && strcmp(argv[1], "send") == 0;
    if (!sending && (argc != 2 || strcmp(argv[1], "receive") != 0)) {
        fputs("usage: transfer receive\n       transfer send TOKEN\n", stderr);
        return 2;
    }
    gpurdma_client *client;
    check(gpurdma_open(NULL, &client));
    int status = sending ? run_sender(client, argv[2]) : run_receiver(client);
    gpurdma_close(client); /* releases the regions too */
    return status;
}
