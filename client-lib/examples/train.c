/* Trains a small neural network, data-parallel: each rank takes its share of the samples, and an allreduce
 * sums their gradients. Any number of ranks learns what one process learns.
 *
 *   mpirun -n 4 train        or under torchrun --no-python, or srun
 *   train --alone            in one process, without gpurdma
 *
 * Rank 0 prints the first and the last loss, and the weights. It builds with: cc train.c -lgpurdma */
#include <gpurdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INPUTS = 2, HIDDEN = 16, SAMPLES = 240, STEPS = 300 };
#define LEARNING_RATE 0.5

/* The weights, or their gradient; the loss travels in the same allreduce. */
struct model {
    double hidden[HIDDEN][INPUTS + 1];
    double output[HIDDEN + 1];
    double loss;
};

#define VALUES (sizeof(struct model) / sizeof(double))

struct job {
    gpurdma_client *client; /* NULL when alone */
    gpurdma_group *group;
    int rank, ranks;
};

static void check(int result)
{
    if (result < 0) {
        fprintf(stderr, "train: %s\n", gpurdma_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Between -1 and 1. */
static double noise(uint64_t seed)
{
    seed = (seed + 1) * 0x9e3779b97f4a7c15U;
    return (double)((seed ^ seed >> 29) * 0xbf58476d1ce4e5b9U >> 11) / 0x1p52 - 1;
}

/* The task is to multiply two numbers. */
static void add_gradient(const struct model *model, int sample, struct model *gradient)
{
    double input[INPUTS + 1] = {noise(2 * (uint64_t)sample), noise(2 * (uint64_t)sample + 1), 1};
    double active[HIDDEN], error = model->output[HIDDEN] - input[0] * input[1];
    for (int unit = 0; unit < HIDDEN; unit++) {
        double sum = 0;
        for (int i = 0; i <= INPUTS; i++)
            sum += model->hidden[unit][i] * input[i];
        active[unit] = sum > 0 ? sum : 0;
        error += model->output[unit] * active[unit];
    }
    gradient->loss += error * error;
    gradient->output[HIDDEN] += error;
    for (int unit = 0; unit < HIDDEN; unit++) {
        gradient->output[unit] += error * active[unit];
        for (int i = 0; i <= INPUTS && active[unit] > 0; i++)
            gradient->hidden[unit][i] += error * model->output[unit] * input[i];
    }
}

static void take_step(const struct job *job, struct model *model)
{
    struct model gradient = {0};
    for (int sample = job->rank; sample < SAMPLES; sample += job->ranks)
        add_gradient(model, sample, &gradient);
    if (job->client) {
        gpurdma_request request;
        check(gpurdma_allreduce(job->group, &gradient, &gradient, VALUES, GPURDMA_FP64, GPURDMA_SUM, NULL,
                                &request));
        check(gpurdma_wait(job->client, request, -1));
    }
    for (int unit = 0; unit <= HIDDEN; unit++) {
        model->output[unit] -= LEARNING_RATE / SAMPLES * gradient.output[unit];
        for (int i = 0; i <= INPUTS && unit < HIDDEN; i++)
            model->hidden[unit][i] -= LEARNING_RATE / SAMPLES * gradient.hidden[unit][i];
    }
    model->loss = gradient.loss / SAMPLES;
}

/* Rank 0 draws the first weights for all. */
static void initialise(const struct job *job, struct model *model)
{
    for (uint64_t unit = 0; unit < HIDDEN && job->rank == 0; unit++) {
        model->output[unit] = noise(1000 + unit) / 2;
        for (uint64_t i = 0; i <= INPUTS; i++)
            model->hidden[unit][i] = noise(2000 + 10 * unit + i) / 2;
    }
    if (job->client) {
        gpurdma_request request;
        check(gpurdma_broadcast(job->group, model, model, VALUES, GPURDMA_FP64, 0, NULL, &request));
        check(gpurdma_wait(job->client, request, -1));
    }
}

static void join(struct job *job)
{
    struct gpurdma_group_info info = {.size = sizeof(info)};
    check(gpurdma_open(NULL, &job->client));
    check(gpurdma_group_join_env(job->client, NULL, NULL, &job->group));
    check(gpurdma_group_query(job->group, &info));
    job->rank = info.rank;
    job->ranks = info.ranks;
}

int main(int argc, char **argv)
{
    struct job job = {.ranks = 1};
    if (argc > 2 || (argc == 2 && strcmp(argv[1], "--alone") != 0)) {
        fputs("usage: train [--alone]\n", stderr);
        return 2;
    }
    if (argc == 1)
        join(&job);
    struct model model = {0};
    initialise(&job, &model);
    for (int step = 1; step <= STEPS; step++) {
        take_step(&job, &model);
        if (job.rank == 0 && (step == 1 || step == STEPS))
            printf("loss: %.12f\n", model.loss);
    }
    for (int unit = 0; unit < HIDDEN && job.rank == 0; unit++)
        printf("unit: %.12f %.12f %.12f %.12f\n", model.hidden[unit][0], model.hidden[unit][1],
               model.hidden[unit][2], model.output[unit]);
    gpurdma_close(job.client);
    return 0;
}
