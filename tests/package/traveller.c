/* A user's program, built against the installed files alone. It sends patterns to a second daemon and fetches
 * them back over verbs, and prints the number of each round that was right, until its input ends.
 * It rests between rounds, unless the file HURRY exists. */
#include <errno.h>
#include <gpurdma.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define HURRY "/run/hurry"
#define REST_MS 500
#define WORDS ((size_t)32768)
#define BYTES (WORDS * sizeof(uint64_t))

static void check(int status)
{
    if (status == 0)
        return;
    fprintf(stderr, "traveller: error %d: %s\n", status, gpurdma_last_error());
    exit(EXIT_FAILURE);
}

static void copy(gpurdma_client *client, gpurdma_region *dst, gpurdma_region *src)
{
    struct gpurdma_copy_opts opts = {.size = sizeof(opts), .require_channels = GPURDMA_CHANNEL_VERBS};
    gpurdma_request request;
    check(gpurdma_copy(dst, 0, src, 0, BYTES, &opts, &request));
    check(gpurdma_wait(client, request, -1));
}

static int goes_on(void)
{
    return poll(&(struct pollfd){.events = POLLIN}, 1, access(HURRY, F_OK) == 0 ? 0 : REST_MS) == 0;
}

int main(int argc, char **argv)
{
    struct gpurdma_open_opts other = {.size = sizeof(other), .socket = argv[argc - 1]};
    gpurdma_client *client, *owner;
    gpurdma_region *out, *back, *far, *attached;
    uint64_t *sent, *fetched, *stored;
    char token[GPURDMA_TOKEN_MAX];
    int status;
    while ((status = gpurdma_open(NULL, &client)) == -ETIMEDOUT) /* an emulated service is slow to start */
        ;
    check(status);
    check(gpurdma_open(&other, &owner));
    check(gpurdma_alloc(client, GPURDMA_HOST, BYTES, (void **)&sent, &out));
    check(gpurdma_alloc(client, GPURDMA_HOST, BYTES, (void **)&fetched, &back));
    check(gpurdma_alloc(owner, GPURDMA_HOST, BYTES, (void **)&stored, &far));
    check(gpurdma_share(far, GPURDMA_READ | GPURDMA_WRITE, token));
    check(gpurdma_attach(client, token, &attached));

    for (uint64_t round = 1; goes_on(); round++) {
        for (size_t i = 0; i < WORDS; i++)
            sent[i] = round << 32 | i;
        copy(client, attached, out);
        copy(client, back, attached);
        for (size_t i = 0; i < WORDS; i++) {
            if (stored[i] != sent[i] || fetched[i] != sent[i]) {
                fprintf(stderr, "traveller: word %zu is wrong\n", i);
                return EXIT_FAILURE;
            }
        }
        printf("%llu\n", (unsigned long long)round);
        fflush(stdout);
    }
    gpurdma_close(client);
    gpurdma_close(owner);
    return EXIT_SUCCESS;
}
