# tests/vm/NAME_test.c becomes vm_NAME_test: the prefix tells tests/run to start it in a guest.
VERBS_SHIM          := $(BUILD)/tests/verbs_shim.so
GUEST_TESTS         := $(patsubst tests/vm/%.c,$(BUILD)/tests/vm_%,$(wildcard tests/vm/*_test.c))
GUEST_TESTS         := $(filter-out $(if $(filter %/mpi_test,$(FABRIC_TESTS)),,%/vm_mpi_test),$(GUEST_TESTS))
GUEST_RIG_TESTS     := $(BUILD)/tests/vm_shim_test
GUEST_PRODUCT_TESTS := $(filter-out $(GUEST_RIG_TESTS),$(GUEST_TESTS))
GUEST_SUPPORT       := $(call objects,tests/vm/nodes.c client-lib/ctl/connection.c)
VERBS_SHIM_OBJECTS  := $(call objects,$(wildcard tests/vm/shim/*.c))

# The shim is preloaded into whatever a test starts, sanitized or not.
$(VERBS_SHIM) $(VERBS_SHIM_OBJECTS): private SANITIZER_FLAGS :=
$(VERBS_SHIM): $(VERBS_SHIM_OBJECTS)
	$(call link,-shared -libverbs -ldl)

$(GUEST_PRODUCT_TESTS): $(BUILD)/tests/vm_%: $(BUILD)/obj/tests/vm/%.o $(GUEST_SUPPORT) $(SYSTEM_TEST_INPUTS)
	$(call link,$(SYSTEM_TEST_LDLIBS) -lcrypto)

$(GUEST_RIG_TESTS): $(BUILD)/tests/vm_%: $(BUILD)/obj/tests/vm/%.o
	$(call link,$(TEST_LDLIBS) -libverbs -lrdmacm)

$(BUILD)/tests/vm_shim_test: $(call objects,tests/vm/loopback.c)
