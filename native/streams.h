/* The weights of one row of a streams operation, worked out alike on every back end. */
#ifndef NORIA_STREAMS_H
#define NORIA_STREAMS_H

#include <math.h>

#include "fixed_state.h"

/* Output j is the sum over i of of[j][i] * stream i, plus of[j][NORIA_MAX_STREAMS] * the input of a spread. */
typedef struct {
    float of[NORIA_MAX_STREAMS][NORIA_MAX_STREAMS + 1];
} stream_weights;

FOR_ANY_DEVICE float logistic(float x) { return 1 / (1 + expf(-x)); }

/* Divides what each output takes by its sum, or else what each stream gives. Absent streams hold zeros. */
FOR_ANY_DEVICE void balance(stream_weights *w, bool by_output, float epsilon) {
    for (int line = 0; line < NORIA_MAX_STREAMS; line++) {
        float sum = 0;
        for (int i = 0; i < NORIA_MAX_STREAMS; i++) sum += by_output ? w->of[line][i] : w->of[i][line];
        float inverse = 1 / (sum + epsilon);
        for (int i = 0; i < NORIA_MAX_STREAMS; i++) *(by_output ? &w->of[line][i] : &w->of[i][line]) *= inverse;
    }
}

FOR_ANY_DEVICE stream_weights weigh_streams(const noria_streams *op, const float *mixes, const float *bases,
                                            const float *scales) {
    const int n = op->count;
    stream_weights w = {{{0}}};
    for (int j = 0; j < NORIA_MAX_STREAMS && j < n; j++) {
        if (op->collapse)
            w.of[0][j] = logistic(scales[0] * mixes[j] + bases[j]) + op->epsilon;
        else
            w.of[j][NORIA_MAX_STREAMS] = mixes ? 2 * logistic(scales[1] * mixes[n + j] + bases[n + j]) : 1;
    }
    if (op->collapse || !mixes) return w;
    for (int i = 0; i < NORIA_MAX_STREAMS && i < n; i++) {
        float peak = -INFINITY, sum = 0;
        for (int j = 0; j < NORIA_MAX_STREAMS && j < n; j++)
            peak = fmaxf(peak, w.of[j][i] = scales[2] * mixes[(2 + i) * n + j] + bases[(2 + i) * n + j]);
        for (int j = 0; j < NORIA_MAX_STREAMS && j < n; j++) sum += w.of[j][i] = expf(w.of[j][i] - peak);
        for (int j = 0; j < NORIA_MAX_STREAMS && j < n; j++) w.of[j][i] = w.of[j][i] / sum + op->epsilon;
    }
    balance(&w, true, op->epsilon);
    for (int round = 1; round < op->rounds; round++) balance(&w, false, op->epsilon), balance(&w, true, op->epsilon);
    return w;
}

#endif
