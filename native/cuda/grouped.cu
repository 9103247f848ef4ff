/* noria_grouped, as experts to which every row is routed: a pair is one group of one row. */
#include "runner.h"
#include "warp.h"

namespace {

constexpr int THREADS = 128;

struct SplitArguments {
    const float *input;
    float *pairs, *output;
    int input_group, output_group, columns;
    Grouping grouping; /* for a narrow step, its `pairs` take a routing for each pair instead */
    bool narrow;
};

/* Lays out the products' inputs and their routing, and passes on the rest of each group. */
__global__ void split_groups(SplitArguments a) {
    release_dependents();
    await_dependencies();
    int row = blockIdx.x, group = blockIdx.y, pair = row * gridDim.y + group;
    size_t place = a.narrow ? pair : group * gridDim.x + row;
    float *output_end = a.output + (pair + size_t{1}) * a.output_group;
    for (int i = threadIdx.x; i < a.input_group; i += THREADS)
        (i < a.columns ? a.pairs[place * a.columns + i] : output_end[i - a.input_group]) =
            a.input[(size_t)pair * a.input_group + i];
    if (threadIdx.x) return;
    if (a.narrow) {
        a.grouping.pairs[2 * pair] = group, a.grouping.pairs[2 * pair + 1] = 0;
        return;
    }
    a.grouping.pairs[place] = pair;
    if (row == 0) a.grouping.starts[group + 1] = (group + 1) * gridDim.x;
    if (pair == 0) a.grouping.starts[0] = 0;
}

}  // namespace

void Runner::grouped(const noria_op &op, tile rows) {
    const noria_weight &stack = program_.weights[op.grouped.stack];
    const int n_rows = rows_in(op.input, rows), n_pairs = n_rows * stack.experts;
    Product product = product_of(op, {NORIA_NONE, 0}, rows);
    Grouping grouping = {buffers.scratch<int32_t>(EXPERT_STARTS),
                         buffers.scratch<int32_t>(SORTED_PAIRS),
                         {0, stack.experts},
                         stack.experts};
    SplitArguments a = {product.input,
                        buffers.scratch<float>(GATED_PAIRS),
                        product.output,
                        product.columns / stack.experts,
                        product.width / stack.experts,
                        stack.columns,
                        grouping,
                        is_narrow(op.input)};
    queue.launch(split_groups, dim3(n_rows, stack.experts), THREADS, 0, a);

    product.parts[product.n_parts++] = weights.matrix(op.grouped.stack);
    product.input = a.pairs, product.columns = a.columns, product.width = a.output_group,
    product.scale = op.grouped.scale;
    if (a.narrow)
        return narrow_product(
            queue, product, n_pairs,
            {Routed::PAIRS_TO_PAIRS, {nullptr, stack.experts, 1, false}, grouping.pairs, grouping.held, {}});
    prepare_rows(queue, product, n_pairs, buffers.gated_rows());
    wide_product(queue, product, buffers.gated_rows(), n_rows, {Routed::PAIRS_TO_PAIRS, grouping, {}});
}
