/* Products of many rows. A warp owns two strips: neighbours, or the same strip of a gate's two matrices. A step takes
 * half a tile of each straight from device memory, one group to a lane, while the block stages those columns of its
 * input rows. The Method, from wide_halves.h or wide_bytes.h, multiplies them. */
#include "kernels.h"
#include "wide_bytes.h"
#include "wide_halves.h"

namespace {

constexpr int PREFETCHED_TILES = 2;

struct WideArguments {
    Product product;
    Prepared input;
    int n_rows, part_blocks[NORIA_MAX_PARTS];
    WideRouting routed;
};

struct Strip {
    const uint8_t *tiles;
    int type, tile_bytes;
};

struct alignas(8) RowResult {
    float factor;
    int row; /* of the output; NORIA_NONE past the last */
};

template <class Method>
struct WideBlock {
    static constexpr int WARPS = Method::WARPS, THREADS = WARPS * WARP;
    static constexpr int ROWS = Method::ROWS, COPIERS = 16, COPIES = ROWS * COPIERS / THREADS;
    using Sums = float[ROWS / 8][4];

    const WideArguments &a;
    Strip strips[2];
    int part = 0, block, first_column = 0, n_tiles; /* the block counts from the part's first */

    DEVICE WideBlock(const WideArguments &a, int place) : a(a), n_tiles(ceil_div(a.product.columns, TILE_COLUMNS)) {
        for (block = blockIdx.y; block >= a.part_blocks[part]; part++)
            block -= a.part_blocks[part], first_column += a.product.parts[part].rows;
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            const Matrix &m = matrix_of(i);
            size_t first_tile = (size_t)min(strip_of(i), (m.rows - 1) / STRIP_ROWS) * n_tiles;
            strips[i] = {m.data + place * m.stride + first_tile * m.tile_bytes, m.type, m.tile_bytes};
        }
    }

    DEVICE const Matrix &matrix_of(int i) const { return a.product.parts[a.product.gate ? i : part]; }
    /* It may lie past the matrix's end. */
    DEVICE int strip_of(int i) const {
        int warp = block * WARPS + warp_index();
        return a.product.gate ? warp : 2 * warp + i;
    }

    DEVICE int input_row(int row) const {
        const Grouping &g = a.routed.grouping;
        return a.routed.mode == Routed::ROWS_TO_PAIRS ? g.pairs[row] / g.used : row;
    }

    /* Each half of the warp takes one strip. */
    DEVICE void prefetch_tile(int tile) const {
        if (tile >= n_tiles) return;
        int lane = opaque(lane_index()), bytes = lane < 16 ? strips[0].tile_bytes : strips[1].tile_bytes;
        const uint8_t *first = (lane < 16 ? strips[0].tiles : strips[1].tiles) + tile * bytes;
        ROLLED_FOR (int at = (lane & 15) * CACHE_LINE; at < bytes; at += 16 * CACHE_LINE) prefetch(first + at);
    }

    /* Both strips are unpacked together, so that their loads overlap. Those of two types take a turn each. */
    DEVICE void unpack(int step, typename Method::Weights (&weights)[2]) const {
        auto tile_of = [&](const Strip &s) { return s.tiles + (step >> 1) * s.tile_bytes; };
        bool mixed = strips[0].type != strips[1].type;
        typename Method::Weights first;
        ROLLED_FOR (int turn = 0; turn <= mixed; turn++) {
            const uint8_t *tiles[2] = {turn ? tile_of(strips[1]) : tile_of(strips[0]),
                                       turn == mixed ? tile_of(strips[1]) : tile_of(strips[0])};
            int lane = opaque(lane_index()); /* or every type would keep its offsets in registers */
            auto group_in = [&](const uint8_t *tile) { return GroupAt{tile, lane >> 2, step & 1, lane & 3}; };
            Method::unpack(turn ? strips[1].type : strips[0].type, group_in(tiles[0]), group_in(tiles[1]), first,
                           weights[1]);
            if (turn == 0) weights[0] = first;
        }
    }

