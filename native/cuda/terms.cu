#include "terms.h"

namespace {

constexpr int THREADS = 256;

struct SumArguments {
    const float *terms;
    int n_terms;
    size_t count;
    float *out;
};

__global__ void add_in_order(SumArguments a) {
    release_dependents();
    await_dependencies();
    size_t at = (size_t)blockIdx.x * THREADS + threadIdx.x;
    if (at >= a.count) return;
    float sum = a.terms[at];
    for (int term = 1; term < a.n_terms; term++) sum += a.terms[term * a.count + at];
    a.out[at] = sum;
}

}  // namespace

float *Terms::reserve(size_t count) {
    memory_ = device_memory(count * sizeof(float), "sums over the ranks");
    return (float *)memory_.get();
}

void Terms::add(Queue &queue, int n_terms, size_t count, float *out) const {
    unsigned blocks = (unsigned)((count + THREADS - 1) / THREADS);
    queue.launch(add_in_order, blocks, THREADS, 0, {(const float *)memory_.get(), n_terms, count, out});
}
