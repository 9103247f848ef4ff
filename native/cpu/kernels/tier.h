/* The functions that make up one tier's table. Each gets the tier's name as a suffix. */
#ifndef NORIA_TIER_H
#define NORIA_TIER_H

#include "cpu/kernels.h"
#include "vector.h"

#define JOIN_NOW(name, tier) name##_##tier
#define JOIN(name, tier) JOIN_NOW(name, tier)
#define TIERED(name) JOIN(name, TIER)

#define TIER_FUNCTIONS(X)                                                                                             \
    X(prepared_bytes)                                                                                                 \
    X(prepare)                                                                                                        \
    X(multiply)                                                                                                       \
    X(panel_bytes)                                                                                                    \
    X(pack)                                                                                                           \
    X(read_row)                                                                                                       \
    X(add_scaled)                                                                                                     \
    X(choose_experts)                                                                                                 \
    X(head_page_bytes)                                                                                                \
    X(transform_head) X(store_head) X(finish_head) X(attend) X(partial_floats) X(attend_span) X(merge_spans) X(blend) \
        X(delta_rule) X(decaying_sum) X(pool_entry) X(round_to_halves) X(score_entries) X(choose_entries)             \
            X(attend_latent) X(finish_latent) X(mix_streams)

#define X(name) __typeof__(*((cpu_kernels *)0)->name) TIERED(name);
TIER_FUNCTIONS(X)
#undef X

/* What multiplies a row to give it a root mean square of 1. */
INLINE float inverse_rms(const float *values, int count, float epsilon) {
    vf32 sums[4] = {0};
    int i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        UNROLLED_FOR (int j = 0; j < 4; j++) {
            vf32 x = load_floats(values + i + j * LANES);
            sums[j] = fused(x, x, sums[j]);
        }
    }
    for (; i < count; i += LANES) {
        vf32 x = load_some(values + i, count - i);
        sums[0] = fused(x, x, sums[0]);
    }
    return 1 / __builtin_sqrtf(sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / (float)count + epsilon);
}

#endif
