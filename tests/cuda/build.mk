# The strict CUDA double; README.md describes it. The keeper must stay beside the library.
ifneq ($(HAVE_CUDA),)
CUDA_DOUBLE         := $(BUILD)/tests/cuda/libcuda.so.1
CUDA_DOUBLE_KEEPER  := $(BUILD)/tests/cuda/cuda-double-keeper
CUDA_DOUBLE_SOURCES := $(filter-out tests/cuda/keeper.c,$(wildcard tests/cuda/*.c))
CUDA_DOUBLE_LDFLAGS := -shared -Wl,-soname,libcuda.so.1 -Wl,-Bsymbolic -Wl,-z,nodelete -ldl

$(CUDA_DOUBLE): $(call objects,$(CUDA_DOUBLE_SOURCES)) | $(CUDA_DOUBLE_KEEPER)
	$(call link,$(CUDA_DOUBLE_LDFLAGS))

$(CUDA_DOUBLE_KEEPER): $(call objects,tests/cuda/keeper.c)
	$(call link)

CUDA_DOUBLE_TEST_SOURCES := tests/unit/cuda_double_test.c $(wildcard tests/cuda/cases/*.c) gpu-agent/driver.c
TEST_PROGRAMS += $(BUILD)/tests/cuda_double_test

$(BUILD)/tests/cuda_double_test: $(call objects,$(CUDA_DOUBLE_TEST_SOURCES)) | $(CUDA_DOUBLE)
	$(call link,-lcmocka -ldl)
endif
