/* The program's buffers and the kernels' scratch space, in one allocation. */
#ifndef NORIA_CUDA_BUFFERS_H
#define NORIA_CUDA_BUFFERS_H

#include "backend.h"
#include "kernels.h"

/* Each is as large as its largest use. */
enum Scratch {
    INPUT_ROWS,
    INPUT_FACTORS,
    ROUTER_SCORES,
    EXPERT_STARTS,
    SORTED_PAIRS,
    GATED_PAIRS,
    GATED_ROWS,
    GATED_FACTORS,
    PAIR_RESULTS,
    ATTENTION_PARTIALS,
    ATTENTION_ARRIVALS,
    LATENT_PARTIALS,
    LARGEST_INDEXES,
    N_SCRATCHES
};

/* In a narrow step, each head of a latent operation leaves this many partial results of this size. */
constexpr int LATENT_CHUNKS = 32, LATENT_PARTIAL_FLOATS = 2 + NORIA_MAX_LATENT_SIZE;

/* The rows that an index operation ranks at once, and the most entries that one can see. */
struct IndexRoom {
    int rows;
    size_t entries;
};
IndexRoom index_room(const backend_setup &setup, const noria_op &op);

class Buffers {
   public:
    Buffers(Queue &queue, const backend_setup &setup);

    /* Where the tile's rows are; for an empty tile, the start. */
    float *at(int32_t buffer, tile rows = {}) const;
    template <class T>
    T *scratch(Scratch which) const {
        return (T *)(memory_.get() + offsets_[setup_.program->n_buffers + which]);
    }

    Prepared input_rows() const { return {scratch<uint8_t>(INPUT_ROWS), scratch<float>(INPUT_FACTORS)}; }
    Prepared gated_rows() const { return {scratch<uint8_t>(GATED_ROWS), scratch<float>(GATED_FACTORS)}; }

    /* These wait for the queue. What they return holds until the same thing is asked for again. */
    const void *read(Queue &queue, int32_t buffer, int32_t n_rows);
    const int32_t *read_largest(Queue &queue, int32_t buffer, int32_t n_rows);

   private:
    struct Mirror {
        PinnedMemory memory;
        size_t bytes = 0;
    };
    const void *download(Queue &queue, size_t index, size_t bytes);

    const backend_setup &setup_;
    std::vector<size_t> offsets_; /* of the buffers, then of the scratch spaces */
    std::vector<Mirror> mirrors_;
    DeviceMemory memory_;
};

#endif
