/* The operations that treat every row alike: embed, matmul, blend and select. */
#include <string.h>

#include "cpu.h"

typedef struct {
    const backend *b;
    const noria_embed *embed;
    const noria_row *rows;
    row_range output;
} embed_job;

static void embed_row(void *context, int32_t row) {
    const embed_job *job = context;
    const matrix *table = &job->b->weights[job->embed->table].first;
    int32_t index = job->rows[row].token - job->embed->first_token;
    float *out = job->output.data + (size_t)row * job->output.width;
    if (index >= 0 && index < table->rows)
        job->b->kernels->read_row(table, index, job->embed->scale, out);
    else
        memset(out, 0, (size_t)job->output.width * sizeof *out);
}

noria_status run_embed(backend *b, const noria_op *op, tile rows, noria_error *error) {
    (void)error;
    embed_job job = {b, &op->embed, b->batch->rows + rows.first_row, rows_of(b, op->output, rows)};
    for_each_row(b, embed_row, &job, job.output.count, job.output.width);
    return NORIA_OK;
}

noria_status run_matmul(backend *b, const noria_op *op, tile rows, noria_error *error) {
    const noria_matmul *m = &op->matmul;
    projection parts[NORIA_MAX_PARTS];
    for (int32_t i = 0; i < m->n_parts; i++)
        parts[i] = (projection){.weights = matrix_of(b, m->weights[i], 0),
                                .bias = vector_of(b, m->biases[i]),
                                .factor = vector_of(b, m->factors[i])};
    TRY(prepare_parts(b, rows_of(b, op->input, rows), m->norm, parts, m->n_parts, error));

    row_range output = rows_of(b, op->output, rows);
    float *shares = NULL;
    if (m->routing != NORIA_NONE) {
        TRY(region_grow(&b->scores, (size_t)output.count * sizeof *shares, error));
        const float *routing = rows_of(b, m->routing, rows).data;
        shares = b->scores.data;
        for (int32_t row = 0; row < output.count; row++) shares[row] = routing[2 * row + 1];
    }
    product products[NORIA_MAX_PARTS];
    int32_t count = m->gate ? 1 : m->n_parts;
    for (int32_t i = 0; i < count; output.data += parts[i++].weights.rows)
        products[i] = (product){.parts = {parts[i]},
                                .gate = m->gate,
                                .limit = m->limit,
                                .n_tokens = output.count,
                                .shares = shares,
                                .output = output.data,
                                .output_stride = (size_t)output.width,
                                .scale = m->scale,
                                .accumulate = m->accumulate};
    if (m->gate) products[0].parts[1] = parts[1];
    return run_products(b, products, count, error);
}

typedef struct {
    const backend *b;
    const noria_blend *blend;
    row_range input, output, factors;
    int32_t run; /* of values that are normalised together */
} blend_job;

static void blend_row(void *context, int32_t row) {
    const blend_job *job = context;
    const float *norm_weight = vector_of(job->b, job->blend->norm.weight), *bias = vector_of(job->b, job->blend->bias);
    for (int32_t column = 0; column < job->input.width; column += job->run) {
        size_t at = (size_t)row * job->input.width + column;
        size_t factor = (size_t)row * job->factors.width + job->blend->first_factor + column;
        job->b->kernels->blend(job->blend, norm_weight, bias ? bias + column : NULL,
                               job->factors.data ? job->factors.data + factor : NULL, job->input.data + at, job->run,
                               job->output.data + at);
    }
}

noria_status run_blend(backend *b, const noria_op *op, tile rows, noria_error *error) {
    (void)error;
    const noria_blend *blend = &op->blend;
    blend_job job = {
        .b = b, .blend = blend, .input = rows_of(b, op->input, rows), .output = rows_of(b, op->output, rows)};
    job.run = blend->norm.weight == NORIA_NONE ? job.input.width : b->program->weights[blend->norm.weight].columns;
    if (blend->factors != NORIA_NONE) job.factors = rows_of(b, blend->factors, rows);
    for_each_row(b, blend_row, &job, job.output.count, job.output.width);
    return NORIA_OK;
}

noria_status run_select(backend *b, const noria_op *op, tile rows, noria_error *error) {
    (void)error;
    row_range input = rows_of(b, op->input, rows), output = rows_of(b, op->output, rows);
    for (int32_t row = 0; row < input.count; row++, input.data += input.width) {
        if (!b->batch->rows[rows.first_row + row].wants_logits) continue;
        memcpy(output.data, input.data, (size_t)input.width * sizeof(float));
        output.data += output.width;
    }
    return NORIA_OK;
}
