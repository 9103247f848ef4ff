/* noria_blend. A block takes values that are normalised together, or without a norm any piece of a row. */
#include "curves.h"
#include "runner.h"

namespace {

constexpr int THREADS = 256, PIECE_VALUES = 4 * THREADS;

struct BlendArguments {
    noria_blend how;
    const float *input, *norm_weights, *bias, *factors;
    float *output;
    int width, piece, factors_width;
};

DEVICE float block_sum(float value) {
    float *of_warps = (float *)shared_memory();
    value = lanes_sum(value);
    __syncthreads();
    if (lane_index() == 0) of_warps[warp_index()] = value;
    __syncthreads();
    return lanes_sum(lane_index() < THREADS / WARP ? of_warps[lane_index()] : 0.0f);
}

DEVICE float apply_curve(noria_curve curve, float x) {
    if (curve == NORIA_CURVE_SILU) return apply_gate(NORIA_SILU, 0, x, 1);
    if (curve == NORIA_CURVE_GELU) return apply_gate(NORIA_GELU, 0, x, 1);
    if (curve == NORIA_CURVE_EXACT_GELU) return 0.5f * x * (1 + erff(0.70710678f * x));
    return curve == NORIA_CURVE_TANH ? tanhf(x) : x;
}

__global__ void __launch_bounds__(THREADS) blend_piece(BlendArguments a) {
    release_dependents();
    await_dependencies();
    int first = blockIdx.y * a.piece, count = min(a.piece, a.width - first);
    size_t start = (size_t)blockIdx.x * a.width + first;
    const float *input = a.input + start;
    float mean = 0, squares = 0, factor = 1;
    if (a.norm_weights && a.how.centred) {
        for (int i = threadIdx.x; i < count; i += THREADS) mean += input[i];
        mean = block_sum(mean) / count;
    }
    if (a.norm_weights) {
        for (int i = threadIdx.x; i < count; i += THREADS) squares = fmaf(input[i] - mean, input[i] - mean, squares);
        factor = inverse_rms(block_sum(squares), count, a.how.norm.epsilon);
    }
    for (int i = threadIdx.x; i < count; i += THREADS) {
        float x = a.norm_weights ? (input[i] - mean) * factor * a.norm_weights[i] : input[i];
        if (a.bias) x += a.bias[first + i];
        x = a.how.scale * apply_curve(a.how.curve, a.how.slope * x);
        if (a.factors) x *= a.factors[(size_t)blockIdx.x * a.factors_width + a.how.first_factor + first + i];
        a.output[start + i] = a.how.keep ? fmaf(a.how.keep, a.output[start + i], x) : x;
    }
}

}  // namespace

void Runner::blend(const noria_op &op, tile rows) {
    const noria_blend &how = op.blend;
    BlendArguments a = {
        how,     buffers.at(op.input, rows),  weights.vector(how.norm.weight),  weights.vector(how.bias),
        nullptr, buffers.at(op.output, rows), program_.buffers[op.input].width, PIECE_VALUES,
        0};
    if (a.norm_weights) a.piece = program_.weights[how.norm.weight].columns;
    if (how.factors != NORIA_NONE)
        a.factors = buffers.at(how.factors, rows), a.factors_width = program_.buffers[how.factors].width;
    queue.launch(blend_piece, dim3(rows_in(op.output, rows), ceil_div(a.width, a.piece)), THREADS, WARP * sizeof(float),
                 a);
}
