/* Smooth functions of one value. */
#ifndef NORIA_CUDA_CURVES_H
#define NORIA_CUDA_CURVES_H

#include "warp.h"

DEVICE float exponential(float x) { return fast_exp2(LOG2_E * x); }
DEVICE float sigmoid(float x) { return fast_divide(1, 1 + exponential(-x)); }
DEVICE float softplus(float x) { return (x < 0 ? 0 : x) + log1pf(exponential(-fabsf(x))); }

#endif
