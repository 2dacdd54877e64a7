/* Attention over paged keys and values: one kernel for prefill, decode and the vision encoder.
 *
 * Keys are stored transposed within a block, so both products broadcast a scalar against a
 * 16-wide strip of the cache and nothing is repacked. The softmax runs online over fixed spans of
 * the context, so working memory does not grow with its length. */
#include <math.h>

#include "paged.h"

enum { SPAN = 256, TASK_ROWS = 48 };
enum { RUN = MOST_AT_ONCE * LANES }; /* scores that are weighed at once */
_Static_assert(SPAN % RUN == 0, "a span's scores are padded to whole runs");
/* Strips that a tile takes at once. With one vector a row, loads would outnumber multiply-adds. */
enum { STRIPS = STRIP_VECTORS == 1 ? 2 : 1 };

INLINE int64_t padded_dim(const kv_cache *c) { return ceil_div(c->head_dim, STRIP) * STRIP; }

INLINE float *head_of(const head_rows *rows, int64_t token, int64_t head, int64_t dim) {
    return rows->numbers + token * rows->stride + head * dim;
}

/* A prompt's tokens share cache lines with their neighbours, and those of decoding do not. */
static int64_t stored_together(const store_args *a) {
    return a->batch.tokens == a->batch.sequences ? 4 : BLOCK_TOKENS;
}

static void store_task(const void *argument, int64_t index) {
    const store_args *a = argument;
    const kv_cache *c = &a->cache;
    const int64_t dim = c->head_dim, padded = padded_dim(c), size = stored_together(a);
    const int64_t first = index * size, end = min64(first + size, a->batch.tokens);
    for (int64_t token = first; a->pairs && token < end; token++) {
        const float *cos = a->cos + token * a->pairs, *sin = a->sin + token * a->pairs;
        for (int64_t head = 0; head < a->queries.heads; head++)
            rotate(head_of(&a->queries, token, head, dim), cos, sin, a->pairs);
        for (int64_t head = 0; head < a->keys.heads; head++)
            rotate(head_of(&a->keys, token, head, dim), cos, sin, a->pairs);
    }

    for (int64_t head = 0; head < a->keys.heads; head++) {
        for (int64_t token = first; token < end; token++) {
            int64_t page = a->batch.slots[token] / BLOCK_TOKENS * c->heads + head;
            int64_t offset = a->batch.slots[token] % BLOCK_TOKENS;
            if (size == BLOCK_TOKENS && !c->fp8) { /* a prompt's tokens prefetch the next head */
                const int64_t next = (page + 1) * BLOCK_TOKENS + offset;
                prefetch_floats(head_of(&a->keys, token, head + 1, dim), dim);
                prefetch_floats(head_of(&a->values, token, head + 1, dim), dim);
                prefetch_floats((float *)c->keys + next * dim, dim);
                prefetch_floats((float *)c->values + next * padded, padded);
            }
            write_cache(cached(c->keys, c->fp8, page * dim * BLOCK_TOKENS + offset), c->fp8,
                        BLOCK_TOKENS, head_of(&a->keys, token, head, dim), dim);
            const float *value = head_of(&a->values, token, head, dim);
            for (int64_t i = 0; i < padded; i += STRIP) {
                float line[STRIP];
                for (int64_t v = 0; v < STRIP; v += LANES)
                    store(line + v, i + v < dim ? load_some(value + i + v, dim - i - v) : splat(0));
                int64_t at = (page * padded + i) * BLOCK_TOKENS + offset * STRIP;
                write_cache(cached(c->values, c->fp8, at), c->fp8, 1, line, STRIP);
            }
        }
    }
}

void chiasm_rotate_and_store(pool *p, const store_args *a) {
    parallel_for(p, store_task, a, ceil_div(a->batch.tokens, stored_together(a)));
}

/* The online softmax of one query head at one position. */
typedef struct {
    vec total;       /* of the weights so far, lane by lane */
    float peak;      /* the largest score so far */
    int64_t oldest, visible; /* this row sees the keys from `oldest` up to `visible` */
} softmax_state;

/* Masks a span's scores, and returns the factor that rescales the earlier spans. */
INLINE vec raise_peak(softmax_state *state, float *scores, int64_t start, int64_t length) {
    /* Overwritten rather than offset: a block's unwritten slots may hold anything. */
    for (int64_t i = max64(state->visible - start, 0); i < length; i++) scores[i] = -INFINITY;
    for (int64_t i = 0; i < min64(state->oldest - start, length); i++) scores[i] = -INFINITY;
    vec peaks = splat(state->peak);
    for (const float *s = scores; s < scores + length; s += RUN) {
        vec own = splat(-INFINITY); /* so that runs need not wait for each other */
        FOR_EACH_VECTOR(v, MOST_AT_ONCE) own = larger(load(s + v * LANES), own);
        peaks = larger(own, peaks);
    }
    const float peak = max_lanes(peaks);
    vec decay = splat(state->peak - peak);
    powers_of_two(1, &decay);
    state->peak = peak;
    return decay;
}

