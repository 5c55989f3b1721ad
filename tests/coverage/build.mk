# make coverage: the product's C lines that the host tests run. What runs only in guests counts as not run.
.PHONY: coverage
COVERAGE_BUILD   := build-coverage
COVERAGE_MINIMUM := 85
PRODUCT_FOLDERS  := proto gpu-agent daemon client-lib

ifdef COVERAGE
$(foreach folder,$(PRODUCT_FOLDERS),$(BUILD)/obj/$(folder)/%.o): private ALL_CFLAGS += --coverage
ALL_LDFLAGS += --coverage
$(BUILD)/bin/gpurdma-agent: $(call objects,tests/coverage/dump_often.c)
endif

# Tests run processes as other users, who must be able to write their counts.
coverage:
	@scripts/install-deps build test coverage
	@find $(COVERAGE_BUILD) -name '*.gcda' -delete 2>/dev/null || true
	@umask 0 && $(MAKE) $(SUBMAKE_FLAGS) check BUILD=$(COVERAGE_BUILD) COVERAGE=1 CFLAGS="-O1 -g"
	@$(MAKE) --no-print-directory coverage-report

.PHONY: coverage-report
coverage-report:
	@gcovr -j$(JOBS) --root . $(PRODUCT_FOLDERS:%=--filter %/) --gcov-ignore-parse-errors --sort-uncovered \
	    --output $(COVERAGE_BUILD)/coverage.txt --print-summary --fail-under-line $(COVERAGE_MINIMUM) $(COVERAGE_BUILD)
	@echo "The lines that never ran are in $(COVERAGE_BUILD)/coverage.txt"
