/* Matrix products in fp32 arithmetic: their division into tasks, and the 16- and 32-bit loops. */
#include "activations.h"
#include "compact.h"
#include "panels.h"

enum {
    ROW_BLOCK_BYTES = 192 << 10, /* inputs that stay in the L2 cache while panels stream past */
    TASK_PRODUCTS = 24 << 20,    /* about half a millisecond, so that cores change hands quickly */
    TASKS_PER_THREAD = 12,
    MOST_COPIED_STEPS = (1 << 20) / sizeof(uvec), /* the copy is on the stack */
};

INLINE void load_weights(int format, const char *from, vec *pair) {
    if (format == BFLOAT16 || format == COMPACT) {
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

INLINE void add_step(int format, int rows, vec sums[][2], const char *weights, const float *x,
                     int64_t stride) {
    vec pair[2];
    load_weights(format, weights, pair);
    UNROLL for (int r = 0; r < rows; r++) {
        vec input = splat(x[r * stride]);
        sums[r][0] = multiply_add(input, pair[0], sums[r][0]);
        sums[r][1] = multiply_add(input, pair[1], sums[r][1]);
    }
}

/* `halves` is the number of output vectors in a row of a panel: 1 if they are gated, or else 2. */
INLINE void finish_rows(const job *j, int halves, int rows, int64_t row, int64_t panel,
                        vec sums[][2]) {
    const matrix *m = &j->matrix;
    const int64_t column = panel * halves * LANES, left = m->columns - column;
    const int64_t stride = j->product.out_stride, first = row * stride + column;
    const float *bias = m->bias, *residual = j->product.residual;
    float *out = j->product.out;
    vec values[MOST_AT_ONCE], ups[MOST_AT_ONCE];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int h = 0; h < 2; h++) {
            const vec sum = bias ? sums[r][h] + load(bias + (2 * panel + h) * LANES) : sums[r][h];
            if (h < halves) values[r * halves + h] = sum;
            else ups[r] = sum;
        }
    activate(m->activation, rows * halves, values);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int h = 0; h < halves; h++) {
            const int64_t at = first + r * stride + h * LANES, count = left - h * LANES;
            if (count <= 0) continue; /* padding */
            vec v = halves == 1 ? values[r] * ups[r] : values[r * halves + h];
            if (residual) v += load_some(residual + at, count);
            store_some(out + at, v, count);
        }
}

void finish_panel(const job *j, int64_t row, int rows, int64_t panel, vec sums[][2]) {
    _Static_assert(MOST_AT_ONCE >= 4, "the most vectors that are activated together here");
    int r = 0;
    if (is_gated(j->matrix.activation)) {
        for (; r + 3 <= rows; r += 3) finish_rows(j, 1, 3, row + r, panel, sums + r);
        for (; r < rows; r++) finish_rows(j, 1, 1, row + r, panel, sums + r);
    } else {
        for (; r + 2 <= rows; r += 2) finish_rows(j, 2, 2, row + r, panel, sums + r);
        if (r < rows) finish_rows(j, 2, 1, row + r, panel, sums + r);
    }
}

/* Where a tile finds its weights, and the memory that it prefetches meanwhile. */
typedef struct {
    const char *weights, *ahead;
    int64_t ahead_step;
} stream;

