# GPU_LIB is what gpu.h, work.h and driver.h declare. It needs PROTO_LIB after it, and -ldl.
GPU_LIB := $(BUILD)/obj/libgpu.a

ifeq ($(HAVE_CUDA),)
$(GPU_LIB): $(call objects,$(wildcard gpu-agent/*without_cuda.c))
	$(archive)
else
REDUCE_IMAGE := $(call objects,gpu-agent/kernels/reduce_image.c)

$(GPU_LIB): $(call objects,$(filter-out %without_cuda.c,$(wildcard gpu-agent/*.c))) $(REDUCE_IMAGE)
	$(archive)

# NVCC= builds without kernels. Cubins load at once; the PTX serves all other GPUs.
NVCC      ?= $(wildcard $(CUDA_HOME)/bin/nvcc)
NVCCFLAGS ?= -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90 \
             -gencode arch=compute_75,code=compute_75
KERNEL_IMAGE := $(call objects,gpu-agent/kernels/image.c)

ifneq ($(NVCC),)
FATBINS := $(BUILD)/obj/gpu-agent/kernels

# Uncompressed, since an older driver may not know a newer toolkit's compression.
$(FATBINS)/%.fatbin: gpu-agent/kernels/%.cu gpu-agent/kernels/device.cuh
	@mkdir -p $(@D) && echo "  NVCC $<"
	@$(NVCC) -fatbin -std=c++17 -I. $(NVCCFLAGS) -Xfatbin -compress=false -Werror all-warnings \
	    -Xptxas --warn-on-spills,--warn-on-local-memory-usage -o $@ $<

$(FATBINS)/layout.fatbin: $(addprefix gpu-agent/kernels/,moves.h pieces.cuh tiles.cuh walk.cuh)
$(FATBINS)/reduce.fatbin: $(addprefix gpu-agent/kernels/,reduce.h arithmetic.cuh) proto/reduction.h
$(KERNEL_IMAGE): $(FATBINS)/layout.fatbin
$(REDUCE_IMAGE): $(FATBINS)/reduce.fatbin
$(KERNEL_IMAGE): private ALL_CPPFLAGS += -DFATBIN='"$(FATBINS)/layout.fatbin"'
$(REDUCE_IMAGE): private ALL_CPPFLAGS += -DFATBIN='"$(FATBINS)/reduce.fatbin"'
endif

$(BUILD)/bin/gpurdma-agent: $(call objects,$(wildcard gpu-agent/agent/*.c)) $(KERNEL_IMAGE) $(GPU_LIB) $(PROTO_LIB)
	$(call link,-lprotobuf-c -ldl)

all: $(BUILD)/bin/gpurdma-agent
endif
