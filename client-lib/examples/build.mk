EXAMPLES := $(patsubst client-lib/%.c,$(BUILD)/%,$(wildcard client-lib/examples/*.c))

all: $(EXAMPLES)

$(EXAMPLES): $(BUILD)/%: $(BUILD)/obj/client-lib/%.o $(LIBGPURDMA)
	$(call link,$(LINK_GPURDMA))
