# The parts of `make lint`, read only when one is asked for. FILES="a.c b/" narrows them.
.PHONY: lint-all lint-format lint-includes lint-tidy lint-shell lint-python
lint-all: lint-format lint-includes lint-shell lint-python lint-tidy

LINT_FILES := $(wildcard $(shell git ls-files --cached $(if $(FILES),--others --exclude-standard -- $(FILES))))
$(if $(LINT_FILES),,$(error nothing to lint: this needs a git checkout, and FILES that exist))
with_first_line = $(shell awk 'FNR == 1 && /$(1)/ { print FILENAME } { nextfile }' $(LINT_FILES))
C_FILES      := $(filter %.c %.h %.cu %.cuh,$(LINT_FILES))
SHELL_FILES  := $(sort $(filter %.sh,$(LINT_FILES)) $(call with_first_line,^.!.*[ \/](ba)?sh$$))
PYTHON_FILES := $(sort $(filter %.py,$(LINT_FILES)) $(call with_first_line,^.!.*python))

lint-format:
	$(if $(C_FILES),@clang-format --dry-run -Werror $(C_FILES))

lint-includes:
	$(if $(C_FILES),@scripts/check-includes $(C_FILES))

lint-shell:
	$(if $(SHELL_FILES),@shellcheck --external-sources $(SHELL_FILES))

# Types are checked in the package and its examples, which go together, and not in tests.
PYTHON_SETTINGS := client-lib/python/pyproject.toml
TYPED_FOLDERS   := client-lib/python/gpurdma client-lib/python/examples

lint-python:
ifneq ($(PYTHON_FILES),)
	@tools=$$(scripts/python-env tools)/bin && \
	$$tools/ruff check --quiet --no-cache --config $(PYTHON_SETTINGS) $(PYTHON_FILES) && \
	$$tools/ruff format --quiet --no-cache --diff --config $(PYTHON_SETTINGS) $(PYTHON_FILES) && \
	$$tools/mypy --strict --no-error-summary --config-file $(PYTHON_SETTINGS) --cache-dir $(BUILD)/lint/mypy \
	    $(TYPED_FOLDERS)
endif

TIDY_SOURCES := $(filter %.c,$(C_FILES))
ifeq ($(HAVE_CUDA),)
# -MG lists the headers that are absent instead of failing on them.
needs_cuda = $(filter cuda.h cudaTypedefs.h,$(notdir $(shell $(CC) $(ALL_CPPFLAGS) -M -MG $(1) 2>/dev/null)))
TIDY_SOURCES := $(foreach source,$(TIDY_SOURCES),$(if $(call needs_cuda,$(source)),,$(source)))
endif
TIDY_STAMPS := $(TIDY_SOURCES:%.c=$(BUILD)/obj/%.tidy)
lint-tidy: $(TIDY_STAMPS)

# The stamp lies beside the object, and the .d file names the headers that make it stale.
$(BUILD)/obj/%.tidy: %.c .clang-tidy | $(PROTO_HEADERS)
	@mkdir -p $(@D) && echo "  TIDY $<"
	@clang-tidy --quiet $< -- $(ALL_CPPFLAGS) -std=gnu11 -pthread $(WARNINGS) -fno-caret-diagnostics
	@$(CC) $(ALL_CPPFLAGS) -M -MP -MT $@ -MF $@.d $< && touch $@
