/* The making and choosing of a latent cache's entries. */
#include <math.h>

#include "ranking.h"
#include "tier.h"

INLINE vf32 gate_at(const pooled_row *row, int channel) {
    return load_floats(row->gates + channel) + load_floats(row->biases + channel);
}

void TIERED(pool_entry)(const pooled_row *rows, int32_t count, int32_t size, float *out) {
    for (int channel = 0; channel < size; channel += LANES) {
        vf32 peak = splat(-INFINITY), total = {0}, sum = {0};
        for (int i = 0; i < count; i++) peak = larger(peak, gate_at(&rows[i], channel));
        for (int i = 0; i < count; i++) {
            vf32 weight = exponential(gate_at(&rows[i], channel) - peak);
            total += weight;
            sum = fused(weight, load_floats(rows[i].values + channel), sum);
        }
        store_floats(out + channel, sum / total);
    }
}

static int count_above(const int32_t *ranks, int count, int32_t bound) {
    vi32 above = {0};
    for (int i = 0; i < count; i += LANES)
        above -= ((vi32)load_words(ranks + i) > bound) & (lane_indexes() < count - i);
    int total = 0;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++) total += above[lane];
    return total;
}

void TIERED(choose_entries)(float *merits, int32_t count, int32_t wanted, uint32_t *chosen) {
    for (int i = 0; i < count; i += LANES) store_words(merits + i, (vu32)rank_of(load_floats(merits + i)));
    const int32_t *ranks = (const int32_t *)merits;
    /* The rank of the last one chosen is the lowest that fewer than `wanted` exceed. */
    int64_t low = INT32_MIN, high = INT32_MAX;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (count_above(ranks, count, (int32_t)middle) < wanted)
            high = middle;
        else
            low = middle + 1;
    }
    int ties = wanted - count_above(ranks, count, (int32_t)low);
    for (int i = 0; i < count; i++) {
        int32_t rank = (int32_t)load_word(ranks + i);
        if (rank > low || (rank == low && ties-- > 0)) *chosen++ = (uint32_t)i;
    }
}
