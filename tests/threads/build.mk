# make check-threads [T=word]: the system tests, with every program of the product, under ThreadSanitizer.
.PHONY: check-threads
THREADS_TESTS = $(notdir $(basename $(wildcard tests/system/*_test.c)))

# gcc warns of fences, which the sanitizer does not model; the product's order memory between processes.
# gpu_kernel_test leaves out its spinning cases there. Without the option, every process sleeps before its exit.
check-threads:
	@TSAN_OPTIONS=atexit_sleep_ms=0:$$TSAN_OPTIONS $(MAKE) $(SUBMAKE_FLAGS) check BUILD=$(BUILD)-tsan SANITIZE=thread \
	    CFLAGS="-O1 -g1 -Wno-tsan -Wno-unused-function" T="$(or $(T),$(THREADS_TESTS))"