    DEVICE void multiply(int first_row, int end_row, Sums &sums) const {
        int n_steps = 2 * n_tiles;
        uint32_t sources[COPIES]; /* past the end, the last row again */
        UNROLLED_FOR (int i = 0; i < COPIES; i++) {
            int row = first_row + threadIdx.x / COPIERS + i * (THREADS / COPIERS);
            sources[i] = input_row(min(row, end_row - 1));
        }
        uint32_t row_bytes = Prepared::row_bytes(a.product.columns);
        auto stage_of = [](unsigned step) { return shared_memory() + step % Method::STAGES * Method::STAGE_BYTES; };
        auto stage = [&](int step) {
            unsigned thread = opaque(threadIdx.x), chunk = thread % COPIERS;
            const uint8_t *column = a.input.rows + step * Method::STEP_BYTES + 16 * chunk;
            uint8_t *first = stage_of(step) + Method::chunk_at(thread / COPIERS, chunk);
            if (step < n_steps && 16 * chunk < Method::STEP_BYTES) {
                UNROLLED_FOR (int i = 0; i < COPIES; i++)
                    copy_async(first + Method::chunk_at(i * (THREADS / COPIERS), 0),
                               column + (size_t)sources[i] * row_bytes, true);
            }
            commit_copies();
        };

        uint8_t *own = shared_memory() + Method::STAGES * Method::STAGE_BYTES + warp_index() * Method::WARP_BYTES;
        Method method;
        ROLLED_FOR (int step = 0; step < Method::STAGES - 1; step++) stage(step);
        ROLLED_FOR (int step = 0; step < n_steps; step++) {
            if (step % 2 == 0) prefetch_tile(step / 2 + PREFETCHED_TILES);
            typename Method::Weights weights[2];
            unpack(step, weights);
            method.settle(sums);
            method.take(weights, sums, own);
            wait_copies<Method::STAGES - 2>();
            method.publish();
            __syncthreads();
            method.multiply(sums, stage_of(step), own);
            stage(step + Method::STAGES - 1);
        }
        method.settle(sums);
        __syncthreads();
    }

    /* What thread i knows of the i-th row's results. */
    DEVICE RowResult result_of(int row, int end_row) const {
        if (threadIdx.x >= ROWS || row >= end_row) return {0, NORIA_NONE};
        return {a.input.factors[input_row(row)] * a.product.share(row),
                a.routed.mode == Routed::PAIRS_TO_PAIRS ? a.routed.grouping.pairs[row] : row};
    }

    DEVICE void write(int expert, RowResult own, Sums &sums) const {
        const Product &product = a.product;
        if (threadIdx.x < ROWS) ((RowResult *)shared_memory())[threadIdx.x] = own;
        __syncthreads();
        int lane = opaque(lane_index()), columns[2];
        float biases[2], factors[2];
        bool writes[2];
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            int row = strip_of(r) * STRIP_ROWS + (lane >> 2);
            writes[r] = row < matrix_of(r).rows && !(r && product.gate);
            biases[r] = row < matrix_of(r).rows ? matrix_of(r).bias(expert, row) : 0;
            factors[r] = matrix_of(r).factor(expert);
            columns[r] = first_column + row;
        }
        const RowResult *results = (const RowResult *)shared_memory() + (lane & 3) * 2;
        /* A batch's loads come before its stores, or each would wait for the store before it. */
        constexpr int BATCH = 8;
        UNROLLED_FOR (int first = 0; first < ROWS / 4; first += BATCH) {
            float *rows[BATCH], values[BATCH][2];
            UNROLLED_FOR (int i = 0, n = first; i < BATCH; i++, n++) {
                RowResult result = results[n / 2 * 8 + n % 2];
                rows[i] = result.row == NORIA_NONE ? nullptr : product.output + (size_t)result.row * product.width;
                UNROLLED_FOR (int r = 0; r < 2; r++)
                    values[i][r] = fmaf(sums[n / 2][2 * r + n % 2], result.factor * factors[r], biases[r]);
            }
            if (product.gate) {
                UNROLLED_FOR (int i = 0; i < BATCH; i++)
                    values[i][0] = apply_gate(product.gate, product.limit, values[i][0], values[i][1]);
            }
            UNROLLED_FOR (int n = 0; n < 2 * BATCH; n++) {
                float before = product.accumulate && rows[n / 2] && writes[n % 2] ? rows[n / 2][columns[n % 2]] : 0;
                values[n / 2][n % 2] = fmaf(product.scale, values[n / 2][n % 2], before);
            }
            UNROLLED_FOR (int n = 0; n < 2 * BATCH; n++)
                if (rows[n / 2] && writes[n % 2]) rows[n / 2][columns[n % 2]] = values[n / 2][n % 2];
        }
        __syncthreads();
    }
};

