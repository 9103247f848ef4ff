/* Products of a few rows, which are bound by the reading of their weights. narrow.h describes the division of work. */
#include "formats.h"
#include "narrow.h"
#include "routing.h"

namespace {

struct NarrowArguments {
    NarrowPlan plan;
    Product product;
    NarrowRouting routed;
};

template <class F, int ROWS>
DEVICE void multiply_floats(GroupAt at, const uint8_t *input, int row_bytes, int n_rows, float (&sums)[ROWS]) {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        float w[8];
        F::octet(at, i, w);
        UNROLLED_FOR (int row = 0; row < ROWS; row++) {
            if (row && row >= n_rows) break;
            const float4 *x = (const float4 *)(input + row * row_bytes + at.index() * FLOAT_GROUP_BYTES) + 2 * i;
            float4 a = x[0], b = x[1];
            sums[row] += fmaf(w[0], a.x, fmaf(w[1], a.y, fmaf(w[2], a.z, w[3] * a.w))) +
                         fmaf(w[4], b.x, fmaf(w[5], b.y, fmaf(w[6], b.z, w[7] * b.w)));
        }
    }
}

template <class F, int ROWS>
DEVICE void multiply_bytes(GroupAt at, const uint8_t *input, int row_bytes, int n_rows, float (&sums)[ROWS]) {
    Group w = F::unpack(at);
    UNROLLED_FOR (int row = 0; row < ROWS; row++) {
        if (row && row >= n_rows) break;
        const uint8_t *record = input + row * row_bytes + at.half * RECORD_BYTES;
        uint32_t x[8];
        UNROLLED_FOR (int i = 0; i < 2; i++) spread(((const uint4 *)record)[2 * at.quarter + i], x + 4 * i);
        GroupScale of_x = ((const GroupScale *)(record + RECORD_SCALES_AT))[at.quarter];
        constexpr int PIECES = F::SPLIT_SCALES ? 2 : 1;
        UNROLLED_FOR (int piece = 0; piece < PIECES; piece++) {
            int dot = 0;
            UNROLLED_FOR (int i = 4 * piece; i < 4 * piece + 8 / PIECES; i++) dot = dot4(w.quads[i], x[i], dot);
            float x_sum = F::SPLIT_SCALES ? of_x.half_sums[piece] : of_x.sum;
            float value = w.scales[piece] * (F::ZERO ? fmaf(-F::ZERO, x_sum, (float)dot) : (float)dot);
            if (F::HAS_MINIMUM) value = fmaf(-w.minimums[piece], x_sum, value);
            sums[row] = fmaf(value, of_x.scale, sums[row]);
        }
    }
}

/* One block's share of a product, for up to ROWS rows. Job (chunk * n_terms + term) * n_strips + strip is the chunk-th
 * along its strip. */
template <int ROWS>
struct NarrowBlock {
    const NarrowPlan &plan;
    const Product &product;
    const NarrowRouting &routed;
    int part, first_column; /* the block's first matrix, and where its results start in a row of the output */
    int first_strip, n_strips, chunk_jobs, n_jobs;
    int first_input, first_output, n_rows;
    int warp = shuffle(warp_index(), 0); /* which tells the compiler that the lanes agree */

    DEVICE explicit NarrowBlock(const NarrowArguments &a) : plan(a.plan), product(a.product), routed(a.routed) {
        int block = opaque(blockIdx.x);
        for (part = first_column = 0; block >= plan.part_blocks[part]; part++)
            block -= plan.part_blocks[part], first_column += product.parts[part].rows;
        first_strip = block * plan.block_strips;
        n_strips = min(plan.block_strips, ceil_div(product.parts[part].rows, STRIP_ROWS) - first_strip);
        chunk_jobs = plan.n_terms * n_strips, n_jobs = plan.strip_jobs * chunk_jobs;
        first_output = blockIdx.y * plan.block_rows;
        first_input =
            routed.mode == Routed::ROWS_TO_PAIRS ? blockIdx.y / routed.choice.used : blockIdx.y * plan.n_inputs;
        n_rows = ROWS == 1 ? 1 : min(plan.block_rows, plan.n_rows - first_output);
    }

    template <class T>
    static DEVICE T *shared(int offset) {
        return (T *)(shared_memory() + offset);
    }
    DEVICE NarrowHeader &header() const { return *shared<NarrowHeader>(0); }
    DEVICE bool sums_pairs() const { return ROWS == 1 && routed.mode == Routed::PAIRS_TO_ROWS; }
    DEVICE const Matrix &matrix_of(int term) const { return product.parts[product.gate ? term : part]; }

