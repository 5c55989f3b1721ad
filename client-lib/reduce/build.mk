# The library hides these, so their test links them itself.
$(BUILD)/tests/gpu_reduce_test: $(call objects,$(wildcard client-lib/reduce/*.c))
