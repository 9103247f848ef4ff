/* The experts' feed-forward, with the rows grouped by expert. */
#include <string.h>

#include "cpu.h"

/* A batch of experts goes through gate, up and down together, so that its hidden rows stay in cache. */
enum { BATCH_ASSIGNMENTS = 1024 };

static bool is_narrow(const expert_work *w) { return w->n_rows <= NORIA_NARROW_ROWS; }
static const int32_t *indexes_of(const expert_work *w, int32_t row) { return w->routing + (size_t)row * 2 * w->used; }
static const float *shares_of(const expert_work *w, int32_t row) { return (const float *)indexes_of(w, row) + w->used; }
static int32_t assignments_of(const expert_work *w, int32_t expert) {
    return w->starts[expert + 1] - w->starts[expert];
}

/* The index in the stacks of a row's routed expert, or NORIA_NONE if another rank has it. */
static int32_t held_expert(const expert_work *w, int32_t row, int32_t turn) {
    uint32_t index = (uint32_t)indexes_of(w, row)[turn] - (uint32_t)w->op->experts.first_expert;
    return index < (uint32_t)w->n_experts ? (int32_t)index : NORIA_NONE;
}

static noria_status group_by_expert(expert_work *w, noria_error *error) {
    size_t total = (size_t)w->n_rows * (size_t)w->used, n_starts = (size_t)w->n_experts + 2;
    TRY(region_grow(&w->lists, (n_starts + 3 * total) * sizeof(int32_t), error));
    w->starts = memset(w->lists.data, 0, n_starts * sizeof(int32_t));
    w->rows = w->starts + n_starts;
    w->slots = w->rows + total;
    w->shares = (float *)(w->slots + total);
    /* Counts go two places up, so that filling the lists moves each start into its own place. */
    for (int32_t row = 0; row < w->n_rows; row++) {
        for (int32_t i = 0; i < w->used; i++) {
            int32_t expert = held_expert(w, row, i);
            if (expert != NORIA_NONE) w->starts[expert + 2]++;
        }
    }
    for (size_t i = 2; i < n_starts; i++) w->starts[i] += w->starts[i - 1];
    for (int32_t row = 0; row < w->n_rows; row++) {
        for (int32_t i = 0; i < w->used; i++) {
            int32_t expert = held_expert(w, row, i);
            if (expert == NORIA_NONE) continue;
            int32_t at = w->starts[expert + 1]++;
            w->rows[at] = row;
            w->slots[at] = row * w->used + i;
            w->shares[at] = shares_of(w, row)[i];
        }
    }
    return NORIA_OK;
}

noria_status experts_begin(backend *b, int32_t op_index, tile rows, noria_error *error) {
    expert_work *w = &b->experts;
    const noria_op *op = w->op = &b->program->ops[op_index];
    row_range routing = rows_of(b, op->experts.routing, rows), output = rows_of(b, op->output, rows);
    w->n_rows = output.count;
    w->used = routing.width / 2;
    w->routing = (const int32_t *)routing.data;
    w->output = output.data;
    w->n_experts = b->program->weights[op->experts.gate].experts;
    TRY(group_by_expert(w, error));
    if (is_narrow(w)) TRY(region_grow(&w->results, (size_t)w->n_rows * w->used * output.width * sizeof(float), error));
    w->gate_and_up[0] = (projection){.weights = matrix_of(b, op->experts.gate, 0)};
    w->gate_and_up[1] = (projection){.weights = matrix_of(b, op->experts.up, 0)};
    TRY(prepare_parts(b, rows_of(b, op->input, rows), op->experts.norm, w->gate_and_up, 2, error));
    if (op->experts.replace) memset(output.data, 0, (size_t)output.count * (size_t)output.width * sizeof(float));
    return NORIA_OK;
}

enum { GATE, UP, DOWN };

/* Makes one of the operation's projections an expert's own. */
static void point_at_expert(const backend *b, const expert_ref *ref, int part, projection *p) {
    const noria_experts *op = &b->experts.op->experts;
    int32_t expert = op->first_expert + ref->index;
    p->weights.data = part == GATE ? ref->gate : part == UP ? ref->up : ref->down;
    p->weights.packed |= ref->packed;
    if (op->biases[part] != NORIA_NONE) p->bias = vector_of(b, op->biases[part]) + (size_t)expert * p->weights.rows;
    if (op->factors[part] != NORIA_NONE) p->factor = vector_of(b, op->factors[part]) + expert;
}

