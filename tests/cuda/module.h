/* Loaded images and their kernels. Neither is ever freed, so that a stale handle is recognised. */
#pragma once

#include "tests/cuda/double.h"
#include "tests/cuda/kernel.h"

struct CUmod_st {
    CUmodule next;
    CUcontext context;
    unsigned generation; /* of the context */
    bool unloaded, is_ptx;
    char *code; /* the cubin or the PTX that suits the GPU */
    size_t code_bytes;
    CUfunction functions;
};

struct CUfunc_st {
    CUfunction next;
    CUmodule module;
    const struct host_kernel *kernel;
};

/* Whether the handle is a function of a module that is loaded in the context. */
bool function_is_in(CUfunction function, CUcontext context);
