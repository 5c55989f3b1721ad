# Every allocation fails in turn. The sanitizers have allocators of their own, which scarcity.so cannot replace.
ifndef SANITIZE
SCARCITY_SHIM := $(BUILD)/tests/scarcity.so
SCARCITY_TEST := $(BUILD)/tests/scarcity_test
SYSTEM_TESTS  += $(SCARCITY_TEST)

$(BUILD)/obj/tests/scarcity/shim.o: ALL_CFLAGS += -fno-builtin -U_FORTIFY_SOURCE
$(SCARCITY_SHIM): $(call objects,tests/scarcity/shim.c)
	$(call link,-shared -Xlinker -soname=scarcity.so -ldl)

$(SCARCITY_TEST): $(call objects,$(patsubst %,tests/scarcity/%.c,scarcity_test sweep)) $(SCARCITY_SHIM) \
                  $(SYSTEM_TEST_INPUTS)
	$(call link,$(SCARCITY_SHIM) -Xlinker -rpath='$$ORIGIN' $(SYSTEM_TEST_LDLIBS) -lcrypto)
endif
