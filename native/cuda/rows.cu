/* Operations on whole rows, and the question of what the kernels were compiled for. */
#include "formats.h"
#include "kernels.h"

namespace {

constexpr int THREADS = 128, SEARCH_THREADS = 1024;

__global__ void report_features(bool *features) { features[0] = HAS_BULK_COPY, features[1] = HAS_GROUP_MMA; }

struct EmbedArguments {
    noria_embed embed;
    Matrix table;
    int columns;
    const StepRow *rows;
    float *out;
};

DEVICE void decode_group(int type, GroupAt at, float (&values)[4][8]) {
    if (is_float(type))
        return with_float_format(type, [&](auto format) {
            UNROLLED_FOR (int i = 0; i < 4; i++) format.octet(at, i, values[i]);
        });
    Group group;
    with_quant_format(type, [&](auto format) { group = plain_group<decltype(format)>(at); });
    UNROLLED_FOR (int i = 0; i < GROUP_VALUES; i++)
        values[i / 8][i % 8] =
            fmaf(group.scales[i / 16], (int8_t)(group.quads[i / 4] >> i % 4 * 8), -group.minimums[i / 16]);
}

/* A thread decodes one group. */
__global__ void look_up(EmbedArguments a) {
    release_dependents();
    await_dependencies();
    int group = blockIdx.y * THREADS + threadIdx.x, token = a.rows[blockIdx.x].token - a.embed.first_token;
    if (group * GROUP_VALUES >= a.columns) return;
    float values[4][8] = {};
    if (token >= 0 && token < a.table.rows) {
        size_t tile = (size_t)(token / STRIP_ROWS) * ceil_div(a.columns, TILE_COLUMNS) + group / 8;
        GroupAt at = {a.table.data + tile * a.table.tile_bytes, token % STRIP_ROWS, group / 4 % 2, group % 4};
        decode_group(a.table.type, at, values);
    }
    float *out = a.out + (size_t)blockIdx.x * a.columns + group * GROUP_VALUES;
    UNROLLED_FOR (int i = 0; i < GROUP_VALUES; i++)
        if (group * GROUP_VALUES + i < a.columns) out[i] = a.embed.scale * values[i / 8][i % 8];
}

struct SelectArguments {
    const float *input;
    int first_row, width;
    const StepRow *outputs;
    float *out;
};

__global__ void gather(SelectArguments a) {
    release_dependents();
    int column = blockIdx.y * THREADS + threadIdx.x, row = a.outputs[blockIdx.x].output_row - a.first_row;
    await_dependencies();
    if (column < a.width) a.out[(size_t)blockIdx.x * a.width + column] = a.input[(size_t)row * a.width + column];
}

struct SearchArguments {
    const float *rows;
    int width;
    int32_t *indexes;
};

__global__ void __launch_bounds__(SEARCH_THREADS) search(SearchArguments a) {
    await_dependencies();
    const float *row = a.rows + (size_t)blockIdx.x * a.width;
    uint2 best = {0, 0}, *of_warps = (uint2 *)shared_memory();
    _Pragma("unroll 16") for (int i = threadIdx.x; i < a.width; i += SEARCH_THREADS) {
        uint32_t key = order_key(row[i]);
        if (key > best.x) best = {key, (uint32_t)i};
    }
    best = best_of_warp(best);
    if (lane_index() == 0) of_warps[warp_index()] = best;
    __syncthreads();
    best = best_of_warp(of_warps[lane_index()]);
    if (threadIdx.x == 0) a.indexes[blockIdx.x] = best.x == ~0u ? NORIA_NONE : (int32_t)best.y;
}

}  // namespace

Card probe_card(int index) {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, index));
    Card card = {index, properties.multiProcessorCount, 0, false, false};
    check(shared_memory_limit(index, &card.shared_bytes));
    bool features[2];
    DeviceMemory answer = device_memory(sizeof features, "scratch space");
    Queue queue(card);
    queue.launch(report_features, 1, 1, 0, (bool *)answer.get());
    queue.to_host(features, answer.get(), sizeof features);
    queue.finish();
    card.bulk_copies = features[0], card.group_mma = features[1];
    return card;
}

void embed_rows(Queue &queue, const noria_embed &embed, const Matrix &table, int columns, const StepRow *rows,
                int n_rows, float *out) {
    dim3 grid(n_rows, ceil_div(columns, THREADS * GROUP_VALUES));
    queue.launch(look_up, grid, THREADS, 0, {embed, table, columns, rows, out});
}

void select_rows(Queue &queue, const float *input, int first_row, int width, const StepRow *outputs, int n_outputs,
                 float *out) {
    queue.launch(gather, dim3(n_outputs, ceil_div(width, THREADS)), THREADS, 0,
                 {input, first_row, width, outputs, out});
}

void find_largest(Queue &queue, const float *rows, int width, int n_rows, int32_t *indexes) {
    queue.launch(search, n_rows, SEARCH_THREADS, WARP * sizeof(uint2), {rows, width, indexes});
}
