# The commands that people type. This file is included last, so it sees every folder's variables.
.PHONY: test check check-all demo run-demo lint

# These install first and build in a second make, which then sees the new packages.
JOBS   ?= $(shell nproc)
SUBMAKE_FLAGS = --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS))

test:
	@scripts/install-deps build test
	@scripts/install-deps guests || echo "The guest tests will be skipped."
	@$(MAKE) $(SUBMAKE_FLAGS) check-all

demo:
	@scripts/install-deps build
	@$(MAKE) $(SUBMAKE_FLAGS) all
	@scripts/demo $(BUILD)

# T=word keeps the programs whose name contains the word; T="one two" takes either.
chosen = $(if $(T),$(sort $(foreach p,$(1),$(foreach w,$(T),$(if $(findstring $(w),$(notdir $(p))),$(p))))),$(1))
CHOSEN_HOST_TESTS  := $(call chosen,$(TEST_PROGRAMS))
CHOSEN_GUEST_TESTS := $(call chosen,$(GUEST_TESTS))
product_for = $(if $(filter $(SYSTEM_TESTS) $(GUEST_PRODUCT_TESTS),$(1)),all)
run_tests = $(if $(strip $(1)),,$(error no test program matches T=$(T))) \
            @BUILD=$(BUILD) tests/run $(if $(HAVE_CUDA),$(addprefix --double ,$(dir $(CUDA_DOUBLE))), \
                --skip "the CUDA double" "no CUDA Toolkit in $(CUDA_HOME)") $(2) $(1)

check: $(CHOSEN_HOST_TESTS) $(call product_for,$(CHOSEN_HOST_TESTS)) $(CUDA_DOUBLE)
	$(call run_tests,$(CHOSEN_HOST_TESTS))

check-all: $(CHOSEN_HOST_TESTS) $(CHOSEN_GUEST_TESTS) $(CUDA_DOUBLE) $(VERBS_SHIM) \
           $(call product_for,$(CHOSEN_HOST_TESTS) $(CHOSEN_GUEST_TESTS))
	$(call run_tests,$(CHOSEN_HOST_TESTS) $(CHOSEN_GUEST_TESTS),$(addprefix --shim ,$(VERBS_SHIM)))
