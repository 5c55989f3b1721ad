#ifdef __x86_64__
#include <immintrin.h>

#define LOOPS avx512_loops
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define VECTOR_BYTES 64
#define STREAM(to, vector) _mm512_stream_si512((__m512i *)(to), (__m512i)(vector))
#define HALF_TO_FLOAT(vector) _mm512_cvtph_ps((__m256i)(vector))
#define FLOAT_TO_HALF(vector) _mm512_cvtps_ph((__m512)(vector), _MM_FROUND_TO_NEAREST_INT)
#include "client-lib/reduce/loops.h"
#endif
