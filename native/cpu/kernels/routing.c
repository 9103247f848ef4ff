/* Picks a row's experts from its router scores. */
#include "softmax.h"
#include "tier.h"

/* Scores are at least 0 here, so their bit patterns order as they do, with a NaN on top. */
static int index_of_largest(const float *scores, int count) {
    vi32 best = (vi32)splat_word(INT32_MIN), where = {0};
    for (int i = 0; i < count; i += LANES) {
        vi32 bits = (vi32)load_words(scores + i), better = bits > best;
        where = (vi32)select_floats(better, (vf32)(lane_indexes() + i), (vf32)where);
        best = larger_ints(best, bits);
    }
    int64_t winner = INT64_MIN;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
        winner = MAX(winner, best[lane] * (INT64_C(1) << 32) + (INT32_MAX - where[lane]));
    return INT32_MAX - (int)(winner & INT32_MAX);
}

void TIERED(choose_experts)(float *scores, int32_t count, int32_t used, bool normalize, int32_t *indexes,
                            float *shares) {
    float peak, total = exponentiate(scores, count, &peak), chosen = 0;
    for (int i = 0; i < count; i += LANES)
        store_words(scores + i, (load_words(scores + i) & 0x7fffffff) | (vu32)(lane_indexes() >= count - i));
    for (int taken = 0; taken < used; taken++) {
        int index = index_of_largest(scores, count), at = taken;
        for (; at && indexes[at - 1] > index; at--) indexes[at] = indexes[at - 1], shares[at] = shares[at - 1];
        indexes[at] = index;
        chosen += shares[at] = scores[index];
        scores[index] = -1;
    }
    for (int i = 0; i < used; i++) shares[i] /= normalize ? chosen : total;
}
