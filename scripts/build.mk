# The commands that people type. This file is included last, so it sees every folder's variables.
.PHONY: test check check-all demo lint

# These install first and build in a second make, which then sees the new packages.
JOBS   ?= $(shell nproc)
TEST_JOBS ?= $(JOBS)
SUBMAKE_FLAGS = --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS))

test:
	@scripts/install-deps build test
	@scripts/install-deps guests packages || echo "The guest and package tests will be skipped."
	@$(if $(call chosen,$(PYTHON_TEST)),(nice scripts/python-env test >/dev/null &)) # beside the other tests
	@$(MAKE) $(SUBMAKE_FLAGS) check-races
	@$(MAKE) $(SUBMAKE_FLAGS) check-all

demo:
	@scripts/install-deps build
	@$(MAKE) $(SUBMAKE_FLAGS) all
	@scripts/demo $(BUILD)

# T=word keeps the programs whose name contains the word; T="one two" takes either. EXCEPT drops them likewise.
named  = $(sort $(foreach p,$(1),$(foreach w,$(2),$(if $(findstring $(w),$(notdir $(p))),$(p)))))
chosen = $(filter-out $(call named,$(1),$(EXCEPT)),$(if $(T),$(call named,$(1),$(T)),$(1)))
HOST_CHOICE := $(call chosen,$(TEST_PROGRAMS) $(PYTHON_TEST))
# The longest come first, since several run at once.
FULL_CHOICE := $(call chosen,$(PACKAGE_TEST) $(PYTHON_TEST) $(CHAOS_TEST) $(TEST_PROGRAMS) $(GUEST_TESTS))

# Of the programs in $(1): what they need built, and the command that runs them.
double_for = $(if $(filter-out $(UNIT_TESTS) $(GUEST_RIG_TESTS),$(1)),$(CUDA_DOUBLE))
shim_for   = $(if $(filter $(GUEST_TESTS),$(1)),$(VERBS_SHIM))
needs_of   = $(1) $(call double_for,$(1)) $(call shim_for,$(1)) \
             $(if $(filter $(SYSTEM_TESTS) $(CHAOS_TEST) $(GUEST_PRODUCT_TESTS),$(1)),all)
run_tests  = $(if $(strip $(1)),,$(error no test program matches T=$(T)))BUILD=$(BUILD) TEST_JOBS=$(TEST_JOBS) tests/run \
             $(addprefix --double ,$(dir $(call double_for,$(1)))) $(addprefix --shim ,$(call shim_for,$(1))) \
             $(if $(HAVE_CUDA),,--skip "the CUDA double" "no CUDA Toolkit in $(CUDA_HOME)") \
             $(SKIPPED_PARTS) $(1)

check: $(call needs_of,$(HOST_CHOICE))
	@$(call run_tests,$(HOST_CHOICE))

check-all: $(call needs_of,$(FULL_CHOICE))
	@$(call run_tests,$(FULL_CHOICE))

lint: JOBS = 2
lint:
	@scripts/install-deps build test lint
	@$(MAKE) $(SUBMAKE_FLAGS) --keep-going --output-sync=target lint-all

ifneq ($(filter lint-% %.tidy,$(MAKECMDGOALS)),)
include scripts/lint.mk
endif
