/* A porter is an RDMA rail's thread. It takes over a connection from the engine for as long as large copies
 * move on it, and runs the same code under the same lock, but steps out of the lock to post, to poll and to
 * sleep. */
#pragma once

#include <stdbool.h>

struct porter;
struct verbs_connection;

/* On the engine: gives the connection to its rail's porter if that pays. Returns whether it did. */
bool porter_take(struct verbs_connection *connection);
/* Its porter is to post what the connection has. */
void porter_attend(struct verbs_connection *connection);
/* Waits for the porter's current call to the device. It then never touches the connection again. */
void porter_let_go(struct verbs_connection *connection);

/* Around a post. Both do nothing on the engine. Stepping in returns false if the porter has had to let go of
 * the connection meanwhile, which may then be freed. */
struct porter *porter_step_out(struct verbs_connection *connection);
bool porter_step_in(struct porter *porter);
