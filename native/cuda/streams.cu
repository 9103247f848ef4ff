/* noria_streams. */
#include "runner.h"
#include "warp.h"
/* After the platform's header. */
#include "streams.h"

namespace {

constexpr int THREADS = 256, PIECE_VALUES = 4 * THREADS;

struct StreamsArguments {
    noria_streams op;
    const float *input, *mixes, *bases, *scales;
    float *output;
    int width, mixes_width; /* the first is one stream's */
};

__global__ void __launch_bounds__(THREADS) mix_streams(StreamsArguments a) {
    release_dependents();
    await_dependencies();
    size_t row = blockIdx.x;
    stream_weights &w = *(stream_weights *)shared_memory();
    if (threadIdx.x == 0)
        w = weigh_streams(&a.op, a.mixes ? a.mixes + row * a.mixes_width : nullptr, a.bases, a.scales);
    __syncthreads();
    int n_out = a.op.collapse ? 1 : a.op.count, n_streams = a.mixes ? a.op.count : 0;
    const float *streams = (a.op.collapse ? a.input : a.output) + row * a.op.count * a.width;
    int first = blockIdx.y * PIECE_VALUES, end = min(first + PIECE_VALUES, a.width);
    for (int at = first + threadIdx.x; at < end; at += THREADS) {
        float values[NORIA_MAX_STREAMS + 1];
        UNROLLED_FOR (int i = 0; i < NORIA_MAX_STREAMS; i++) values[i] = i < n_streams ? streams[i * a.width + at] : 0;
        values[NORIA_MAX_STREAMS] = a.op.collapse ? 0 : a.input[row * a.width + at];
        for (int j = 0; j < n_out; j++) {
            float sum = 0;
            UNROLLED_FOR (int i = 0; i <= NORIA_MAX_STREAMS; i++) sum = fmaf(values[i], w.of[j][i], sum);
            a.output[(row * n_out + j) * a.width + at] = sum;
        }
    }
}

}  // namespace

void Runner::streams(const noria_op &op, tile rows) {
    const noria_streams &s = op.streams;
    StreamsArguments a = {s,
                          buffers.at(op.input, rows),
                          nullptr,
                          weights.vector(s.bases),
                          weights.vector(s.scales),
                          buffers.at(op.output, rows),
                          program_.buffers[s.collapse ? op.output : op.input].width,
                          0};
    if (s.mixes != NORIA_NONE) a.mixes = buffers.at(s.mixes, rows), a.mixes_width = program_.buffers[s.mixes].width;
    queue.launch(mix_streams, dim3(rows_in(op.output, rows), ceil_div(a.width, PIECE_VALUES)), THREADS,
                 sizeof(stream_weights), a);
}
