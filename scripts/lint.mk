# The parts of `make lint`, read only when one is asked for. FILES="a.c b/" narrows them.
.PHONY: lint-all lint-format lint-tidy lint-shell lint-python
lint-all: lint-format lint-shell lint-python lint-tidy

LINT_FILES := $(wildcard $(shell git ls-files --cached $(if $(FILES),--others --exclude-standard -- $(FILES))))
$(if $(LINT_FILES),,$(error nothing to lint: this needs a git checkout, and FILES that exist))
with_first_line = $(shell awk 'FNR == 1 && /$(1)/ { print FILENAME } { nextfile }' $(LINT_FILES))
C_FILES      := $(filter %.c %.h %.cu %.cuh,$(LINT_FILES))
SHELL_FILES  := $(sort $(filter %.sh,$(LINT_FILES)) $(call with_first_line,^.!.*[ \/](ba)?sh$$))
PYTHON_FILES := $(sort $(filter %.py,$(LINT_FILES)) $(call with_first_line,^.!.*python))

lint-format:
	$(if $(C_FILES),@clang-format --dry-run -Werror $(C_FILES))

lint-shell:
	$(if $(SHELL_FILES),@shellcheck --external-sources $(SHELL_FILES))

# Debian 12 has no ruff.
PYTHON_TOOLS := $(BUILD)/lint/venv/bin
$(PYTHON_TOOLS)/ruff:
	@scripts/install-deps python-lint
	@echo "Installing ruff and mypy with pip into $(BUILD)/lint/venv"
	@python3 -m venv $(BUILD)/lint/venv && $(PYTHON_TOOLS)/pip install --quiet ruff==0.6.9 mypy==1.11.2

lint-python: $(if $(PYTHON_FILES),$(PYTHON_TOOLS)/ruff)
ifneq ($(PYTHON_FILES),)
	@$(PYTHON_TOOLS)/ruff check --quiet --no-cache $(PYTHON_FILES)
	@$(PYTHON_TOOLS)/mypy --scripts-are-modules --cache-dir $(BUILD)/lint/mypy $(PYTHON_FILES)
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
