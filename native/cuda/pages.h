/* The pages of state, and the step's rows and page tables as the kernels see them. */
#ifndef NORIA_CUDA_PAGES_H
#define NORIA_CUDA_PAGES_H

#include <unordered_map>

#include "backend.h"
#include "kernels.h"

class Pages {
   public:
    explicit Pages(const backend_setup &setup);

    size_t page_bytes() const { return page_bytes_; }
    size_t state_offset(int32_t state) const { return state_offsets_[state]; }
    /* Commits the page if this is its first use. */
    uint8_t *page(int32_t index);

    /* Queues the batch's upload. The queue must be idle, since the last upload's source is written again. */
    void send(Queue &queue, const noria_batch &batch);
    /* Graphs hold this address, so it never changes. */
    const StepRow *step() const { return (const StepRow *)step_.get(); }

   private:
    size_t page_bytes_ = 0;
    std::vector<size_t> state_offsets_;
    std::unordered_map<int32_t, DeviceMemory> pages_;
    PinnedMemory step_source_;
    DeviceMemory step_;
};

#endif
