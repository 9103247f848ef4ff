/* The CPU behind the back-end interface. */
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "os.h"

noria_status region_grow(region *r, size_t size, noria_error *error) {
    if (size <= r->size) return NORIA_OK;
    size = MAX(size, 2 * r->size);
    region_free(r);
    if (!(r->data = os_reserve(size))) return out_of_memory(error);
    r->size = size;
    return NORIA_OK;
}

void region_free(region *r) {
    os_release(r->data, r->size);
    *r = (region){0};
}

static size_t buffer_bytes(const backend *b, int32_t index) {
    const noria_buffer *buffer = &b->program->buffers[index];
    int32_t rows = buffer->outputs_only ? b->setup->settings->max_outputs : b->setup->settings->max_rows;
    if (!b->setup->carried[index]) rows = MIN(rows, b->setup->tile_rows);
    return (size_t)rows * (size_t)buffer->width * sizeof(float);
}

row_range rows_of(const backend *b, int32_t index, tile rows) {
    const noria_buffer *buffer = &b->program->buffers[index];
    size_t first = !b->setup->carried[index] ? 0 : buffer->outputs_only ? rows.first_output : rows.first_row;
    return (row_range){b->buffers[index] + first * buffer->width, buffer->outputs_only ? rows.n_outputs : rows.n_rows,
                       buffer->width};
}

static void cpu_close(backend *b) {
    team_close(b->team);
    free_weights(b);
    pages_close(&b->pages);
    fixed_close(b);
    for (int32_t i = 0; b->buffers && i < b->program->n_buffers; i++) os_release(b->buffers[i], buffer_bytes(b, i));
    free(b->buffers);
    for (int i = 0; i < NORIA_MAX_PARTS; i++) region_free(&b->inputs[i].memory);
    expert_work *e = &b->experts;
    region *regions[] = {&b->scratch, &b->hidden.memory, &b->scores,      &b->partials,     &b->blocks,
                         &b->cuts,    &b->turns.table,   &e->lists,       &e->refs,         &e->products,
                         &e->hidden,  &e->results,       &b->output_rows, &b->kept_queries, &b->latent_scratch};
    for (size_t i = 0; i < sizeof regions / sizeof *regions; i++) region_free(regions[i]);
    free(b);
}

static noria_status set_up(backend *b, noria_error *error) {
    TRY(select_kernels(b->setup->settings->cpu_tier, &b->kernels, error));
    if (!(b->team = team_open(b->threads))) return fail(error, "cannot start %d threads", b->threads);
    if (!(b->buffers = calloc((size_t)b->program->n_buffers, sizeof *b->buffers))) return out_of_memory(error);
    for (int32_t i = 0; i < b->program->n_buffers; i++)
        if (!(b->buffers[i] = os_reserve(buffer_bytes(b, i)))) return out_of_memory(error);
    TRY(region_grow(&b->scratch, b->kernels->scratch_bytes * (size_t)b->threads, error));
    TRY(pages_open(b, error));
    TRY(fixed_open(b, error));
    TRY(load_weights(b, error));
    if (b->setup->settings->repack == NORIA_REPACK_ON) pack_all_weights(b);
    return is_cancelled(b->setup->settings->control) ? NORIA_CANCELLED : NORIA_OK;
}

static noria_status cpu_open(const backend_setup *setup, backend **out, noria_error *error) {
    backend *b = malloc(sizeof *b);
    if (!b) return out_of_memory(error);
    *b = (backend){.setup = setup, .program = setup->program, .threads = setup->settings->threads};
    noria_status status = set_up(b, error);
    if (status == NORIA_OK)
        *out = b;
    else
        cpu_close(b);
    return status;
}

static size_t cpu_page_bytes(const backend *b) { return b->pages.page_bytes; }

static noria_status cpu_read_page(backend *b, int32_t page, void *out, noria_error *error) {
    uint8_t *address;
    TRY(page_address(&b->pages, page, &address, error));
    memcpy(out, address, b->pages.page_bytes);
    return NORIA_OK;
}

