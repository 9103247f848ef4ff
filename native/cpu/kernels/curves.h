/* Smooth functions of each lane, accurate to a few units in the last place of 1. */
#ifndef NORIA_CURVES_H
#define NORIA_CURVES_H

#include "vector.h"

INLINE vf32 magnitude(vf32 x) { return (vf32)((vu32)x & 0x7fffffff); }
INLINE vf32 sigmoid(vf32 x) { return 1 / (1 + exponential(-x)); }
INLINE vf32 silu(vf32 x) { return x / (1 + exponential(-x)); }

/* The tanh form: x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)). */
INLINE vf32 gelu(vf32 x) {
    return x / (1 + exponential(-(x * fused(x * x, splat(0.0713548163f), splat(1.59576912f)))));
}

/* log(1 + e^x) = max(x, 0) + 2 atanh(z), where z = y / (2 + y) and y = e^-|x|. Small results keep their precision. */
INLINE vf32 softplus(vf32 x) {
    vf32 y = exponential(-magnitude(x)), z = y / (2 + y), series = splat(2.0f / 15);
    vf32 square = select_floats(z > 1e-6f, z, splat(0)) * z;
    UNROLLED_FOR (int power = 13; power > 0; power -= 2) series = fused(series, square, splat(2.0f / power));
    return fused(series, z, larger(splat(0), x));
}

INLINE vf32 hyperbolic_tangent(vf32 x) {
    vf32 square = x * x,
         near_zero = fused(fused(square, splat(-17.0f / 315), splat(2.0f / 15)), square, splat(-1.0f / 3));
    return select_floats(square < 0.04f, fused(near_zero * square, x, x), 2 * sigmoid(2 * x) - 1);
}

/* x times the normal distribution function, by formula 7.1.26 of Abramowitz and Stegun. */
INLINE vf32 exact_gelu(vf32 x) {
    vf32 t = 1 / fused(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1));
    vf32 series = fused(fused(t, splat(1.061405429f), splat(-1.453152027f)), t, splat(1.421413741f));
    series = fused(fused(series, t, splat(-0.284496736f)), t, splat(0.254829592f));
    vf32 tail = 0.5f * t * series * exponential(-0.5f * x * x);
    return x * select_floats(x < 0, tail, 1 - tail);
}

#endif