    DEVICE void list_jobs() const {
        ROLLED_FOR (int job = threadIdx.x; job < n_jobs; job += blockDim.x) {
            int tile = job / chunk_jobs * plan.job_tiles, term = job % chunk_jobs / n_strips;
            int n_tiles = min(plan.job_tiles, plan.strip_tiles - tile);
            const Matrix &m = matrix_of(term);
            shared<NarrowJob>(plan.jobs_at)[job] = {
                m.data + ((size_t)(first_strip + job % n_strips) * plan.strip_tiles + tile) * m.tile_bytes,
                (uint16_t)((sums_pairs() ? term * plan.panel_tiles : 0) + tile % plan.panel_tiles),
                (uint16_t)(n_tiles * m.tile_bytes),
                (uint8_t)m.type,
                (uint8_t)n_tiles,
                (uint8_t)term};
        }
        if constexpr (HAS_BULK_COPY) {
            for (int slot = threadIdx.x; slot < plan.slots; slot += blockDim.x) barrier_init(&header().barriers[slot]);
        }
    }

    /* These are read once a step, so they have left the cache. */
    DEVICE void prefetch_vectors() const {
        int first = threadIdx.x * (CACHE_LINE / sizeof(float)), stride = blockDim.x * (CACHE_LINE / sizeof(float));
        if (product.norm.weights) {
            ROLLED_FOR (int i = first; i < product.columns; i += stride) prefetch(product.norm.weights + i);
        }
        const float *bias = product.parts[part].biases;
        if (bias && first < n_strips * STRIP_ROWS) prefetch(bias + first_strip * STRIP_ROWS + first);
    }

    /* By the first warp. */
    DEVICE void find_experts() const {
        int lane = lane_index(), used = routed.choice.used, row = sums_pairs() ? blockIdx.y : blockIdx.y / used;
        int32_t *routing = header().routing, *stored = routed.routing + row * 2 * used;
        if (routed.choice.scores)
            choose_experts(routed.choice, row, routing);
        else if (lane < used)
            routing[lane] = stored[lane], routing[used + lane] = stored[used + lane];
        sync_warp();
        if (routed.choice.scores && !sums_pairs() && blockIdx.x == 0 && (int)blockIdx.y == row * used && lane < used)
            stored[lane] = routing[lane], stored[used + lane] = routing[used + lane];
        if (lane >= plan.n_terms) return;
        int expert = routed.held.index_of(routing[sums_pairs() ? lane : blockIdx.y - row * used]);
        int place = routed.wave.count ? NORIA_NONE : expert;
        ROLLED_FOR (int i = 0; i < routed.wave.count; i++)
            if (routed.wave.experts[i] == expert) place = routed.wave.places[i];
        header().term_offsets[lane] = place * matrix_of(lane).stride;
        header().term_experts[lane] = expert;
        if (lane == 0) header().absent = place == NORIA_NONE;
    }

    DEVICE void fetch(int index, int slot) const {
        if (index < n_jobs && (!HAS_BULK_COPY || lane_index() == 0)) {
            NarrowJob job = shared<NarrowJob>(plan.jobs_at)[index];
            const uint8_t *from = job.tiles + (routed.mode == Routed::NO ? 0 : header().term_offsets[job.term]);
            uint8_t *to = shared<uint8_t>(plan.ring_at + slot * plan.slot_bytes);
            if constexpr (HAS_BULK_COPY)
                bulk_copy(to, from, job.bytes, &header().barriers[slot]);
            else
                for (int at = 16 * lane_index(); at < job.bytes; at += 16 * WARP) copy_async(to + at, from + at, true);
        }
        if constexpr (!HAS_BULK_COPY) commit_copies();
    }

    /* Without bulk copies a warp has one slot or two, and a group of copies for each. */
    DEVICE void await_slot(int slot, int lap) const {
        if constexpr (HAS_BULK_COPY) {
            barrier_wait(&header().barriers[slot], lap & 1);
        } else {
            warp + warp_count() < plan.slots ? wait_copies<1>() : wait_copies<0>();
            sync_warp();
        }
    }

