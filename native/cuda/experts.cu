/* What surrounds the experts' products: choosing them, sorting rows by them, and adding up their results. */
#include "curves.h"
#include "routing.h"

namespace {

constexpr int THREADS = 256, SORT_THREADS = 512;

struct RouteArguments {
    Choice choice;
    int32_t *routing;
};

__global__ void route(RouteArguments a) {
    release_dependents();
    await_dependencies();
    choose_experts(a.choice, blockIdx.x, a.routing + (size_t)blockIdx.x * 2 * a.choice.used);
}

DEVICE uint32_t larger_key(uint32_t a, uint32_t b) { return a > b ? a : b; }

/* Leaves the row's scores in place of the router's results. */
DEVICE void apply_scoring(noria_scoring scoring, float *scores, int count) {
    uint32_t peak = 0;
    for (int i = lane_index(); i < count; i += WARP) peak = larger_key(peak, order_key(scores[i]));
    float largest = value_of_key(warp_max(peak)), total = 0;
    for (int i = lane_index(); i < count; i += WARP) {
        float x = scores[i];
        total += scores[i] = scoring == NORIA_SOFTMAX   ? exponential(x - largest)
                             : scoring == NORIA_SIGMOID ? sigmoid(x)
                                                        : sqrtf(softplus(x));
    }
    total = lanes_sum(total);
    for (int i = lane_index(); i < count && scoring == NORIA_SOFTMAX; i += WARP) scores[i] /= total;
}

/* A lane judges a group. */
DEVICE void rule_out_groups(const noria_route &rule, uint32_t *keys, int size) {
    static_assert(NORIA_MAX_EXPERT_GROUPS <= WARP);
    int group = lane_index(), end = group < rule.groups ? (group + 1) * size : 0, ahead = 0;
    uint32_t best = 0, second = 0;
    for (int i = group * size; i < end; i++)
        second = keys[i] > best ? best : larger_key(second, keys[i]), best = larger_key(best, keys[i]);
    uint32_t merit = rule.judged_by == 1 ? best : order_key(value_of_key(best) + value_of_key(second));
    for (int other = 0; other < rule.groups; other++) {
        uint32_t rival = shuffle(merit, other);
        ahead += rival > merit || (rival == merit && other < group);
    }
    for (int i = group * size; i < end && ahead >= rule.used_groups; i++) keys[i] = 0;
}

/* Lane n gets the n-th pick. */
DEVICE int pick_largest(uint32_t *keys, int count, int used) {
    int own = 0;
    for (int n = 0; n < used; n++) {
        uint2 best = {0, 0};
        for (int i = lane_index(); i < count; i += WARP)
            if (keys[i] > best.x) best = {keys[i], (uint32_t)i};
        int pick = best_of_warp(best).y;
        if (pick % WARP == lane_index()) keys[pick] = 0;
        if (n == lane_index()) own = pick;
    }
    return own;
}

__global__ void route_by_rule(Router a) {
    release_dependents();
    await_dependencies();
    size_t row = blockIdx.x;
    int lane = lane_index(), used = a.rule.used, own = 0;
    float *scores = a.scores + row * a.experts;
    uint32_t *keys = a.keys + row * a.experts;
    apply_scoring(a.rule.scoring, scores, a.experts);
    for (int i = lane; i < a.experts; i += WARP)
        keys[i] = order_key(scores[i] + (a.selection_bias ? a.selection_bias[i] : 0));
    __syncthreads();
    if (a.rule.used_groups < a.rule.groups) rule_out_groups(a.rule, keys, a.experts / a.rule.groups);
    __syncthreads();
    if (!a.table) {
        own = pick_largest(keys, a.experts, used);
    } else if (lane < used) {
        int token = a.step[a.outputs_only ? a.step[a.first_row + row].output_row : a.first_row + row].token;
        own = a.table[token % a.table_tokens * used + lane] % a.experts;
    }
    float share = lane < used ? scores[own] : 0, total = lanes_sum(share);
    write_routing(own, a.rule.normalize ? share / (total + 1e-20f) : share, used, a.routing + row * 2 * used);
}

struct SortArguments {
    const int32_t *routing;
    int n_pairs;
    Grouping grouping;
};

/* A counting sort. The order within an expert is left to chance, since no result depends on it. */
__global__ void __launch_bounds__(SORT_THREADS) sort_pairs(SortArguments a) {
    release_dependents();
    const Grouping &g = a.grouping;
    int *counts = (int *)shared_memory();
    for (int e = threadIdx.x; e < g.held.count; e += SORT_THREADS) counts[e] = 0;
    __syncthreads();
    await_dependencies();
    auto expert_of = [&](int pair) { return g.held.index_of(a.routing[pair + pair / g.used * g.used]); };
    for (int pair = threadIdx.x; pair < a.n_pairs; pair += SORT_THREADS)
        if (int e = expert_of(pair); e != NORIA_NONE) atomicAdd(&counts[e], 1);
    __syncthreads();
    if (threadIdx.x == 0) {
        int start = 0;
        for (int e = 0; e < g.held.count; e++) {
            int count = counts[e];
            g.starts[e] = counts[e] = start;
            start += count;
        }
        g.starts[g.held.count] = start;
    }
    __syncthreads();
    for (int pair = threadIdx.x; pair < a.n_pairs; pair += SORT_THREADS)
        if (int e = expert_of(pair); e != NORIA_NONE) g.pairs[atomicAdd(&counts[e], 1)] = pair;
}

__global__ void add_results(PairSum a) {
    release_dependents();
    await_dependencies();
    size_t row = blockIdx.x;
    int column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= a.width) return;
    const int32_t *routing = a.routing + 2 * row * a.used;
    float sum = a.accumulate ? a.rows[row * a.width + column] : 0;
    _Pragma("unroll 4") for (int i = 0; i < a.used; i++) if (a.held.index_of(routing[i]) != NORIA_NONE) sum =
        add_expert(sum, a.results[(row * a.used + i) * a.width + column], a.scale, routing[a.used + i]);
    a.rows[row * a.width + column] = sum;
}

}  // namespace

void route_rows(Queue &queue, const Router &router, int n_rows) {
    if (router.is_plain()) return queue.launch(route, n_rows, WARP, 0, {router.choice(), router.routing});
    queue.launch(route_by_rule, n_rows, WARP, 0, router);
}

void group_pairs(Queue &queue, const int32_t *routing, int n_rows, const Grouping &grouping) {
    size_t shared_bytes = grouping.held.count * sizeof(int);
    if (shared_bytes > (size_t)queue.card.shared_bytes)
        refuse("%d experts are too many for this GPU", grouping.held.count);
    queue.launch(sort_pairs, 1, SORT_THREADS, shared_bytes, {routing, n_rows * grouping.used, grouping});
}

void add_pairs(Queue &queue, const PairSum &sum, int n_rows) {
    queue.launch(add_results, dim3(n_rows, ceil_div(sum.width, THREADS)), THREADS, 0, sum);
}
