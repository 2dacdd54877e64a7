/* Matrix products over packed 16- or 32-bit weights, in fp32 arithmetic.
 *
 * A weight is an even number of panels. A panel holds 2 vectors of output columns for each step
 * along the depth, so the inner loop reads it front to back:
 *
 *   float32, float16   [depth][2][LANES]
 *   bfloat16           [depth][LANES][2]   a shift and a mask then widen both vectors
 *
 * Under SWIGLU the two vectors are the gate and the up projection of the same LANES outputs. */
#include "chiasm.h"
#include "simd.h"

enum {
    ROW_BLOCK_BYTES = 192 << 10, /* inputs that stay in the L2 cache while panels stream past */
    TASK_PRODUCTS = 24 << 20,    /* about half a millisecond, so that cores change hands quickly */
    TASKS_PER_THREAD = 4,
};

typedef struct {
    const linear_args *args;
    int64_t block_rows, group_panels, groups;
} linear_job;

INLINE int64_t step_bytes(int64_t format) { return 2 * LANES * (format == FLOAT32 ? 4 : 2); }

INLINE void load_weights(int format, const char *from, vec *pair) {
    if (format == BFLOAT16) {
        uvec both = (uvec)load(from);
        pair[0] = (vec)(both << 16);
        pair[1] = (vec)(both & 0xffff0000);
    } else if (format == FLOAT16) {
        pair[0] = load_halves(from);
        pair[1] = load_halves(from + LANES * 2);
    } else {
        pair[0] = load(from);
        pair[1] = load(from + LANES * 4);
    }
}

INLINE vec gelu_tanh(vec x) {
    /* (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957691 is 2 * sqrt(2 / pi). */
    return times_sigmoid(x, x * multiply_add(x * x, splat(1.5957691f * 0.044715f), splat(1.5957691f)));
}

INLINE void write_outputs(const linear_args *a, int64_t row, int64_t column, vec v) {
    int64_t count = a->columns - column, at = row * a->columns + column;
    if (count <= 0) return; /* padding */
    if (a->residual) v += load_some(a->residual + at, count);
    store_some(a->out + at, v, count);
}

static void finish_panel(const linear_args *a, int64_t row, int rows, int64_t panel, vec sums[][2]) {
    for (int r = 0; r < rows; r++) {
        vec first = sums[r][0], second = sums[r][1];
        if (a->bias) {
            first += load(a->bias + panel * 2 * LANES);
            second += load(a->bias + panel * 2 * LANES + LANES);
        }
        if (a->activation == SWIGLU) {
            write_outputs(a, row + r, panel * LANES, times_sigmoid(first, first) * second);
            continue;
        }
        if (a->activation == GELU_TANH) {
            first = gelu_tanh(first);
            second = gelu_tanh(second);
        }
        write_outputs(a, row + r, panel * 2 * LANES, first);
        write_outputs(a, row + r, panel * 2 * LANES + LANES, second);
    }
}

/* `format`, `rows` and `panels` are constants at each call site, so the sums live in registers. */
INLINE void multiply_tile(const linear_args *a, int format, int rows, int panels, int64_t row,
                          int64_t panel, const char *ahead, int64_t ahead_step) {
    const int64_t depth = a->depth, panel_bytes = depth * step_bytes(format);
    const char *weights = (const char *)a->weight + panel * panel_bytes;
    const float *x = a->x + row * depth;
    vec sums[2][TILE_ROWS][2];
    UNROLL for (int p = 0; p < panels; p++)
        UNROLL for (int r = 0; r < rows; r++) sums[p][r][0] = sums[p][r][1] = splat(0);

    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) {
        UNROLL for (int p = 0; p < panels; p++) {
            vec pair[2];
            load_weights(format, weights + p * panel_bytes, pair);
            __builtin_prefetch(ahead + p * panel_bytes, 0, 2);
            UNROLL for (int r = 0; r < rows; r++) {
                vec input = splat(x[r * depth + k]);
                sums[p][r][0] = multiply_add(input, pair[0], sums[p][r][0]);
                sums[p][r][1] = multiply_add(input, pair[1], sums[p][r][1]);
            }
        }
        weights += step_bytes(format);
        ahead += ahead_step;
    }

    UNROLL for (int p = 0; p < panels; p++) {
        vec spilled[TILE_ROWS][2]; /* passing `sums` itself would keep it in memory throughout */
        UNROLL for (int r = 0; r < rows; r++) {
            spilled[r][0] = sums[p][r][0];
            spilled[r][1] = sums[p][r][1];
        }
        finish_panel(a, row, rows, panel + p, spilled);
    }
}

