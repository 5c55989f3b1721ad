# make check-threads [T=word]: the system tests, with every program of the product, under ThreadSanitizer.
.PHONY: check-threads
THREADS_TESTS = $(notdir $(basename $(wildcard tests/system/*_test.c)))

# clang's runtime is twice as fast as gcc's, but it does not announce itself by the same macro.
# gpu_kernel_test leaves out its spinning cases there. Without the first option, every process sleeps before its exit.
check-threads:
	@TSAN_OPTIONS=atexit_sleep_ms=0:halt_on_error=1:$$TSAN_OPTIONS $(MAKE) $(SUBMAKE_FLAGS) check \
	    BUILD=$(BUILD)-tsan SANITIZE=thread CC=clang CXX=clang++ T="$(or $(T),$(THREADS_TESTS))" \
	    CFLAGS="-O1 -gline-tables-only -D__SANITIZE_THREAD__ -w"
