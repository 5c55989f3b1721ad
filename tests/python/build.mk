# pytest as one more test program. Python cannot load a sanitized library.
ifndef SANITIZE
PYTHON_TEST := $(BUILD)/tests/python_test

$(PYTHON_TEST): tests/python/build.mk | all $(CUDA_DOUBLE)
	@mkdir -p $(@D) && printf '#!/bin/sh\nexec "%s" "%s" "$$@"\n' $(abspath tests/python/run $(BUILD)) >$@
	@chmod +x $@
endif