INLINE void multiply_block(const linear_args *a, int format, int64_t first_row, int64_t rows,
                           int64_t first_panel, int64_t end_panel) {
    const int64_t step = step_bytes(format), panel_bytes = a->depth * step;
    if (rows <= 2) {
        /* Too few sums to hide the latency of a multiply-add, so take two panels at once. */
        for (int64_t panel = first_panel; panel < end_panel; panel += 2) {
            const char *ahead = (const char *)a->weight + (panel + 2) * panel_bytes;
            if (rows == 1) multiply_tile(a, format, 1, 2, first_row, panel, ahead, step);
            else multiply_tile(a, format, 2, 2, first_row, panel, ahead, step);
        }
        return;
    }
    const int64_t tiles = ceil_div(rows, TILE_ROWS);
    for (int64_t panel = first_panel; panel < end_panel; panel++) {
        const char *next_panel = (const char *)a->weight + (panel + 1) * panel_bytes;
        int64_t row = first_row;
        for (int64_t tile = 0; tile < tiles; tile++) {
            /* Each tile prefetches its share of the next panel: memory works while we do. */
            const char *ahead = next_panel + tile * (panel_bytes / tiles);
            int64_t height = ceil_div(first_row + rows - row, tiles - tile);
            switch (height) {
#define CASE(N) \
    case N: multiply_tile(a, format, N, 1, row, panel, ahead, ceil_div(step, tiles)); break;
                FOR_EACH_TILE_HEIGHT(CASE)
#undef CASE
            }
            row += height;
        }
    }
}

static void linear_task(const void *argument, int64_t index) {
    const linear_job *job = argument;
    const linear_args *a = job->args;
    int64_t row = index / job->groups * job->block_rows;
    int64_t rows = min64(job->block_rows, a->rows - row);
    int64_t panel = index % job->groups * job->group_panels;
    int64_t end = min64(panel + job->group_panels, a->panels);
    switch (a->format) {
    case BFLOAT16: multiply_block(a, BFLOAT16, row, rows, panel, end); break;
    case FLOAT16: multiply_block(a, FLOAT16, row, rows, panel, end); break;
    default: multiply_block(a, FLOAT32, row, rows, panel, end);
    }
}

void chiasm_linear(pool *p, const linear_args *a) {
    if (a->rows == 0) return;
    int64_t most_tiles = max64(4, ROW_BLOCK_BYTES / (a->depth * 4 * TILE_ROWS));
    int64_t tiles = ceil_div(a->rows, TILE_ROWS), blocks = ceil_div(tiles, most_tiles);
    int64_t block_rows = min64(a->rows, ceil_div(tiles, blocks) * TILE_ROWS);
    blocks = ceil_div(a->rows, block_rows);

    int64_t pairs = a->panels / 2;
    int64_t by_balance = ceil_div(pairs * blocks, chiasm_pool_share(p) * TASKS_PER_THREAD);
    /* A thin product is bound by memory, and takes as long as a full tile would. */
    int64_t by_time = TASK_PRODUCTS / (max64(block_rows, TILE_ROWS) * a->depth * 4 * LANES);
    int64_t groups = ceil_div(pairs, max64(1, min64(by_balance, by_time)));
    linear_job job = {a, block_rows, 2 * ceil_div(pairs, groups), 0};
    job.groups = ceil_div(a->panels, job.group_panels);
    parallel_for(p, linear_task, &job, blocks * job.groups);
}
