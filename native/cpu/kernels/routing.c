/* Picks a row's experts from its router scores. */
#include "curves.h"
#include "ranking.h"
#include "softmax.h"
#include "tier.h"

enum { RULED_OUT = INT32_MIN };

static int index_of_largest(const int32_t *ranks, int count) {
    vi32 best = (vi32)splat_word(INT32_MIN), where = {0};
    for (int i = 0; i < count; i += LANES) {
        vi32 bits = (vi32)load_words(ranks + i), better = bits > best;
        where = (vi32)select_floats(better, (vf32)(lane_indexes() + i), (vf32)where);
        best = larger_ints(best, bits);
    }
    int64_t winner = INT64_MIN;
    UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
        winner = MAX(winner, best[lane] * (INT64_C(1) << 32) + (INT32_MAX - where[lane]));
    return INT32_MAX - (int)(winner & INT32_MAX);
}

/* Returns what the scores are yet to be divided by. */
static float apply_scoring(noria_scoring scoring, float *scores, int count) {
    float peak;
    if (scoring == NORIA_SOFTMAX) return exponentiate(scores, count, &peak);
    for (int i = 0; i < count; i += LANES) {
        vf32 x = load_some(scores + i, count - i);
        store_floats(scores + i, scoring == NORIA_SIGMOID ? sigmoid(x) : softplus(x));
    }
    for (int i = 0; i < count && scoring == NORIA_SQRT_SOFTPLUS; i++) scores[i] = sqrtf(scores[i]);
    return 1;
}

static void rank_experts(const expert_choice *c, float total) {
    for (int i = 0; i < c->count; i += LANES) {
        vf32 score = load_floats(c->scores + i);
        if (c->selection_bias) score = score / total + load_some(c->selection_bias + i, c->count - i);
        vf32 padding = (vf32)splat_word((uint32_t)RULED_OUT);
        store_floats(c->ranks + i, select_floats(lane_indexes() < c->count - i, (vf32)rank_of(score), padding));
    }
}

static void rule_out_groups(const noria_route *route, int32_t *ranks, int size) {
    int32_t merits[NORIA_MAX_EXPERT_GROUPS];
    for (int group = 0; group < route->groups; group++) {
        int32_t best = RULED_OUT, second = RULED_OUT;
        for (int i = group * size; i < (group + 1) * size; i++)
            second = MAX(second, MIN(best, ranks[i])), best = MAX(best, ranks[i]);
        vf32 two = value_of_rank((vi32){best, second});
        merits[group] = route->judged_by == 1 ? best : rank_of(splat(two[0] + two[1]))[0];
    }
    for (int group = 0; group < route->groups; group++) {
        int ahead = 0;
        for (int i = 0; i < route->groups; i++)
            ahead += merits[i] > merits[group] || (merits[i] == merits[group] && i < group);
        for (int i = 0; i < size && ahead >= route->used_groups; i++) ranks[group * size + i] = RULED_OUT;
    }
}

void TIERED(choose_experts)(const expert_choice *c, int32_t *indexes, float *shares) {
    const noria_route *route = c->route;
    float total = apply_scoring(route->scoring, c->scores, c->count), chosen = 0;
    rank_experts(c, total);
    if (route->used_groups < route->groups) rule_out_groups(route, c->ranks, c->count / route->groups);
    for (int taken = 0; taken < route->used; taken++) {
        int index = c->listed ? (int)(c->listed[taken] % (uint32_t)c->count) : index_of_largest(c->ranks, c->count);
        int at = taken;
        for (; at && indexes[at - 1] > index; at--) indexes[at] = indexes[at - 1], shares[at] = shares[at - 1];
        indexes[at] = index;
        chosen += shares[at] = c->scores[index];
        c->ranks[index] = RULED_OUT;
    }
    for (int i = 0; i < route->used; i++) shares[i] /= route->normalize ? chosen + 1e-20f : total;
}
