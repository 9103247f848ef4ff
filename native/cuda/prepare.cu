/* A wide product's input: normalised, and rounded to halves or to int8. */
#include "activations.h"
#include "kernels.h"

namespace {

constexpr int MOST_WARPS = 8;

struct PrepareArguments {
    const float *input;
    int columns, n_rows;
    Norm norm;
    Prepared out;
    const int32_t *bounds[2];
    bool halves;
};

/* In wide.cu a lane feeds a whole group of weights to eight products, two pairs of values to each. The input's pairs
 * are put in the order that this gives to the columns. */
DEVICE void store_halves(const Octet &octet, float scale, uint32_t *tile) {
    int group = lane_index() / 4;
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        int pair = lane_index() % 4 * 4 + i;
        tile[group / 4 * 64 + 4 * pair + group % 4] =
            pack_halves(scale * octet.values[2 * i], scale * octet.values[2 * i + 1]);
    }
}

DEVICE void prepare_row(const PrepareArguments &a, size_t row) {
    const float *input = a.input + row * a.columns;
    uint8_t *out = a.out.rows + row * Prepared::row_bytes(a.columns);
    int n_tiles = ceil_div(a.columns, TILE_COLUMNS), peak = 0;
    float squares = 0;
    for (int tile = warp_index(); tile < n_tiles; tile += warp_count()) {
        Octet octet = load_octet(input, a.columns, tile);
        if (a.norm.weights) squares += weigh_octet(octet, load_octet(a.norm.weights, a.columns, tile));
        if (a.halves)
            peak = max(peak, peak_bits(octet));
        else
            quantise_octet(octet, out + tile * 2 * RECORD_BYTES);
    }
    uint2 *of_warps = (uint2 *)shared_memory(), own = {warp_max(peak), __float_as_uint(lanes_sum(squares))};
    if (lane_index() == 0) of_warps[warp_index()] = own;
    __syncthreads();
    squares = 0;
    for (int warp = 0; warp < warp_count(); warp++)
        peak = max(peak, (int)of_warps[warp].x), squares += __uint_as_float(of_warps[warp].y);
    __syncthreads();

    float factor = a.norm.weights ? inverse_rms(squares, a.columns, a.norm.epsilon) : 1;
    if (a.halves) {
        /* A power of two brings the row's peak near 2^13, so that no row is too large or too small for halves. */
        int shift = min(max(peak >> 23, 20), 254) - 127 - 13;
        factor *= __int_as_float((127 + shift) << 23);
        for (int tile = warp_index(); tile < n_tiles; tile += warp_count()) {
            Octet octet = load_octet(input, a.columns, tile);
            if (a.norm.weights) weigh_octet(octet, load_octet(a.norm.weights, a.columns, tile));
            store_halves(octet, __int_as_float((127 - shift) << 23), (uint32_t *)out + tile * TILE_COLUMNS / 2);
        }
    }
    if (threadIdx.x == 0) a.out.factors[row] = factor;
}

__global__ void prepare(PrepareArguments a) {
    release_dependents();
    await_dependencies();
    int first = a.bounds[0] ? *a.bounds[0] : 0, end = a.bounds[1] ? *a.bounds[1] : a.n_rows;
    for (int row = first + blockIdx.x; row < end; row += gridDim.x) prepare_row(a, row);
}

}  // namespace

void prepare_rows(Queue &queue, const Product &product, int n_rows, Prepared out, const int32_t *const (&bounds)[2]) {
    int warps = std::min(ceil_div(product.columns, TILE_COLUMNS), MOST_WARPS);
    bool halves = multiplies_halves(queue.card, product);
    queue.launch(prepare, n_rows, warps * WARP, warps * sizeof(uint2),
                 {product.input, product.columns, n_rows, product.norm, out, {bounds[0], bounds[1]}, halves});
}
