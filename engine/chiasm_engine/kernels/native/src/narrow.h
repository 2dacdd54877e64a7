/* Conversions to and from fp8 (e4m3) and 4-bit codes. No processor here has types for them. */
#ifndef CHIASM_NARROW_H
#define CHIASM_NARROW_H

#include <math.h>

#include "simd.h"

/* With its bits moved into a half, an fp8 number comes out exact, but this many times too small.
 * Callers make that good in a scale that they apply anyway. */
#define FP8_SHRINK 256.0f

/* The nearest number, ties to even. Larger values saturate. */
static inline uint8_t to_fp8(float x) {
    union { float value; uint32_t bits; } size = {fabsf(x) < 448 ? fabsf(x) : 448};
    uint8_t sign = signbit(x) ? 0x80 : 0;
    if (size.value < 0x1p-6f) { /* subnormal: the addition rounds to a multiple of 2^-9 */
        size.value += 0x1p14f;
        return sign | (size.bits & 15);
    }
    return sign | (((size.bits + 0x7ffff + (size.bits >> 20 & 1)) >> 20) - (120 << 3));
}

/* LANES numbers, each FP8_SHRINK times too small. */
INLINE vec load_fp8(const void *from) {
    typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
#if defined(__AVX512F__)
    halves bits = (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#elif defined(__AVX2__)
    halves bits = (halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
#else
    int8_t __attribute__((vector_size(LANES))) codes;
    memcpy(&codes, from, sizeof codes);
    halves bits = __builtin_convertvector(codes, halves);
#endif
    bits = bits << 7 & 0xbf80; /* the sign was copied into the exponent's top bit too */
    return load_halves(&bits);
}

/* The same for `count` vectors. */
INLINE void load_fp8_run(const char *from, vec *run, int count) {
#if defined(__AVX2__) && LANES == 8
    if (count == 2) { /* one register holds the halves of both */
        __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((void *)from)), 7);
        bits &= _mm256_set1_epi16(~0x4000);
        run[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(bits));
        run[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1));
        return;
    }
#endif
    UNROLL for (int v = 0; v < count; v++) run[v] = load_fp8(from + v * LANES);
}

/* LANES bytes, one to a lane. */
INLINE ivec load_bytes(const void *from) {
#if defined(__AVX512F__)
    return (ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
#elif defined(__AVX2__)
    return (ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
#else
    typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
    uint8_t __attribute__((vector_size(LANES))) codes;
    memcpy(&codes, from, sizeof codes);
    return __builtin_convertvector(__builtin_convertvector(codes, halves), ivec);
#endif
}

/* The low nibbles of LANES bytes, and then the high ones. */
INLINE void load_nibbles(const void *from, vec *pair) {
    ivec bytes = load_bytes(from);
    pair[0] = __builtin_convertvector(bytes & 15, vec);
    pair[1] = __builtin_convertvector(bytes >> 4, vec);
}

#endif
