/* The double reads its switches once, so each of its test cases runs in a fresh process. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <sys/types.h>

#include "gpu-agent/driver.h"
#include "proto/basics.h"

#define CHUNK (2 * MIB)
#define OK(call) assert_int_equal(cuda->call, CUDA_SUCCESS)
#define FAILS(error, call) assert_int_equal(cuda->call, CUDA_ERROR_##error)

struct test_case {
    const char *name;
    void (*run)(void);
};

#define CASE(function)                                                                                       \
    {                                                                                                        \
#function, function                                                                                  \
    }

/* Each ends with an empty case. */
extern const struct test_case process_cases[], memory_cases[], sharing_cases[], stream_cases[], graph_cases[],
    kernel_cases[];

void kernels_walk_layouts_of_more_than_32_bits(void); /* one of the kernel cases */

extern const struct cuda_driver *cuda;

/* A cmocka test whose state is a test_case. */
void run_case(void **state);

void set_switch(const char *name, const char *value); /* name lacks CUDA_DOUBLE_ */
CUcontext start_cuda(void);                           /* makes device 0's context current */
void expect_violation(const char *text);              /* any that is not expected fails the case */
void expect_clean_exit(pid_t pid);

/* Another process, forked before start_cuda. Both ends use link. */
struct peer {
    pid_t pid;
    int link;
};

struct peer start_peer(void (*run)(int link));
void kill_peer(struct peer peer);
void tell(int link, const void *data, size_t size);
void hear(int link, void *data, size_t size);
void tell_fd(int link, int fd);
int hear_fd(int link);

CUdeviceptr device_filled(size_t size, uint8_t value);
void fill(CUdeviceptr address, size_t size, uint8_t value);
uint8_t byte_at(CUdeviceptr address);
void *pinned(size_t size);
CUstream new_stream(unsigned flags);
CUmemAllocationProp shareable(void);
void grant(CUdeviceptr address, size_t size, CUmemAccess_flags flags);
/* Chunk i holds the byte i + 1. */
CUdeviceptr vmm_chunks(size_t count, CUmemAllocationProp properties);

/* Holds the stream up until 1 is stored in the result. */
volatile uint32_t *gate(CUstream stream);
