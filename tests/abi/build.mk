# The record of the released interface, and its check. A sanitized library has another interface.
.PHONY: abi-record
ifndef SANITIZE
ABI_TEST      := $(BUILD)/tests/abi_test
TEST_PROGRAMS += $(ABI_TEST)

$(ABI_TEST): $(BUILD)/obj/tests/abi/abi_test.o $(SYSTEM_TEST_INPUTS)
	$(call link,$(SYSTEM_TEST_LDLIBS) -lcrypto)
endif

abi-record: $(LIBGPURDMA)
	@tests/abi/check --record $(LIBGPURDMA) client-lib/include tests/abi
