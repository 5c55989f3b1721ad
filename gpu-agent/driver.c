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
    if (!check_version(library) || !resolve_symbols(library))
        return;

    CUresult result = driver.cuInit(0);
    if (result != CUDA_SUCCESS)
        fail("cuInit failed with %s (%d); check nvidia-smi, CUDA_VISIBLE_DEVICES and access to /dev/nvidia*",
             error_name(result), (int)result);
}

const char *cuda_driver_problem(void)
{
    pthread_once(&once, load);
    return problem[0] ? problem : NULL;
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

/* Even RTLD_NOLOAD searches the disk, so it is tried again only once another library has been loaded. A
 * driver that is found is never closed. */
static PFN_cuDeviceGetCount_v2000 find_loaded_driver(void)
{
    static PFN_cuDeviceGetCount_v2000 found;
    static unsigned long long loads_seen;
    unsigned long long loads = 0;
    PFN_cuDeviceGetCount_v2000 get_count = __atomic_load_n(&found, __ATOMIC_ACQUIRE);
    if (get_count)
        return get_count;
    dl_iterate_phdr(count_loads, &loads);
    if (loads == __atomic_load_n(&loads_seen, __ATOMIC_RELAXED))
        return NULL;
    void *library = dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    get_count = library ? dlsym(library, "cuDeviceGetCount") : NULL;
    if (get_count)
        __atomic_store_n(&found, get_count, __ATOMIC_RELEASE);
    else
        __atomic_store_n(&loads_seen, loads, __ATOMIC_RELAXED);
    return get_count;
}

/* The driver is asked every time, since it stops serving in a forked child. */
bool cuda_driver_in_process(void)
{
    PFN_cuDeviceGetCount_v2000 get_count = find_loaded_driver();
    int count;
    return get_count && get_count(&count) == CUDA_SUCCESS;
}

const char *cuda_error_name(CUresult result)
{
    pthread_once(&once, load);
    return error_name(result);
}
