# The chaos run: a minute of it is among check-all's programs, and 'make chaos MINUTES=30 SEED=7' runs longer.
CHAOS_TEST := $(BUILD)/tests/chaos_test

$(CHAOS_TEST): $(call objects,$(wildcard tests/chaos/*.c)) $(SYSTEM_TEST_INPUTS)
	$(call link,$(SYSTEM_TEST_LDLIBS) -lcrypto)

.PHONY: chaos
chaos: MINUTES ?= 1
chaos: all $(CHAOS_TEST) $(CUDA_DOUBLE)
	@CHAOS_SECONDS=$$((60 * $(MINUTES))) CHAOS_SEED=$(SEED) TEST_TIMEOUT=$$((60 * $(MINUTES) + 600)) \
	    tests/run $(addprefix --double ,$(dir $(CUDA_DOUBLE))) $(CHAOS_TEST) && cat $(BUILD)/chaos/summary
