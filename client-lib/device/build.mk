$(GPU_LIB): $(call objects,gpu-agent/queues/memory.c)

# Kernels that use the device header. A spill, or any other use of local memory, fails the build.
ifneq ($(and $(HAVE_CUDA),$(NVCC)),)
DEVICE_HEADERS  := client-lib/include/gpurdma_device.cuh client-lib/include/gpurdma/device_scopes.cuh \
                   client-lib/include/gpurdma/device.h
KERNEL_EXAMPLES := $(patsubst %,$(BUILD)/examples/kernel_%,ping_pong matrix halo)
DEVICE_NVCCFLAGS = -I. -Iclient-lib/include $(NVCCFLAGS) -Werror all-warnings \
                   -Xptxas --warn-on-spills,--warn-on-local-memory-usage,--warning-as-error

$(BUILD)/obj/%.device.fatbin: %.cu $(DEVICE_HEADERS) client-lib/examples/kernels/shapes.h
	@mkdir -p $(@D) && echo "  NVCC $<"
	@$(NVCC) -fatbin $(DEVICE_NVCCFLAGS) -Xfatbin -compress=false -o $@ $<

$(BUILD)/obj/%.image.o: $(BUILD)/obj/%.device.fatbin client-lib/examples/kernels/image.S
	@CCACHE_DISABLE=1 $(CC) -DFATBIN='"$<"' -c -o $@ client-lib/examples/kernels/image.S

$(KERNEL_EXAMPLES): $(BUILD)/examples/kernel_%: $(BUILD)/obj/client-lib/examples/kernels/%.o \
                    $(BUILD)/obj/client-lib/examples/kernels/%.image.o \
                    $(call objects,client-lib/examples/kernels/rank.c) $(LIBGPURDMA)
	$(call link,$(LINK_GPURDMA) -L$(CUDA_HOME)/lib64/stubs -lcuda)

all: $(KERNEL_EXAMPLES)
endif
