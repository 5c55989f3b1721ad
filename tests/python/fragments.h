/* What the manual's fragments of C and CUDA take for granted. */
#include <fcntl.h>
#include <gpurdma.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

enum { OWN, PEER, PEER_WORDS, INBOX };

extern gpurdma_client *client;
extern gpurdma_endpoint *endpoint;
extern gpurdma_group *group;
extern gpurdma_peer peer;
extern gpurdma_request request, requests[], sent, received;
extern gpurdma_region *inbox, *mine, *theirs, *dst, *src, *file, *weights, *flags, *their_flags, *data;
extern gpurdma_region *peers_data, *peers_notifications, *own_notifications;
extern gpurdma_region *their_words, *our_words, *their_halo, *edge_region;
extern gpurdma_region *layers[], *regions[], *my_layers[], *their_layers[], *worker_flags[];
extern const struct gpurdma_layout *worker_layouts[];
extern struct gpurdma_piece tensors[];
extern struct gpurdma_address their_address;
extern struct gpurdma_completion done, failure;
extern char token[GPURDMA_TOKEN_MAX], *edge, *halo;
extern void *address, *tensor, *gpu_pointer, *buffer, *gradients;
extern uint64_t lease, tag, steps, n, my_blocks[], their_blocks[];
extern size_t size, bytes, room, count, layer_count, workers;
extern unsigned blocks, threads;
extern int results[];

int train(void);
void finished(void *context, int status, const char *cause);

#ifdef __CUDACC__
extern cudaStream_t stream;
__global__ void produce(char *out);
__global__ void consume(const char *in);
#endif
