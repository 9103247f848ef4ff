/* The kernels for each kind of operation. Narrow or wide is decided by the whole step, never by a tile of it, so that
 * streamed experts, which run over the whole step, give what resident ones do. */
#include "runner.h"

namespace {

/* In a wide step, a sequence with fewer rows than this attends as in a narrow one. */
constexpr int SHORTEST_SHARED_RUN = 8;

}  // namespace

void Runner::launch(int32_t index, int32_t end_op, tile rows) {
    const noria_op &op = program_.ops[index];
    int n_rows = rows_in(op.output, rows), width = program_.buffers[op.output].width;
    if (n_rows == 0) return;
    float *output = buffers.at(op.output, rows);
    switch (op.kind) {
        case NORIA_OP_EMBED:
            return embed_rows(queue, op.embed, weights.matrix(op.embed.table), width, pages.step() + rows.first_row,
                              n_rows, output);
        case NORIA_OP_MATMUL:
            return matmul(op, rows);
        case NORIA_OP_ATTENTION:
            return attention(op, rows);
        case NORIA_OP_ROUTE:
            return route(index, end_op, rows);
        case NORIA_OP_EXPERTS:
            return resident_experts(index, rows);
        case NORIA_OP_BLEND:
            return blend(op, rows);
        case NORIA_OP_DELTA_RULE:
            return delta_rule(op, rows);
        case NORIA_OP_DECAYING_SUM:
            return decaying_sum(op, rows);
        case NORIA_OP_GROUPED:
            return grouped(op, rows);
        case NORIA_OP_STORE:
            return store(op, rows);
        case NORIA_OP_LATENT:
            return latent(op, rows);
        case NORIA_OP_STREAMS:
            return streams(op, rows);
        case NORIA_OP_INDEX:
            return choose(op, rows);
        case NORIA_OP_SELECT:
            return select_rows(queue, buffers.at(op.input, rows), rows.first_row, width,
                               pages.step() + rows.first_output, n_rows, output);
    }
}

/* From the operation's input to its output, with no matrices yet. */
Product Runner::product_of(const noria_op &op, noria_norm norm, tile rows) const {
    Product product = {};
    product.input = buffers.at(op.input, rows), product.columns = program_.buffers[op.input].width;
    product.output = buffers.at(op.output, rows), product.width = program_.buffers[op.output].width;
    product.norm = weights.norm(norm), product.scale = 1;
    return product;
}

void Runner::multiply(const Product &product, int32_t input, tile rows) {
    int n_rows = rows_in(input, rows);
    if (is_narrow(input)) return narrow_product(queue, product, n_rows);
    prepare_rows(queue, product, n_rows, buffers.input_rows());
    wide_product(queue, product, buffers.input_rows(), n_rows);
}

void Runner::matmul(const noria_op &op, tile rows) {
    const noria_matmul &m = op.matmul;
    Product product = product_of(op, m.norm, rows);
    for (int i = 0; i < m.n_parts; i++)
        product.parts[product.n_parts++] = weights.matrix(m.weights[i], m.biases[i], m.factors[i]);
    product.gate = m.gate, product.limit = m.limit, product.scale = m.scale, product.accumulate = m.accumulate;
    if (m.routing != NORIA_NONE) product.routing = buffers.at(m.routing, rows);
    multiply(product, op.input, rows);
}

