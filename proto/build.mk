PROTO_FILES   := $(wildcard proto/*.proto)
PROTO_HEADERS := $(PROTO_FILES:%.proto=$(BUILD)/gen/%.pb-c.h)
PROTO_LIB     := $(BUILD)/obj/libproto.a

$(BUILD)/gen/%.pb-c.c $(BUILD)/gen/%.pb-c.h: %.proto
	@mkdir -p $(@D) && echo "  GEN  $<"
	@protoc-c --c_out=$(BUILD)/gen $<

$(BUILD)/obj/%.pb-c.o: $(BUILD)/gen/%.pb-c.c | $(PROTO_HEADERS)
	@mkdir -p $(@D)
	@$(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -c -o $@ $<

$(PROTO_LIB): $(call objects,$(wildcard proto/*.c proto/*/*.c)) $(PROTO_FILES:%.proto=$(BUILD)/obj/%.pb-c.o)
	$(archive)
