/* The kernel library's interface. library.py mirrors these structs field for field.
 *
 * Activations are fp32 and row-major. Every sum runs in an order fixed by its own row alone, so
 * a row's result is the same to the bit whatever the batch, the chunking or the thread count. */
#ifndef CHIASM_H
#define CHIASM_H

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { BLOCK_TOKENS = 16 };
enum format { FLOAT32, BFLOAT16, FLOAT16, FLOAT8, INT4, COMPACT };
enum activation { IDENTITY, GELU_TANH, SWIGLU, GELU, QUICK_GELU, GEGLU };

typedef struct pool pool;

/* `groups` packed weights, one after another. panels.h describes the packing. */
typedef struct {
    const void *weight;
    const void *scales, *zeros; /* as the format needs, or NULL */
    const float *bias; /* in panel order, or NULL; only for one group */
    int64_t groups, depth, columns, panels, format, activation;
    int64_t scale_depth; /* the inputs that share a scale */
    int64_t note_words;  /* for each compact panel; `scales` holds the notes */
} matrix;

/* out = activation(x @ weight.T + bias) + residual, each group on its own stretch of a row. */
typedef struct {
    const float *x;        /* [rows, groups * depth] */
    const float *residual; /* like out, or NULL */
    float *out;            /* [rows, groups * columns] */
    int64_t rows;
    matrix matrix;
} linear_args;

/* Adds x @ down.T @ up.T to a stretch of the outputs. Both weights are [strips][depth][LANES]. */
typedef struct {
    const float *down, *up;
    int64_t slot, first_rank, rank, first_input, inputs, first_output, outputs;
} lora_term;

/* Each row gets the terms of its slot, whose stretches do not overlap. */
typedef struct {
    const float *x;         /* [rows, inputs] */
    float *out;             /* [rows, outputs] */
    const int32_t *slots;   /* [rows]; or NULL, if there is one slot and it is for every row */
    int32_t *order;         /* scratch, [rows] */
    float *thin;            /* scratch, [rows, ranks] */
    const lora_term *terms; /* [count], sorted by slot, with at most `most_terms` for each */
    int64_t count, most_terms, rows, inputs, ranks, outputs;
} lora_args;

typedef struct {
    const float *x; /* like out, or if gated twice as wide: the gates come first */
    float *out;     /* [rows, width] */
    int64_t rows, width, activation;
} activate_args;

/* Turns bfloat16 panels into compact ones. One that does not fit gets 0 as its last note. */
typedef struct {
    const uint16_t *weights;
    uint8_t *out;
    uint32_t *notes; /* [panels, note_words] */
    int64_t panels, depth, note_words;
} compact_args;

/* Reads rows of a compact weight back. */
typedef struct {
    const int64_t *rows;
    uint16_t *out; /* [count, depth] of bfloat16 */
    int64_t count;
    matrix matrix;
} compact_rows_args;

/* Chooses each token's experts, best first. */
typedef struct {
    const float *logits; /* [tokens, experts] */
    const float *bias;   /* [experts], added for choosing only; or NULL */
    int32_t *chosen;     /* [tokens, active] */
    float *weights;      /* [tokens, active] */
    int64_t tokens, experts, active, sigmoid, normalise;
    double scale;
} route_args;

/* out = residual + the weighted sum of each token's experts. */
typedef struct {
    const float *x, *residual, *weights;
    const int32_t *chosen;
    int32_t *places; /* scratch, [tokens, active] */
    float *sorted;   /* scratch, [tokens * active, width] */
    float *inner;    /* scratch, [tokens * active, up.columns] */
    float *out;
    int64_t tokens, active;
    matrix up, down; /* a group for each expert */
} experts_args;

/* Where a step's tokens belong in the paged cache. */
typedef struct {
    const int32_t *slots;           /* [tokens]: block * BLOCK_TOKENS + offset */
    const int32_t *query_starts;    /* [sequences + 1] */
    const int32_t *context_lengths; /* [sequences], this step's tokens included */
    const int32_t *block_tables;    /* [sequences, table_stride] */
    int64_t tokens, sequences, table_stride;
} paged_batch;

/* LayerNorm with a bias, RMSNorm without. */
typedef struct {
    const float *x, *weight, *bias;
    float *out;
    int64_t rows, width;
    int64_t group, stride; /* in x, each `group` adjacent rows begin `stride` after the last */
    double epsilon;
} norm_args;

/* [tokens, heads, head_dim], with `stride` numbers from one token to the next. */
typedef struct {
    float *numbers;
    int64_t heads, stride;
} head_rows;

typedef struct {
    void *keys;   /* [blocks, heads, head_dim, BLOCK_TOKENS] */
    void *values; /* [blocks, heads, ceil(head_dim / 16), BLOCK_TOKENS, 16] */
    int64_t fp8;  /* it holds e4m3 bytes, or else fp32 */
    int64_t heads, head_dim;
} kv_cache;

/* Rotates queries and keys in place, and stores keys and values (which may have no heads). */
typedef struct {
    const float *cos, *sin; /* [tokens, pairs] */
    int64_t pairs;
    head_rows queries, keys, values;
    kv_cache cache;
    paged_batch batch;
} store_args;

typedef struct {
    float *out;           /* [tokens, heads * head_dim] */
    const int32_t *ahead; /* [tokens]: the later tokens that each sees; or NULL */
    int64_t causal;       /* or else every token sees its whole sequence */
    int64_t window;       /* the tokens that each sees back, itself included; 0 for all */
    double scale;
    head_rows queries;
    kv_cache cache;
    paged_batch batch;
} attention_args;

