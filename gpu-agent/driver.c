#include "gpu-agent/driver.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#define LIBRARY "libcuda.so.1"
#define OLDEST_DRIVER 12000

struct symbol {
    const char *name;
    size_t offset;
    int version;
    bool required;
};

#define REQUIRED(name, since) {#name, offsetof(struct cuda_driver, name), since, true},
#define OPTIONAL(name, since) {#name, offsetof(struct cuda_driver, name), since, false},
static const struct symbol symbols[] = {CUDA_REQUIRED_CALLS(REQUIRED) CUDA_OPTIONAL_CALLS(OPTIONAL)};

/* The driver is one per process, so this is too. */
static pthread_once_t once = PTHREAD_ONCE_INIT;
static struct cuda_driver driver;
static char problem[320];

__attribute__((format(printf, 1, 2))) static bool fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    return false;
}

static const char *error_name(CUresult result)
{
    const char *name = NULL;
    if (!driver.cuGetErrorName || driver.cuGetErrorName(result, &name) != CUDA_SUCCESS || !name)
        return "an unknown CUDA error";
    return name;
}

static bool check_version(void *library)
{
    PFN_cuDriverGetVersion_v2020 get_version = dlsym(library, "cuDriverGetVersion");
    if (!get_version || get_version(&driver.version) != CUDA_SUCCESS)
        return fail(LIBRARY " is not a working driver; take the toolkit's stubs folder off the library path");
    if (driver.version < OLDEST_DRIVER)
        return fail("the NVIDIA driver supports only CUDA %d.%d; install one for CUDA 12.0 or later",
                    driver.version / 1000, driver.version % 1000 / 10);
    return true;
}

static bool resolve_symbols(void *library)
{
    PFN_cuGetProcAddress_v12000 lookup = dlsym(library, "cuGetProcAddress_v2");
    if (!lookup)
        return fail(LIBRARY " lacks cuGetProcAddress_v2; reinstall the NVIDIA driver");

    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
        const struct symbol *symbol = &symbols[i];
        void *function = NULL;
        CUdriverProcAddressQueryResult found;
        if (lookup(symbol->name, &function, symbol->version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &found))
            function = NULL;
        if (!function && symbol->required)
            return fail(LIBRARY " lacks %s; reinstall the NVIDIA driver", symbol->name);
        memcpy((char *)&driver + symbol->offset, (const void *)&function, sizeof function);
    }
    return true;
}

/* The library is never closed: it may have started threads, even if cuInit failed. */
static void load(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        fail("no CUDA driver (%s); install the NVIDIA driver to use GPU memory", dlerror());
        return;
    }
    if (check_version(library))
        resolve_symbols(library);
}

/* A failure of cuInit may pass, as when the GPUs are not ready yet, so it is not remembered. */
static const char *initialise(void)
{
    static bool done;
    static __thread char text[160];
    if (__atomic_load_n(&done, __ATOMIC_ACQUIRE))
        return NULL;
    CUresult result = driver.cuInit(0);
    if (result == CUDA_SUCCESS) {
        __atomic_store_n(&done, true, __ATOMIC_RELEASE);
        return NULL;
    }
    (void)snprintf(
        text, sizeof text,
        "cuInit failed with %s (%d); check nvidia-smi, CUDA_VISIBLE_DEVICES and access to /dev/nvidia*",
        error_name(result), (int)result);
    return text;
}

const char *cuda_driver_problem(void)
{
    pthread_once(&once, load);
    return problem[0] ? problem : initialise();
}

const struct cuda_driver *cuda_driver(void)
{
    return cuda_driver_problem() ? NULL : &driver;
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

/* Calls that every driver has under these names, also one that is too old for the rest. */
struct loaded_driver {
    PFN_cuDeviceGetCount_v2000 get_count;
    PFN_cuPointerGetAttributes_v7000 get_attributes;
};

/* Even RTLD_NOLOAD searches the disk, so it is tried again only once another library has been loaded. A
 * driver that is found is never closed. */
static struct loaded_driver find_loaded_driver(void)
{
    static struct loaded_driver found;
    static unsigned long long loads_seen;
    unsigned long long loads = 0;
    struct loaded_driver calls = {.get_count = __atomic_load_n(&found.get_count, __ATOMIC_ACQUIRE)};
    calls.get_attributes = __atomic_load_n(&found.get_attributes, __ATOMIC_RELAXED);
    if (calls.get_count)
        return calls;
    dl_iterate_phdr(count_loads, &loads);
    if (loads == __atomic_load_n(&loads_seen, __ATOMIC_RELAXED))
        return calls;
    void *library = dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    calls.get_attributes = library ? dlsym(library, "cuPointerGetAttributes") : NULL;
    calls.get_count = calls.get_attributes ? dlsym(library, "cuDeviceGetCount") : NULL;
    if (calls.get_count) {
        __atomic_store_n(&found.get_attributes, calls.get_attributes, __ATOMIC_RELAXED);
        __atomic_store_n(&found.get_count, calls.get_count, __ATOMIC_RELEASE);
    } else {
        __atomic_store_n(&loads_seen, loads, __ATOMIC_RELAXED);
    }
    return calls;
}

/* Before cuInit, after a fork, and while the program exits. */
static bool is_not_running(CUresult result)
{
    return result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_DEINITIALIZED;
}

bool cuda_driver_in_process(void)
{
    struct loaded_driver loaded = find_loaded_driver();
    int count;
    return loaded.get_count && !is_not_running(loaded.get_count(&count));
}

CUresult cuda_pointer_attributes(unsigned count, CUpointer_attribute *names, void **values,
                                 CUdeviceptr address)
{
    struct loaded_driver loaded = find_loaded_driver();
    CUresult result = loaded.get_count ? loaded.get_attributes(count, names, values, address) : CUDA_SUCCESS;
    int devices;
    /* cuda.h allows INVALID_CONTEXT for an unknown address. A stub, or a failed cuInit, has codes of its own.
     */
    if (!result || is_not_running(result) || result == CUDA_ERROR_INVALID_CONTEXT ||
        loaded.get_count(&devices))
        return CUDA_SUCCESS;
    return result;
}

const char *cuda_error_name(CUresult result)
{
    pthread_once(&once, load);
    return error_name(result);
}
