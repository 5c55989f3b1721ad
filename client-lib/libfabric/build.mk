HAVE_LIBFABRIC := $(shell printf '\043include <rdma/providers/fi_prov.h>\n' | \
                    $(CC) $(CPPFLAGS) -E -x c - >/dev/null 2>&1 && echo yes)

ifdef HAVE_LIBFABRIC
PROVIDER := $(BUILD)/lib/libgpurdma-fi.so
# libfabric unloads providers at exit, when a program that has not closed its domain still has their threads.
PROVIDER_FLAGS = -shared -Wl,-z,nodelete $(if $(SANITIZE),,-Wl,-z,defs) -L$(BUILD)/lib -lgpurdma \
                 -Wl,-rpath,'$$ORIGIN:$$ORIGIN/..' -lfabric

all: $(PROVIDER)

$(PROVIDER): $(call objects,$(wildcard client-lib/libfabric/*.c)) $(LIBGPURDMA)
	$(call link,$(PROVIDER_FLAGS))
else
.PHONY: no-provider
all: no-provider
no-provider:
	@echo "  SKIP the libfabric provider: libfabric's headers are missing (Debian: libfabric-dev)"
endif
