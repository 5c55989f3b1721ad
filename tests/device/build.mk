# Device queues: their kernels for nvcc, for the double and for host threads, and the run under ThreadSanitizer.
DEVICE_CXX_OBJECTS := $(patsubst %,$(BUILD)/obj/tests/device/%.o,host_threads threaded_kernels)
DEVICE_RIG         := $(call objects,tests/device/party.c) $(BUILD)/obj/tests/device/host_threads.o

$(DEVICE_CXX_OBJECTS): $(BUILD)/obj/%.o: %.cu
	@mkdir -p $(@D) && echo "  CXX  $<"
	@$(CXX) -x c++ -std=c++17 -I. -Iclient-lib/include -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -Wall \
	    -Wextra -Werror -Wno-unknown-pragmas -fno-strict-aliasing $(SANITIZER_FLAGS) $(CFLAGS) -MD -MP -c -o $@ $<

ifneq ($(HAVE_CUDA),)
$(CUDA_DOUBLE): $(call objects,tests/device/threads.c) $(BUILD)/obj/tests/device/threaded_kernels.o
$(call objects,tests/device/threads.c): private SANITIZER_FLAGS :=

DEVICE_RIG += $(BUILD)/obj/tests/device/kernels.image.o
$(BUILD)/obj/tests/device/kernels.device.fatbin: tests/device/performer.cuh tests/device/script.h

$(BUILD)/tests/device_runtime_api: tests/device/runtime_api.cu $(DEVICE_HEADERS) | $(LIBGPURDMA)
	@mkdir -p $(@D) && echo "  NVCC $<"
	@$(NVCC) -Iclient-lib/include -arch=sm_80 -Werror all-warnings -o $@ $< -L$(BUILD)/lib -lgpurdma

$(BUILD)/tests/gpu_examples_test: | $(if $(SANITIZE),,$(BUILD)/tests/device_runtime_api)
BUNDLE_TESTS += $(KERNEL_EXAMPLES)
endif

$(BENCH) $(patsubst %,$(BUILD)/tests/%_test,device_queue gpu_kernel gpu_examples vm_kernel): $(DEVICE_RIG)

# Only the process with the kernels is sanitized; its daemons are the usual ones.
.PHONY: check-races
RACES        := $(BUILD)/races
RACES_INPUTS := $(RACES)/tests/gpu_kernel_test $(if $(HAVE_CUDA),$(RACES)/tests/cuda/libcuda.so.1)

check-races: all $(CUDA_DOUBLE) $(filter %.image.o,$(DEVICE_RIG))
	@mkdir -p $(RACES)/obj/tests/device && ln -sfn ../bin $(RACES)/bin
	$(if $(HAVE_CUDA),@cp -p $(BUILD)/obj/tests/device/kernels.device.fatbin $(RACES)/obj/tests/device)
	@$(MAKE) --no-print-directory BUILD=$(RACES) SANITIZE=thread CFLAGS="-O1 -g" $(RACES_INPUTS)
	@TEST_AGENT_LIBRARIES=$(abspath $(BUILD)/tests/cuda) tests/run \
	    $(if $(HAVE_CUDA),--double $(RACES)/tests/cuda) $(RACES)/tests/gpu_kernel_test
