all: $(BUILD)/bin/gpurdmactl

$(BUILD)/bin/gpurdmactl: $(call objects,$(wildcard client-lib/ctl/*.c)) $(PROTO_LIB) $(LIBGPURDMA)
	$(call link,$(LINK_GPURDMA) -ljansson -lcrypto -lprotobuf-c -lm)
