DAEMON_LIB    := $(BUILD)/obj/libdaemon.a
DAEMON_LDLIBS := -libverbs -lrdmacm -levent_core -levent_openssl -lssl -lcrypto -lprotobuf-c -ljansson -lhwloc -linih \
                 -lsystemd

$(DAEMON_LIB): $(call objects,$(filter-out daemon/main.c,$(wildcard daemon/*.c daemon/*/*.c daemon/*/*/*.c)))
	$(archive)

$(BUILD)/bin/gpurdmad: $(call objects,daemon/main.c) $(DAEMON_LIB) $(PROTO_LIB)
	$(call link,$(DAEMON_LDLIBS))

all: $(BUILD)/bin/gpurdmad
