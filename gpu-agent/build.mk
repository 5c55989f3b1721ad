# GPU_LIB is what gpu.h and driver.h declare. It needs PROTO_LIB after it, and -ldl.
GPU_LIB := $(BUILD)/obj/libgpu.a

ifeq ($(HAVE_CUDA),)
$(GPU_LIB): $(call objects,gpu-agent/without_cuda.c)
	$(archive)
else
$(GPU_LIB): $(call objects,$(filter-out gpu-agent/without_cuda.c,$(wildcard gpu-agent/*.c)))
	$(archive)

$(BUILD)/bin/gpurdma-agent: $(call objects,$(wildcard gpu-agent/agent/*.c)) $(GPU_LIB) $(PROTO_LIB)
	$(call link,-lprotobuf-c -ldl)

all: $(BUILD)/bin/gpurdma-agent
endif