/* Both at once for multi-head latent attention: every head reads one latent, as key and as value. */
typedef struct {
    const float *queries; /* [tokens, heads * rank] */
    float *rope_queries;  /* [tokens, heads * rope_dim] */
    const float *latents; /* [tokens, rank]; rank is a multiple of 4 */
    const float *rope_keys;
    const float *cos, *sin;
    float *out;  /* [tokens, heads * rank] */
    void *cache; /* [blocks, BLOCK_TOKENS, rank + rope_dim] */
    int64_t fp8, heads, rank, rope_dim;
    double scale;
    paged_batch batch;
} latent_attention_args;

/* Whose recurrent state a step's tokens continue. */
typedef struct {
    const int32_t *query_starts; /* [sequences + 1] */
    const int32_t *slots;        /* [sequences] */
    int64_t sequences;
} state_batch;

/* out = SiLU of each channel's causal convolution. */
typedef struct {
    const float *x;      /* [tokens, channels], x_stride apart */
    const float *weight; /* [taps, channels] */
    float *history;      /* [slots, taps - 1, channels]: the last inputs, oldest first */
    float *out;          /* [tokens, channels] */
    int64_t x_stride, taps, channels;
    state_batch batch;
} convolve_args;

/* The gated delta rule, as interface.py's `delta_rule` describes. */
typedef struct {
    const float *qkv;            /* [tokens, 2 * key_heads * key_dim + value_heads * value_dim] */
    const float *gates;          /* [tokens, 2 * value_heads] */
    const float *rates, *biases; /* [value_heads] */
    float *states;               /* [slots, value_heads, key_dim * value_dim], in strips */
    float *out;                  /* [tokens, value_heads * value_dim] */
    int64_t key_heads, value_heads, key_dim, value_dim;
    state_batch batch;
} delta_rule_args;

/* out = x * sigmoid(gates), or x * SiLU(gates). */
typedef struct {
    const float *x;     /* [rows, width] */
    const float *gates; /* [rows, gate_width], gate_stride apart; gate_width is width or 1 */
    float *out;
    int64_t rows, width, gate_width, gate_stride, silu;
} gate_args;

/* out = argmax(logits / temperature + Gumbel noise), or -1 where a row has no finite winner. */
typedef struct {
    const float *logits;       /* [rows, vocabulary] */
    const float *temperatures; /* [rows]; 0 is greedy */
    const int64_t *noise_keys; /* [rows] */
    int64_t *out;              /* [rows] */
    int64_t rows, vocabulary;
} sample_args;

/* Lowers the logits of tokens that have occurred, as interface.py's `penalise` describes. */
enum { ANSWER_COUNT = 2 };
typedef struct {
    float *logits;          /* [rows, vocabulary] */
    const int32_t *counts;  /* [any number, vocabulary] */
    const int32_t *sources; /* [rows]: which of `counts` */
    const float *amounts;   /* [rows, 3] */
    int64_t rows, vocabulary;
} penalise_args;

/* One pass of a resize. Every side has at least 32 pixels. */
typedef struct {
    const uint8_t *pixels;  /* [height, width, 3] */
    uint8_t *out;           /* the same, with `outputs` rows or columns */
    const int32_t *firsts;  /* [outputs]: the first input line of each */
    const int32_t *weights; /* [outputs, taps], in units of 2^-22 */
    uint32_t *scratch;      /* [width, LANES] */
    int64_t height, width, outputs, taps;
} resize_args;

typedef struct {
    void (*kernel)(pool *, const void *);
    const void *args;
} recorded_call;

EXPORT void chiasm_linear(pool *, const linear_args *);
EXPORT void chiasm_add_lora(pool *, const lora_args *);
EXPORT void chiasm_activate(pool *, const activate_args *);
EXPORT void chiasm_compact(pool *, const compact_args *);
EXPORT void chiasm_compact_rows(pool *, const compact_rows_args *);
EXPORT void chiasm_norm(pool *, const norm_args *);
EXPORT void chiasm_rotate_and_store(pool *, const store_args *);
EXPORT void chiasm_attention(pool *, const attention_args *);
EXPORT void chiasm_latent_attention(pool *, const latent_attention_args *);
EXPORT void chiasm_route(pool *, const route_args *);
EXPORT void chiasm_experts(pool *, const experts_args *);
EXPORT void chiasm_convolve(pool *, const convolve_args *);
EXPORT void chiasm_delta_rule(pool *, const delta_rule_args *);
EXPORT void chiasm_gate(pool *, const gate_args *);
EXPORT void chiasm_sample(pool *, const sample_args *);
EXPORT void chiasm_penalise(pool *, const penalise_args *);
EXPORT void chiasm_replay(pool *, const recorded_call *, int64_t count);

/* These run on the caller's thread, in a media decoder. */
EXPORT void chiasm_resize_across(const resize_args *);
EXPORT void chiasm_resize_down(const resize_args *);

/* `board` is 8 KiB of memory, zeroed at first, shared by every pool that shares these cores. */
EXPORT pool *chiasm_pool_create(int64_t threads, void *board);
EXPORT void chiasm_pool_destroy(pool *);
EXPORT int64_t chiasm_pool_share(pool *);
EXPORT int64_t chiasm_pool_rest(pool *);

EXPORT int64_t chiasm_lanes(void);
EXPORT int64_t chiasm_widest_lanes(void);

/* Runs task(args, 0 .. count - 1) and returns when all are done. One caller at a time. */
typedef void (*task_fn)(const void *args, int64_t index);
void parallel_for(pool *, task_fn task, const void *args, int64_t count);

/* One group's product. `multiply_all` spreads several over the pool at once. */
typedef struct {
    const float *x, *residual;
    float *out;
    int64_t group, rows, x_stride, out_stride;
} product;
void multiply_all(pool *, const matrix *, const product *, int64_t count);

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

#endif
