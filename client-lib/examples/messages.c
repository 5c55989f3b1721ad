/* Sends messages of rising sizes to and fro between two processes, on one node or two.
 *
 *   messages serve           prints its address, and echoes one caller's messages
 *   messages call ADDRESS    checks each echo, and prints the time one way
 *
 * The buffers are plain host memory; pointers from cudaMalloc go into the same calls.
 * It builds with: cc messages.c -lgpurdma */
#include <gpurdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define LARGEST ((size_t)16 << 20)
#define ROUNDS 20

enum { ECHO, GOODBYE }; /* tags */

struct side {
    gpurdma_client *client;
    gpurdma_endpoint *endpoint;
    unsigned char *in, *out;
};

static void check(int result)
{
    if (result < 0) {
        fprintf(stderr, "messages: %s\n", gpurdma_last_error());
        exit(EXIT_FAILURE);
    }
}

static void send_now(const struct side *side, gpurdma_peer to, uint64_t tag, const void *buffer, size_t bytes)
{
    gpurdma_request request;
    check(gpurdma_send(side->endpoint, to, tag, buffer, bytes, NULL, &request));
    check(gpurdma_wait(side->client, request, -1));
}

/* A mask of 0 takes any tag. */
static struct gpurdma_completion receive_now(const struct side *side, gpurdma_peer from)
{
    struct gpurdma_completion done = {.size = sizeof(done)};
    gpurdma_request request;
    check(gpurdma_recv(side->endpoint, from, 0, 0, side->in, LARGEST, NULL, &request));
    check(gpurdma_wait_completion(side->client, request, -1, &done));
    return done;
}

static int serve(const struct side *side)
{
    struct gpurdma_address address;
    check(gpurdma_endpoint_address(side->endpoint, &address));
    for (size_t i = 0; i < sizeof(address.bytes); i++)
        printf("%02x", address.bytes[i]);
    printf("\n");
    fflush(stdout);
    /* Once the caller is known it is named, so that its death ends the receive. */
    for (struct gpurdma_completion got = receive_now(side, GPURDMA_ANY_PEER); got.tag != GOODBYE;
         got = receive_now(side, got.peer))
        send_now(side, got.peer, ECHO, side->in, got.bytes);
    return EXIT_SUCCESS;
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static int call(const struct side *side, const char *text)
{
    struct gpurdma_address address;
    gpurdma_peer server;
    if (strlen(text) != 2 * sizeof(address.bytes)) {
        fputs("messages: pass the whole line that 'messages serve' printed\n", stderr);
        return EXIT_FAILURE;
    }
    for (size_t i = 0; i < sizeof(address.bytes); i++)
        address.bytes[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    check(gpurdma_peer_of(side->endpoint, &address, &server));
    for (size_t bytes = 8, fill = 1; bytes <= LARGEST; bytes *= 8, fill++) {
        double began = 0;
        int rounds = bytes < LARGEST ? ROUNDS : 2;
        memset(side->out, (int)fill, bytes);
        for (int round = -1; round < rounds; round++) { /* the first warms up */
            began = round == 0 ? seconds() : began;
            send_now(side, server, ECHO, side->out, bytes);
            receive_now(side, server);
        }
        printf("%9zu bytes: %10.1f us\n", bytes, (seconds() - began) * 1e6 / rounds / 2);
        if (memcmp(side->in, side->out, bytes) != 0) {
            fputs("messages: the echo differs\n", stderr);
            return EXIT_FAILURE;
        }
    }
    send_now(side, server, GOODBYE, NULL, 0);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    static unsigned char in[LARGEST], out[LARGEST];
    int serves = argc == 2 && strcmp(argv[1], "serve") == 0;
    if (!serves && (argc != 3 || strcmp(argv[1], "call") != 0)) {
        fputs("usage: messages serve | messages call ADDRESS\n", stderr);
        return 2;
    }
    struct side side = {.in = in, .out = out};
    check(gpurdma_open(NULL, &side.client));
    check(gpurdma_endpoint_open(side.client, NULL, &side.endpoint));
    int status = serves ? serve(&side) : call(&side, argv[2]);
    gpurdma_close(side.client);
    return status;
}
