/* A page holds every state that lives on the CPU, head by head. */
#include <stdlib.h>

#include "cpu.h"
#include "os.h"
#include "program.h"
#include "types.h"

enum { CHUNK_BYTES = 32 << 20 };

head_format format_of(const noria_state *state) {
    return (head_format){state->head_size, state->type == TYPE_Q8_0, state->value_type == TYPE_Q8_0};
}

static bool is_on_cpu(const noria_program *program, int32_t state) {
    for (const noria_op *op = program->ops; op < program->ops + program->n_ops; op++)
        if (op_fills(op) == state) return op->place == NORIA_ON_CPU;
    return false;
}

noria_status pages_open(backend *b, noria_error *error) {
    page_pool *pool = &b->pages;
    if (!(pool->state_offsets = calloc((size_t)b->program->n_states + 1, sizeof(size_t)))) return out_of_memory(error);
    for (int32_t i = 0; i < b->program->n_states; i++) {
        const noria_state *state = &b->program->states[i];
        pool->state_offsets[i] = pool->page_bytes;
        if (!is_on_cpu(b->program, i)) continue;
        if (state->kind == NORIA_STATE_PAGED_ENTRIES)
            pool->page_bytes += ROUND_UP(entry_page_bytes(state->head_size, state->ratio), 64);
        else
            pool->page_bytes += (size_t)state->heads * b->kernels->head_page_bytes(format_of(state));
    }
    int32_t max_pages = MAX(b->setup->settings->max_pages, 1);
    pool->chunk_pages = (int32_t)MIN((size_t)max_pages, CEIL_DIV(CHUNK_BYTES, MAX(pool->page_bytes, 1)));
    pool->n_chunks = (max_pages - 1) / pool->chunk_pages + 1;
    pool->chunks = calloc((size_t)pool->n_chunks, sizeof *pool->chunks);
    return pool->chunks ? NORIA_OK : out_of_memory(error);
}

static size_t chunk_bytes(const page_pool *pool) { return (size_t)pool->chunk_pages * pool->page_bytes; }

void pages_close(page_pool *pool) {
    for (int32_t i = 0; pool->chunks && i < pool->n_chunks; i++) os_release(pool->chunks[i], chunk_bytes(pool));
    free(pool->chunks);
    free(pool->state_offsets);
    region_free(&pool->tables);
}

noria_status page_address(page_pool *pool, int32_t page, uint8_t **address, noria_error *error) {
    uint8_t **chunk = &pool->chunks[page / pool->chunk_pages];
    if (!*chunk) *chunk = os_reserve(chunk_bytes(pool));
    *address = *chunk ? *chunk + (size_t)(page % pool->chunk_pages) * pool->page_bytes : NULL;
    return *chunk ? NORIA_OK : fail(error, "out of memory for the context");
}

noria_status pages_begin(page_pool *pool, const noria_batch *batch, noria_error *error) {
    if (!pool->page_bytes) return NORIA_OK;
    TRY(region_grow(&pool->tables, (size_t)batch->n_sequences * (size_t)batch->table_stride * sizeof(uint8_t *),
                    error));
    uint8_t **addresses = pool->tables.data;
    for (const noria_row *row = batch->rows, *end = row + batch->n_rows; row < end; row++) {
        if (row + 1 < end && row[1].sequence == row->sequence) continue;
        size_t first = (size_t)row->sequence * (size_t)batch->table_stride;
        for (size_t i = first; i <= first + (size_t)row->position / NORIA_PAGE_POSITIONS; i++)
            TRY(page_address(pool, batch->page_tables[i], &addresses[i], error));
    }
    return NORIA_OK;
}
