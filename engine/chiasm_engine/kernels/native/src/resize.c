/* The two passes of resizing 8-bit RGB. Each output is a weighted sum of neighbouring lines, in
 * whole numbers. A lane holds four bytes, and each of its bytes has a sum of its own. */
#include "chiasm.h"
#include "simd.h"

enum { CHANNELS = 3, WEIGHT_BITS = 22 };

/* The first `bytes` of each lane in output line `index`. Input lines are `stride` bytes apart. */
INLINE uvec mix_lines(const resize_args *a, int bytes, const uint8_t *lines, int64_t stride,
                      int64_t index) {
    const int32_t *weights = a->weights + index * a->taps;
    lines += a->firsts[index] * stride;
    ivec sums[4];
    UNROLL for (int b = 0; b < bytes; b++) sums[b] = (ivec){0} + (1 << (WEIGHT_BITS - 1));
    for (int64_t tap = 0; tap < a->taps; tap++) {
        const uvec line = (uvec)load(lines + tap * stride);
        UNROLL for (int b = 0; b < bytes; b++) sums[b] += (ivec)(line >> 8 * b & 255) * weights[tap];
    }
    uvec mixed = {0};
    UNROLL for (int b = 0; b < bytes; b++) {
        const ivec level = sums[b] >> WEIGHT_BITS;
        mixed |= (uvec)(((level & (level > 0)) | (level > 255)) & 255) << 8 * b;
    }
    return mixed;
}

/* The last vector of a row, and the last band of rows, overlap the one before. */
void chiasm_resize_down(const resize_args *a) {
    const int64_t stride = a->width * CHANNELS, last = stride - sizeof(uvec);
    for (int64_t row = 0; row < a->outputs; row++)
        for (int64_t start = 0; start < stride; start += sizeof(uvec)) {
            const int64_t at = min64(start, last);
            const uvec mixed = mix_lines(a, 4, a->pixels + at, stride, row);
            memcpy(a->out + row * stride + at, &mixed, sizeof mixed);
        }
}

/* Copying four bytes is quicker than three, but would pass the end of a row's last pixel. */
INLINE void copy_pixel(void *to, const void *from, int is_last) {
    if (is_last) memcpy(to, from, CHANNELS);
    else memcpy(to, from, 4);
}

/* A band of LANES rows is turned on its side, so that its columns are lines. */
void chiasm_resize_across(const resize_args *a) {
    const int64_t width = a->width, outputs = a->outputs;
    const uint8_t *const pixels = a->pixels;
    uint8_t *const out = a->out;
    uint32_t(*const columns)[LANES] = (void *)a->scratch;
    for (int64_t start = 0; start < a->height; start += LANES) {
        const int64_t top = min64(start, a->height - LANES);
        for (int64_t x = 0; x < width; x++)
            UNROLL for (int r = 0; r < LANES; r++)
                copy_pixel(&columns[x][r], pixels + ((top + r) * width + x) * CHANNELS,
                           x == width - 1);
        for (int64_t x = 0; x < outputs; x++) {
            const uvec mixed = mix_lines(a, CHANNELS, (uint8_t *)columns, sizeof(uvec), x);
            UNROLL for (int r = 0; r < LANES; r++) {
                const uint32_t pixel = mixed[r];
                copy_pixel(out + ((top + r) * outputs + x) * CHANNELS, &pixel, x == outputs - 1);
            }
        }
    }
}
