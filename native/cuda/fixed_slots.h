/* The slots of fixed state, and the step's legs as the kernels see them. */
#ifndef NORIA_CUDA_FIXED_SLOTS_H
#define NORIA_CUDA_FIXED_SLOTS_H

#include <unordered_map>

#include "backend.h"
#include "kernels.h"
#include "program.h"
/* After the platform's header, which makes its functions fit for the device. */
#include "fixed_state.h"

/* Legs of different sequences, as they meet one tile and one state. A launch gives each its own blocks. */
struct SlotRuns {
    const slot_run *legs;
    int count, first_row, n_rows;
    noria_fixed_state state;
    size_t offset;

    /* It may have no rows. */
    DEVICE slot_run operator[](int index) const { return run_within(legs[index], first_row, n_rows, state, offset); }
};

/* An operation's inputs in a tile, whose first columns the ring keeps. */
struct KeptRows {
    int count, widths[MAX_OP_READS];
    const float *rows[MAX_OP_READS];
};

/* Ends the runs: brings their targets' rings up to date. */
void keep_rows(Queue &queue, const SlotRuns &runs, const KeptRows &inputs);

class FixedSlots {
   public:
    explicit FixedSlots(const backend_setup &setup);

    size_t slot_bytes() const { return slot_bytes_; }
    /* Commits the slot if this is its first use. */
    uint8_t *slot(Queue &queue, int32_t index);

    /* Queues the legs' upload. The queue must be idle, since the last upload's source is written again. */
    void send(Queue &queue, const noria_batch &batch);
    /* What to launch an operation on, in order. For a narrow step it depends on the tile alone, as a graph needs. */
    std::vector<SlotRuns> runs_of(const noria_op &op, tile rows) const;

   private:
    const noria_program &program_;
    std::vector<size_t> state_offsets_;
    size_t slot_bytes_;
    std::unordered_map<int32_t, DeviceMemory> slots_;
    const noria_batch *batch_ = nullptr;
    PinnedMemory legs_source_;
    DeviceMemory legs_;
};

#endif
