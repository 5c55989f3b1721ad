/* Versioned lookup. The table is kept apart from the loader's, so that it checks the loader's versions. */
#include "tests/cuda/graph.h"

#include <cudaTypedefs.h>
#include <limits.h>
#include <string.h>

#define LATEST INT_MAX
/* Compiles only if the function has the signature of that version. */
#define SYMBOL_AS(text, type, function, since, until)                                                        \
    {                                                                                                        \
        text, _Generic(&(function), __typeof__(type) : (function)), since, until                             \
    }
#define SYMBOL(name, since, until) SYMBOL_AS(#name, PFN_##name##_v##since, name, since, until)

static const struct symbol {
    const char *name;
    void *function;
    int since, until; /* outside [since, until) the driver gives another ABI, or nothing */
} symbols[] = {
    SYMBOL(cuInit, 2000, LATEST),
    SYMBOL(cuDriverGetVersion, 2020, LATEST),
    SYMBOL(cuGetErrorName, 6000, LATEST),
    SYMBOL(cuGetErrorString, 6000, LATEST),
    SYMBOL(cuDeviceGet, 2000, LATEST),
    SYMBOL(cuDeviceGetCount, 2000, LATEST),
    SYMBOL(cuDeviceGetName, 2000, LATEST),
    SYMBOL(cuDeviceGetUuid, 11040, LATEST),
    SYMBOL(cuDeviceGetAttribute, 2000, LATEST),
    SYMBOL(cuDeviceGetPCIBusId, 4010, LATEST),
    SYMBOL(cuDeviceTotalMem, 3020, LATEST),
    SYMBOL(cuDeviceCanAccessPeer, 4000, LATEST),
    SYMBOL(cuDevicePrimaryCtxRetain, 7000, LATEST),
    SYMBOL(cuDevicePrimaryCtxRelease, 11000, LATEST),
    SYMBOL(cuDevicePrimaryCtxGetState, 7000, LATEST),
    SYMBOL(cuDevicePrimaryCtxSetFlags, 11000, LATEST),
    SYMBOL(cuCtxPushCurrent, 4000, LATEST),
    SYMBOL(cuCtxPopCurrent, 4000, LATEST),
    SYMBOL(cuCtxSetCurrent, 4000, LATEST),
    SYMBOL(cuCtxGetCurrent, 4000, LATEST),
    SYMBOL(cuCtxGetDevice, 2000, 13000),
    SYMBOL(cuCtxGetFlags, 7000, LATEST),
    SYMBOL(cuCtxSynchronize, 2000, 13000),
    SYMBOL(cuCtxEnablePeerAccess, 4000, LATEST),
    SYMBOL(cuCtxGetStreamPriorityRange, 5050, LATEST),
    SYMBOL(cuMemAlloc, 3020, LATEST),
    SYMBOL(cuMemFree, 3020, LATEST),
    SYMBOL(cuMemAllocManaged, 6000, LATEST),
    SYMBOL(cuMemAllocAsync, 11020, LATEST),
    SYMBOL(cuMemFreeAsync, 11020, LATEST),
    SYMBOL(cuMemGetInfo, 3020, LATEST),
    SYMBOL(cuMemGetAddressRange, 3020, LATEST),
    SYMBOL(cuPointerGetAttribute, 4000, LATEST),
    SYMBOL(cuPointerGetAttributes, 7000, LATEST),
    SYMBOL(cuPointerSetAttribute, 6000, LATEST),
    SYMBOL(cuIpcGetMemHandle, 4010, LATEST),
    SYMBOL(cuIpcOpenMemHandle, 11000, LATEST),
    SYMBOL(cuIpcCloseMemHandle, 4010, LATEST),
    SYMBOL(cuMemGetAllocationGranularity, 10020, LATEST),
    SYMBOL(cuMemCreate, 10020, LATEST),
    SYMBOL(cuMemRelease, 10020, LATEST),
    SYMBOL(cuMemAddressReserve, 10020, LATEST),
    SYMBOL(cuMemAddressFree, 10020, LATEST),
    SYMBOL(cuMemMap, 10020, LATEST),
    SYMBOL(cuMemUnmap, 10020, LATEST),
    SYMBOL(cuMemSetAccess, 10020, LATEST),
    SYMBOL(cuMemRetainAllocationHandle, 11000, LATEST),
    SYMBOL(cuMemExportToShareableHandle, 10020, LATEST),
    SYMBOL(cuMemImportFromShareableHandle, 10020, LATEST),
    SYMBOL(cuMemGetAllocationPropertiesFromHandle, 10020, LATEST),
    SYMBOL(cuMemGetHandleForAddressRange, 11070, LATEST),
    SYMBOL(cuMemHostRegister, 6050, LATEST),
    SYMBOL(cuMemHostUnregister, 4000, LATEST),
    SYMBOL(cuMemHostAlloc, 2020, LATEST),
    SYMBOL(cuMemFreeHost, 2000, LATEST),
    SYMBOL(cuMemHostGetDevicePointer, 3020, LATEST),
    SYMBOL(cuMemcpy, 4000, LATEST),
    SYMBOL(cuMemcpyHtoD, 3020, LATEST),
    SYMBOL(cuMemcpyDtoH, 3020, LATEST),
    SYMBOL(cuMemcpyDtoD, 3020, LATEST),
    SYMBOL(cuMemcpy2D, 3020, LATEST),
    SYMBOL(cuMemcpyAsync, 4000, LATEST),
    SYMBOL(cuMemcpyHtoDAsync, 3020, LATEST),
    SYMBOL(cuMemcpyDtoHAsync, 3020, LATEST),
    SYMBOL(cuMemcpyDtoDAsync, 3020, LATEST),
    SYMBOL(cuMemcpyPeerAsync, 4000, LATEST),
    SYMBOL(cuMemcpy2DAsync, 3020, LATEST),
    SYMBOL(cuMemsetD8, 3020, LATEST),
    SYMBOL(cuMemsetD8Async, 3020, LATEST),
    SYMBOL(cuStreamCreate, 2000, LATEST),
    SYMBOL(cuStreamCreateWithPriority, 5050, LATEST),
    SYMBOL(cuStreamDestroy, 4000, LATEST),
    SYMBOL(cuStreamQuery, 2000, LATEST),
    SYMBOL(cuStreamSynchronize, 2000, LATEST),
    SYMBOL(cuStreamWaitEvent, 3020, LATEST),
    SYMBOL(cuStreamWriteValue32, 11070, LATEST),
    SYMBOL(cuStreamWriteValue64, 11070, LATEST),
    SYMBOL(cuStreamWaitValue32, 11070, LATEST),
    SYMBOL(cuStreamWaitValue64, 11070, LATEST),
    SYMBOL(cuStreamGetCtx, 9020, 12050),
    SYMBOL(cuStreamGetId, 12000, LATEST),
    SYMBOL(cuStreamBeginCapture, 10010, LATEST),
    SYMBOL(cuStreamEndCapture, 10000, LATEST),
    SYMBOL_AS("cuStreamGetCaptureInfo", PFN_cuStreamGetCaptureInfo_v11030, cuStreamGetCaptureInfo_11030,
              11030, 12030),
    SYMBOL(cuThreadExchangeStreamCaptureMode, 10010, LATEST),
    SYMBOL(cuUserObjectCreate, 11030, LATEST),
    SYMBOL(cuUserObjectRelease, 11030, LATEST),
    SYMBOL(cuGraphRetainUserObject, 11030, LATEST),
    SYMBOL(cuGraphInstantiateWithFlags, 11040, LATEST),
    SYMBOL(cuGraphLaunch, 10000, LATEST),
    SYMBOL(cuGraphExecDestroy, 10000, LATEST),
    SYMBOL(cuGraphDestroy, 10000, LATEST),
    SYMBOL(cuEventCreate, 2000, LATEST),
    SYMBOL(cuEventDestroy, 4000, LATEST),
    SYMBOL(cuEventRecord, 2000, LATEST),
    SYMBOL(cuEventQuery, 2000, LATEST),
    SYMBOL(cuEventSynchronize, 2000, LATEST),
    SYMBOL(cuLaunchHostFunc, 10000, LATEST),
    SYMBOL(cuFlushGPUDirectRDMAWrites, 11030, LATEST),
    SYMBOL(cuModuleLoadData, 2000, LATEST),
    SYMBOL(cuModuleUnload, 2000, LATEST),
    SYMBOL(cuModuleGetFunction, 2000, LATEST),
    SYMBOL(cuLaunchKernel, 4000, LATEST),
#if CUDA_VERSION >= 12010
    SYMBOL(cuCtxSetFlags, 12010, LATEST),
#endif
#if CUDA_VERSION >= 12080
    SYMBOL_AS("cuMemcpyBatchAsync", PFN_cuMemcpyBatchAsync_v12080, cuMemcpyBatchAsync_12080, 12080, 13000),
#endif
};

static const struct symbol *find_symbol(const char *name)
{
    if (list_lookup(settings()->missing, name, strlen(name)))
        return NULL;
    for (size_t i = 0; i < ARRAY_SIZE(symbols); i++)
        if (strcmp(symbols[i].name, name) == 0)
            return &symbols[i];
    return NULL;
}

CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *symbolStatus)
{
    if (!symbol || !pfn || cudaVersion > settings()->version)
        return CUDA_ERROR_INVALID_VALUE;
    if (flags > CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        return CUDA_ERROR_NOT_SUPPORTED;

    const struct symbol *found = find_symbol(symbol);
    if (found && (cudaVersion < found->since || cudaVersion >= found->until)) {
        violation("%s looked up at version %d, which does not give the ABI of version %d", symbol,
                  cudaVersion, found->since);
        found = NULL;
    }
    *pfn = found ? found->function : NULL;
    if (symbolStatus)
        *symbolStatus = found ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
