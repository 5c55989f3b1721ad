#include "tests/cuda/module.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/cuda/stream.h"

#define FATBIN_MAGIC 0xba55ed50U

struct fatbin {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t bytes;
};

enum { ENTRY_PTX = 1, ENTRY_CUBIN = 2 };

struct fatbin_entry {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t bytes;
    uint32_t compressed_bytes, unknown, code_version, architecture;
};

static CUmodule modules;

static bool suits(const struct fatbin_entry *entry)
{
    unsigned major = attribute_of(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    unsigned minor = attribute_of(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    return entry->architecture <= 10 * major + minor &&
           (entry->kind == ENTRY_PTX || (entry->kind == ENTRY_CUBIN && entry->architecture / 10 == major));
}

/* A cubin if there is one, else PTX, else NULL. */
static const struct fatbin_entry *choose_entry(const struct fatbin *fatbin)
{
    const struct fatbin_entry *chosen = NULL;
    const char *at = (const char *)fatbin + fatbin->header_bytes;
    for (const char *end = at + fatbin->bytes; at < end;) {
        const struct fatbin_entry *entry = (const struct fatbin_entry *)at;
        if (suits(entry) && (!chosen || entry->kind == ENTRY_CUBIN))
            chosen = entry;
        at += entry->header_bytes + entry->bytes;
    }
    return chosen;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    ENTER(NEED_CONTEXT);
    if (!module || !image)
        return CUDA_ERROR_INVALID_VALUE;
    if (strncmp(image, (const char *)&(uint32_t){FATBIN_MAGIC}, sizeof(uint32_t)) != 0)
        return strstr(image, ".version") ? CUDA_ERROR_JIT_COMPILER_NOT_FOUND : CUDA_ERROR_INVALID_IMAGE;
    if ((uintptr_t)image % sizeof(uint64_t))
        return CUDA_ERROR_INVALID_IMAGE;
    const struct fatbin_entry *entry = choose_entry(image);
    if (!entry)
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (entry->compressed_bytes)
        die("cannot read a compressed fatbin; build it with -Xfatbin -compress=false");
    CUmodule loaded = allocate(sizeof *loaded);
    *loaded = (struct CUmod_st){
        .next = modules,
        .context = current_context(),
        .generation = current_context()->generation,
        .is_ptx = entry->kind == ENTRY_PTX,
        .code = memcpy(allocate(entry->bytes), (const char *)entry + entry->header_bytes, entry->bytes),
        .code_bytes = entry->bytes};
    *module = modules = loaded;
    loaded->context->objects++;
    return CUDA_SUCCESS;
}

static bool is_loaded_in(CUmodule module, CUcontext context)
{
    CUmodule known = modules;
    while (known && known != module)
        known = known->next;
    return known && !known->unloaded && known->context == context && known->generation == context->generation;
}

bool function_is_in(CUfunction function, CUcontext context)
{
    for (CUmodule module = modules; module; module = module->next)
        for (CUfunction known = module->functions; known; known = known->next)
            if (known == function)
                return is_loaded_in(module, context);
    return false;
}

CUresult cuModuleUnload(CUmodule hmod)
{
    ENTER(NEED_CONTEXT);
    if (!is_loaded_in(hmod, current_context()))
        return CUDA_ERROR_INVALID_HANDLE;
    hmod->unloaded = true;
    free(hmod->code);
    hmod->code = NULL;
    hmod->context->objects--;
    context_drain(hmod->context);
    return process.fault;
}

/* A cubin has a section for each kernel, whose name ends with a NUL. */
static bool has_kernel(CUmodule module, const char *name)
{
    char text[256];
    snprintf(text, sizeof text, module->is_ptx ? ".entry %s(" : ".text.%s", name);
    return memmem(module->code, module->code_bytes, text, strlen(text) + !module->is_ptx);
}

static const struct host_kernel *find_host_kernel(const char *name)
{
    const struct host_kernel *tables[] = {host_kernels, threaded_kernels};
    for (size_t i = 0; i < ARRAY_SIZE(tables); i++)
        for (const struct host_kernel *kernel = tables[i]; kernel->name; kernel++)
            if (strcmp(kernel->name, name) == 0)
                return kernel;
    die("the kernel %s is not in tests/cuda/host_kernels.cu or tests/device/threaded_kernels.cu", name);
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    ENTER(NEED_CONTEXT);
    if (!is_loaded_in(hmod, current_context()))
        return CUDA_ERROR_INVALID_HANDLE;
    if (!has_kernel(hmod, name))
        return CUDA_ERROR_NOT_FOUND;
    const struct host_kernel *kernel = find_host_kernel(name);
    CUfunction function = hmod->functions;
    while (function && function->kernel != kernel)
        function = function->next;
    if (!function) {
        function = allocate(sizeof *function);
        *function = (struct CUfunc_st){hmod->functions, hmod, kernel};
        hmod->functions = function;
        context_drain(hmod->context); /* lazy loading */
    }
    *hfunc = function;
    return process.fault;
}
