/* The delta rule and the decaying sum. They go token by token, so a row's result is the same in any step. */
#include "curves.h"
#include "runner.h"
/* After the platform's header, which makes its functions fit for the device. */
#include "delta_rule.h"

namespace {

/* A block holds COLUMNS columns of one head's matrix in registers. SLICES adjacent threads share a column's rows. */
constexpr int COLUMNS = 16, SLICES = 16, THREADS = COLUMNS * SLICES, WARPS = THREADS / WARP;
constexpr int MOST_OWN_ROWS = NORIA_MAX_DELTA_SIZE / SLICES;

struct DeltaArguments {
    delta_work work;
    SlotRuns runs;
};

/* With these, a token's update is: change = written - S^T read; S = decay S + key change^T; result = S^T query. */
struct Token {
    float *query, *key, *decay, *read, *written;

    static HOST_DEVICE int floats(int key_size) { return 4 * key_size + COLUMNS; }
    DEVICE Token(int index, int key_size)
        : query((float *)shared_memory() + index * floats(key_size)),
          key(query + key_size),
          decay(key + key_size),
          read(decay + key_size),
          written(read + key_size) {}
};

struct Head {
    const delta_work &work;
    const slot_run &run;
    int key_head, member, index;

    DEVICE const float *at(const delta_columns &columns, int position) const {
        return head_at(&columns, &run, key_head, member, position);
    }

    DEVICE float convolve(const delta_columns &columns, const float *taps, int head, int size, int channel,
                          int position) const {
        const int tail = run.state.tail;
        float sum = 0;
        for (int age = min(position, tail); age >= 0; age--)
            sum = fmaf(taps[((size_t)head * (tail + 1) + tail - age) * size + channel],
                       at(columns, position - age)[channel], sum);
        return sum * sigmoid(sum);
    }

    /* By one warp. */
    DEVICE void prepare(const Token &t, int position, int first_column) const {
        const noria_delta_rule &rule = work.rule;
        float query_squares = 0, key_squares = 0;
        for (int i = lane_index(); i < rule.key_size; i += WARP) {
            float query = t.query[i] = convolve(work.queries, work.query_taps, key_head, rule.key_size, i, position);
            float key = t.key[i] = convolve(work.keys, work.key_taps, key_head, rule.key_size, i, position);
            query_squares = fmaf(query, query, query_squares), key_squares = fmaf(key, key, key_squares);
        }
        float query_scale = rsqrtf((lanes_sum(query_squares) + DELTA_LENGTH_EPSILON) * rule.key_size);
        float key_scale = rsqrtf(lanes_sum(key_squares) + DELTA_LENGTH_EPSILON);
        for (int i = lane_index(); i < rule.key_size; i += WARP) {
            int channel = rule.per_channel ? i : 0, own = rule.per_channel ? key_head * rule.key_size + i : index;
            t.query[i] *= query_scale, t.key[i] *= key_scale;
            t.decay[i] =
                exponential(work.rates[own] * softplus(at(work.decays, position)[channel] + work.decay_biases[own]));
            t.read[i] = t.key[i] * t.decay[i] * sigmoid(at(work.erases, position)[channel]);
        }
        if (lane_index() >= COLUMNS) return;
        int column = first_column + lane_index();
        t.written[lane_index()] = convolve(work.values, work.value_taps, index, rule.value_size, column, position) *
                                  sigmoid(at(work.writes, position)[rule.per_channel ? column : 0]);
    }
};

/* Leaves S^T q in the output. */
__global__ void __launch_bounds__(THREADS) update_columns(DeltaArguments arguments) {
    const DeltaArguments &a = in_place(arguments);
    release_dependents();
    await_dependencies();
    const slot_run run = a.runs[blockIdx.z];
    if (!run.n_rows) return;
    const noria_delta_rule &rule = a.work.rule;
    const int key_head = blockIdx.x / rule.members, member = blockIdx.x % rule.members;
    const Head head = {a.work, run, key_head, member, value_head(&rule, key_head, member)};
    const int slice = threadIdx.x % SLICES, column = threadIdx.x / SLICES, first_column = blockIdx.y * COLUMNS;
    const int own_rows = rule.key_size / SLICES, end = run.position + run.n_rows;
    const size_t start = ((size_t)blockIdx.x * rule.value_size + first_column) * rule.key_size + threadIdx.x;

    float matrix[MOST_OWN_ROWS];
    UNROLLED_FOR (int i = 0; i < MOST_OWN_ROWS; i++)
        matrix[i] = i < own_rows && run.settled_before ? run.source[start + i * THREADS] : 0;
    for (int position = run.settled_before;; position++) {
        if (position == run.settled_after && settles(&run)) {
            UNROLLED_FOR (int i = 0; i < MOST_OWN_ROWS; i++)
                if (i < own_rows) run.target[start + i * THREADS] = matrix[i];
        }
        if (position == end) break;
        int turn = (position - run.settled_before) % WARPS;
        if (turn == 0) {
            __syncthreads();
            if (position + warp_index() < end)
                head.prepare(Token(warp_index(), rule.key_size), position + warp_index(), first_column);
            __syncthreads();
        }
        const Token t(turn, rule.key_size);
        float found = 0, result = 0;
        UNROLLED_FOR (int i = 0; i < MOST_OWN_ROWS; i++)
            if (i < own_rows) found = fmaf(matrix[i], t.read[i * SLICES + slice], found);
        float change = t.written[column] - lanes_sum<SLICES>(found);
        UNROLLED_FOR (int i = 0; i < MOST_OWN_ROWS; i++) {
            if (i >= own_rows) continue;
            matrix[i] = fmaf(t.key[i * SLICES + slice], change, t.decay[i * SLICES + slice] * matrix[i]);
            result = fmaf(matrix[i], t.query[i * SLICES + slice], result);
        }
        if (position < run.position) continue;
        result = lanes_sum<SLICES>(result);
        size_t row = run.first_row + position - run.position;
        if (slice == 0)
            a.work.output[(row * gridDim.x + head.index) * rule.value_size + first_column + column] = result;
    }
}

/* A warp normalises and gates one head of one row. */
__global__ void __launch_bounds__(THREADS) gate_heads(delta_work work) {
    release_dependents();
    await_dependencies();
    const noria_delta_rule &rule = work.rule;
    const int heads = rule.key_heads * rule.members, own = blockIdx.y * WARPS + warp_index();
    if (own >= heads) return;
    const int key_head = own / rule.members, member = own % rule.members;
    float *values = work.output + ((size_t)blockIdx.x * heads + value_head(&rule, key_head, member)) * rule.value_size;
    const float *gates = head_in_row(&work.gates, key_head, member, blockIdx.x);
    float squares = 0;
    for (int i = lane_index(); i < rule.value_size; i += WARP) squares = fmaf(values[i], values[i], squares);
    float factor = inverse_rms(lanes_sum(squares), rule.value_size, rule.norm.epsilon);
    for (int i = lane_index(); i < rule.value_size; i += WARP)
        values[i] *= factor * work.norm_weight[i] * sigmoid(gates[i]) * (rule.silu_gate ? gates[i] : 1);
}

struct SumArguments {
    SlotRuns runs;
    const float *decays, *input;
    float *output;
};

__global__ void sum_channels(SumArguments a) {
    release_dependents();
    await_dependencies();
    const slot_run run = a.runs[blockIdx.y];
    const int width = run.state.values, channel = blockIdx.x * THREADS + threadIdx.x;
    if (!run.n_rows || channel >= width) return;
    float decay = a.decays[channel], sum = run.settled_before ? run.source[channel] : 0;
    for (int position = run.settled_before;; position++) {
        if (position == run.settled_after && settles(&run)) run.target[channel] = sum;
        if (position == run.position + run.n_rows) break;
        bool is_new = position >= run.position;
        size_t row = run.first_row + position - run.position;
        const float *values = (is_new ? a.input + row * 3 * width : past_row(&run, position)) + channel;
        sum = fmaf(decay, sum, values[0] * values[width]);
        if (is_new) a.output[row * width + channel] = sigmoid(values[2 * width]) * sum;
    }
}

}  // namespace

