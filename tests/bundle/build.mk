# make gpu-bundle; docs/gpu.md describes it.
.PHONY: gpu-bundle
BUNDLE_TESTS = $(filter $(BUILD)/tests/gpu_% $(BUILD)/tests/field_gpu_test,$(SYSTEM_TESTS))

gpu-bundle:
	$(if $(HAVE_CUDA),,$(error the bundle needs the CUDA Toolkit, which is not in $(CUDA_HOME); set CUDA_HOME))
	@$(MAKE) --no-print-directory all $(GPU_PROBES) $(BUNDLE_TESTS) $(BENCH)
	@scripts/gpu-bundle $(BUILD) $(GPU_PROBES) $(BUNDLE_TESTS) $(BENCH)
