#include "pages.h"
#include "program.h"
/* After the platform's header. */
#include "latent.h"

Pages::Pages(const backend_setup &setup) : state_offsets_(setup.program->n_states) {
    const noria_program &p = *setup.program;
    for (const noria_op *op = p.ops; op < p.ops + p.n_ops; op++) {
        if (op->place != NORIA_ON_GPU || op_fills(op) == NORIA_NONE) continue;
        const noria_state &state = p.states[op_fills(op)];
        state_offsets_[op_fills(op)] = page_bytes_;
        if (state.kind == NORIA_STATE_PAGED_ENTRIES) {
            page_bytes_ += entry_page_bytes(state.head_size, state.ratio);
            continue;
        }
        for (uint32_t type : {state.type, state.value_type})
            page_bytes_ += (size_t)state.heads * side_bytes(state.head_size, type == TYPE_Q8_0);
    }
    const noria_settings &s = *setup.settings;
    size_t pointers = page_bytes_ ? (size_t)std::min(s.max_sequences, s.max_rows) * s.max_pages : 0;
    size_t bytes = s.max_rows * sizeof(StepRow) + pointers * sizeof(uint8_t *);
    step_source_ = pinned_memory(bytes, "page tables");
    step_ = device_memory(bytes, "page tables");
}

uint8_t *Pages::page(int32_t index) {
    DeviceMemory &page = pages_[index];
    if (!page) page = device_memory(page_bytes_, "context");
    return page.get();
}

void Pages::send(Queue &queue, const noria_batch &batch) {
    StepRow *rows = (StepRow *)step_source_.get();
    uint8_t **start = (uint8_t **)rows, **end = (uint8_t **)(rows + batch.n_rows);
    for (int i = 0, n_outputs = 0; i < batch.n_rows; i++) {
        const noria_row &row = batch.rows[i];
        rows[i].token = row.token, rows[i].position = row.position, rows[i].table = end - start;
        rows[i].kept = row.kept, rows[i].evicted = row.evicted;
        if (row.wants_logits) rows[n_outputs++].output_row = i;
        if (!page_bytes_ || (i + 1 < batch.n_rows && batch.rows[i + 1].sequence == row.sequence)) continue;
        const int32_t *table = batch.page_tables + (size_t)row.sequence * batch.table_stride;
        for (int n = 0; n <= row.position / NORIA_PAGE_POSITIONS; n++) *end++ = page(table[n]);
    }
    queue.to_device(step_.get(), start, (end - start) * sizeof *start);
}
