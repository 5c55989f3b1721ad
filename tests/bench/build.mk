# make bench [B=GROUP] [GUESTS=1]; 'build/tests/bench --help' has the options for tuning.
.PHONY: bench
BENCH := $(BUILD)/tests/bench

$(BENCH): $(call objects,$(wildcard tests/bench/*.c)) $(TEST_SUPPORT_LIB) $(GPU_LIB) $(PROTO_LIB) $(LIBGPURDMA)
	$(call link,$(LINK_GPURDMA) -ljansson -lprotobuf-c -lcrypto -ldl -lm)

bench: all $(if $(filter python,$(B)),,$(BENCH))
ifneq ($(B),python)
	@$(BENCH) --list $(B) >/dev/null
	@tests/bench/install-ucx $(BUILD)/ucx
	@BUILD=$(BUILD) $(BENCH) $(if $(filter 1,$(GUESTS)),--guests scripts/guest) $(B)
endif
ifeq ($(filter-out python,$(B)),)
	@peers=$$(scripts/python-env peers || scripts/python-env tools) && \
	GPURDMA_PREFIX=$(abspath $(BUILD)) PYTHONPATH=client-lib/python $$peers/bin/python tests/bench/python/table.py
endif
