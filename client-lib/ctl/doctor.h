/* What the parts of gpurdmactl doctor share. */
#pragma once

#include <jansson.h>

enum verdict { VERDICT_OK, VERDICT_SKIPPED, VERDICT_WARNING, VERDICT_FAILED };

struct doctor {
    const char *root; /* under which /sys, /proc and /dev are read; "" for the real ones */
    json_t *findings;
    unsigned rdma_devices, gpus;
};

/* The remedy is NULL where there is nothing to mend. */
void doctor_note(struct doctor *doctor, const char *check, enum verdict verdict, const char *remedy,
                 const char *format, ...) __attribute__((format(printf, 5, 6)));
/* doctor_node.c: the hardware and its drivers. */
void doctor_check_node(struct doctor *doctor);
