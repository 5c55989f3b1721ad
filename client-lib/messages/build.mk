# The unit test needs the queues themselves, which the library does not export.
$(BUILD)/tests/match_test: $(call objects,client-lib/messages/match.c)