    DEVICE void stage_tile(Octet octet, const Octet &factors, int input, int first_tile, int tile) const {
        uint8_t *out =
            shared<uint8_t>(plan.inputs_at + (input * plan.panel_tiles + tile - first_tile) * plan.input_bytes);
        float squares = product.norm.weights ? weigh_octet(octet, factors) : 0;
        if (plan.floats_at) quantise_octet(octet, out);
        if (plan.input_bytes > plan.floats_at) {
            const float *v = octet.values;
            float4 *floats =
                (float4 *)(out + plan.floats_at + lane_index() / 4 * FLOAT_GROUP_BYTES) + lane_index() % 4 * 2;
            floats[0] = {v[0], v[1], v[2], v[3]}, floats[1] = {v[4], v[5], v[6], v[7]};
        }
        if (product.norm.weights) {
            squares = lanes_sum(squares);
            if (lane_index() == 0) shared<float>(plan.squares_at)[input * plan.strip_tiles + tile] = squares;
        }
    }

    /* Everything waits for this, so a warp loads each tile before it needs it. */
    DEVICE void stage_panel(int first_tile) const {
        int end = min(first_tile + plan.panel_tiles, plan.strip_tiles), stride = 1 << plan.input_warps_log;
        int n_inputs = ROWS == 1 ? plan.n_inputs : n_rows, columns = product.columns;
        int aligned_columns = columns % 8 ? 0 : min(columns, end * TILE_COLUMNS);
        ROLLED_FOR (int input = warp >> plan.input_warps_log; input < n_inputs;
                    input += warp_count() >> plan.input_warps_log) {
            const float *row = product.input + (size_t)(first_input + input) * columns;
            int tile = first_tile + (warp & (stride - 1));
            Octet current = load_aligned_octet(row, aligned_columns, tile);
            ROLLED_FOR (; tile < end; tile += stride) {
                Octet next = load_aligned_octet(row, aligned_columns, tile + stride);
                Octet factors = product.norm.weights ? load_octet(product.norm.weights, columns, tile) : Octet{};
                stage_tile(aligned_columns ? current : load_octet(row, columns, tile), factors, input, first_tile,
                           tile);
                current = next;
            }
        }
    }

    DEVICE void run_job(int index, int slot, int lap) const {
        NarrowJob job = shared<NarrowJob>(plan.jobs_at)[index];
        /* Neighbouring lanes take the same columns, which lets shared memory serve them both at once. */
        int lane = opaque(lane_index()), row = (lane >> 2 & 6) | (lane & 1), quarter = lane >> 1 & 3;
        const uint8_t *tile = shared<uint8_t>(plan.ring_at + slot * plan.slot_bytes);
        const uint8_t *input = shared<uint8_t>(plan.inputs_at + job.input_tile * plan.input_bytes);
        int row_bytes = plan.panel_tiles * plan.input_bytes;
        float sums[ROWS] = {};
        await_slot(slot, lap);
        with_format(job.type, [&](auto format) {
            using F = decltype(format);
            constexpr int HALVES_AT_ONCE = ROWS == 1 && !F::IS_FLOAT ? 2 : 1;
            ROLLED_FOR (int first = 0; first < 2 * job.n_tiles; first += HALVES_AT_ONCE) {
                UNROLLED_FOR (int i = 0; i < HALVES_AT_ONCE; i++) {
                    GroupAt at = {tile + (first >> 1) * F::TILE_BYTES, row, HALVES_AT_ONCE == 2 ? i : first & 1,
                                  quarter};
                    const uint8_t *x = input + (first >> 1) * plan.input_bytes;
                    if constexpr (F::IS_FLOAT)
                        multiply_floats<F>(at, x + plan.floats_at, row_bytes, n_rows, sums);
                    else
                        multiply_bytes<F>(at, x, row_bytes, n_rows, sums);
                }
            }
        });
        sync_warp();
        fetch(index + plan.slots, slot);
        UNROLLED_FOR (int i = 0; i < ROWS; i++) {
            if (i && i >= n_rows) break;
            sums[i] += shuffle_xor(sums[i], 2);
            sums[i] += shuffle_xor(sums[i], 4);
            if (quarter == 0) shared<float>(plan.sums_at)[(i * n_jobs + index) * STRIP_ROWS + row] = sums[i];
        }
    }

    /* Item row * n_strips * STRIP_ROWS + i is the block's i-th result for that row. Null for padding. */
    DEVICE float *output_of(int item) const {
        int row = ROWS == 1 ? 0 : item / (n_strips * STRIP_ROWS), i = item - row * n_strips * STRIP_ROWS;
        int column = first_strip * STRIP_ROWS + i;
        if (row >= n_rows || i >= n_strips * STRIP_ROWS || column >= product.parts[part].rows) return nullptr;
        return product.output + (size_t)(first_output + row) * product.width + first_column + column;
    }