/* For the operation's rows after the first `skipped`. */
Attention Runner::attention_of(const noria_op &op, tile rows, int skipped) const {
    const noria_state &state = program_.states[op.attention.state];
    Attention a = {};
    a.op = op.attention, a.step = pages.step(), a.state_offset = pages.state_offset(a.op.state);
    a.outputs_only = program_.buffers[op.input].outputs_only, a.rolling = setup.settings->rolling;
    a.first_row = (a.outputs_only ? rows.first_output : rows.first_row) + skipped;
    a.byte_keys = state.type == TYPE_Q8_0, a.byte_values = state.value_type == TYPE_Q8_0;
    a.input_width = program_.buffers[op.input].width, a.kv_heads = state.heads, a.head_size = state.head_size;
    a.input = buffers.at(op.input, rows) + (size_t)skipped * a.input_width;
    a.output = buffers.at(op.output, rows) + (size_t)skipped * program_.buffers[op.output].width;
    a.rotated_pairs = a.op.rope_frequencies == NORIA_NONE ? 0 : program_.weights[a.op.rope_frequencies].columns;
    a.query_norm = weights.norm(a.op.query_norm), a.key_norm = weights.norm(a.op.key_norm);
    a.value_norm = weights.norm(a.op.value_norm);
    a.frequencies = weights.vector(a.op.rope_frequencies), a.sinks = weights.vector(a.op.sinks);
    a.partials = buffers.scratch<float>(ATTENTION_PARTIALS), a.arrivals = buffers.scratch<int32_t>(ATTENTION_ARRIVALS);
    return a;
}

void Runner::attend_rows(const noria_op &op, tile rows) {
    std::vector<noria_row> batch;
    for (const noria_row *row = batch_->rows + rows.first_row, *end = row + rows.n_rows; row < end; row++)
        if (row->wants_logits || !program_.buffers[op.input].outputs_only) batch.push_back(*row);
    auto continues = [&](int first, int next) {
        return batch[next].sequence == batch[first].sequence &&
               batch[next].position - batch[first].position == next - first;
    };
    int n_rows = batch.size(), done = 0;
    for (int first = 0, end = 0; first < n_rows && !is_narrow(op.input); first = end) {
        while (end < n_rows && continues(first, end)) end++;
        if (end - first < SHORTEST_SHARED_RUN) continue;
        if (done < first) attend_each(queue, attention_of(op, rows, done), first - done);
        attend_together(queue, attention_of(op, rows, first), end - first);
        done = end;
    }
    if (done < n_rows) attend_each(queue, attention_of(op, rows, done), n_rows - done);
}

void Runner::attention(const noria_op &op, tile rows) {
    Attention a = attention_of(op, rows, 0);
    if (step_.n_rows == 1 && can_attend_alone(a)) {
        attend_alone(queue, a);
    } else {
        store_heads(queue, a, rows_in(op.input, rows));
        attend_rows(op, rows);
    }
    if (a.op.exclusive || a.op.gated) finish_heads(queue, a, rows_in(op.input, rows));
}

/* Whether a resident experts operation runs as two narrow kernels and no more. */
bool Runner::takes_routing_whole(int32_t index) const {
    const noria_op &op = program_.ops[index];
    return op.kind == NORIA_OP_EXPERTS && is_narrow(op.input) && op.experts.first_expert == 0 &&
           program_.weights[op.experts.gate].experts == most_routed_;
}

void Runner::route(int32_t index, int32_t end_op, tile rows) {
    const noria_op &op = program_.ops[index];
    Product product = product_of(op, op.route.norm, rows);
    int32_t *routing = (int32_t *)product.output;
    product.parts[product.n_parts++] = weights.matrix(op.route.router, op.route.bias);
    product.output = buffers.scratch<float>(ROUTER_SCORES), product.width = product.parts[0].rows;
    multiply(product, op.input, rows);
    int n_rows = rows_in(op.input, rows);
    bool outputs_only = program_.buffers[op.input].outputs_only;
    Router router = {op.route,
                     product.output,
                     (uint32_t *)product.output + (size_t)n_rows * product.width,
                     product.width,
                     weights.vector(op.route.selection_bias),
                     (const uint32_t *)weights.vector(op.route.table),
                     op.route.table == NORIA_NONE ? 0 : program_.weights[op.route.table].columns / op.route.used,
                     pages.step(),
                     outputs_only ? rows.first_output : rows.first_row,
                     outputs_only,
                     routing};
    if (router.is_plain() && index + 1 < end_op && takes_routing_whole(index + 1) &&
        program_.ops[index + 1].experts.routing == op.output)
        pending_choice_ = router.choice();
    else
        route_rows(queue, router, n_rows);
}