/* Turns a span's scores, which are in base 2, into weights. */
static void weigh(softmax_state *states, int rows, float scores[][SPAN], int64_t start,
                  int64_t length, vec *decays) {
    length = ceil_div(length, RUN) * RUN;
    for (int r = 0; r < rows; r++) decays[r] = raise_peak(&states[r], scores[r], start, length);
    for (int r = 0; r < rows; r++) {
        const vec peak = splat(states[r].peak);
        vec total = states[r].total * decays[r], weights[MOST_AT_ONCE];
        for (float *s = scores[r]; s < scores[r] + length; s += RUN) {
            FOR_EACH_VECTOR(v, MOST_AT_ONCE) weights[v] = load(s + v * LANES) - peak;
            powers_of_two(MOST_AT_ONCE, weights);
            FOR_EACH_VECTOR(v, MOST_AT_ONCE) {
                store(s + v * LANES, weights[v]);
                total += weights[v];
            }
        }
        states[r].total = total;
    }
}

/* Scores `strips` blocks of keys. `queries` is [dim][TILE_ROWS]. */
INLINE void score_blocks(const kv_cache *c, int rows, int fp8, int strips, const float *queries,
                         const int64_t *pages, float *scores, int is_thin) {
    vec sums[STRIPS * TILE_ROWS][STRIP_VECTORS];
    const void *own[STRIPS], *next[STRIPS];
    FOR_EACH_STRIP {
        /* Decoding has too little arithmetic to hide a wait, so the values set off early. */
        const char *line = cached(c->values, fp8, pages[s] * padded_dim(c));
        const char *lines_end = cached(line, fp8, padded_dim(c) * BLOCK_TOKENS);
        for (; is_thin && line < lines_end; line += 64) __builtin_prefetch(line, 0, 2);
        own[s] = cached(c->keys, fp8, pages[s] * c->head_dim);
        next[s] = cached(c->keys, fp8, pages[s + strips] * c->head_dim);
        FOR_EACH_SUM sums[s * rows + r][v] = splat(0);
    }
    multiply_strips(rows, strips, sums, queries, 1, TILE_ROWS, own, next, fp8, c->head_dim);
    FOR_EACH_STRIP FOR_EACH_SUM
        store(scores + r * SPAN + s * STRIP + v * LANES, sums[s * rows + r][v]);
}

/* Adds the values of `length` tokens to `strips` strips of `mixed`, from `column` on. */
INLINE void mix_columns(const kv_cache *c, int rows, int fp8, int strips, const float *weights,
                        const int64_t *pages, int64_t length, const vec *decays, float *mixed,
                        int64_t column) {
    const int64_t padded = padded_dim(c);
    vec sums[STRIPS * TILE_ROWS][STRIP_VECTORS];
    mixed += column;
    FOR_EACH_STRIP FOR_EACH_SUM
        sums[s * rows + r][v] = load(mixed + r * padded + s * STRIP + v * LANES) * decays[r];
    for (int64_t at = 0; at < length; at += BLOCK_TOKENS, pages++) {
        const void *own[STRIPS], *next[STRIPS];
        FOR_EACH_STRIP {
            const int64_t strip = (column + s * STRIP) * BLOCK_TOKENS;
            own[s] = cached(c->values, fp8, pages[0] * padded + strip);
            next[s] = cached(c->values, fp8, pages[1] * padded + strip);
        }
        const float *x = weights + at;
        if (length - at >= BLOCK_TOKENS) /* a constant depth unrolls */
            multiply_strips(rows, strips, sums, x, SPAN, 1, own, next, fp8, BLOCK_TOKENS);
        else
            multiply_strips(rows, strips, sums, x, SPAN, 1, own, next, fp8, length - at);
    }
    FOR_EACH_STRIP FOR_EACH_SUM
        store(mixed + r * padded + s * STRIP + v * LANES, sums[s * rows + r][v]);
}

