/* Multi-head latent attention with absorbed weights.
 *
 * The cache holds each token once, as a plain row. Vectors run across heads instead: a task is one
 * token's 16 heads, both products broadcast from the cache, and the softmax is lane by lane. */
#include <math.h>

#include "paged.h"

enum { TILE = 4 }; /* divides both a block and the rank */

static void store_task(const void *argument, int64_t token) {
    const latent_attention_args *a = argument;
    const int64_t half = a->rope_dim / 2;
    const float *cos = a->cos + token * half, *sin = a->sin + token * half;
    const int64_t width = a->rank + a->rope_dim;
    float row[width];
    memcpy(row, a->latents + token * a->rank, a->rank * sizeof(float));
    memcpy(row + a->rank, a->rope_keys + token * a->rope_dim, a->rope_dim * sizeof(float));
    rotate(row + a->rank, cos, sin, half);
    write_cache(cached(a->cache, a->fp8, a->batch.slots[token] * width), a->fp8, 1, row, width);
    for (int64_t head = 0; head < a->heads; head++)
        rotate(a->rope_queries + (token * a->heads + head) * a->rope_dim, cos, sin, half);
}

/* `queries` is [width][16 heads] and `mixed` is [rank][16 heads]. */
static void attend_block(const latent_attention_args *a, const float *block, int64_t length,
                         const float *queries, float *mixed, vec *peaks, vec *totals) {
    const int64_t width = a->rank + a->rope_dim;
    const int rows = TILE;
    vec sums[TILE][STRIP_VECTORS], scores[BLOCK_TOKENS][STRIP_VECTORS], decays[STRIP_VECTORS];
    for (int64_t key = 0; key < length; key += TILE) { /* scores past `length` are never read */
        FOR_EACH_SUM sums[r][v] = splat(0);
        multiply_strip(rows, sums, block + key * width, width, 1, queries, queries, 0, width);
        FOR_EACH_SUM scores[key + r][v] = sums[r][v];
    }
    for (int v = 0; v < STRIP_VECTORS; v++) {
        vec peak = peaks[v];
        for (int64_t key = 0; key < length; key++) peak = larger(scores[key][v], peak);
        decays[v] = exponential(peaks[v] - peak);
        peaks[v] = peak;
        totals[v] *= decays[v];
        for (int64_t key = 0; key < length; key++)
            totals[v] += scores[key][v] = exponential(scores[key][v] - peak);
    }
    const float *weights = (const float *)scores;
    for (int64_t at = 0; at < a->rank; at += TILE) {
        FOR_EACH_SUM sums[r][v] = load(mixed + (at + r) * STRIP + v * LANES) * decays[v];
        multiply_strip(rows, sums, block + at, 1, width, weights, weights, 0, length);
        FOR_EACH_SUM store(mixed + (at + r) * STRIP + v * LANES, sums[r][v]);
    }
}

/* The products broadcast single numbers, so an fp8 block is widened beforehand. */
static const float *read_block(const latent_attention_args *a, int64_t block, float *scratch) {
    const int64_t size = (a->rank + a->rope_dim) * BLOCK_TOKENS;
    const char *from = cached(a->cache, a->fp8, block * size);
    if (!a->fp8) return (const float *)from;
    for (int64_t i = 0; i < size; i += LANES) store(scratch + i, load_fp8(from + i) * FP8_SHRINK);
    return scratch;
}

static void attend_task(const void *argument, int64_t index) {
    const latent_attention_args *a = argument;
    const paged_batch *batch = &a->batch;
    const int64_t rank = a->rank, width = rank + a->rope_dim, strips = ceil_div(a->heads, STRIP);
    const int64_t slice = index / strips, first_head = index % strips * STRIP;
    const int64_t sequence = sequence_of(batch, slice, 1), end = batch->query_starts[sequence + 1];
    const int64_t token = first_token(batch, sequence, slice, 1);
    if (token >= end) return;
    const int64_t heads = min64(STRIP, a->heads - first_head), row = token * a->heads + first_head;

    float queries[width * STRIP], mixed[rank * STRIP], widened[width * BLOCK_TOKENS];
    memset(queries, 0, sizeof queries);
    memset(mixed, 0, sizeof mixed);
    for (int64_t head = 0; head < heads; head++) {
        const float *plain = a->queries + (row + head) * rank;
        const float *rotated = a->rope_queries + (row + head) * a->rope_dim;
        for (int64_t i = 0; i < width; i++)
            queries[i * STRIP + head] = (i < rank ? plain[i] : rotated[i - rank]) * (float)a->scale;
    }

    vec peaks[STRIP_VECTORS], totals[STRIP_VECTORS] = {0};
    for (int v = 0; v < STRIP_VECTORS; v++) peaks[v] = splat(-INFINITY);
    const int32_t *table = batch->block_tables + sequence * batch->table_stride;
    const int64_t visible = batch->context_lengths[sequence] - (end - 1 - token);
    for (int64_t at = 0; at < visible; at += BLOCK_TOKENS) {
        const float *block = read_block(a, table[at / BLOCK_TOKENS], widened);
        attend_block(a, block, min64(BLOCK_TOKENS, visible - at), queries, mixed, peaks, totals);
    }
    for (int64_t head = 0; head < heads; head++)
        for (int64_t i = 0; i < rank; i++)
            a->out[(row + head) * rank + i] =
                mixed[i * STRIP + head] / totals[head / LANES][head % LANES];
}

void chiasm_latent_attention(pool *p, const latent_attention_args *a) {
    int64_t slices = first_slice(&a->batch, a->batch.sequences, 1);
    parallel_for(p, store_task, a, a->batch.tokens);
    parallel_for(p, attend_task, a, slices * ceil_div(a->heads, STRIP));
}
