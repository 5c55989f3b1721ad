/* The cases of tests/system/field_gpu_test.c that need an RDMA device: only a daemon with one asks for
 * dma-bufs. A NIC that refuses them is in limits_test.c. */
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA
#define SIZE (64 * KIB)

static struct daemon *daemon_with_nic;

/* BAR1 has room for one region. */
static void fill_bar1(struct child *parent, const void *socket)
{
    gpurdma_client *client = client_open_socket(socket);
    struct buffer *first = buffer_new(client, MEMORY_GPU, MIB, 1),
                  *second = buffer_new(client, MEMORY_GPU, SIZE, 2);
    struct gpurdma_region_info info = region_info(second->region);
    (void)parent;
    require(region_info(first->region).ways == (GPURDMA_WAY_DIRECT | GPURDMA_WAY_IPC));
    require(info.ways == GPURDMA_WAY_IPC);
    expect_text(info.why, "no dma-buf (CUDA_ERROR_OUT_OF_MEMORY); check BAR1");
    must(copy_now(client, second->region, 0, first->region, 0, SIZE, NULL));
    buffer_expect_all(second, 1);

    buffer_free(first);
    require(region_info(buffer_new(client, MEMORY_GPU, SIZE, 3)->region).ways & GPURDMA_WAY_DIRECT);
}

static void a_failed_export_falls_back_and_says_why(void)
{
    need_double();
    const char *socket = daemon_with_nic->socket;
    child_finish(child_start(fill_bar1, socket, strlen(socket) + 1, WORDS("CUDA_DOUBLE_BAR1_MIB=1")));
}

/* The shim maps what it registers. */
static bool has_gpu_memory_registered(const struct daemon *daemon)
{
    return strstr(file_text(scoped_text("/proc/%d/maps", daemon->pid)), "memfd:cuda-double");
}

static void a_killed_clients_dmabuf_is_let_go(void)
{
    need_double();
    wait_until(!has_gpu_memory_registered(daemon_with_nic));
    struct owner *owner = owner_start(daemon_with_nic, MEMORY_GPU, SIZE, 1);
    require(has_gpu_memory_registered(daemon_with_nic));
    owner_kill(owner);
    wait_until(!has_gpu_memory_registered(daemon_with_nic));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(a_failed_export_falls_back_and_says_why),
                                      CASE(a_killed_clients_dmabuf_is_let_go)};
    daemon_with_nic =
        daemon_start(&(struct daemon_options){.verbs = true, .arguments = WORDS("--staging-bytes", "4M")});
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
