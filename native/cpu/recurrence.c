/* The recurrent operations. They go token by token, so threads share a run by heads or channels. */
#include "cpu.h"
#include "program.h"

typedef struct {
    backend *b;
    tile rows;
    delta_work work;
    slot_run run;
} delta_job;

static float *rows_in_tile(const void *context, int32_t buffer) {
    const delta_job *job = context;
    return rows_of(job->b, buffer, job->rows).data;
}

static const float *vector_in_memory(const void *context, int32_t weight) {
    return vector_of(((const delta_job *)context)->b, weight);
}

static void delta_task(void *context, int task, int member) {
    const delta_job *job = context;
    if (should_abandon(job->b)) return;
    float *scratch = (float *)((char *)job->b->scratch.data + (size_t)member * DELTA_SCRATCH_BYTES);
    job->b->kernels->delta_rule(&job->work, &job->run, task / job->work.rule.members, task % job->work.rule.members,
                                scratch);
}

noria_status run_delta_rule(backend *b, const noria_op *op, tile rows, noria_error *error) {
    TRY(region_grow(&b->scratch, (size_t)b->threads * DELTA_SCRATCH_BYTES, error));
    delta_job job = {.b = b, .rows = rows};
    job.work = delta_work_of(b->program, op, (address_book){rows_in_tile, vector_in_memory, &job});
    int32_t buffers[MAX_OP_READS], n_inputs = op_reads(op, buffers);
    row_range inputs[MAX_OP_READS];
    for (int32_t i = 0; i < n_inputs; i++) inputs[i] = rows_of(b, buffers[i], rows);
    while (next_slot_run(b, op, rows, &job.run)) {
        team_run(b->team, delta_task, &job, op->delta_rule.key_heads * op->delta_rule.members);
        keep_rows(b, &job.run, inputs, n_inputs);
    }
    return NORIA_OK;
}

enum { SUM_CHANNELS = 64 };

typedef struct {
    const cpu_kernels *kernels;
    const float *decays;
    row_range input, output;
    slot_run run;
} sum_job;

static void sum_channels(void *context, int32_t index) {
    const sum_job *job = context;
    int32_t first = index * SUM_CHANNELS, width = job->output.width;
    job->kernels->decaying_sum(&job->run, job->decays, job->input.data, job->output.data, width, first,
                               MIN(first + SUM_CHANNELS, width));
}

noria_status run_decaying_sum(backend *b, const noria_op *op, tile rows, noria_error *error) {
    (void)error;
    sum_job job = {b->kernels,
                   vector_of(b, op->decaying_sum.decays),
                   rows_of(b, op->input, rows),
                   rows_of(b, op->output, rows),
                   {0}};
    while (next_slot_run(b, op, rows, &job.run)) {
        for_each_row(b, sum_channels, &job, CEIL_DIV(job.output.width, SUM_CHANNELS), SUM_CHANNELS * job.run.n_rows);
        keep_rows(b, &job.run, &job.input, 1);
    }
    return NORIA_OK;
}
