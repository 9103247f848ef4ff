/* One step: each segment in turn, over all of the step's tiles. */
#include "batch.h"
#include "error.h"
#include "model.h"

/* A resident experts operation is charged as if no two rows shared an expert; exact for one row. */
static uint64_t weight_traffic(const noria_program *p, const noria_op *op, tile rows) {
    int64_t n_rows = tile_rows_of(p, op->output, rows);
    if (n_rows == 0) return 0;
    int32_t weights[MAX_OP_WEIGHTS];
    uint64_t bytes = 0;
    for (int i = 0, count = op_weights(op, weights); i < count; i++) {
        const noria_weight *w = &p->weights[weights[i]];
        int64_t matrices = op->kind == NORIA_OP_EXPERTS ? n_rows * routed_experts(p, op->experts.routing) : 1;
        if (matrices > w->experts) matrices = w->experts;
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
            m->stats.weight_bytes += weight_traffic(m->program, &m->program->ops[op], rows);
        report_reached(m, s, rows.first_row + rows.n_rows, batch->n_rows);
    }
    return NORIA_OK;
}

static noria_status run_step(noria_model *m, const noria_batch *batch, const float **logits, noria_error *error) {
    tile step = batch_next_tile(batch, (tile){0}, batch->n_rows);
    report_reached(m, m->plan.segments, 0, step.n_rows);
    for (device *d = m->devices; d < m->devices + N_PLACES; d++)
        if (d->instance) TRY(d->api->begin(d->instance, batch, error));
    for (const segment *s = m->plan.segments; s < m->plan.segments + m->plan.n_segments; s++) {
        TRY(fetch_inputs(m, s, step, error));
        TRY(run_tiles(m, s, batch, error));
    }
    const noria_op *last = &m->program->ops[m->program->n_ops - 1];
    device *d = &m->devices[last->place], *other = &m->devices[!last->place];
    const void *data = NULL;
    if (other->instance) TRY(other->api->read_buffer(other->instance, last->output, 0, &data, error));
    TRY(d->api->read_buffer(d->instance, last->output, step.n_outputs, &data, error));
    TRY(store_check_step(m->store, error));
    *logits = data;
    return NORIA_OK;
}

noria_status noria_model_step(noria_model *m, const noria_batch *batch, const float **logits, noria_error *error) {
    *logits = NULL;
    TRY(batch_validate(batch, &m->settings, m->vocabulary, error));
    noria_status status = run_step(m, batch, logits, error);
    if (status == NORIA_CANCELLED) fail(error, "cancelled");
    return status;
}
