/* One step: each segment in turn, over all of the step's tiles. */
#include <math.h>
#include <string.h>

#include "batch.h"
#include "error.h"
#include "fixed_state.h"
#include "model.h"
#include "os.h"

/* A resident experts operation is charged as if no two rows shared an expert; exact for one row. */
static uint64_t weight_traffic(const noria_program *p, const noria_op *op, tile rows) {
    int64_t n_rows = tile_rows_of(p, op->output, rows);
    if (n_rows == 0) return 0;
    int32_t weights[MAX_OP_WEIGHTS];
    uint64_t bytes = 0;
    for (int i = 0, count = op_weights(op, weights); i < count; i++) {
        const noria_weight *w = &p->weights[weights[i]];
        int64_t matrices = op->kind == NORIA_OP_EXPERTS ? n_rows * routed_experts(p, op->experts.routing) : 1;
        if (matrices > w->experts || op->kind == NORIA_OP_GROUPED) matrices = w->experts;
        if (op->kind == NORIA_OP_ROUTE && weights[i] == op->route.table) continue;
        bytes += op->kind == NORIA_OP_EMBED ? n_rows * row_bytes(w->type, w->columns) : matrices * matrix_bytes(w);
    }
    return bytes;
}

static noria_status fetch_inputs(noria_model *m, const segment *s, tile step, noria_error *error) {
    device *to = &m->devices[s->place], *from = &m->devices[!s->place];
    for (int32_t i = s->first_transfer; i < s->end_transfer; i++) {
        int32_t buffer = m->plan.transfers[i], n_rows = tile_rows_of(m->program, buffer, step);
        if (n_rows == 0) continue;
        const void *data;
        TRY(from->api->read_buffer(from->instance, buffer, n_rows, &data, error));
        TRY(to->api->write_buffer(to->instance, buffer, n_rows, data, error));
    }
    return NORIA_OK;
}

static void report_reached(noria_model *m, const segment *s, int32_t rows_done, int32_t n_rows) {
    uint64_t done = (uint64_t)s->first_op * n_rows + (uint64_t)(s->end_op - s->first_op) * rows_done;
    set_progress(m->settings.control, done, (uint64_t)m->program->n_ops * n_rows);
}

static noria_status run_tiles(noria_model *m, const segment *s, const noria_batch *batch, noria_error *error) {
    device *d = &m->devices[s->place];
    for (tile rows = {0}; (rows = batch_next_tile(batch, rows, d->setup.tile_rows)).n_rows;) {
        if (is_cancelled(m->settings.control)) return NORIA_CANCELLED;
        TRY(d->api->run(d->instance, s->first_op, s->end_op, rows, error));
        for (int32_t op = s->first_op; op < s->end_op; op++)
            m->weight_bytes += weight_traffic(m->program, &m->program->ops[op], rows);
        report_reached(m, s, rows.first_row + rows.n_rows, batch->n_rows);
    }
    return NORIA_OK;
}

static noria_status run_streamed(noria_model *m, const segment *s, const noria_batch *batch, tile step,
                                 noria_error *error) {
    double start = m->profile ? os_seconds() : 0;
    TRY(stream_run(m->stream, s->first_op, batch, step, error));
    if (m->profile && s->place == NORIA_ON_CPU) m->profile[s->first_op] += os_seconds() - start;
    report_reached(m, s, step.n_rows, step.n_rows);
    return NORIA_OK;
}

static noria_status begin_step(noria_model *m, const noria_batch *batch, noria_error *error) {
    report_reached(m, m->plan.segments, 0, batch->n_rows);
    for (device *d = m->devices; d < m->devices + N_PLACES; d++)
        if (d->instance) TRY(d->api->begin(d->instance, batch, error));
    return NORIA_OK;
}

static noria_status run_segment(noria_model *m, const segment *s, const noria_batch *batch, tile step,
                                noria_error *error) {
    TRY(fetch_inputs(m, s, step, error));
    return s->streamed ? run_streamed(m, s, batch, step, error) : run_tiles(m, s, batch, error);
}

