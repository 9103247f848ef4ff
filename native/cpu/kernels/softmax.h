#ifndef NORIA_SOFTMAX_H
#define NORIA_SOFTMAX_H

#include <math.h>

#include "vector.h"

/* Replaces `count` scores by exp(score - peak) and returns their sum. The array is padded to whole
 * vectors, and the padding becomes zero. */
INLINE float exponentiate(float *scores, int count, float *peak) {
    int last = (count - 1) / LANES * LANES;
    vf32 peaks = select_floats(lane_indexes() < count - last, load_floats(scores + last), splat(-INFINITY));
    store_floats(scores + last, peaks);
    for (int i = 0; i < last; i += LANES) peaks = larger(peaks, load_floats(scores + i));
    float largest = *peak = largest_lane(peaks);
    vf32 sums = {0};
    for (int i = 0; i <= last; i += LANES) {
        vf32 weights = exponential(load_floats(scores + i) - largest);
        store_floats(scores + i, weights);
        sums += weights;
    }
    return sum_lanes(sums);
}

#endif
