/* The CUDA driver, opened at run time so that one build runs with or without a GPU. */
#ifndef GPU_AGENT_DRIVER_H
#define GPU_AGENT_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdbool.h>

/*
 * X(name, version). The version picks both the PFN typedef and the entry point, so the two cannot disagree:
 * asking for the toolkit's own version would silently change signatures. CUDA 12.0 has all of these.
 */
#define CUDA_REQUIRED_CALLS(X)                                                                               \
    X(cuInit, 2000)                                                                                          \
    X(cuDriverGetVersion, 2020)                                                                              \
    X(cuGetErrorName, 6000)                                                                                  \
    X(cuGetErrorString, 6000)                                                                                \
    X(cuDeviceGet, 2000)                                                                                     \
    X(cuDeviceGetCount, 2000)                                                                                \
    X(cuDeviceGetName, 2000)                                                                                 \
    X(cuDeviceGetUuid, 11040)                                                                                \
    X(cuDeviceGetAttribute, 2000)                                                                            \
    X(cuDeviceGetPCIBusId, 4010)                                                                             \
    X(cuDeviceTotalMem, 3020)                                                                                \
    X(cuDeviceCanAccessPeer, 4000)                                                                           \
    X(cuDevicePrimaryCtxRetain, 7000)                                                                        \
    X(cuDevicePrimaryCtxRelease, 11000)                                                                      \
    X(cuDevicePrimaryCtxGetState, 7000)                                                                      \
    X(cuDevicePrimaryCtxSetFlags, 11000)                                                                     \
    X(cuCtxPushCurrent, 4000)                                                                                \
    X(cuCtxPopCurrent, 4000)                                                                                 \
    X(cuCtxSetCurrent, 4000)                                                                                 \
    X(cuCtxGetCurrent, 4000)                                                                                 \
    X(cuCtxGetDevice, 2000)                                                                                  \
    X(cuCtxGetFlags, 7000)                                                                                   \
    X(cuCtxSynchronize, 2000)                                                                                \
    X(cuCtxEnablePeerAccess, 4000)                                                                           \
    X(cuCtxGetStreamPriorityRange, 5050)                                                                     \
    X(cuMemAlloc, 3020)                                                                                      \
    X(cuMemFree, 3020)                                                                                       \
    X(cuMemAllocManaged, 6000)                                                                               \
    X(cuMemAllocAsync, 11020)                                                                                \
    X(cuMemFreeAsync, 11020)                                                                                 \
    X(cuMemGetInfo, 3020)                                                                                    \
    X(cuMemGetAddressRange, 3020)                                                                            \
    X(cuPointerGetAttribute, 4000)                                                                           \
    X(cuPointerGetAttributes, 7000)                                                                          \
    X(cuPointerSetAttribute, 6000)                                                                           \
    X(cuIpcGetMemHandle, 4010)                                                                               \
    X(cuIpcOpenMemHandle, 11000)                                                                             \
    X(cuIpcCloseMemHandle, 4010)                                                                             \
    X(cuMemGetAllocationGranularity, 10020)                                                                  \
    X(cuMemCreate, 10020)                                                                                    \
    X(cuMemRelease, 10020)                                                                                   \
    X(cuMemAddressReserve, 10020)                                                                            \
    X(cuMemAddressFree, 10020)                                                                               \
    X(cuMemMap, 10020)                                                                                       \
    X(cuMemUnmap, 10020)                                                                                     \
    X(cuMemSetAccess, 10020)                                                                                 \
    X(cuMemRetainAllocationHandle, 11000)                                                                    \
    X(cuMemExportToShareableHandle, 10020)                                                                   \
    X(cuMemImportFromShareableHandle, 10020)                                                                 \
    X(cuMemGetAllocationPropertiesFromHandle, 10020)                                                         \
    X(cuMemGetHandleForAddressRange, 11070)                                                                  \
    X(cuMemHostRegister, 6050)                                                                               \
    X(cuMemHostUnregister, 4000)                                                                             \
    X(cuMemHostAlloc, 2020)                                                                                  \
    X(cuMemFreeHost, 2000)                                                                                   \
    X(cuMemHostGetDevicePointer, 3020)                                                                       \
    X(cuMemcpy, 4000)                                                                                        \
    X(cuMemcpyHtoD, 3020)                                                                                    \
    X(cuMemcpyDtoH, 3020)                                                                                    \
    X(cuMemcpyDtoD, 3020)                                                                                    \
    X(cuMemcpy2D, 3020)                                                                                      \
    X(cuMemcpyAsync, 4000)                                                                                   \
    X(cuMemcpyHtoDAsync, 3020)                                                                               \
    X(cuMemcpyDtoHAsync, 3020)                                                                               \
    X(cuMemcpyDtoDAsync, 3020)                                                                               \
    X(cuMemcpyPeerAsync, 4000)                                                                               \
    X(cuMemcpy2DAsync, 3020)                                                                                 \
    X(cuMemsetD8, 3020)                                                                                      \
    X(cuMemsetD8Async, 3020)                                                                                 \
    X(cuStreamCreate, 2000)                                                                                  \
    X(cuStreamCreateWithPriority, 5050)                                                                      \
    X(cuStreamDestroy, 4000)                                                                                 \
    X(cuStreamQuery, 2000)                                                                                   \
    X(cuStreamSynchronize, 2000)                                                                             \
    X(cuStreamWaitEvent, 3020)                                                                               \
    X(cuStreamWriteValue32, 11070)                                                                           \
    X(cuStreamWriteValue64, 11070)                                                                           \
    X(cuStreamWaitValue32, 11070)                                                                            \
    X(cuStreamWaitValue64, 11070)                                                                            \
    X(cuStreamGetCtx, 9020)                                                                                  \
    X(cuStreamGetId, 12000)                                                                                  \
    X(cuStreamBeginCapture, 10010)                                                                           \
    X(cuStreamEndCapture, 10000)                                                                             \
    X(cuStreamGetCaptureInfo, 11030)                                                                         \
    X(cuThreadExchangeStreamCaptureMode, 10010)                                                              \
    X(cuUserObjectCreate, 11030)                                                                             \
    X(cuUserObjectRelease, 11030)                                                                            \
    X(cuGraphRetainUserObject, 11030)                                                                        \
    X(cuGraphInstantiateWithFlags, 11040)                                                                    \
    X(cuGraphLaunch, 10000)                                                                                  \
    X(cuGraphExecDestroy, 10000)                                                                             \
    X(cuGraphDestroy, 10000)                                                                                 \
    X(cuEventCreate, 2000)                                                                                   \
    X(cuEventDestroy, 4000)                                                                                  \
    X(cuEventRecord, 2000)                                                                                   \
    X(cuEventQuery, 2000)                                                                                    \
    X(cuEventSynchronize, 2000)                                                                              \
    X(cuLaunchHostFunc, 10000)                                                                               \
    X(cuFlushGPUDirectRDMAWrites, 11030)

