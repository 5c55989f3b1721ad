/* A carrier is a rail's thread. It takes over a stream from the engine for as long as large payloads move on
 * it, and runs the same code under the same lock, but steps out of the lock for system calls and ciphers. */
#pragma once

#include <stdbool.h>

struct carrier;
struct tcp_stream;

/* On the engine: gives the stream to its rail's carrier, if rails have them. Returns whether it did. */
bool carrier_take(struct tcp_stream *stream);
/* For a stream that has a carrier. */
void carrier_flush(struct tcp_stream *stream);
void carrier_watch(struct tcp_stream *stream);
/* Waits until the carrier is out of the stream's memory. Returns false if the carrier will free the stream.
 */
bool carrier_let_go(struct tcp_stream *stream);

/* Around work that touches only the socket, the stream's ciphers and input, and payload. Both do nothing on
 * the engine, and keep errno. Stepping in returns false if the stream has been destroyed meanwhile. */
struct carrier *carrier_step_out(struct tcp_stream *stream);
bool carrier_step_in(struct carrier *carrier);