static noria_status run_batch(backend *b, const expert_ref *experts, int32_t count, int32_t assignments,
                              noria_error *error) {
    expert_work *w = &b->experts;
    const noria_experts *op = &w->op->experts;
    matrix down = matrix_of(b, op->down, 0);
    TRY(region_grow(&w->products, (size_t)count * sizeof(product), error));
    TRY(region_grow(&w->hidden, (size_t)assignments * (size_t)down.columns * sizeof(float), error));
    product *products = w->products.data;
    row_range hidden = {w->hidden.data, assignments, down.columns};

    for (int32_t i = 0, first = 0; i < count; first += products[i++].n_tokens) {
        products[i] = (product){.parts = {w->gate_and_up[0], w->gate_and_up[1]},
                                .gate = op->activation,
                                .limit = op->limit,
                                .n_tokens = assignments_of(w, experts[i].index),
                                .input_rows = w->rows + w->starts[experts[i].index],
                                .output = hidden.data + (size_t)first * hidden.width,
                                .output_stride = (size_t)hidden.width,
                                .scale = 1};
        for (int part = GATE; part <= UP; part++) point_at_expert(b, &experts[i], part, &products[i].parts[part]);
    }
    TRY(run_products(b, products, count, error));
    TRY(prepare_rows(b, hidden, (rms_norm){0}, down.type, &b->hidden, error));

    /* A narrow step keeps each result apart until the end, so its experts may come in any order. */
    const uint8_t *inputs = b->hidden.memory.data;
    for (int32_t i = 0; i < count; inputs += products[i++].n_tokens * b->hidden.stride) {
        int32_t start = w->starts[experts[i].index];
        product p = {.parts = {{.weights = down, .inputs = inputs, .input_stride = b->hidden.stride}},
                     .n_tokens = products[i].n_tokens,
                     .output_stride = (size_t)down.rows};
        point_at_expert(b, &experts[i], DOWN, &p.parts[0]);
        if (is_narrow(w)) {
            p.output = w->results.data, p.output_rows = w->slots + start, p.scale = 1;
        } else {
            p.output = w->output, p.output_rows = w->rows + start, p.scale = op->scale;
            p.shares = w->shares + start, p.accumulate = true;
        }
        products[i] = p;
    }
    if (is_narrow(w)) return run_products(b, products, count, error);
    run_products_in_order(b, products, count);
    return NORIA_OK;
}

noria_status experts_run(backend *b, const expert_ref *wave, int32_t count, noria_error *error) {
    for (int32_t first = 0, end = 0; first < count; first = end) {
        int32_t assignments = 0;
        while (end < count && assignments < BATCH_ASSIGNMENTS)
            assignments += assignments_of(&b->experts, wave[end++].index);
        TRY(run_batch(b, wave + first, end - first, assignments, error));
    }
    return b->abandoned ? NORIA_CANCELLED : NORIA_OK;
}

static void add_results(void *context, int32_t row) {
    const backend *b = context;
    const expert_work *w = &b->experts;
    int32_t width = b->program->buffers[w->op->output].width;
    const float *result = (const float *)w->results.data + (size_t)row * w->used * width;
    for (int32_t i = 0; i < w->used; i++, result += width)
        if (held_expert(w, row, i) != NORIA_NONE)
            b->kernels->add_scaled(w->output + (size_t)row * width, result, w->op->experts.scale * shares_of(w, row)[i],
                                   width);
}

noria_status experts_end(backend *b, noria_error *error) {
    (void)error;
    const expert_work *w = &b->experts;
    if (is_narrow(w)) for_each_row(b, add_results, b, w->n_rows, w->used * b->program->buffers[w->op->output].width);
    return NORIA_OK;
}

noria_status run_experts(backend *b, const noria_op *op, tile rows, noria_error *error) {
    const noria_experts *stacks = &op->experts;
    int32_t n_experts = b->program->weights[stacks->gate].experts, count = 0;
    TRY(experts_begin(b, (int32_t)(op - b->program->ops), rows, error));
    TRY(region_grow(&b->experts.refs, (size_t)n_experts * sizeof(expert_ref), error));
    expert_ref *routed = b->experts.refs.data;
    for (int32_t i = 0; i < n_experts; i++)
        if (assignments_of(&b->experts, i))
            routed[count++] = (expert_ref){i, matrix_of(b, stacks->gate, i).data, matrix_of(b, stacks->up, i).data,
                                           matrix_of(b, stacks->down, i).data, false};
    TRY(experts_run(b, routed, count, error));
    return experts_end(b, error);
}
