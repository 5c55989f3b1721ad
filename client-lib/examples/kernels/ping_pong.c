/* Ping-pong between two GPUs: by one running kernel on each, and for comparison driven by the hosts. */
#include <stdio.h>

#include "rank.h"

enum { KERNELS_WORD, HOSTS_WORD };

static void play_in_kernel(struct rank *rank, unsigned words, unsigned strokes)
{
    rank_launch(rank, "ping_pong_play", 1, PING_PONG_THREADS,
                (void *[]){&rank->view, &rank->data, &words, &rank->number, &strokes, &rank->outcome});
    rank_check_outcome(rank);
}

static void play_from_host(struct rank *rank, unsigned words, unsigned strokes)
{
    uint64_t bytes = words * sizeof(unsigned);
    for (unsigned stroke = rank->number; stroke <= strokes; stroke += 2) {
        rank_await(rank, HOSTS_WORD, (stroke + 1) / 2);
        rank_launch(rank, "ping_pong_answer", 1, PING_PONG_THREADS,
                    (void *[]){&rank->data, &words, &stroke, &rank->outcome});
        if (stroke < strokes)
            rank_put(rank, 0, bytes, bytes, HOSTS_WORD);
    }
    rank_check_outcome(rank);
}

static double time_game(void (*play)(struct rank *, unsigned, unsigned), struct rank *rank, unsigned words,
                        unsigned rounds)
{
    rank_meet(rank);
    double began = microseconds();
    play(rank, words, 2 * rounds);
    return (microseconds() - began) / (2 * rounds);
}

int main(int argc, char **argv)
{
    struct rank rank = {0};
    unsigned rounds = 1000, words = 2;
    rank_parse(&rank, argc, argv, "[ROUNDS [WORDS]]", &rounds, &words, 1U << 24);
    rank_open(&rank, 0, 2 * sizeof(unsigned) * words, 1);
    double in_kernel = time_game(play_in_kernel, &rank, words, rounds);
    double from_host = time_game(play_from_host, &rank, words, rounds);
    printf("%zu bytes one way, in us: kernel %.2f host %.2f\n", words * sizeof(unsigned), in_kernel,
           from_host);
    rank_close(&rank);
    return 0;
}