static noria_status cpu_write_page(backend *b, int32_t page, const void *data, noria_error *error) {
    uint8_t *address;
    TRY(page_address(&b->pages, page, &address, error));
    memcpy(address, data, b->pages.page_bytes);
    return NORIA_OK;
}

static noria_status cpu_begin(backend *b, const noria_batch *batch, noria_error *error) {
    b->batch = batch;
    b->abandoned = false;
    b->turns.frequencies = NORIA_NONE;
    if (b->setup->settings->repack == NORIA_REPACK_AUTO) pack_some_weights(b);
    TRY(fixed_begin(b, error));
    return pages_begin(&b->pages, batch, error);
}

static noria_status cpu_run(backend *b, int32_t first_op, int32_t end_op, tile rows, noria_error *error) {
    static operation *const OPERATIONS[] = {[NORIA_OP_EMBED] = run_embed,
                                            [NORIA_OP_MATMUL] = run_matmul,
                                            [NORIA_OP_ATTENTION] = run_attention,
                                            [NORIA_OP_ROUTE] = run_route,
                                            [NORIA_OP_EXPERTS] = run_experts,
                                            [NORIA_OP_SELECT] = run_select,
                                            [NORIA_OP_BLEND] = run_blend,
                                            [NORIA_OP_DELTA_RULE] = run_delta_rule,
                                            [NORIA_OP_DECAYING_SUM] = run_decaying_sum,
                                            [NORIA_OP_GROUPED] = run_grouped,
                                            [NORIA_OP_STORE] = run_store,
                                            [NORIA_OP_INDEX] = run_index,
                                            [NORIA_OP_LATENT] = run_latent,
                                            [NORIA_OP_STREAMS] = run_streams};
    double *profile = b->setup->profile, began = os_seconds();
    for (int32_t i = first_op; i < end_op; i++) {
        const noria_op *op = &b->program->ops[i];
        double start = profile ? os_seconds() : 0;
        if (rows_of(b, op->output, rows).count) TRY(OPERATIONS[op->kind](b, op, rows, error));
        if (profile) profile[i] += os_seconds() - start;
        if (b->abandoned || should_abandon(b)) return NORIA_CANCELLED;
        /* Every task reads the cancel flag, which shares a cache line with the progress. */
        if (rows.n_rows > NORIA_NARROW_ROWS) add_progress(b->setup->settings->control, (uint64_t)rows.n_rows);
    }
    if (b->batch->n_rows <= NORIA_NARROW_ROWS) b->packing.narrow_seconds += os_seconds() - began;
    return NORIA_OK;
}

static noria_status cpu_read_buffer(backend *b, int32_t buffer, int32_t n_rows, const void **data, noria_error *error) {
    (void)n_rows, (void)error;
    *data = b->buffers[buffer];
    return NORIA_OK;
}

static noria_status cpu_write_buffer(backend *b, int32_t buffer, int32_t n_rows, const void *data, noria_error *error) {
    (void)error;
    memcpy(b->buffers[buffer], data, (size_t)n_rows * (size_t)b->program->buffers[buffer].width * sizeof(float));
    return NORIA_OK;
}

void cpu_use_idle_time(backend *b) {
    if (b->setup->settings->repack == NORIA_REPACK_AUTO) pack_all_weights(b);
}

const backend_api noria_cpu_backend = {
    .tile_rows = 512,
    .open = cpu_open,
    .close = cpu_close,
    .page_bytes = cpu_page_bytes,
    .read_page = cpu_read_page,
    .write_page = cpu_write_page,
    .fixed_bytes = fixed_bytes,
    .read_fixed = fixed_read,
    .write_fixed = fixed_write,
    .begin = cpu_begin,
    .run = cpu_run,
    .read_buffer = cpu_read_buffer,
    .write_buffer = cpu_write_buffer,
    .experts_begin = experts_begin,
    .experts_run = experts_run,
    .experts_end = experts_end,
};