/* `format`, `rows` and `panels` are constants at each call site, so the sums live in registers. */
INLINE void multiply_tile(const job *j, int format, int rows, int panels, int64_t row,
                          int64_t panel, stream from) {
    const int64_t depth = j->matrix.depth, stride = j->product.x_stride;
    const int64_t panel_bytes = depth * step_bytes(format), ahead_step = from.ahead_step;
    const char *weights = from.weights, *ahead = from.ahead;
    const float *x = j->product.x + row * stride;
    vec sums[2][TILE_ROWS][2];
    UNROLL for (int p = 0; p < panels; p++)
        UNROLL for (int r = 0; r < rows; r++) sums[p][r][0] = sums[p][r][1] = splat(0);

    if (format == COMPACT) {
        panel_reader readers[2];
        UNROLL for (int p = 0; p < panels; p++) readers[p] = open_panel(&j->matrix, panel + p);
        for (int64_t k = 0; k < depth; k += GROUP_STEPS) {
            UNROLL for (int p = 0; p < panels; p++) {
                uvec steps[GROUP_STEPS];
                read_group(&readers[p], weights + p * panel_bytes, k, steps);
                UNROLL for (int s = 0; s < GROUP_STEPS; s++) {
                    __builtin_prefetch(ahead + s * ahead_step + p * panel_bytes, 0, 2);
                    add_step(format, rows, sums[p], (const char *)&steps[s], x + k + s, stride);
                }
            }
            weights += GROUP_STEPS * step_bytes(format);
            ahead += GROUP_STEPS * ahead_step;
        }
    } else {
        _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) {
            UNROLL for (int p = 0; p < panels; p++) {
                __builtin_prefetch(ahead + p * panel_bytes, 0, 2);
                add_step(format, rows, sums[p], weights + p * panel_bytes, x + k, stride);
            }
            weights += step_bytes(format);
            ahead += ahead_step;
        }
    }

    UNROLL for (int p = 0; p < panels; p++) {
        vec spilled[TILE_ROWS][2]; /* passing `sums` itself would keep it in memory throughout */
        UNROLL for (int r = 0; r < rows; r++) {
            spilled[r][0] = sums[p][r][0];
            spilled[r][1] = sums[p][r][1];
        }
        finish_panel(j, row, rows, panel + p, spilled);
    }
}

INLINE void multiply_rows(const job *j, int format, int64_t rows, int64_t row, int64_t panel,
                          stream from) {
    switch (rows) {
#define CASE(N) \
    case N: multiply_tile(j, format, N, 1, row, panel, from); break;
        FOR_EACH_TILE_HEIGHT(CASE)
#undef CASE
    }
}

INLINE void multiply_block(const job *j, int format, int64_t first_row, int64_t rows,
                           int64_t first_panel, int64_t end_panel) {
    const int64_t step = step_bytes(format), panel_bytes = j->matrix.depth * step;
    const char *const weights = j->matrix.weight;
    if (rows <= 2) {
        /* Too few sums to hide the latency of a multiply-add, so take two panels at once. */
        for (int64_t panel = first_panel; panel < end_panel; panel += 2) {
            const char *own = weights + panel * panel_bytes;
            const stream from = {own, own + 2 * panel_bytes, step};
            if (rows == 1) multiply_tile(j, format, 1, 2, first_row, panel, from);
            else multiply_tile(j, format, 2, 2, first_row, panel, from);
        }
        return;
    }
    const int64_t tiles = ceil_div(rows, TILE_ROWS);
    /* Tiles share one expanded copy of a compact panel. */
    const int copies = format == COMPACT && tiles > 1 && j->matrix.depth <= MOST_COPIED_STEPS;
    uvec copy[copies ? j->matrix.depth : 1];
    for (int64_t panel = first_panel; panel < end_panel; panel++) {
        const char *own = weights + panel * panel_bytes;
        if (copies) expand_panel(&j->matrix, panel, own, copy);
        int64_t row = first_row;
        for (int64_t tile = 0; tile < tiles; tile++) {
            /* Each tile prefetches its share of the next panel: memory works while we do. */
            const char *ahead = own + panel_bytes + tile * (panel_bytes / tiles);
            const int64_t height = (first_row + rows - row) / (tiles - tile);
            const int64_t ahead_step = ceil_div(step, tiles);
            const stream from = {copies ? (const char *)copy : own, ahead, ahead_step};
            if (copies) multiply_rows(j, BFLOAT16, height, row, panel, from);
            else multiply_rows(j, format, height, row, panel, from);
            row += height;
        }
    }
}

