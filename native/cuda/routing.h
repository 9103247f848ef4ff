/* A row's choice of experts, made by one warp. */
#ifndef NORIA_CUDA_ROUTING_H
#define NORIA_CUDA_ROUTING_H

#include "kernels.h"
#include "warp.h"

/* The first `used` lanes each give an expert. A table may name one twice. */
DEVICE void write_routing(int expert, float share, int used, int32_t *out) {
    int lane = lane_index(), place = 0;
    for (int n = 0; n < used; n++) {
        int other = shuffle(expert, n);
        place += other < expert || (other == expert && n < lane);
    }
    if (lane < used) out[place] = expert, out[used + place] = __float_as_int(share);
}

/* Writes the row's routing, as noria.h describes it, to `out`. */
DEVICE void choose_experts(const Choice &choice, int row, int32_t *out) {
    constexpr int HELD = 4; /* scores that a lane keeps in registers; it reads the others again */
    const float *scores = choice.scores + (size_t)row * choice.experts;
    int lane = lane_index();
    uint32_t held[HELD];
    UNROLLED_FOR (int i = 0; i < HELD; i++)
        held[i] = lane + WARP * i < choice.experts ? order_key(scores[lane + WARP * i]) : 0;

    /* Lane n keeps the n-th pick. */
    uint32_t last_key = ~0u, own_key = 0;
    int last = -1, own = INT32_MAX;
    for (int n = 0; n < choice.used; n++) {
        uint32_t best_key = 0;
        int best = 0;
        UNROLLED_FOR (int i = 0; i < HELD; i++)
            if (held[i] > best_key) best_key = held[i], best = lane + WARP * i;
        ROLLED_FOR (int i = lane + WARP * HELD; i < choice.experts; i += WARP) {
            uint32_t key = order_key(scores[i]);
            if (key > best_key && (key < last_key || (key == last_key && i > last))) best_key = key, best = i;
        }
        last_key = warp_max(best_key);
        last = ~warp_max(best_key == last_key ? ~best : 0);
        UNROLLED_FOR (int i = 0; i < HELD; i++)
            if (lane + WARP * i == last) held[i] = 0;
        if (lane == n) own_key = last_key, own = last;
    }

    float peak = value_of_key(shuffle(own_key, 0));
    float share = lane < choice.used ? fast_exp2((value_of_key(own_key) - peak) * LOG2_E) : 0, total = share;
    if (!choice.normalize) {
        total = 0;
        for (int i = lane; i < choice.experts; i += WARP) total += fast_exp2((scores[i] - peak) * LOG2_E);
    }
    write_routing(own, fast_divide(share, lanes_sum(total)), choice.used, out);
}

/* Every path adds a row's experts with this, in ascending order. */
DEVICE float add_expert(float sum, float result, float scale, int32_t share_bits) {
    return fmaf(scale * __int_as_float(share_bits), result, sum);
}

#endif
