# Device queues: their kernels for nvcc, for the double and for host threads, and the run under ThreadSanitizer.
DEVICE_CXX_OBJECTS := $(patsubst %,$(BUILD)/obj/tests/device/%.o,host_threads threaded_kernels)
DEVICE_RIG         := $(call objects,tests/device/party.c) $(BUILD)/obj/tests/device/host_threads.o

define compile_for_host
	@mkdir -p $(@D) && echo "  CXX  $<"
	@$(CXX) -x c++ -std=c++17 -I. -Iclient-lib/include -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -Wall \
	    -Wextra -Werror -Wno-unknown-pragmas -fno-strict-aliasing $(SANITIZER_FLAGS) $(CFLAGS) -MD -MP -c -o $@ $<
endef

$(DEVICE_CXX_OBJECTS): $(BUILD)/obj/%.o: %.cu
	$(compile_for_host)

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

# Only the kernels and their test are compiled again; all else is the usual build's.
.PHONY: check-races
ifneq ($(HAVE_CUDA),)
RACES         := $(BUILD)/races
RACES_DOUBLE  := $(RACES)/tests/cuda/libcuda.so.1
RACES_TEST    := $(RACES)/tests/gpu_kernel_races_test
RACES_CXX     := $(patsubst %,$(BUILD)/obj/races/%.o,host_threads threaded_kernels)
RACES_OBJECTS := $(BUILD)/obj/races/gpu_kernel_test.o $(RACES_CXX)
$(RACES_OBJECTS) $(RACES_DOUBLE) $(RACES_TEST): private SANITIZER_FLAGS := -fsanitize=thread

$(BUILD)/obj/races/gpu_kernel_test.o: tests/system/gpu_kernel_test.c | $(PROTO_HEADERS)
	@mkdir -p $(@D) && echo "  CC   $<"
	@$(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -Wno-unused-function -MD -MP -c -o $@ $<

$(RACES_CXX): $(BUILD)/obj/races/%.o: tests/device/%.cu
	$(compile_for_host)

$(RACES_DOUBLE): $(call objects,$(CUDA_DOUBLE_SOURCES) tests/device/threads.c) $(HOST_KERNELS) \
                 $(BUILD)/obj/races/threaded_kernels.o
	$(call link,$(CUDA_DOUBLE_LDFLAGS))

$(RACES_TEST): $(BUILD)/obj/races/gpu_kernel_test.o $(BUILD)/obj/races/host_threads.o \
               $(filter-out %/host_threads.o,$(DEVICE_RIG)) $(SYSTEM_TEST_INPUTS)
	$(call link,$(SYSTEM_TEST_LDLIBS) -lcrypto)

check-races: all $(CUDA_DOUBLE) $(RACES_DOUBLE) $(RACES_TEST)
	@ln -sfn ../bin $(RACES)/bin && ln -sfn ../lib $(RACES)/lib && cp $(CUDA_DOUBLE_KEEPER) $(RACES)/tests/cuda
	@TEST_AGENT_LIBRARIES=$(abspath $(BUILD)/tests/cuda) tests/run --double $(RACES)/tests/cuda $(RACES_TEST)
else
check-races:
	@tests/run --skip "kernels under ThreadSanitizer" "no CUDA Toolkit in $(CUDA_HOME)"
endif
