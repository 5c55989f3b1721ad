# The strict CUDA double; README.md describes it. The keeper must stay beside the library.
ifneq ($(HAVE_CUDA),)
CUDA_DOUBLE         := $(BUILD)/tests/cuda/libcuda.so.1
CUDA_DOUBLE_KEEPER  := $(BUILD)/tests/cuda/cuda-double-keeper
CUDA_DOUBLE_SOURCES := $(filter-out tests/cuda/keeper.c,$(wildcard tests/cuda/*.c))
CUDA_DOUBLE_LDFLAGS := -shared -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic -Wl,-z,nodelete -ldl
HOST_KERNELS        := $(BUILD)/obj/tests/cuda/host_kernels.o

# Kernels need nothing of the C++ run time.
$(HOST_KERNELS): tests/cuda/host_kernels.cu
	@mkdir -p $(@D) && echo "  CXX  $<"
	@$(CXX) -x c++ -std=c++17 -I. -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -Wall -Wextra -Werror \
	    -Wno-unknown-pragmas -fno-strict-aliasing $(SANITIZER_FLAGS) $(CFLAGS) -MD -MP -c -o $@ $<

$(CUDA_DOUBLE): $(call objects,$(CUDA_DOUBLE_SOURCES)) $(HOST_KERNELS) | $(CUDA_DOUBLE_KEEPER)
	$(call link,$(CUDA_DOUBLE_LDFLAGS))

$(CUDA_DOUBLE_KEEPER): $(call objects,tests/cuda/keeper.c)
	$(call link)

CUDA_DOUBLE_TEST_SOURCES := tests/unit/cuda_double_test.c $(wildcard tests/cuda/cases/*.c) gpu-agent/driver.c \
                            gpu-agent/agent/launch.c gpu-agent/agent/walk.c
TEST_PROGRAMS += $(BUILD)/tests/cuda_double_test

$(BUILD)/tests/cuda_double_test: $(call objects,$(CUDA_DOUBLE_TEST_SOURCES)) $(KERNEL_IMAGE) $(PROTO_LIB) | $(CUDA_DOUBLE)
	$(call link,-lcmocka -ldl)
endif
