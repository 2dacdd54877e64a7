/* Mixture of experts: tokens are sorted by expert, so only chosen experts' weights are read. */
#include <math.h>
#include <stdbool.h>

#include "chiasm.h"
#include "simd.h"

static void score_experts(const route_args *a, const float *logits, float *scores) {
    float peak = -INFINITY, total = 0;
    for (int64_t e = 0; e < a->experts; e++) peak = logits[e] > peak ? logits[e] : peak;
    for (int64_t e = 0; e < a->experts; e++)
        total += scores[e] = a->sigmoid ? 1 / (1 + expf(-logits[e])) : expf(logits[e] - peak);
    for (int64_t e = 0; !a->sigmoid && e < a->experts; e++) scores[e] /= total;
}

static void route_task(const void *argument, int64_t token) {
    const route_args *a = argument;
    float scores[a->experts], *weights = a->weights + token * a->active, total = 0;
    bool taken[a->experts];
    memset(taken, 0, sizeof taken);
    score_experts(a, a->logits + token * a->experts, scores);
    for (int64_t choice = 0; choice < a->active; choice++) {
        int64_t best = -1; /* even NaN scores give a real expert */
        float best_rank = 0;
        for (int64_t e = 0; e < a->experts; e++) {
            float rank = scores[e] + (a->bias ? a->bias[e] : 0);
            if (!taken[e] && (best < 0 || rank > best_rank)) best = e, best_rank = rank;
        }
        taken[best] = true;
        a->chosen[token * a->active + choice] = best;
        total += weights[choice] = scores[best];
    }
    float scale = a->normalise ? (float)a->scale / (total + 1e-20f) : (float)a->scale;
    for (int64_t choice = 0; choice < a->active; choice++) weights[choice] *= scale;
}

void chiasm_route(pool *p, const route_args *a) { parallel_for(p, route_task, a, a->tokens); }

static void scatter_task(const void *argument, int64_t token) {
    const experts_args *a = argument;
    const int64_t width = a->up.depth;
    for (int64_t i = token * a->active; i < (token + 1) * a->active; i++)
        memcpy(a->sorted + a->places[i] * width, a->x + token * width, width * sizeof(float));
}

static void combine_task(const void *argument, int64_t token) {
    const experts_args *a = argument;
    const int64_t width = a->up.depth;
    for (int64_t column = 0; column < width; column += LANES) {
        int64_t left = width - column;
        vec sum = load_some(a->residual + token * width + column, left);
        for (int64_t i = token * a->active; i < (token + 1) * a->active; i++) {
            vec output = load_some(a->sorted + a->places[i] * width + column, left);
            sum = multiply_add(splat(a->weights[i]), output, sum);
        }
        store_some(a->out + token * width + column, sum, left);
    }
}

void chiasm_experts(pool *p, const experts_args *a) {
    const int64_t experts = a->up.groups, width = a->up.depth, inner = a->up.columns;
    int64_t counts[experts], next[experts], used = 0;
    memset(counts, 0, sizeof counts);
    for (int64_t i = 0; i < a->tokens * a->active; i++) counts[a->chosen[i]]++;

    product ups[experts], downs[experts];
    for (int64_t e = 0, row = 0; e < experts; row += counts[e++]) {
        next[e] = row;
        if (!counts[e]) continue;
        float *wide = a->sorted + row * width, *narrow = a->inner + row * inner;
        ups[used] = (product){wide, NULL, narrow, e, counts[e], width, inner};
        downs[used++] = (product){narrow, NULL, wide, e, counts[e], inner, width};
    }
    if (!used) return;
    for (int64_t i = 0; i < a->tokens * a->active; i++) a->places[i] = next[a->chosen[i]]++;

    parallel_for(p, scatter_task, a, a->tokens);
    multiply_all(p, &a->up, ups, used);
    multiply_all(p, &a->down, downs, used); /* over the inputs, which are spent */
    parallel_for(p, combine_task, a, a->tokens);
}
