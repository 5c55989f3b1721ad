/* More that a raw client can do: regions of any description, and ports. */
#pragma once

#include "client-lib/include/gpurdma.h"
#include "proto/pair.h"
#include "tests/support/bodies.h"
#include "tests/support/raw_client.h"

/* The cleanup closes and unmaps these. */
int scoped_fd(int fd);
void *scoped_map(int fd, uint64_t offset, uint64_t size);

const Ctl__Reply *raw_register(struct raw_client *raw, Ctl__RegionSpec *spec, const int *fds,
                               size_t fd_count);

struct raw_port {
    int memory, line;
    struct port_words *words;
    struct gpurdma_address address;
};

struct raw_port raw_port_new(struct raw_client *raw);
/* Asks for the daemon's attention to a slot. */
void raw_port_mark(const struct raw_port *port, uint32_t slot);
/* Skips notes of other kinds. The cleanup closes the descriptors, of which there is room for MEETING_FDS. */
struct note raw_port_await(const struct raw_port *port, enum note_kind kind, int *fds);
