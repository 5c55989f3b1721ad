# Every NAME_test.c is a cmocka program. The targets that run them are in scripts/build.mk.
UNIT_TEST_SOURCES := $(filter-out tests/unit/cuda_double_test.c,$(wildcard tests/unit/*_test.c))
UNIT_TESTS        := $(UNIT_TEST_SOURCES:tests/unit/%.c=$(BUILD)/tests/%)
SYSTEM_TESTS      := $(patsubst tests/system/%.c,$(BUILD)/tests/%,$(wildcard tests/system/*_test.c))
TEST_PROGRAMS     += $(UNIT_TESTS) $(SYSTEM_TESTS)

TEST_SUPPORT_LIB   := $(BUILD)/obj/libtestsupport.a
TEST_LDLIBS        := -lcmocka -ljansson -lprotobuf-c -ldl -lm
SYSTEM_TEST_INPUTS := $(TEST_SUPPORT_LIB) $(GPU_LIB) $(PROTO_LIB) $(LIBGPURDMA)
SYSTEM_TEST_LDLIBS  = $(if $(LIBGPURDMA),$(LINK_GPURDMA)) $(TEST_LDLIBS)

$(TEST_SUPPORT_LIB): $(call objects,$(wildcard tests/support/*.c))
	$(archive)

$(UNIT_TESTS): $(BUILD)/tests/%: $(BUILD)/obj/tests/unit/%.o $(DAEMON_LIB) $(PROTO_LIB)
	$(call link,$(DAEMON_LDLIBS) $(TEST_LDLIBS) -lcrypto)

$(SYSTEM_TESTS): $(BUILD)/tests/%: $(BUILD)/obj/tests/system/%.o $(SYSTEM_TEST_INPUTS)
	$(call link,$(SYSTEM_TEST_LDLIBS) -lcrypto)
