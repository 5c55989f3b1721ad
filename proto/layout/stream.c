#include "proto/layout/stream.h"

#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

#define LINE ((size_t)64)
#define PAGE ((size_t)4096)
#define LANES 4

typedef void line_copier(char *dst, const char *src);

static inline void line_sse2(char *dst, const char *src)
{
    for (size_t i = 0; i < LINE; i += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(dst + i), _mm_loadu_si128((const __m128i_u *)(src + i)));
}

__attribute__((target("avx2"))) static inline void line_avx2(char *dst, const char *src)
{
    __m256i low = _mm256_loadu_si256((const __m256i_u *)src);
    __m256i high = _mm256_loadu_si256((const __m256i_u *)src + 1);
    _mm256_stream_si256((__m256i *)dst, low);
    _mm256_stream_si256((__m256i *)dst + 1, high);
}

/* Hardware prefetchers stop at the end of a page, so reading several pages in turn keeps more loads going. */
__attribute__((always_inline)) static inline void copy_lines(char *dst, const char *src, size_t size,
                                                             line_copier *copy_line)
{
    for (; size >= LANES * PAGE; size -= LANES * PAGE, dst += LANES * PAGE, src += LANES * PAGE)
        for (size_t row = 0; row < PAGE; row += 2 * LINE)
            for (size_t at = row; at < LANES * PAGE; at += PAGE) {
                copy_line(dst + at, src + at);
                copy_line(dst + at + LINE, src + at + LINE);
            }
    for (size_t at = 0; at < size; at += LINE)
        copy_line(dst + at, src + at);
}

static void lines_sse2(char *dst, const char *src, size_t size)
{
    copy_lines(dst, src, size, line_sse2);
}

__attribute__((target("avx2"))) static void lines_avx2(char *dst, const char *src, size_t size)
{
    copy_lines(dst, src, size, line_avx2);
}

void stream_copy(char *dst, const char *src, size_t size)
{
    if (size < 2 * LINE || (uintptr_t)dst - (uintptr_t)src < size || (uintptr_t)src - (uintptr_t)dst < size) {
        memmove(dst, src, size);
        return;
    }
    /* Only whole lines bypass the cache: a partial one would cost the memory a read and a write. */
    size_t head = -(uintptr_t)dst % LINE, tail = (size - head) % LINE;
    if (head)
        memcpy(dst, src, head);
    if (__builtin_cpu_supports("avx2"))
        lines_avx2(dst + head, src + head, size - head - tail);
    else
        lines_sse2(dst + head, src + head, size - head - tail);
    if (tail)
        memcpy(dst + size - tail, src + size - tail, tail);
}

void stream_fence(void)
{
    _mm_sfence();
}

#else

void stream_copy(char *dst, const char *src, size_t size)
{
    memmove(dst, src, size);
}

void stream_fence(void)
{
}

#endif
