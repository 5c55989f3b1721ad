$(GPU_LIB): $(call objects,gpu-agent/queues/memory.c)
