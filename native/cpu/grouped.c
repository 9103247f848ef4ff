/* The grouped operation: a product for each group of the input. */
#include <string.h>

#include "cpu.h"

/* The groups go through in batches whose inputs and results stay in cache. */
enum { BATCH_BYTES = 1 << 20 };

typedef struct {
    const cpu_kernels *kernels;
    row_range input, output;
    matrix shape;
    int32_t input_group, output_group; /* their widths */
    int32_t first_group;
    uint8_t *prepared; /* by group, then by row */
    size_t stride;
} grouped_job;

static void prepare_group(void *context, int32_t index) {
    const grouped_job *job = context;
    int32_t group = job->first_group + index / job->input.count, row = index % job->input.count;
    const float *values = row_in_range(job->input, row) + group * job->input_group;
    job->kernels->prepare(job->shape.type, values, job->shape.columns, (rms_norm){0},
                          job->prepared + (size_t)index * job->stride);
    memcpy(row_in_range(job->output, row) + group * job->output_group + job->shape.rows, values + job->shape.columns,
           (size_t)(job->input_group - job->shape.columns) * sizeof *values);
}

noria_status run_grouped(backend *b, const noria_op *op, tile rows, noria_error *error) {
    const int32_t stack = op->grouped.stack, n_groups = b->program->weights[stack].experts;
    grouped_job job = {.kernels = b->kernels,
                       .input = rows_of(b, op->input, rows),
                       .output = rows_of(b, op->output, rows),
                       .shape = matrix_of(b, stack, 0)};
    job.input_group = job.input.width / n_groups, job.output_group = job.output.width / n_groups;
    job.stride = b->kernels->prepared_bytes(job.shape.type, job.shape.columns);
    size_t group_bytes = job.stride * (size_t)job.input.count;
    int32_t batch = (int32_t)MIN((size_t)n_groups, CEIL_DIV(BATCH_BYTES, group_bytes));
    TRY(region_grow(&b->hidden.memory, (size_t)batch * group_bytes, error));
    TRY(region_grow(&b->experts.products, (size_t)batch * sizeof(product), error));
    job.prepared = b->hidden.memory.data;
    product *products = b->experts.products.data;
    for (; job.first_group < n_groups; job.first_group += batch) {
        int32_t count = MIN(batch, n_groups - job.first_group);
        for_each_row(b, prepare_group, &job, count * job.input.count, job.input_group);
        for (int32_t i = 0; i < count; i++)
            products[i] = (product){.parts = {{.weights = matrix_of(b, stack, job.first_group + i),
                                               .inputs = job.prepared + i * group_bytes,
                                               .input_stride = job.stride}},
                                    .n_tokens = job.input.count,
                                    .output = job.output.data + (job.first_group + i) * job.output_group,
                                    .output_stride = (size_t)job.output.width,
                                    .scale = op->grouped.scale};
        TRY(run_products(b, products, count, error));
    }
    return NORIA_OK;
}