/* `*own` is how this rank's work has gone. The result is a failure that all ranks know of. */
static noria_status run_segments(noria_model *m, const noria_batch *batch, tile step, noria_status *own,
                                 noria_error *error) {
    for (const segment *s = m->plan.segments; s < m->plan.segments + m->plan.n_segments; s++) {
        const noria_op *last = &m->program->ops[s->end_op - 1];
        if (batch->passes > 0 && last->pass_index >= batch->passes) continue;
        if (*own == NORIA_OK) *own = run_segment(m, s, batch, step, error);
        int32_t n_rows = tile_rows_of(m->program, last->output, step);
        if (last->summed && n_rows && is_sharded(m))
            TRY(shard_sum(&m->shard, own, &m->devices[s->place], last->output, n_rows, error));
    }
    return NORIA_OK;
}

static int32_t largest_index(const float *values, int32_t count) {
    bool has_nan = false;
    for (int32_t i = 0; i < count; i++) has_nan |= isnan(values[i]);
    if (has_nan) return NORIA_NONE;
    noria_score best;
    noria_top_logits(values, count, 1, &best);
    return best.token;
}

static noria_status read_result(noria_model *m, int32_t n_outputs, bool greedy, const float **logits,
                                noria_error *error) {
    const noria_op *last = &m->program->ops[m->program->n_ops - 1];
    device *d = &m->devices[last->place], *other = &m->devices[!last->place];
    const void *data = NULL;
    if (other->instance) TRY(other->api->read_buffer(other->instance, last->output, 0, &data, error));
    if (greedy && n_outputs && d->api->read_largest && !is_sharded(m)) { /* ranks compare values too */
        const int32_t *tokens;
        TRY(d->api->read_largest(d->instance, last->output, n_outputs, &tokens, error));
        memcpy(m->greedy_tokens, tokens, (size_t)n_outputs * sizeof *tokens);
        return NORIA_OK;
    }
    TRY(d->api->read_buffer(d->instance, last->output, n_outputs, &data, error));
    *logits = data;
    int32_t width = m->program->buffers[last->output].width;
    for (int32_t i = 0; greedy && i < n_outputs; i++)
        m->greedy_tokens[i] = largest_index(*logits + (size_t)i * width, width);
    return NORIA_OK;
}

static noria_status compute(noria_model *m, const noria_batch *batch, bool greedy, const float **logits,
                            noria_error *error) {
    tile step = batch_next_tile(batch, (tile){0}, batch->n_rows);
    noria_status own = begin_step(m, batch, error);
    TRY(run_segments(m, batch, step, &own, error));
    if (own == NORIA_OK) own = read_result(m, step.n_outputs, greedy, logits, error);
    if (own == NORIA_OK) own = store_check_step(m->store, error);
    if (!is_sharded(m)) return own;
    noria_stats stats = model_own_stats(m);
    TRY(shard_end_step(&m->shard, own, &stats, error));
    if (step.n_outputs == 0) return NORIA_OK;
    return greedy ? shard_join_tokens(&m->shard, step.n_outputs, *logits, m->greedy_tokens, error)
                  : shard_join_logits(&m->shard, step.n_outputs, logits, error);
}

noria_status model_run_step(noria_model *m, const order *o, const float **logits, noria_error *error) {
    noria_status status = compute(m, &o->batch, o->kind == ORDER_GREEDY_STEP, logits, error);
    if (status != NORIA_OK && m->stream) stream_abandon(m->stream);
    if (status == NORIA_CANCELLED) fail(error, "cancelled");
    return status;
}

static noria_status order_step(noria_model *m, order o, const float **logits, noria_error *error) {
    TRY(batch_validate(&o.batch, &m->settings, m->vocabulary, error));
    TRY(legs_validate(&o.batch, m->program, m->settings.max_slots, error));
    if (is_sharded(m)) TRY(shard_pass_order(&m->shard, &o, error));
    return model_run_step(m, &o, logits, error);
}

noria_status noria_model_step(noria_model *m, const noria_batch *batch, const float **logits, noria_error *error) {
    return order_step(m, (order){.kind = ORDER_STEP, .batch = *batch}, logits, error);
}

noria_status noria_model_step_greedy(noria_model *m, const noria_batch *batch, const int32_t **tokens,
                                     noria_error *error) {
    const float *logits;
    *tokens = m->greedy_tokens;
    return order_step(m, (order){.kind = ORDER_GREEDY_STEP, .batch = *batch}, &logits, error);
}
