/* Weights go past the page cache into a ring of pinned buffers. Each buffer has a thread and a stream of its own, so
 * that some pieces are read while others are uploaded and repacked. */
#include <atomic>
#include <future>

#include "loader.h"
#include "program.h"

namespace {

constexpr size_t PIECE_BYTES = 8 << 20, MOST_BUFFERS = 8;

struct Piece {
    int32_t weight;
    size_t offset, bytes; /* in the weight */
    size_t target;        /* in the allocation */
    int rows;             /* to repack; 0 for a vector */
};

/* The operation's other weights are vectors. */
bool is_matrix_of(const noria_op &op, int32_t weight) {
    const int32_t *parts = op.matmul.weights;
    if (op.kind == NORIA_OP_MATMUL) return std::count(parts, parts + op.matmul.n_parts, weight);
    if (op.kind == NORIA_OP_EXPERTS) return is_stack_of(&op.experts, weight);
    if (op.kind == NORIA_OP_ROUTE) return weight == op.route.router;
    return op.kind == NORIA_OP_EMBED || op.kind == NORIA_OP_GROUPED;
}

/* Pieces are whole strips. Experts whose rows fill their strips are cut as one tall matrix. */
void cut_matrix(int32_t index, const noria_weight &w, size_t target, std::vector<Piece> &pieces) {
    size_t row_size = row_bytes(w.type, w.columns), strip_size = tiled_bytes(w.type, w.columns, STRIP_ROWS);
    size_t piece_rows = std::max<size_t>(PIECE_BYTES / (STRIP_ROWS * row_size), 1) * STRIP_ROWS;
    size_t all_rows = (size_t)w.rows * w.experts, run = w.rows % STRIP_ROWS ? w.rows : all_rows;
    for (size_t row = 0; row < all_rows;) {
        size_t rows = std::min(piece_rows, run - row % run);
        pieces.push_back({index, row * row_size, rows * row_size, target, (int)rows});
        row += rows, target += ceil_div(rows, STRIP_ROWS) * strip_size;
    }
}

void load_pieces(const Card &card, const backend_setup &setup, const std::vector<Piece> &pieces, uint8_t *memory) {
    size_t largest = 0, total = 0;
    for (const Piece &piece : pieces) largest = std::max(largest, piece.bytes), total += piece.bytes;
    std::atomic<size_t> next = 0;
    auto work = [&] {
        check(cudaSetDevice(card.index));
        PinnedMemory buffer = pinned_memory(largest + 3 * STAGING_ALIGNMENT, "buffers for loading");
        DeviceMemory untiled = device_memory(largest, "buffers for loading");
        uint8_t *staging = buffer.get() + -(uintptr_t)buffer.get() % STAGING_ALIGNMENT;
        Queue queue(card);
        for (size_t i; (i = next++) < pieces.size(); queue.finish()) {
            const Piece &piece = pieces[i];
            const noria_weight &w = setup.program->weights[piece.weight];
            const void *data;
            Failure read = {};
            read.status =
                weight_read(setup.store, piece.weight, piece.offset, piece.bytes, staging, &data, &read.error);
            if (read.status != NORIA_OK) throw read;
            queue.to_device(piece.rows ? untiled.get() : memory + piece.target, data, piece.bytes);
            Repack matrix = {untiled.get(), memory + piece.target, (int)w.type, w.columns, piece.rows};
            if (piece.rows) repack(queue, &matrix, 1);
        }
    };
    auto work_or_stop_all = [&] {
        try {
            work();
        } catch (...) {
            next = pieces.size();
            throw;
        }
    };
    std::vector<std::future<void>> helpers;
    for (size_t i = 1; i < std::min(total / (4 * PIECE_BYTES), MOST_BUFFERS); i++)
        helpers.push_back(std::async(std::launch::async, work_or_stop_all));
    work_or_stop_all();
    for (auto &helper : helpers) helper.get();
}

}  // namespace

Weights::Weights(const Card &card, const backend_setup &setup)
    : program_(*setup.program), matrices_(program_.n_weights, ABSENT), vectors_(matrices_) {
    std::vector<Piece> pieces;
    size_t size = 0;
    for (const noria_op *op = program_.ops; op < program_.ops + program_.n_ops; op++) {
        if (op->place != NORIA_ON_GPU) continue;
        int32_t used[MAX_OP_WEIGHTS];
        std::for_each(used, used + op_weights(op, used), [&](int32_t index) {
            bool is_matrix = is_matrix_of(*op, index);
            std::vector<size_t> &offsets = is_matrix ? matrices_ : vectors_;
            if (setup.streamed[index] || offsets[index] != ABSENT) return;
            const noria_weight &w = program_.weights[index];
            offsets[index] = size;
            if (is_matrix)
                cut_matrix(index, w, size, pieces);
            else
                pieces.push_back({index, 0, weight_bytes(&w), size, 0});
            size += aligned(is_matrix ? tiled_bytes(w.type, w.columns, w.rows) * w.experts : weight_bytes(&w));
        });
    }
    memory_ = device_memory(size, "weights");
    load_pieces(card, setup, pieces, memory_.get());
}

Matrix Weights::matrix(int32_t weight, int32_t biases, int32_t factors, int first_expert) const {
    const noria_weight &w = program_.weights[weight];
    const uint8_t *data = matrices_[weight] == ABSENT ? nullptr : memory_.get() + matrices_[weight];
    auto held = [&](int32_t all, size_t each) {
        return all == NORIA_NONE ? nullptr : vector(all) + first_expert * each;
    };
    return {data,
            tiled_bytes(w.type, w.columns, w.rows),
            held(biases, w.rows),
            held(factors, 1),
            (int)w.type,
            tile_bytes_of(w.type),
            w.rows};
}

const float *Weights::vector(int32_t weight) const {
    return weight == NORIA_NONE ? nullptr : (const float *)(memory_.get() + vectors_[weight]);
}
