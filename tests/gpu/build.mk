# Probes for a real GPU: `gpu_probes --list`, then `gpu_probes NAME`.
ifneq ($(HAVE_CUDA),)
GPU_PROBES := $(BUILD)/tests/gpu_probes

$(GPU_PROBES): $(call objects,$(wildcard tests/gpu/probes/*.c) gpu-agent/driver.c)
	$(call link,-ldl)
endif
