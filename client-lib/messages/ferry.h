/* Moves bytes between buffers of which some are on a GPU and their shadow in host memory, block by block and
 * without waiting. The pinned blocks are held only while the GPU copies, so no peer can keep them from
 * others. Under the progress lock. */
#pragma once

#include "client-lib/messages/payload.h"
#include "client-lib/progress/progress.h"

struct ferry {
    struct progress *progress;
    struct list jobs;  /* that have a block to start */
    struct list docks; /* one for each GPU */
    unsigned running;  /* blocks */
    unsigned chores;
};

/* A zeroed job is idle. */
struct ferry_job {
    const struct payload *payload;
    uint8_t *shadow;
    uint64_t bytes;
    bool to_payload;
    /* It has done more, or has failed. Called from ferry_poll alone; it may free an idle job. */
    void (*moved)(struct ferry_job *job);

    struct list link;
    uint64_t allowed, started, done;
    int device; /* of its running blocks */
    bool failed;
};

void ferry_init(struct ferry *ferry, struct progress *progress);
/* Without the lock, and with neither jobs nor chores. */
void ferry_free(struct ferry *ferry);

/* Lets the job move its first `bytes`. Before the first call, set its first five fields and zero the rest. */
void ferry_allow(struct ferry *ferry, struct ferry_job *job, uint64_t bytes);
/* Starts no more of its blocks. It may stay busy until `moved` is called. */
void ferry_stop(struct ferry_job *job);

static inline bool ferry_job_is_busy(const struct ferry_job *job)
{
    return job->done < job->bytes;
}

static inline bool ferry_has_work(const struct ferry *ferry)
{
    return ferry->running || !list_empty(&ferry->jobs);
}

bool ferry_poll(struct ferry *ferry);