KeptRows Runner::inputs_of(const noria_op &op, tile rows) const {
    int32_t reads[MAX_OP_READS];
    KeptRows inputs = {op_reads(&op, reads), {}, {}};
    for (int i = 0; i < inputs.count; i++)
        inputs.rows[i] = buffers.at(reads[i], rows), inputs.widths[i] = program_.buffers[reads[i]].width;
    return inputs;
}

void Runner::delta_rule(const noria_op &op, tile rows) {
    struct Tile {
        const Runner &runner;
        tile rows;
    } here = {*this, rows};
    address_book addresses = {
        [](const void *at, int32_t buffer) {
            return ((const Tile *)at)->runner.buffers.at(buffer, ((const Tile *)at)->rows);
        },
        [](const void *at, int32_t weight) { return ((const Tile *)at)->runner.weights.vector(weight); }, &here};
    const delta_work work = delta_work_of(&program_, &op, addresses);
    const int heads = work.rule.key_heads * work.rule.members;
    for (const SlotRuns &runs : fixed.runs_of(op, rows)) {
        queue.launch(update_columns, dim3(heads, work.rule.value_size / COLUMNS, runs.count), THREADS,
                     WARPS * Token::floats(work.rule.key_size) * sizeof(float), {work, runs});
        keep_rows(queue, runs, inputs_of(op, rows));
    }
    queue.launch(gate_heads, dim3(rows.n_rows, ceil_div(heads, WARPS)), THREADS, 0, work);
}

void Runner::decaying_sum(const noria_op &op, tile rows) {
    for (const SlotRuns &runs : fixed.runs_of(op, rows)) {
        queue.launch(
            sum_channels, dim3(ceil_div(runs.state.values, THREADS), runs.count), THREADS, 0,
            {runs, weights.vector(op.decaying_sum.decays), buffers.at(op.input, rows), buffers.at(op.output, rows)});
        keep_rows(queue, runs, inputs_of(op, rows));
    }
}
