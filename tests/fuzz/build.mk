# make fuzz [SECONDS=n] [F="name other"] [SEED=n]. Every NAME_fuzz.c is a libFuzzer program; see docs/testing.md.
.PHONY: fuzz fuzzers
FUZZ_BUILD := $(BUILD)/fuzz
FUZZ_NAMES := $(or $(F),$(patsubst tests/fuzz/%_fuzz.c,%,$(wildcard tests/fuzz/*_fuzz.c)))
FUZZERS    := $(FUZZ_NAMES:%=$(FUZZ_BUILD)/%_fuzz)

# Optimising would double the time to build, and the programs that hold a node spend theirs in the kernel.
FUZZ_CFLAGS   ?= -O0 -g1
FUZZ_SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

# What reads no input, or is reached only with a device, comes from the ordinary build.
FUZZ_UNREACHED := daemon/node.c daemon/base/% daemon/rails/% daemon/monitor/% daemon/tenants/share.c \
                  daemon/tenants/turns.c $(addprefix daemon/channels/,verbs/% gpu/% file/% tcp/carrier.c tcp/cipher.c) \
                  $(addprefix daemon/config/,reload.c tables.c) $(addprefix daemon/engine/,loop.c timer.c trace.c) \
                  $(addprefix daemon/control/,control.c json.c listener.c stop.c transfers.c) \
                  $(addprefix daemon/peers/,dial.c keys.c knock.c listener.c peers.c ping.c ticker.c) \
                  $(addprefix daemon/planner/,explain.c explain_text.c graph.c stripes.c) daemon/memory/pool.c \
                  $(addprefix proto/,cause.c file.c heap.c names.c pair.c shm.c spin.c keyfile_cluster.c)
FUZZ_PRODUCT   := $(wildcard proto/*.c proto/*/*.c daemon/*/*.c daemon/*/*/*.c) daemon/node.c
FUZZ_REACHED   := $(filter-out $(FUZZ_UNREACHED),$(FUZZ_PRODUCT))
FUZZ_SUPPORT   := $(filter-out %_fuzz.c,$(wildcard tests/fuzz/*.c))
FUZZ_WRAPPED   := clock_gettime connect getaddrinfo random_fill work_start bufferevent_openssl_socket_new \
                  bufferevent_openssl_get_ssl SSL_write keys_export keys_used getpwnam_r

# The rig's own branches are nothing to aim for.
$(FUZZ_BUILD)/obj/%.o: %.c | $(PROTO_HEADERS)
	@mkdir -p $(@D) && echo "  FUZZ $<"
	@clang $(ALL_CPPFLAGS) -std=gnu11 -pthread $(WARNINGS) -Wno-missing-field-initializers \
	    $(FUZZ_CFLAGS) $(FUZZ_SANITIZE) \
	    $(if $(filter tests/%,$<),,-fsanitize=fuzzer-no-link) -MD -MP -c -o $@ $<

$(FUZZ_BUILD)/libfuzzed.a: $(patsubst %.c,$(FUZZ_BUILD)/obj/%.o,$(FUZZ_REACHED) $(FUZZ_SUPPORT)) \
                           $(call objects,$(filter $(FUZZ_UNREACHED),$(FUZZ_PRODUCT))) \
                           $(PROTO_FILES:%.proto=$(BUILD)/obj/%.pb-c.o)
	$(archive)

$(FUZZ_BUILD)/%_fuzz: $(FUZZ_BUILD)/obj/tests/fuzz/%_fuzz.o $(FUZZ_BUILD)/obj/tests/fuzz/sandbox.o \
                      $(FUZZ_BUILD)/obj/tests/fuzz/entry.o $(FUZZ_BUILD)/libfuzzed.a
	@echo "  LINK $@"
	@clang -fuse-ld=lld -pthread $(FUZZ_SANITIZE) -fsanitize=fuzzer $(FUZZ_WRAPPED:%=-Wl,--wrap=%) -o $@ $^ \
	    $(DAEMON_LDLIBS)

fuzzers: $(FUZZERS)

fuzz:
	@scripts/install-deps build fuzz
	@$(MAKE) $(SUBMAKE_FLAGS) fuzzers
	@tests/fuzz/run $(or $(SECONDS),3) $(or $(SEED),1) $(FUZZERS)

-include $(shell find $(FUZZ_BUILD)/obj -name '*.d' 2>/dev/null)
