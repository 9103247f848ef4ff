#include "buffers.h"
#include "program.h"

namespace {

/* The bytes that the operations placed on the GPU need. */
class Needs {
   public:
    Needs(const Card &card, const backend_setup &setup)
        : sizes(setup.program->n_buffers + N_SCRATCHES), card_(card), setup_(setup), p_(*setup.program) {
        for (const noria_op *op = p_.ops; op < p_.ops + p_.n_ops; op++)
            if (op->place == NORIA_ON_GPU) add(*op);
        need(LARGEST_INDEXES, setup.settings->max_outputs * sizeof(int32_t));
    }

    std::vector<size_t> sizes;

   private:
    size_t rows_of(int32_t buffer, bool whole_step) const {
        int rows = whole_step ? setup_.settings->max_rows : setup_.tile_rows;
        return p_.buffers[buffer].outputs_only ? std::min(rows, setup_.settings->max_outputs) : rows;
    }

    void need(Scratch which, size_t bytes) {
        sizes[p_.n_buffers + which] = std::max(sizes[p_.n_buffers + which], bytes);
    }

    void need_buffer(int32_t buffer) {
        sizes[buffer] = rows_of(buffer, setup_.carried[buffer]) * p_.buffers[buffer].width * sizeof(float);
    }

    void need_prepared(Scratch rows, Scratch factors, size_t n_rows, int columns) {
        need(rows, n_rows * Prepared::row_bytes(columns));
        need(factors, n_rows * sizeof(float));
    }

    /* The inputs of a stack. A grouped operation keeps a routing, of two words, in place of each sorted pair. */
    void need_pairs(const noria_weight &stack, size_t pairs) {
        need(EXPERT_STARTS, (stack.experts + 1) * sizeof(int32_t));
        need(SORTED_PAIRS, 2 * pairs * sizeof(int32_t));
        need(GATED_PAIRS, pairs * stack.columns * sizeof(float));
        need_prepared(GATED_ROWS, GATED_FACTORS, pairs, stack.columns);
    }

    void add(const noria_op &op) {
        need_buffer(op.output);
        int32_t reads[MAX_OP_READS];
        std::for_each(reads, reads + op_reads(&op, reads), [&](int32_t buffer) { need_buffer(buffer); });
        if (op.kind == NORIA_OP_LATENT) {
            size_t heads = (size_t)std::min<int>(NORIA_NARROW_ROWS, setup_.tile_rows) * op.latent.heads;
            return need(LATENT_PARTIALS, heads * LATENT_CHUNKS * LATENT_PARTIAL_FLOATS * sizeof(float));
        }
        if (op.kind == NORIA_OP_INDEX) {
            IndexRoom room = index_room(setup_, op);
            return need(LATENT_PARTIALS, room.rows * room.entries * sizeof(uint32_t));
        }
        if (op.kind == NORIA_OP_GROUPED) {
            const noria_weight &stack = p_.weights[op.grouped.stack];
            return need_pairs(stack, rows_of(op.input, false) * stack.experts);
        }
        if (op.kind == NORIA_OP_STORE || op.kind == NORIA_OP_STREAMS) return;
        if (op.kind == NORIA_OP_EMBED || op.kind == NORIA_OP_BLEND || op.fixed_state != NORIA_NONE) return;
        size_t rows = rows_of(op.input, op.kind == NORIA_OP_EXPERTS && setup_.streamed[op.experts.gate]);
        if (op.kind == NORIA_OP_SELECT) return;
        if (op.kind == NORIA_OP_ATTENTION) {
            const noria_state &state = p_.states[op.attention.state];
            need(ATTENTION_PARTIALS, attention_partial_bytes(card_, op.attention.heads, state.heads, state.head_size));
            return need(ATTENTION_ARRIVALS, 2 * NORIA_NARROW_ROWS * op.attention.heads * sizeof(int32_t));
        }
        need_prepared(INPUT_ROWS, INPUT_FACTORS, rows, p_.buffers[op.input].width);
        if (op.kind == NORIA_OP_ROUTE) need(ROUTER_SCORES, 2 * rows * p_.weights[op.route.router].rows * sizeof(float));
        if (op.kind != NORIA_OP_EXPERTS) return;
        const noria_weight &down = p_.weights[op.experts.down];
        size_t pairs = rows * (p_.buffers[op.experts.routing].width / 2);
        need_pairs(down, pairs);
        need(PAIR_RESULTS, pairs * down.rows * sizeof(float));
    }

    const Card &card_;
    const backend_setup &setup_;
    const noria_program &p_;
};

}  // namespace

Buffers::Buffers(Queue &queue, const backend_setup &setup) : setup_(setup) {
    std::vector<size_t> sizes = Needs(queue.card, setup).sizes;
    size_t total = 0;
    for (size_t size : sizes) offsets_.push_back(total), total += aligned(size);
    mirrors_.resize(sizes.size());
    memory_ = device_memory(total, "buffers");
    size_t arrival_bytes = sizes[setup.program->n_buffers + ATTENTION_ARRIVALS];
    check(cudaMemsetAsync(scratch<void>(ATTENTION_ARRIVALS), 0, arrival_bytes, queue.in_order()));
    queue.finish();
}

float *Buffers::at(int32_t buffer, tile rows) const {
    const noria_buffer &b = setup_.program->buffers[buffer];
    size_t first = !setup_.carried[buffer] ? 0 : b.outputs_only ? rows.first_output : rows.first_row;
    return (float *)(memory_.get() + offsets_[buffer]) + first * b.width;
}

const void *Buffers::download(Queue &queue, size_t index, size_t bytes) {
    Mirror &mirror = mirrors_[index];
    if (mirror.bytes < bytes) mirror = {pinned_memory(bytes, "results"), bytes};
    if (bytes) queue.to_host(mirror.memory.get(), memory_.get() + offsets_[index], bytes);
    queue.finish();
    return mirror.memory.get();
}

const void *Buffers::read(Queue &queue, int32_t buffer, int32_t n_rows) {
    return download(queue, buffer, (size_t)n_rows * setup_.program->buffers[buffer].width * sizeof(float));
}

const int32_t *Buffers::read_largest(Queue &queue, int32_t buffer, int32_t n_rows) {
    find_largest(queue, at(buffer), setup_.program->buffers[buffer].width, n_rows, scratch<int32_t>(LARGEST_INDEXES));
    return (const int32_t *)download(queue, setup_.program->n_buffers + LARGEST_INDEXES, n_rows * sizeof(int32_t));
}
