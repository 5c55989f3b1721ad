# The unit test needs the queues themselves, which the library does not export.
$(BUILD)/tests/match_test: $(call objects,client-lib/messages/match.c)
# This one writes records by hand, and makes the tokens that only messages do.
$(BUILD)/tests/endpoint_records_test: $(call objects,$(LIBGPURDMA_SOURCES))
