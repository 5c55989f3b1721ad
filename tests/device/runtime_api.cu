/* That this compiles and links shows the header at home beside the CUDA runtime API. It is not run. */
#include <cuda_runtime.h>
#include <gpurdma_device.cuh>

__global__ void greet(gpurdma_device_view view)
{
    gpurdma::queue queue(view, blockIdx.x);
    if (queue.put_value<gpurdma::warp>({0, 8 * threadIdx.x}, threadIdx.x) == 0)
        queue.wait<gpurdma::warp>();
}

int main()
{
    gpurdma_client *client;
    gpurdma_region *region;
    gpurdma_device *device;
    gpurdma_device_view view;
    gpurdma_device_opts opts = {};
    void *words;
    opts.size = sizeof(opts);
    opts.regions = &region;
    opts.region_count = 1;
    if (gpurdma_open(nullptr, &client) || gpurdma_alloc(client, GPURDMA_HOST, 4096, &words, &region) ||
        gpurdma_device_open(client, &opts, &device, &view))
        return 1;
    greet<<<1, 32>>>(view);
    bool failed = cudaDeviceSynchronize() != cudaSuccess || gpurdma_device_status(device, 0, nullptr) != 0;
    gpurdma_close(client);
    return failed;
}
