#include "fixed_slots.h"

namespace {

constexpr int THREADS = 256, ROW_BLOCKS = 4, MOST_RUNS = 4096;

struct KeepArguments {
    SlotRuns runs;
    KeptRows inputs;
};

__global__ void fill_rings(KeepArguments a) {
    release_dependents();
    await_dependencies();
    const slot_run run = a.runs[blockIdx.y];
    int column = blockIdx.x * THREADS + threadIdx.x, first = 0, width = 0;
    if (!run.n_rows || column >= run.state.row_values) return;
    const float *input = nullptr;
    UNROLLED_FOR (int i = 0; i < MAX_OP_READS; first += a.inputs.widths[i++])
        if (column >= first && i < a.inputs.count)
            input = a.inputs.rows[i] + column - first, width = a.inputs.widths[i];
    for (int position = first_row_to_keep(&run) + blockIdx.z; position < run.position + run.n_rows;
         position += ROW_BLOCKS) {
        size_t row = run.first_row + position - run.position;
        ring_row(&run, run.target, position)[column] =
            position < run.position ? past_row(&run, position)[column] : input[row * width];
    }
}

}  // namespace

void keep_rows(Queue &queue, const SlotRuns &runs, const KeptRows &inputs) {
    if (!runs.state.row_values) return;
    queue.launch(fill_rings, dim3(ceil_div(runs.state.row_values, THREADS), runs.count, ROW_BLOCKS), THREADS, 0,
                 {runs, inputs});
}

FixedSlots::FixedSlots(const backend_setup &setup)
    : program_(*setup.program),
      state_offsets_(program_.n_fixed_states),
      slot_bytes_(lay_out_slot(&program_, NORIA_ON_GPU, state_offsets_.data())) {
    size_t bytes = slot_bytes_ ? setup.settings->max_rows * sizeof(slot_run) : 0;
    legs_source_ = pinned_memory(bytes, "page tables");
    legs_ = device_memory(bytes, "page tables");
}

uint8_t *FixedSlots::slot(Queue &queue, int32_t index) {
    DeviceMemory &slot = slots_[index];
    if (!slot) {
        slot = device_memory(slot_bytes_, "recurrent state");
        check(cudaMemsetAsync(slot.get(), 0, slot_bytes_, queue.in_order()));
    }
    return slot.get();
}

void FixedSlots::send(Queue &queue, const noria_batch &batch) {
    if (!slot_bytes_) return;
    batch_ = &batch;
    slot_run *legs = (slot_run *)legs_source_.get();
    int count = batch.n_rows <= NORIA_NARROW_ROWS ? batch.n_rows : batch.n_legs;
    std::fill(legs, legs + count, slot_run{});
    list_legs(&batch, legs);
    for (int i = 0; i < batch.n_legs; i++) {
        legs[i].source = (float *)slot(queue, batch.legs[i].source);
        legs[i].target = (float *)slot(queue, batch.legs[i].target);
    }
    queue.to_device(legs_.get(), legs, count * sizeof *legs);
}

std::vector<SlotRuns> FixedSlots::runs_of(const noria_op &op, tile rows) const {
    const slot_run *legs = (const slot_run *)legs_source_.get(), *on_device = (const slot_run *)legs_.get();
    auto from_leg = [&](int first, int count) {
        return SlotRuns{on_device + first,
                        count,
                        rows.first_row,
                        rows.n_rows,
                        program_.fixed_states[op.fixed_state],
                        state_offsets_[op.fixed_state]};
    };
    if (batch_->n_rows <= NORIA_NARROW_ROWS) return {from_leg(0, rows.n_rows)};
    std::vector<SlotRuns> groups;
    for (int i = 0; i < batch_->n_legs && legs[i].first_row < rows.first_row + rows.n_rows; i++) {
        if (legs[i].first_row + legs[i].n_rows <= rows.first_row) continue;
        const noria_row *first = batch_->rows + legs[i].first_row;
        if (groups.empty() || first->sequence == first[-1].sequence || groups.back().count == MOST_RUNS)
            groups.push_back(from_leg(i, 0));
        groups.back().count++;
    }
    return groups;
}
