/* Writes the panels that compact.h describes, and reads single rows of them. */
#include "compact.h"

enum { TABLE_BYTES = 4 * TABLE_WORDS, ABSENT = 16 };

/* `index_of` is ABSENT for the high bytes that are not in the table. */
static void choose_table(const uint16_t *weights, int64_t depth, uint8_t *table, uint8_t *index_of) {
    int32_t counts[256] = {0};
    for (int64_t i = 0; i < depth * STEP_WEIGHTS; i++) counts[weights[i] >> 8]++;
    memset(index_of, ABSENT, 256);
    for (int index = 0; index < TABLE_BYTES; index++) {
        int best = 0;
        for (int high = 1; high < 256; high++) best = counts[high] > counts[best] ? high : best;
        table[index] = best, index_of[best] = index, counts[best] = -1;
    }
}

static void compact_task(const void *argument, int64_t panel) {
    const compact_args *a = argument;
    const uint16_t *weights = a->weights + panel * a->depth * STEP_WEIGHTS;
    uint8_t *out = a->out + panel * a->depth * 3 * LANES, index_of[256];
    uint32_t *notes = a->notes + panel * a->note_words;
    uint32_t *patch = notes + TABLE_WORDS, *last = notes + a->note_words - 1;
    choose_table(weights, a->depth, (uint8_t *)notes, index_of);
    *last = LAST_PATCH;

    for (int64_t first = 0; first < a->depth * STEP_WEIGHTS; first += GROUP_WEIGHTS) {
        uint8_t indices[2][sizeof(vec)];
        for (int eight = 0; eight < GROUP_WEIGHTS; eight += 8) {
            const int step = eight / STEP_WEIGHTS, at = byte_of(step, eight % STEP_WEIGHTS);
            UNROLL for (int i = 0; i < 8; i++) {
                const uint16_t weight = weights[first + eight + i];
                out[step / 2 * sizeof(vec) + at + i] = weight;
                if ((indices[step / 2][at + i] = index_of[weight >> 8]) != ABSENT) continue;
                if (patch == last) {
                    *last = 0; /* tells the caller that this panel has too many */
                    return;
                }
                *patch++ = (first + eight + i) << 8 | weight >> 8;
            }
        }
        for (size_t i = 0; i < sizeof(vec); i++)
            out[2 * sizeof(vec) + i] = (indices[0][i] & 15) | indices[1][i] << 4;
        out += 3 * sizeof(vec);
    }
    *patch = LAST_PATCH;
}

void chiasm_compact(pool *p, const compact_args *a) { parallel_for(p, compact_task, a, a->panels); }

static void row_task(const void *argument, int64_t index) {
    const compact_rows_args *a = argument;
    const int64_t depth = a->matrix.depth, row = a->rows[index], panel = row / STEP_WEIGHTS;
    const char *from = (const char *)a->matrix.weight + panel * depth * 3 * LANES;
    panel_reader reader = open_panel(&a->matrix, panel);
    for (int64_t k = 0; k < depth; k += GROUP_STEPS) {
        uvec steps[GROUP_STEPS];
        read_group(&reader, from + k * 3 * LANES, k, steps);
        for (int s = 0; s < GROUP_STEPS; s++)
            a->out[index * depth + k + s] = steps[s][row % LANES] >> (row / LANES % 2 * 16);
    }
}

void chiasm_compact_rows(pool *p, const compact_rows_args *a) {
    parallel_for(p, row_task, a, a->count);
}
