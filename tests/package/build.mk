# It runs on the host, and starts a guest of its own.
PACKAGE_TEST := $(BUILD)/tests/package_test

$(PACKAGE_TEST): $(BUILD)/obj/tests/package/package_test.o $(SYSTEM_TEST_INPUTS) | all
	$(call link,$(SYSTEM_TEST_LDLIBS) -lcrypto)