/* Adds the keys from `start` to the end of their span to a tile of rows. */
INLINE void attend_span(const attention_args *a, int rows, int fp8, const float *queries,
                        float *mixed, softmax_state *states, const int32_t *table, int64_t head,
                        int64_t start, int is_thin) {
    const kv_cache *c = &a->cache;
    const int64_t length = min64(SPAN, states[rows - 1].visible - start);
    /* Blocks that have left the window belong to others now. */
    const int64_t begin = max64(states[0].oldest - start, 0) / BLOCK_TOKENS * BLOCK_TOKENS;
    _Alignas(64) float scores[TILE_ROWS][SPAN];
    vec decays[TILE_ROWS];
    /* Each block's offset in tokens, and then the first ones' again, for prefetching. */
    int64_t pages[SPAN / BLOCK_TOKENS + STRIPS], blocks = ceil_div(length, BLOCK_TOKENS);
    for (int64_t i = 0; i < blocks + STRIPS; i++)
        pages[i] = i < blocks ? (table[start / BLOCK_TOKENS + i] * c->heads + head) * BLOCK_TOKENS
                              : pages[i - blocks];

    int64_t at = begin / BLOCK_TOKENS;
    for (; at + STRIPS <= blocks; at += STRIPS)
        score_blocks(c, rows, fp8, STRIPS, queries, pages + at, *scores + at * STRIP, is_thin);
    if (STRIPS > 1 && at < blocks)
        score_blocks(c, rows, fp8, 1, queries, pages + at, *scores + at * STRIP, is_thin);
    weigh(states, rows, scores, start, length, decays);

    const float *weights = *scores + begin;
    const int64_t *seen = pages + begin / BLOCK_TOKENS;
    int64_t column = 0;
    for (; column + STRIPS * STRIP <= padded_dim(c); column += STRIPS * STRIP)
        mix_columns(c, rows, fp8, STRIPS, weights, seen, length - begin, decays, mixed, column);
    if (STRIPS > 1 && column < padded_dim(c))
        mix_columns(c, rows, fp8, 1, weights, seen, length - begin, decays, mixed, column);
}

/* A slice is a run of one sequence's tokens; a task is one slice under one KV head. */
static int64_t slice_tokens(const attention_args *a) {
    return max64(1, TASK_ROWS / (a->queries.heads / a->cache.heads));
}

static void attend_task(const void *argument, int64_t index) {
    const attention_args *a = argument;
    const int64_t dim = a->cache.head_dim, padded = padded_dim(&a->cache), fp8 = a->cache.fp8;
    const int64_t heads = a->queries.heads, group = heads / a->cache.heads;
    const paged_batch *batch = &a->batch;
    const int64_t size = slice_tokens(a), slices = first_slice(batch, batch->sequences, size);
    const int64_t head = index / slices, slice = index % slices;
    const int64_t sequence = sequence_of(batch, slice, size);
    const int64_t end = batch->query_starts[sequence + 1], context = batch->context_lengths[sequence];
    const int64_t first = first_token(batch, sequence, slice, size);
    const int64_t rows = min64(size, end - first) * group; /* token-major */
    if (rows <= 0) return;

    _Alignas(64) float queries[ceil_div(rows, TILE_ROWS) * TILE_ROWS * padded];
    _Alignas(64) float mixed[rows * padded];
    softmax_state states[rows];
    const float regain = fp8 ? FP8_SHRINK : 1, scale = regain * (float)(a->scale * M_LOG2E);
    for (int64_t r = 0; r < rows; r++) {
        int64_t token = first + r / group;
        const float *query = head_of(&a->queries, token, head * group + r % group, dim);
        float *place = queries + (r - r % TILE_ROWS) * padded + r % TILE_ROWS;
        prefetch_floats(query + size * a->queries.stride, dim); /* for the next task */
        prefetch_floats(a->out + (token * heads + head * group + r % group) * dim, dim);
        for (int64_t i = 0; i < dim; i++) place[i * TILE_ROWS] = query[i] * scale;
        int64_t own = context - (end - token), ahead = a->ahead ? a->ahead[token] : 0;
        int64_t oldest = a->window ? max64(own - a->window + 1, 0) : 0;
        /* A finite peak, because a row may see nothing of its tile's first span. */
        states[r] = (softmax_state){splat(0), -1e30f, oldest, a->causal ? own + ahead + 1 : context};
    }
    memset(mixed, 0, sizeof mixed);

    const int32_t *table = batch->block_tables + sequence * batch->table_stride;
    const int64_t first_span = states[0].oldest / SPAN * SPAN;
    for (int64_t start = first_span; start < states[rows - 1].visible; start += SPAN) {
        for (int64_t r = 0; r < rows; r += TILE_ROWS) {
            int64_t height = min64(TILE_ROWS, rows - r);
            if (states[r + height - 1].visible <= start || states[r].oldest >= start + SPAN) continue;
            float *own = queries + r * padded, *sums = mixed + r * padded;
            const int is_thin = r == 0 && rows == group;
            switch (height) {
#define CASE(N)                                                                                 \
    case N:                                                                                     \
        if (fp8) attend_span(a, N, 1, own, sums, states + r, table, head, start, is_thin);      \
        else attend_span(a, N, 0, own, sums, states + r, table, head, start, is_thin);          \
        break;
                FOR_EACH_TILE_HEIGHT(CASE)
#undef CASE
            }
        }
    }

    for (int64_t r = 0; r < rows; r++) {
        float *out = a->out + ((first + r / group) * heads + head * group + r % group) * dim;
        float total = sum_lanes(states[r].total) / regain;
        for (int64_t i = 0; i < dim; i++) out[i] = mixed[r * padded + i] / total;
    }
}

void chiasm_attention(pool *p, const attention_args *a) {
    int64_t slices = first_slice(&a->batch, a->batch.sequences, slice_tokens(a));
    parallel_for(p, attend_task, a, a->cache.heads * slices);
}