#if CUDA_VERSION < 12080
/* Older toolkits lack these declarations. They also lack the batch copy's attribute type, so it is opaque. */
typedef CUresult (*PFN_cuMemcpyBatchAsync_v12080)(CUdeviceptr *, CUdeviceptr *, size_t *, size_t, void *,
                                                  size_t *, size_t, size_t *, CUstream);
typedef CUresult (*PFN_cuCtxSetFlags_v12010)(unsigned);
#endif

/* NULL where the driver lacks them. The batch copy is 12.8's, with failIdx, which later drivers also serve.
 */
#define CUDA_OPTIONAL_CALLS(X)                                                                               \
    X(cuCtxSetFlags, 12010)                                                                                  \
    X(cuMemcpyBatchAsync, 12080)                                                                             \
    X(cuModuleLoadData, 2000)                                                                                \
    X(cuModuleUnload, 2000)                                                                                  \
    X(cuModuleGetFunction, 2000)                                                                             \
    X(cuLaunchKernel, 4000)

/* cuda.h renames some members (cuMemAlloc to cuMemAlloc_v2), here and at each use alike. */
struct cuda_driver {
    int version; /* the driver's, as in 12040 */
#define CUDA_MEMBER(name, since) PFN_##name##_v##since name;
    CUDA_REQUIRED_CALLS(CUDA_MEMBER)
    CUDA_OPTIONAL_CALLS(CUDA_MEMBER)
#undef CUDA_MEMBER
};

/* Loads and initialises the driver on the first call, from any thread. NULL if there is no usable one. */
const struct cuda_driver *cuda_driver(void);

/* The same, but returns why there is none, with the remedy. After NULL, cuda_driver() cannot fail. */
const char *cuda_driver_problem(void);

/* Whether something has loaded and initialised CUDA already. If not, no pointer here is a GPU's. It does
 * neither itself, since initialising would cost a program its right to fork. */
bool cuda_driver_in_process(void);

/* cuPointerGetAttributes of the program's driver, usable or not. It leaves the values alone if none is
 * running. */
CUresult cuda_pointer_attributes(unsigned count, CUpointer_attribute *names, void **values,
                                 CUdeviceptr address);

/* As "CUDA_ERROR_INVALID_VALUE". Never NULL. */
const char *cuda_error_name(CUresult result);

#endif
