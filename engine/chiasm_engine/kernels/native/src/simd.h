/* One vector type, as wide as the instruction set that this copy of the library is built for. */
#ifndef CHIASM_SIMD_H
#define CHIASM_SIMD_H

#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* Tests set LANES by hand to run the 16-lane layout on processors without AVX-512. */
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

/* Rows of a register tile: 6 rows of 2 vectors leave 4 of 16 registers for the operands. AVX-512
 * has 32, but more than 8 rows gain nothing. */
#if LANES == 16
#define TILE_ROWS 8
#define TALLER_TILES(CASE) CASE(7) CASE(8)
#else
#define TILE_ROWS 6
#define TALLER_TILES(CASE)
#endif
#define FOR_EACH_TILE_HEIGHT(CASE) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) TALLER_TILES(CASE)

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

/* The first `count` lanes only; a load fills the rest with zeros. */
INLINE vec load_some(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    vec v = {0};
    memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void store_some(float *to, vec v, int64_t count) {
    if (count >= LANES) store(to, v);
    else memcpy(to, &v, count * sizeof(float));
}

/* Spelled out because a compiler left to fuse by itself may round two tile shapes differently. */
INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && LANES == 4
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

/* Both give `b` when either is NaN. */
INLINE vec larger(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__) && LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vec smaller(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_min_ps(a, b);
#elif defined(__AVX2__) && LANES == 8
    return _mm256_min_ps(a, b);
#else
    return choose(a < b, a, b);
#endif
}

INLINE float sum_lanes(vec v) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) v[i] += v[i + half];
    return v[0];
}

INLINE float max_lanes(vec v) {
    float most = v[0];
    UNROLL for (int i = 1; i < LANES; i++) most = v[i] > most ? v[i] : most;
    return most;
}

INLINE vec load_halves(const void *from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif defined(__aarch64__) && LANES == 4
    return vcvt_f32_f16(vld1_f16(from));
#else
    uint16_t __attribute__((vector_size(LANES * 2))) halves;
    memcpy(&halves, from, sizeof halves);
    uvec bits = __builtin_convertvector(halves, uvec);
    /* Multiplying moves the exponent's bias from 15 to 127, and normalises subnormals. */
    uvec magnitude = (uvec)((vec)((bits & 0x7fff) << 13) * 0x1p112f);
    uvec not_finite = (uvec)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
    return (vec)(magnitude | not_finite | (bits & 0x8000) << 16);
#endif
}

/* e^x for x <= 88, within 3e-7 relative. Exactly 0 below -64, which keeps subnormals (slow on
 * some processors) out of the products that follow. NaN stays NaN. */
INLINE vec exponential(vec x) {
    const vec rounder = splat(0x1.8p23f); /* adding it leaves the nearest integer in the low bits */
    vec shifted = multiply_add(x, splat(1.44269504f), rounder);
    vec n = shifted - rounder;
    vec r = multiply_add(n, splat(-0.693359375f), x); /* ln 2 in two parts, the first exact */
    r = multiply_add(n, splat(2.12194440e-4f), r);
    vec series = multiply_add(r, splat(1.0f / 720), splat(1.0f / 120));
    series = multiply_add(series, r, splat(1.0f / 24));
    series = multiply_add(series, r, splat(1.0f / 6));
    series = multiply_add(series, r, splat(0.5f));
    series = multiply_add(series, r, splat(1));
    series = multiply_add(series, r, splat(1));
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return (vec)(~(x < -64.0f) & (ivec)(series * power));
}

INLINE vec times_sigmoid(vec x, vec gate) {
    return x / (1.0f + exponential(smaller(splat(64), -gate)));
}

#endif
