#ifndef CHIASM_ACTIVATIONS_H
#define CHIASM_ACTIVATIONS_H

#include <math.h>

#include "chiasm.h"
#include "simd.h"

INLINE int is_gated(int64_t activation) { return activation == SWIGLU || activation == GEGLU; }

/* Activates `count` vectors in place. For a gated activation they are the gates. */
INLINE void activate(int64_t activation, int count, vec *x) {
    vec gates[MOST_AT_ONCE];
    switch (activation) {
    case SWIGLU: FOR_EACH_VECTOR(v, count) gates[v] = x[v]; break;
    case GEGLU:
    case GELU_TANH: /* (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957691 is 2 * sqrt(2 / pi) */
        FOR_EACH_VECTOR(v, count) gates[v] =
            x[v] * multiply_add(x[v] * x[v], splat(1.5957691f * 0.044715f), splat(1.5957691f));
        break;
    case QUICK_GELU: FOR_EACH_VECTOR(v, count) gates[v] = x[v] * 1.702f; break;
    case GELU: /* only projectors use it, on few tokens */
        FOR_EACH_VECTOR(v, count) for (int i = 0; i < LANES; i++)
            x[v][i] *= 0.5f + 0.5f * erff(x[v][i] * (float)M_SQRT1_2);
        return;
    default: return;
    }
    times_sigmoids(count, x, gates);
}

#endif
