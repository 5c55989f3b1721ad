# The mock peer speaks TLS with the daemon's own key derivation.
$(BUILD)/tests/peers_test $(BUILD)/tests/secrecy_test: $(call objects,tests/system/mock_peer.c daemon/peers/keys.c)
$(BUILD)/tests/peers_test $(BUILD)/tests/secrecy_test: TEST_LDLIBS += -lssl
