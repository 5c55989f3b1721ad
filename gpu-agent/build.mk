# GPU_LIB is what gpu.h and driver.h declare. It needs PROTO_LIB after it, and -ldl.
GPU_LIB := $(BUILD)/obj/libgpu.a

ifeq ($(HAVE_CUDA),)
$(GPU_LIB): $(call objects,gpu-agent/without_cuda.c)
	$(archive)
else
$(GPU_LIB): $(call objects,$(filter-out gpu-agent/without_cuda.c,$(wildcard gpu-agent/*.c)))
	$(archive)

# NVCC= builds an agent without kernels. Cubins load at once; the PTX serves all other GPUs.
NVCC      ?= $(wildcard $(CUDA_HOME)/bin/nvcc)
NVCCFLAGS ?= -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90 \
             -gencode arch=compute_75,code=compute_75
KERNEL_IMAGE := $(call objects,gpu-agent/kernels/image.c)

ifneq ($(NVCC),)
LAYOUT_FATBIN := $(BUILD)/obj/gpu-agent/kernels/layout.fatbin

# Uncompressed, since an older driver may not know a newer toolkit's compression.
$(LAYOUT_FATBIN): gpu-agent/kernels/layout.cu $(wildcard gpu-agent/kernels/*.cuh) gpu-agent/kernels/moves.h
	@mkdir -p $(@D) && echo "  NVCC $<"
	@$(NVCC) -fatbin -I. $(NVCCFLAGS) -Xfatbin -compress=false -Werror all-warnings \
	    -Xptxas --warn-on-spills,--warn-on-local-memory-usage -o $@ $<

$(KERNEL_IMAGE): $(LAYOUT_FATBIN)
$(KERNEL_IMAGE): private ALL_CPPFLAGS += -DLAYOUT_FATBIN='"$(LAYOUT_FATBIN)"'
endif

$(BUILD)/bin/gpurdma-agent: $(call objects,$(wildcard gpu-agent/agent/*.c)) $(KERNEL_IMAGE) $(GPU_LIB) $(PROTO_LIB)
	$(call link,-lprotobuf-c -ldl)

all: $(BUILD)/bin/gpurdma-agent
endif
