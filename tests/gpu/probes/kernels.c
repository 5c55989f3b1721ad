/* The probes' kernels, as PTX that the driver compiles. Every loop has a time limit. */
#include "tests/gpu/probes/probe.h"

static const char ptx[] = ".version 7.0\n"
                          ".target sm_60\n"
                          ".address_size 64\n"

                          ".visible .entry spin(.param .u64 stop, .param .u64 nanoseconds) {\n"
                          "  .reg .u64 flag, end, now; .reg .u32 word; .reg .pred go;\n"
                          "  ld.param.u64 flag, [stop];\n"
                          "  ld.param.u64 end, [nanoseconds];\n"
                          "  mov.u64 now, %globaltimer;\n"
                          "  add.u64 end, end, now;\n"
                          "again:\n"
                          "  ld.volatile.u32 word, [flag];\n"
                          "  mov.u64 now, %globaltimer;\n"
                          "  setp.eq.u32 go, word, 0;\n"
                          "  setp.lt.and.u64 go, now, end, go;\n"
                          "  @go bra again;\n"
                          "  ret;\n"
                          "}\n"

                          ".visible .entry echo(.param .u64 ping, .param .u64 pong, .param .u32 last) {\n"
                          "  .reg .u64 from, to, end, now; .reg .u32 word, final; .reg .pred go;\n"
                          "  ld.param.u64 from, [ping];\n"
                          "  ld.param.u64 to, [pong];\n"
                          "  ld.param.u32 final, [last];\n"
                          "  mov.u64 now, %globaltimer;\n"
                          "  add.u64 end, now, 10000000000;\n"
                          "again:\n"
                          "  ld.volatile.u32 word, [from];\n"
                          "  st.volatile.u32 [to], word;\n"
                          "  mov.u64 now, %globaltimer;\n"
                          "  setp.ne.u32 go, word, final;\n"
                          "  setp.lt.and.u64 go, now, end, go;\n"
                          "  @go bra again;\n"
                          "  ret;\n"
                          "}\n"

                          ".visible .entry fault() {\n"
                          "  .reg .u64 nowhere;\n"
                          "  mov.u64 nowhere, 16;\n"
                          "  st.volatile.global.u64 [nowhere], nowhere;\n"
                          "  ret;\n"
                          "}\n";

const struct kernels *kernels(void)
{
    static struct kernels loaded;
    if (!cuda->cuModuleLoadData || !cuda->cuModuleGetFunction || !cuda->cuLaunchKernel)
        return NULL;
    if (!loaded.spin) {
        CUmodule module;
        CUresult loading = cuda->cuModuleLoadData(&module, ptx);
        if (loading == CUDA_ERROR_JIT_COMPILER_NOT_FOUND)
            return NULL;
        must(loading, "cuModuleLoadData");
        MUST(cuModuleGetFunction(&loaded.spin, module, "spin"));
        MUST(cuModuleGetFunction(&loaded.echo, module, "echo"));
        MUST(cuModuleGetFunction(&loaded.fault, module, "fault"));
    }
    return &loaded;
}
