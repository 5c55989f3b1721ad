/* The vectors that every 64-bit CPU has. */
#define LOOPS portable_loops
#define TARGET
#define VECTOR_BYTES 16
#ifdef __x86_64__
#include <emmintrin.h>
#define STREAM(to, vector) _mm_stream_si128((__m128i *)(to), (__m128i)(vector))
#endif
#include "client-lib/reduce/loops.h"