    DEVICE float result_of(int item, float before) const {
        int row = ROWS == 1 ? 0 : item / (n_strips * STRIP_ROWS), i = item - row * n_strips * STRIP_ROWS;
        auto sum_of = [&](int term) {
            const float *sums = shared<float>(plan.sums_at) + (row * n_jobs + term * n_strips) * STRIP_ROWS + i;
            float sum = 0;
            for (int chunk = 0; chunk < plan.strip_jobs; chunk++) sum += sums[chunk * chunk_jobs * STRIP_ROWS];
            return sum;
        };
        float factor = 1;
        if (product.norm.weights) {
            float squares = 0;
            for (int tile = 0; tile < plan.strip_tiles; tile++)
                squares += shared<float>(plan.squares_at)[row * plan.strip_tiles + tile];
            factor = inverse_rms(squares, product.columns, product.norm.epsilon);
        }
        auto value_of = [&](int term) {
            const Matrix &m = matrix_of(term);
            int expert = ROWS == 1 && routed.mode != Routed::NO ? header().term_experts[term] : 0;
            return fmaf(sum_of(term), factor * m.factor(expert), m.bias(expert, first_strip * STRIP_ROWS + i));
        };
        if (sums_pairs()) {
            for (int term = 0; term < plan.n_terms; term++)
                before = add_expert(before, value_of(term), product.scale, header().routing[plan.n_terms + term]);
            return before;
        }
        float value = value_of(0);
        if (product.gate) value = apply_gate(product.gate, product.limit, value, value_of(1));
        return fmaf(product.scale * product.share(first_output + row), value, before);
    }

    /* `before` is what the thread's first output held. */
    DEVICE void write_results(float before) const {
        int first = opaque(threadIdx.x);
        ROLLED_FOR (int item = first; item < n_rows * n_strips * STRIP_ROWS; item += blockDim.x) {
            float *output = output_of(item);
            if (!output) continue;
            if (product.accumulate && item != first) before = *output;
            *output = result_of(item, before);
        }
    }
};

template <int ROWS>
__global__ void __launch_bounds__(NARROW_MOST_WARPS *WARP, ROWS == 1 ? 2 : 1)
    multiply_narrow(NarrowArguments arguments) {
    const NarrowArguments &a = in_place(arguments);
    const NarrowPlan &plan = a.plan;
    bool routed = ROWS == 1 && a.routed.mode != Routed::NO;
    if (!routed) release_dependents();
    NarrowBlock<ROWS> block(a);
    block.list_jobs();
    block.prefetch_vectors();
    if (routed) {
        /* A routed kernel releases the next only once the routing is complete, so the next need not wait to read it. */
        if (!block.sums_pairs()) await_dependencies();
        if (block.warp == 0) block.find_experts();
    }
    __syncthreads();
    if (routed && block.header().absent) return;
    ROLLED_FOR (int slot = block.warp; slot < plan.slots; slot += warp_count()) block.fetch(slot, slot);
    if (routed) release_dependents();
    float *first_output = a.product.accumulate ? block.output_of(threadIdx.x) : nullptr;

    await_dependencies();
    float before = first_output ? *first_output : 0;
    int job = block.warp, slot = job, lap = 0;
    ROLLED_FOR (int tile = 0, end = 0; tile < plan.strip_tiles; tile += plan.panel_tiles) {
        end = min(block.n_jobs, end + plan.panel_jobs * block.chunk_jobs);
        block.stage_panel(tile);
        __syncthreads();
        ROLLED_FOR (; job < end; job += warp_count()) {
            block.run_job(job, slot, lap);
            slot += warp_count();
            if (slot >= plan.slots) slot = block.warp, lap++;
        }
        __syncthreads();
    }

    NarrowBlock<ROWS>(a).write_results(before); /* built again, to leave the loop above its registers */
}

}  // namespace

void narrow_product(Queue &queue, const Product &product, int n_rows, const NarrowRouting &routed) {
    NarrowPlan plan = plan_narrow(queue.card, product, n_rows, routed);
    auto kernel = plan.block_rows == 1 ? multiply_narrow<1> : multiply_narrow<NARROW_BLOCK_ROWS>;
    queue.launch(kernel, plan.grid, plan.warps * WARP, plan.shared_bytes, {plan, product, routed});
}