static void linear_task(const void *argument, int64_t index) {
    const job *j = argument;
    while (j->end_task <= index) j++;
    if (j != argument) index -= j[-1].end_task;
    int64_t row = index / j->runs * j->block_rows, panel = index % j->runs * j->run_panels;
    int64_t rows = min64(j->block_rows, j->product.rows - row);
    int64_t end = min64(panel + j->run_panels, j->matrix.panels);
    switch (j->matrix.format) {
    case BFLOAT16: multiply_block(j, BFLOAT16, row, rows, panel, end); break;
    case COMPACT: multiply_block(j, COMPACT, row, rows, panel, end); break;
    case FLOAT16: multiply_block(j, FLOAT16, row, rows, panel, end); break;
    case FLOAT32: multiply_block(j, FLOAT32, row, rows, panel, end); break;
    default: multiply_quantised(j, row, rows, panel, end);
    }
}

/* Returns the number of tasks: `least` or more, where the product is large enough. */
static int64_t divide(job *j, int64_t least) {
    const int64_t rows = j->product.rows, depth = j->matrix.depth;
    if (rows == 0) return 0;
    int64_t most_tiles = max64(4, ROW_BLOCK_BYTES / (depth * 4 * TILE_ROWS));
    int64_t tiles = ceil_div(rows, TILE_ROWS);
    j->block_rows = min64(rows, ceil_div(tiles, ceil_div(tiles, most_tiles)) * TILE_ROWS);
    int64_t blocks = ceil_div(rows, j->block_rows);

    const int64_t last_rows = rows - (blocks - 1) * j->block_rows;
    const int64_t unit = last_rows <= 2 ? 2 : 1, units = j->matrix.panels / unit; /* see above */
    int64_t by_balance = units * blocks / least;
    /* A thin product is bound by memory, and takes as long as a full tile would. */
    int64_t by_time = TASK_PRODUCTS / (max64(j->block_rows, TILE_ROWS) * depth * unit * 2 * LANES);
    j->run_panels = unit * ceil_div(units, ceil_div(units, max64(1, min64(by_balance, by_time))));
    j->runs = ceil_div(j->matrix.panels, j->run_panels);
    return blocks * j->runs;
}

static matrix one_group(matrix m, int64_t group) {
    const int64_t panels = group * m.panels, scale_steps = panels * (m.depth / m.scale_depth);
    m.weight = (const char *)m.weight + panels * m.depth * step_bytes(m.format);
    if (m.scales)
        m.scales = (const char *)m.scales + scale_steps * step_bytes(m.zeros ? FLOAT16 : FLOAT32);
    if (m.zeros) m.zeros = (const char *)m.zeros + scale_steps * step_bytes(INT4);
    return m;
}

void multiply_all(pool *p, const matrix *m, const product *products, int64_t count) {
    const int64_t least = ceil_div(chiasm_pool_share(p) * TASKS_PER_THREAD, count);
    job jobs[count];
    int64_t tasks = 0;
    for (int64_t i = 0; i < count; i++) {
        jobs[i] = (job){.product = products[i], .matrix = one_group(*m, products[i].group)};
        jobs[i].end_task = tasks += divide(&jobs[i], least);
    }
    parallel_for(p, linear_task, jobs, tasks);
}

void chiasm_linear(pool *p, const linear_args *a) {
    const matrix *m = &a->matrix;
    product products[m->groups];
    for (int64_t group = 0; group < m->groups; group++)
        products[group] = (product){
            .x = a->x + group * m->depth,
            .residual = a->residual ? a->residual + group * m->columns : NULL,
            .out = a->out + group * m->columns,
            .group = group,
            .rows = a->rows,
            .x_stride = m->groups * m->depth,
            .out_stride = m->groups * m->columns,
        };
    multiply_all(p, m, products, m->groups);
}
