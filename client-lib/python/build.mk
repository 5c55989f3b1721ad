# make wheel; setup.py makes wheel-parts.
.PHONY: wheel wheel-parts
WHEEL_PYTHON ?= $$(scripts/python-env tools)/bin/python
WHEEL_FOLDER ?= $(BUILD)/dist

wheel-parts: $(LIBGPURDMA) $(addprefix $(BUILD)/bin/,gpurdmad gpurdmactl $(if $(HAVE_CUDA),gpurdma-agent))

wheel:
	@scripts/install-deps build
	@$(MAKE) $(SUBMAKE_FLAGS) wheel-parts
	@python=$(WHEEL_PYTHON) && GPURDMA_BUILD=$(BUILD) CUDA_HOME=$(CUDA_HOME) \
	    "$$python" -m pip wheel --quiet --no-deps --wheel-dir $(WHEEL_FOLDER) ./client-lib/python
	@ls $(WHEEL_FOLDER)/gpurdma-*.whl
