# The provider's own test, and Debian's programs on top of it. Those cannot load a sanitized provider.
ifdef HAVE_LIBFABRIC
FABRIC_TESTS := $(BUILD)/tests/provider_test $(BUILD)/tests/provider_rma_test \
                $(if $(SANITIZE),,$(BUILD)/tests/mpi_test)
SYSTEM_TESTS += $(FABRIC_TESTS)

$(FABRIC_TESTS): $(BUILD)/tests/%: $(BUILD)/obj/tests/fabric/%.o $(SYSTEM_TEST_INPUTS)
	$(call link,$(SYSTEM_TEST_LDLIBS) -lcrypto -lfabric)

$(BUILD)/tests/provider_test $(BUILD)/tests/provider_rma_test: $(call objects,tests/fabric/station.c)
$(BUILD)/tests/mpi_test $(BUILD)/tests/vm_mpi_test: $(call objects,tests/fabric/mpirun.c)
$(BUILD)/tests/mpi_test: $(BUILD)/tests/mpi_checks.py

$(BUILD)/tests/mpi_checks.py: tests/fabric/mpi_checks.py
	@mkdir -p $(@D) && cp $< $@
else
SKIPPED_PARTS += --skip "the libfabric provider" "libfabric's headers are missing"
endif
