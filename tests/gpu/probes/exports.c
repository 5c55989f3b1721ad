/* What can be exported as a dma-buf, and what does a small allocation's IPC handle open? */
#include "tests/gpu/probes/probe.h"

#include <stdio.h>
#include <unistd.h>

#define SMALL 1000

static void try_dmabuf(const char *what, CUdeviceptr address, size_t size)
{
    int fd;
    CUresult result =
        cuda->cuMemGetHandleForAddressRange(&fd, address, size, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    if (result) {
        printf("dma-buf of %s: %s\n", what, cuda_error_name(result));
        return;
    }
    printf("dma-buf of %s: works; asked for %zu bytes, lseek says %lld\n", what, size,
           (long long)lseek(fd, 0, SEEK_END));
    close(fd);
}

static void export_own_memory(struct box *box)
{
    size_t page = (size_t)getpagesize();
    printf("DMA_BUF_SUPPORTED: %d\n", device_attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED));
    try_dmabuf("cuMemAlloc memory", new_legacy(box->size), box->size);
    try_dmabuf("an interior page of it", new_legacy(box->size) + page, page);
    new_legacy(SMALL);
    try_dmabuf("the page around a small allocation", new_legacy(SMALL) / page * page, page);
    try_dmabuf("VMM memory", new_vmm(box->size, true), box->size);
    try_dmabuf("VMM memory without gpuDirectRDMACapable", new_vmm(box->size, false), box->size);
    CUdeviceptr pooled;
    if (cuda->cuMemAllocAsync(&pooled, box->size, NULL) == CUDA_SUCCESS) {
        MUST(cuCtxSynchronize());
        try_dmabuf("the default pool's memory", pooled, box->size);
    }
}

static void export_an_import(struct box *box)
{
    import_memory(box);
    must(box->result, box->label);
    try_dmabuf(box->label, box->address, box->size);
}

void probe_dmabuf_export(void)
{
    struct worker owner = worker_start();
    struct worker importer = worker_start();
    struct box box = new_box(LEGACY, CHUNK, "own memory");
    worker_run(owner, export_own_memory, &box);
    for (enum memory_kind kind = LEGACY; kind <= VMM; kind++) {
        box = new_box(kind, CHUNK, "an import by %s", kind_name(kind));
        worker_run(owner, export_memory, &box);
        worker_run(importer, export_an_import, &box);
    }
    worker_stop(importer);
    worker_stop(owner);
}

static void open_neighbour(struct box *box)
{
    import_memory(box);
    if (box->result) {
        printf("%s: open gives %s\n", box->label, cuda_error_name(box->result));
        return;
    }
    CUdeviceptr base;
    size_t size;
    MUST(cuMemGetAddressRange(&base, &size, box->address));
    printf("%s: %s; its range starts %llu bytes before it and has %zu bytes\n", box->label,
           read_back(box->address, box->size), box->address - base, size);
}

static void read_after_close(struct box *box)
{
    printf("%s, once the first is closed: %s\n", box->label, read_back(box->address, box->size));
}

void probe_neighbours(void)
{
    struct worker owner = worker_start();
    struct worker importer = worker_start();
    struct box first = new_box(LEGACY, SMALL, "first allocation of %d bytes", SMALL);
    struct box second = new_box(LEGACY, SMALL, "second allocation");
    worker_run(owner, export_memory, &first);
    worker_run(owner, export_memory, &second);
    printf("distance in the exporter: %lld bytes\n", (long long)(second.address - first.address));
    worker_run(importer, open_neighbour, &first);
    worker_run(importer, open_neighbour, &second);
    if (!first.result && !second.result) {
        printf("distance in the importer: %lld bytes\n", (long long)(second.address - first.address));
        worker_run(importer, close_import, &first);
        worker_run(importer, read_after_close, &second);
    }
    worker_stop(importer);
    worker_stop(owner);
}
