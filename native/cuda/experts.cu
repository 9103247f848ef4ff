/* What surrounds the experts' products: choosing them, sorting rows by them, and adding up their results. */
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

void route_rows(Queue &queue, const Choice &choice, int n_rows, int32_t *routing) {
    queue.launch(route, n_rows, WARP, 0, {choice, routing});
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
