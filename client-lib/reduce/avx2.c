#ifdef __x86_64__
#include <immintrin.h>

#define LOOPS avx2_loops
#define TARGET __attribute__((target("avx2,f16c")))
#define VECTOR_BYTES 32
#define STREAM(to, vector) _mm256_stream_si256((__m256i *)(to), (__m256i)(vector))
#define HALF_TO_FLOAT(vector) _mm256_cvtph_ps((__m128i)(vector))
#define FLOAT_TO_HALF(vector) _mm256_cvtps_ph((__m256)(vector), _MM_FROUND_TO_NEAREST_INT)
#include "client-lib/reduce/loops.h"
#endif
