/* LoRA with an adapter for each row. Rows are grouped by adapter, so that each weight is read once
 * for all of its rows, and an adapter that no row uses is not read at all. */
#include "activations.h"

enum { JOB_ROWS = 4 * TILE_ROWS, TASK_STRIPS = 1024 / LANES, PREFETCH_BYTES = 2048 };

/* One term, for some of its adapter's rows. */
typedef struct {
    const lora_term *term;
    const int32_t *rows;
    int64_t count;
} lora_job;

typedef struct {
    const lora_args *args;
    const lora_job *jobs;
    int64_t tasks_each;
} lora_phase;

/* One of a term's two products. Row r of `x` and of `out` begins r strides in. */
typedef struct {
    const float *x, *strips;
    float *out;
    int64_t x_stride, out_stride, depth, columns, adds;
} thin_product;

/* Even and odd steps have their own sums, which hides the latency of a multiply-add. */
INLINE void multiply_strips(const thin_product *p, int height, const int32_t *rows, int64_t strip,
                            int64_t end) {
    const int64_t depth = p->depth;
    const float *x[TILE_ROWS];
    UNROLL for (int r = 0; r < height; r++) x[r] = p->x + rows[r] * p->x_stride;
    for (; strip < end; strip++) {
        const float *weights = p->strips + strip * depth * LANES;
        vec even[TILE_ROWS], odd[TILE_ROWS];
        UNROLL for (int r = 0; r < height; r++) even[r] = odd[r] = splat(0);
        int64_t k = 0;
        for (; k + 2 <= depth; k += 2, weights += 2 * LANES) {
            __builtin_prefetch((const char *)weights + PREFETCH_BYTES);
            if (LANES == 16) __builtin_prefetch((const char *)(weights + LANES) + PREFETCH_BYTES);
            const vec first = load(weights), second = load(weights + LANES);
            UNROLL for (int r = 0; r < height; r++) {
                even[r] = multiply_add(splat(x[r][k]), first, even[r]);
                odd[r] = multiply_add(splat(x[r][k + 1]), second, odd[r]);
            }
        }
        const int64_t left = p->columns - strip * LANES;
        UNROLL for (int r = 0; r < height; r++) {
            float *out = p->out + rows[r] * p->out_stride + strip * LANES;
            vec sum = even[r] + odd[r];
            if (k < depth) sum = multiply_add(splat(x[r][k]), load(weights), sum);
            store_some(out, p->adds ? load_some(out, left) + sum : sum, left);
        }
    }
}

static void multiply_job(const thin_product *p, const lora_job *job, int64_t strip, int64_t most) {
    const int64_t end = min64(strip + most, ceil_div(p->columns, LANES));
    for (int64_t row = 0; row < job->count; row += TILE_ROWS) {
        switch (min64(TILE_ROWS, job->count - row)) {
#define CASE(N) \
    case N: multiply_strips(p, N, job->rows + row, strip, end); break;
            FOR_EACH_TILE_HEIGHT(CASE)
#undef CASE
        }
    }
}

static void down_task(const void *argument, int64_t index) {
    const lora_phase *phase = argument;
    const lora_args *a = phase->args;
    const lora_job *job = phase->jobs + index / phase->tasks_each;
    const lora_term *t = job->term;
    const thin_product p = {a->x + t->first_input, t->down, a->thin + t->first_rank,
                            a->inputs, a->ranks, t->inputs, t->rank, 0};
    multiply_job(&p, job, index % phase->tasks_each, 1);
}

static void up_task(const void *argument, int64_t index) {
    const lora_phase *phase = argument;
    const lora_args *a = phase->args;
    const lora_job *job = phase->jobs + index / phase->tasks_each;
    const lora_term *t = job->term;
    const thin_product p = {a->thin + t->first_rank, t->up, a->out + t->first_output,
                            a->ranks, a->outputs, t->rank, t->outputs, 1};
    multiply_job(&p, job, index % phase->tasks_each * TASK_STRIPS, TASK_STRIPS);
}

void chiasm_add_lora(pool *p, const lora_args *a) {
    int32_t *rows = a->order;
    int64_t count = 0, used = 0, most_ranks = 0, most_outputs = 0;
    lora_job jobs[a->count + a->most_terms * (a->rows / JOB_ROWS)];
    for (const lora_term *t = a->terms; t < a->terms + a->count; t++) {
        if (t == a->terms || t->slot != t[-1].slot) {
            rows += count;
            count = 0;
            for (int32_t row = 0; row < a->rows; row++)
                if (!a->slots || a->slots[row] == t->slot) rows[count++] = row;
        }
        for (int64_t first = 0; first < count; first += JOB_ROWS) {
            jobs[used++] = (lora_job){t, rows + first, min64(JOB_ROWS, count - first)};
            most_ranks = max64(most_ranks, t->rank);
            most_outputs = max64(most_outputs, t->outputs);
        }
    }
    if (!used) return;
    lora_phase phase = {a, jobs, ceil_div(most_ranks, LANES)};
    parallel_for(p, down_task, &phase, used * phase.tasks_each);
    phase.tasks_each = ceil_div(most_outputs, TASK_STRIPS * LANES);
    parallel_for(p, up_task, &phase, used * phase.tasks_each);
}

static void activate_task(const void *argument, int64_t row) {
    const activate_args *a = argument;
    const int gated = is_gated(a->activation);
    const float *x = a->x + row * a->width * (gated ? 2 : 1);
    for (int64_t i = 0; i < a->width; i += LANES) {
        const int64_t left = a->width - i;
        vec v = load_some(x + i, left);
        activate(a->activation, 1, &v);
        if (gated) v *= load_some(x + a->width + i, left);
        store_some(a->out + row * a->width + i, v, left);
    }
}

void chiasm_activate(pool *p, const activate_args *a) { parallel_for(p, activate_task, a, a->rows); }
