LIBGPURDMA        := $(BUILD)/lib/libgpurdma.so
LIBGPURDMA_SONAME := libgpurdma.so.0
LIBGPURDMA_FLAGS  := -shared -Wl,-soname,$(LIBGPURDMA_SONAME) -Wl,--version-script=client-lib/gpurdma.map \
                     $(if $(SANITIZE),,-Wl,-z,defs)
LIBGPURDMA_SOURCES := $(wildcard client-lib/*.c $(patsubst %,client-lib/%/*.c,progress pairs messages groups \
                      reduce streams device))

all: $(LIBGPURDMA)

$(BUILD)/lib/$(LIBGPURDMA_SONAME): $(call objects,$(LIBGPURDMA_SOURCES)) $(GPU_LIB) $(PROTO_LIB) \
                                   client-lib/gpurdma.map
	$(call link,$(LIBGPURDMA_FLAGS) -lprotobuf-c -ldl)

$(LIBGPURDMA): $(BUILD)/lib/$(LIBGPURDMA_SONAME)
	@ln -sf $(LIBGPURDMA_SONAME) $@
