/* noria_blend, on values that are normalised together. */
#include "curves.h"
#include "tier.h"

INLINE vf32 apply_curve(noria_curve curve, vf32 x) {
    if (curve == NORIA_CURVE_SILU) return silu(x);
    if (curve == NORIA_CURVE_GELU) return gelu(x);
    if (curve == NORIA_CURVE_EXACT_GELU) return exact_gelu(x);
    return curve == NORIA_CURVE_TANH ? hyperbolic_tangent(x) : x;
}

static float mean_of(const float *values, int32_t count) {
    vf32 sums = {0};
    for (int32_t i = 0; i < count; i += LANES) sums += load_some(values + i, count - i);
    return sum_lanes(sums) / (float)count;
}

static float inverse_deviation(const float *values, int32_t count, float mean, float epsilon) {
    vf32 sums = {0};
    for (int32_t i = 0; i < count; i += LANES) {
        vf32 x = select_floats(lane_indexes() < count - i, load_some(values + i, count - i) - mean, splat(0));
        sums = fused(x, x, sums);
    }
    return 1 / __builtin_sqrtf(sum_lanes(sums) / (float)count + epsilon);
}

void TIERED(blend)(const noria_blend *how, const float *norm_weight, const float *bias, const float *factors,
                   const float *input, int32_t count, float *out) {
    const noria_blend b = *how;
    float mean = 0, factor = 1;
    if (norm_weight && b.centred) {
        mean = mean_of(input, count);
        factor = inverse_deviation(input, count, mean, b.norm.epsilon);
    } else if (norm_weight) {
        factor = inverse_rms(input, count, b.norm.epsilon);
    }
    for (int32_t i = 0; i < count; i += LANES) {
        int32_t left = count - i;
        vf32 x = load_some(input + i, left);
        if (norm_weight) x = (x - mean) * factor * load_some(norm_weight + i, left);
        if (bias) x += load_some(bias + i, left);
        x = b.scale * apply_curve(b.curve, b.slope * x);
        if (factors) x *= load_some(factors + i, left);
        store_some(out + i, b.keep ? fused(splat(b.keep), load_some(out + i, left), x) : x, left);
    }
}