Runner::Experts Runner::experts_of(int32_t index, tile rows) const {
    const noria_op &op = program_.ops[index];
    const noria_experts &e = op.experts;
    auto stack = [&](int32_t weight, int i) {
        return weights.matrix(weight, e.biases[i], e.factors[i], e.first_expert);
    };
    Matrix matrices[] = {stack(e.gate, 0), stack(e.up, 1), stack(e.down, 2)};
    if (setup.streamed[e.gate]) slots.locate(e, matrices);

    Product first = product_of(op, e.norm, rows), second = product_of(op, {NORIA_NONE, 0}, rows);
    PairSum sum = {buffers.scratch<float>(PAIR_RESULTS),
                   (const int32_t *)buffers.at(e.routing, rows),
                   {e.first_expert, program_.weights[e.gate].experts},
                   program_.buffers[e.routing].width / 2,
                   second.width,
                   e.scale,
                   second.output,
                   !e.replace};
    first.parts[0] = matrices[0], first.parts[1] = matrices[1], first.n_parts = 2, first.gate = e.activation,
    first.limit = e.limit;
    second.input = first.output = buffers.scratch<float>(GATED_PAIRS);
    second.columns = first.width = matrices[0].rows;
    second.parts[0] = matrices[2], second.n_parts = 1, second.output = buffers.scratch<float>(PAIR_RESULTS);
    return {index, first, second, sum, rows_in(op.input, rows), is_narrow(op.input)};
}

void Runner::resident_experts(int32_t index, tile rows) {
    Experts e = experts_of(index, rows);
    if (!takes_routing_whole(index)) {
        sort_rows(e);
        compute_pairs(e, {});
        return add_pairs(queue, e.sum, e.n_rows);
    }
    NarrowRouting routed = {Routed::ROWS_TO_PAIRS, pending_choice_, (int32_t *)e.sum.routing, e.sum.held, {}};
    routed.choice.used = e.sum.used, pending_choice_ = {};
    narrow_product(queue, e.gate_and_up, e.n_rows, routed);
    routed.mode = Routed::PAIRS_TO_ROWS;
    e.down.output = e.sum.rows, e.down.scale = e.sum.scale, e.down.accumulate = e.sum.accumulate;
    narrow_product(queue, e.down, e.n_rows, routed);
}

Grouping Runner::grouping_of(const Experts &e) const {
    return {buffers.scratch<int32_t>(EXPERT_STARTS), buffers.scratch<int32_t>(SORTED_PAIRS), e.sum.held, e.sum.used};
}

void Runner::sort_rows(const Experts &e) {
    if (e.narrow) return;
    group_pairs(queue, e.sum.routing, e.n_rows, grouping_of(e));
    prepare_rows(queue, e.gate_and_up, e.n_rows, buffers.input_rows());
}

void Runner::compute_pairs(const Experts &e, const Wave &wave) {
    if (e.narrow) {
        NarrowRouting routed = {Routed::ROWS_TO_PAIRS, {}, (int32_t *)e.sum.routing, e.sum.held, wave};
        routed.choice.used = e.sum.used;
        narrow_product(queue, e.gate_and_up, e.n_rows, routed);
        routed.mode = Routed::PAIRS_TO_PAIRS;
        return narrow_product(queue, e.down, e.n_rows, routed);
    }
    Grouping grouping = grouping_of(e);
    Prepared input = buffers.input_rows(), gated = buffers.gated_rows();
    int held = e.sum.held.count, first = wave.count ? wave.experts[0] : 0;
    int end = wave.count ? wave.experts[wave.count - 1] + 1 : held;
    int n_pairs = (int64_t)e.n_rows * e.sum.used * (end - first) / held + 1;
    wide_product(queue, e.gate_and_up, input, e.n_rows, {Routed::ROWS_TO_PAIRS, grouping, wave});
    prepare_rows(queue, e.down, n_pairs, gated, {grouping.starts + first, grouping.starts + end});
    wide_product(queue, e.down, gated, e.n_rows, {Routed::PAIRS_TO_PAIRS, grouping, wave});
}