/* Blocks that share weights are neighbours in x, so that they run together. z picks the expert. */
template <class Method>
__global__ void __launch_bounds__(Method::WARPS *WARP, Method::WARPS < 8 ? 3 : 1)
    multiply_wide(WideArguments arguments) {
    if constexpr (Method::COMPILED) {
        const WideArguments &a = in_place(arguments);
        release_dependents();
        const Wave &wave = a.routed.wave;
        int expert = wave.count ? wave.experts[blockIdx.z] : blockIdx.z, first = 0, end = a.n_rows;
        WideBlock<Method> block(a, wave.count ? wave.places[blockIdx.z] : expert);
        await_dependencies();
        if (a.routed.mode != Routed::NO)
            first = a.routed.grouping.starts[expert], end = a.routed.grouping.starts[expert + 1];
        ROLLED_FOR (first += blockIdx.x * Method::ROWS; first < end; first += gridDim.x * Method::ROWS) {
            ROLLED_FOR (int tile = 1; tile < PREFETCHED_TILES; tile++) block.prefetch_tile(tile);
            float sums[Method::ROWS / 8][4] = {};
            RowResult own = block.result_of(first + threadIdx.x, end);
            block.multiply(first, end, sums);
            block.write(expert, own, sums);
        }
    }
}

template <class Method>
void launch_wide(Queue &queue, WideArguments arguments, int experts, int rows) {
    const Product &product = arguments.product;
    dim3 grid(ceil_div(rows, Method::ROWS), 0, experts);
    for (int i = 0; i < (product.gate ? 1 : product.n_parts); i++)
        grid.y += arguments.part_blocks[i] =
            ceil_div(product.parts[i].rows, Method::WARPS * STRIP_ROWS * (product.gate ? 1 : 2));
    size_t shared_bytes = Method::STAGES * Method::STAGE_BYTES + Method::WARPS * Method::WARP_BYTES;
    queue.launch(multiply_wide<Method>, grid, Method::WARPS * WARP, shared_bytes, arguments);
}

}  // namespace

void wide_product(Queue &queue, const Product &product, Prepared input, int n_rows, const WideRouting &routed) {
    WideArguments arguments = {product, input, n_rows, {}, routed};
    /* Blocks are launched for twice an expert's fair share of the rows, and loop where it has more. */
    int experts = 1, typical = n_rows, most = n_rows;
    if (routed.mode != Routed::NO) {
        experts = routed.wave.count ? routed.wave.count : routed.grouping.held.count;
        typical = ceil_div(n_rows * routed.grouping.used, routed.grouping.held.count);
        most = std::min(n_rows, 2 * typical);
    }

    const Card &card = queue.card;
    if (!multiplies_halves(card, product)) return launch_wide<ByteProduct<64>>(queue, arguments, experts, most);
    if (!card.group_mma) return launch_wide<HalfProduct<64, false>>(queue, arguments, experts, most);
    size_t large_blocks = (size_t)ceil_div(typical, 128) * ceil_div(product.width, product.gate ? 64 : 128) * experts;
    bool fills_card = 3 * large_blocks > (size_t)card.multiprocessors;
    if (typical > 48 && fills_card) return launch_wide<HalfProduct<128, true>>(queue, arguments, experts, most);
    launch_wide<HalfProduct<32, true>>(queue, arguments, experts, most);
}
