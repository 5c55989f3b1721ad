# Each folder lists what it builds in its own build.mk.
BUILD    ?= build
CFLAGS   ?= -O2 -g
CUDA_HOME ?= $(or $(patsubst %/bin/nvcc,%,$(shell command -v nvcc)),/usr/local/cuda)
HAVE_CUDA := $(wildcard $(CUDA_HOME)/include/cuda.h)

WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wvla
# SANITIZE=address,undefined wants a BUILD folder of its own.
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
ALL_CPPFLAGS = -D_GNU_SOURCE -I. -isystem $(BUILD)/gen -Iclient-lib/include \
               $(if $(HAVE_CUDA),-DHAVE_CUDA -isystem $(CUDA_HOME)/include) $(CPPFLAGS)
ALL_CFLAGS   = -std=gnu11 -fPIC -pthread -fvisibility=hidden $(WARNINGS) $(SANITIZER_FLAGS) $(CFLAGS)
ALL_LDFLAGS  = -pthread -Wl,-z,relro,-z,now -Wl,--as-needed $(SANITIZER_FLAGS) $(LDFLAGS)

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
# Links $@ from the objects and archives among its prerequisites, and the libraries in $(1).
link = @mkdir -p $(@D) && echo "  LINK $@" && \
       $(CC) $(ALL_LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(1)
archive = @mkdir -p $(@D) && rm -f $@ && $(AR) rcs $@ $(filter %.o,$^)
# For programs one folder away from lib/, wherever the tree is moved.
LINK_GPURDMA = -L$(BUILD)/lib -lgpurdma -Wl,-rpath,'$$ORIGIN/../lib'

.PHONY: all clean
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:

include proto/build.mk
include $(wildcard gpu-agent/build.mk daemon/build.mk client-lib/build.mk client-lib/*/build.mk)
include $(wildcard tests/build.mk tests/*/build.mk scripts/install.mk scripts/build.mk)

$(BUILD)/obj/%.o: %.c | $(PROTO_HEADERS)
	@mkdir -p $(@D) && echo "  CC   $<"
	@$(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -MD -MP -c -o $@ $<

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
