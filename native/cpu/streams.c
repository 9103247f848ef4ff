/* The streams operation. */
#include "cpu.h"

typedef struct {
    const backend *b;
    const noria_streams *op;
    row_range input, mixes, output;
} streams_job;

static void mix_row(void *context, int32_t row) {
    const streams_job *job = context;
    const noria_streams *op = job->op;
    const float *input = row_in_range(job->input, row), *mixes = job->mixes.data ? row_in_range(job->mixes, row) : NULL;
    float *out = row_in_range(job->output, row);
    stream_weights weights = weigh_streams(op, mixes, vector_of(job->b, op->bases), vector_of(job->b, op->scales));
    if (op->collapse)
        job->b->kernels->mix_streams(&weights, input, op->count, NULL, out, 1, job->output.width);
    else
        job->b->kernels->mix_streams(&weights, out, mixes ? op->count : 0, input, out, op->count, job->input.width);
}

noria_status run_streams(backend *b, const noria_op *op, tile rows, noria_error *error) {
    (void)error;
    streams_job job = {b, &op->streams, rows_of(b, op->input, rows), {0}, rows_of(b, op->output, rows)};
    if (op->streams.mixes != NORIA_NONE) job.mixes = rows_of(b, op->streams.mixes, rows);
    for_each_row(b, mix_row, &job, job.input.count, job.input.width + job.output.width);
    return NORIA_OK;
}
