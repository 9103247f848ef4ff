/* The route operation: the router's product, then each row's choice. */
#include "cpu.h"

enum { SCORE_PADDING = 16 };

typedef struct {
    const backend *b;
    const noria_route *route;
    const product *scores; /* a row holds its scores, then room for their ranks */
    const int32_t *tokens;
    row_range output;
} route_job;

static void route_row(void *context, int32_t row) {
    const route_job *job = context;
    const noria_route *route = job->route;
    float *scores = job->scores->output + row * job->scores->output_stride;
    expert_choice choice = {.route = route,
                            .count = job->scores->parts[0].weights.rows,
                            .selection_bias = vector_of(job->b, route->selection_bias),
                            .scores = scores,
                            .ranks = (int32_t *)scores + job->scores->output_stride / 2};
    if (route->table != NORIA_NONE) {
        int32_t listed_tokens = job->b->program->weights[route->table].columns / route->used;
        choice.listed =
            (const uint32_t *)vector_of(job->b, route->table) + job->tokens[row] % listed_tokens * route->used;
    }
    float *out = job->output.data + (size_t)row * job->output.width;
    job->b->kernels->choose_experts(&choice, (int32_t *)out, out + route->used);
}

noria_status run_route(backend *b, const noria_op *op, tile rows, noria_error *error) {
    const noria_route *route = &op->route;
    row_range input = rows_of(b, op->input, rows);
    product scores = {.parts = {{.weights = matrix_of(b, route->router, 0), .bias = vector_of(b, route->bias)}},
                      .n_tokens = input.count,
                      .scale = 1};
    int32_t n_experts = scores.parts[0].weights.rows;
    scores.output_stride = 2 * (size_t)ROUND_UP(n_experts, SCORE_PADDING);
    TRY(region_grow(&b->scores, (size_t)input.count * (scores.output_stride + 1) * sizeof(float), error));
    scores.output = b->scores.data;
    TRY(prepare_parts(b, input, route->norm, scores.parts, 1, error));
    TRY(run_products(b, &scores, 1, error));

    int32_t *tokens = (int32_t *)scores.output + input.count * scores.output_stride;
    const noria_row *row = b->batch->rows + rows.first_row;
    for (int32_t i = 0; i < input.count; row++)
        if (row->wants_logits || !b->program->buffers[op->input].outputs_only) tokens[i++] = row->token;
    route_job job = {b, route, &scores, tokens, rows_of(b, op->output, rows)};
    for_each_row(b, route_row, &job, input.count, n_experts * route->used);
    return NORIA_OK;
}
