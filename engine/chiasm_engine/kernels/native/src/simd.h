/* One vector type, as wide as the instruction set that this copy of the library is built for. */
#ifndef CHIASM_SIMD_H
#define CHIASM_SIMD_H

#include <math.h>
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

/* For stretches that lie too far apart for the processor to foresee. Any address is safe. */
INLINE void prefetch_floats(const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += 64 / sizeof(float)) __builtin_prefetch(from + i);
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
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) v[i] = v[i + half] > v[i] ? v[i + half] : v[i];
    return v[0];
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

#define FOR_EACH_VECTOR(v, count) UNROLL for (int v = 0; v < (count); v++)
enum { MOST_AT_ONCE = 4 }; /* the largest `count` below */

/* 2^x in place, for x <= 127, within 2e-7 relative. Exactly 0 below -92, which keeps subnormals
 * (slow on some processors) out of the products that follow. NaN stays NaN.
 *
 * Each step waits for the one before, so several vectors take hardly longer than one. */
INLINE void powers_of_two(int count, vec *x) {
    /* The polynomial with the least worst error between -1/2 and 1/2. */
    static const float terms[] = {0.00132647273f, 0.00967151299f, 0.0555073358f,
                                  0.240222424f, 0.693147004f, 1};
    const vec rounder = splat(0x1.8p23f + 127); /* the sum's low bits are the result's exponent */
    vec powers[MOST_AT_ONCE], series[MOST_AT_ONCE];
    FOR_EACH_VECTOR(v, count) {
        x[v] = larger(splat(-127), x[v]);
        const vec shifted = x[v] + rounder;
        powers[v] = (vec)(~(x[v] < -92.0f) & (ivec)((uvec)shifted << 23));
        x[v] -= shifted - rounder;
        series[v] = splat(terms[0]);
    }
    UNROLL for (int t = 1; t < 6; t++)
        FOR_EACH_VECTOR(v, count) series[v] = multiply_add(series[v], x[v], splat(terms[t]));
    FOR_EACH_VECTOR(v, count) x[v] = series[v] * powers[v];
}

/* e^x for x <= 88. Rounding the product adds a relative error of about |x| * 5e-8. */
INLINE vec exponential(vec x) {
    x *= (float)M_LOG2E;
    powers_of_two(1, &x);
    return x;
}

/* x * sigmoid(gates) in place. It overwrites the gates. */
INLINE void times_sigmoids(int count, vec *x, vec *gates) {
    FOR_EACH_VECTOR(v, count) gates[v] = smaller(splat(92), gates[v] * -(float)M_LOG2E);
    powers_of_two(count, gates);
    FOR_EACH_VECTOR(v, count) x[v] /= 1.0f + gates[v];
}

INLINE vec times_sigmoid(vec x, vec gate) {
    times_sigmoids(1, &x, &gate);
    return x;
}

#endif
