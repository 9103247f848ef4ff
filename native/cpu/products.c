/* Shares matrix products, and the preparation of their inputs, among the team. */
#include "cpu.h"

enum { ROW_TASK_VALUES = 8192, NARROW_TASK_BYTES = 32 << 10, MIN_SLICE_TOKENS = 48 };

typedef struct {
    row_task *run;
    void *context;
    int32_t count, task_rows;
} rows_job;

static void rows_task(void *context, int task, int member) {
    (void)member;
    const rows_job *job = context;
    int32_t first = task * job->task_rows, end = MIN(first + job->task_rows, job->count);
    for (int32_t row = first; row < end; row++) job->run(job->context, row);
}

void for_each_row(backend *b, row_task *run, void *context, int32_t count, int32_t width) {
    rows_job job = {run, context, count, CEIL_DIV(ROW_TASK_VALUES, width)};
    team_run(b->team, rows_task, &job, CEIL_DIV(count, job.task_rows));
}

typedef struct {
    const cpu_kernels *kernels;
    row_range input;
    rms_norm norm;
    const prepared_rows *out;
} prepare_job;

static void prepare_row(void *context, int32_t row) {
    const prepare_job *job = context;
    job->kernels->prepare(job->out->type, job->input.data + (size_t)row * job->input.width, job->input.width, job->norm,
                          (uint8_t *)job->out->memory.data + row * job->out->stride);
}

noria_status prepare_rows(backend *b, row_range input, rms_norm norm, uint32_t type, prepared_rows *out,
                          noria_error *error) {
    out->type = type;
    out->stride = b->kernels->prepared_bytes(type, input.width);
    TRY(region_grow(&out->memory, out->stride * (size_t)input.count, error));
    for_each_row(b, prepare_row, &(prepare_job){b->kernels, input, norm, out}, input.count, input.width);
    return NORIA_OK;
}

noria_status prepare_parts(backend *b, row_range input, noria_norm norm, projection *parts, int32_t count,
                           noria_error *error) {
    for (int32_t i = 0, prepared = 0; i < count; i++) {
        int32_t match = 0;
        while (match < prepared && b->inputs[match].type != parts[i].weights.type) match++;
        if (match == prepared)
            TRY(prepare_rows(b, input, norm_of(b, norm), parts[i].weights.type, &b->inputs[prepared++], error));
        parts[i].inputs = b->inputs[match].memory.data;
        parts[i].input_stride = b->inputs[match].stride;
    }
    return NORIA_OK;
}

static int32_t height_of(const product *p) { return p->parts[0].weights.rows; }
static size_t stride_of(const product *p) { return row_bytes(p->parts[0].weights.type, p->parts[0].weights.columns); }

/* How one product is cut: by rows, and by tokens too where that leaves threads idle. */
typedef struct {
    int32_t first_task, task_rows, slices, slice_tokens;
} cut;

typedef struct {
    backend *b;
    const product *products;
    const cut *cuts;
    int32_t count;
} products_job;

static product slice_of(product p, int32_t first_token, int32_t tokens) {
    p.n_tokens = MIN(tokens, p.n_tokens - first_token);
    if (p.shares) p.shares += first_token;
    if (p.output_rows)
        p.output_rows += first_token;
    else
        p.output += first_token * p.output_stride;
    if (p.input_rows)
        p.input_rows += first_token;
    else
        for (int i = 0; i < (p.gate ? 2 : 1); i++) p.parts[i].inputs += first_token * p.parts[i].input_stride;
    return p;
}

static void product_task(void *context, int task, int member) {
    const products_job *job = context;
    if (should_abandon(job->b)) return;
    int32_t index = 0;
    for (int32_t end = job->count; end - index > 1;) {
        int32_t middle = (index + end) / 2;
        *(job->cuts[middle].first_task <= task ? &index : &end) = middle;
    }
    const cut *c = &job->cuts[index];
    const product *p = &job->products[index];
    task -= c->first_task;
    int32_t first_row = task / c->slices * c->task_rows, end_row = MIN(first_row + c->task_rows, height_of(p));
    product slice;
    if (c->slices > 1) slice = slice_of(*p, task % c->slices * c->slice_tokens, c->slice_tokens);
    const uint8_t *next[2] = {0};
    if (end_row == height_of(p) && index + 1 < job->count)
        for (int i = 0; i < 2; i++) next[i] = p[1].parts[i].weights.data;
    job->b->kernels->multiply(c->slices > 1 ? &slice : p, first_row, end_row, scratch_of(job->b, member), next);
}

noria_status run_products(backend *b, const product *products, int32_t count, noria_error *error) {
    const cpu_kernels *k = b->kernels;
    TRY(region_grow(&b->cuts, (size_t)count * sizeof(cut), error));
    cut *cuts = b->cuts.data;
    int32_t strips = 0, tasks = 0;
    for (int32_t i = 0; i < count; i++) strips += CEIL_DIV(height_of(&products[i]), k->strip_rows);
    for (int32_t i = 0; i < count; i++) {
        const product *p = &products[i];
        cut c = {tasks, k->strip_rows, 1, p->n_tokens};
        if (p->n_tokens <= k->narrow_tokens) {
            size_t panel_bytes = stride_of(p) * (size_t)k->panel_rows * (p->gate ? 2 : 1);
            c.task_rows = k->panel_rows * (int32_t)MAX(1, NARROW_TASK_BYTES / panel_bytes);
        } else if (strips < TASKS_PER_THREAD * b->threads) {
            int32_t wanted = CEIL_DIV(TASKS_PER_THREAD * b->threads, strips);
            c.slice_tokens = ROUND_UP(CEIL_DIV(p->n_tokens, wanted), MIN_SLICE_TOKENS);
            c.slices = CEIL_DIV(p->n_tokens, c.slice_tokens);
        }
        cuts[i] = c;
        tasks += CEIL_DIV(height_of(p), c.task_rows) * c.slices;
    }
    team_run(b->team, product_task, &(products_job){b, products, cuts, count}, tasks);
    return NORIA_OK;
}

typedef struct {
    backend *b;
    const product *products;
    int32_t count, task_rows;
} ordered_job;

/* A task owns its columns of the output, so the products' order is the order of the sum. */
static void ordered_task(void *context, int task, int member) {
    const ordered_job *job = context;
    int32_t first_row = task * job->task_rows, end_row = MIN(first_row + job->task_rows, height_of(job->products));
    for (int32_t i = 0; i < job->count && !should_abandon(job->b); i++) {
        const product *next = &job->products[(i + 1) % job->count];
        const uint8_t *ahead =
            next->parts[0].weights.data + (size_t)(i + 1 < job->count ? first_row : end_row) * stride_of(next);
        job->b->kernels->multiply(&job->products[i], first_row, end_row, scratch_of(job->b, member),
                                  (const uint8_t *[2]){ahead});
    }
}

void run_products_in_order(backend *b, const product *products, int32_t count) {
    int32_t strips = CEIL_DIV(height_of(products), b->kernels->strip_rows);
    int32_t task_rows = b->kernels->strip_rows * MAX(1, strips / (2 * TASKS_PER_THREAD * b->threads));
    team_run(b->team, ordered_task, &(ordered_job){b, products, count, task_rows},
             CEIL_DIV(height_of(products), task_rows));
}
