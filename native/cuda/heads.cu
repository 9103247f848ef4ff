/* What happens to each head before and after attention. */
#include "heads.h"

namespace {

constexpr int HEAD_WARPS = 4;

HOST_DEVICE int heads_to_store(const Attention &a) {
    return a.op.heads + (a.op.supply == NORIA_NOTHING ? 0 : 2 * a.kv_heads);
}

DEVICE void round_to_bytes(const uint16_t *halves, int size, uint8_t *side, int slot) {
    static_assert(GROUP_VALUES == WARP);
    uint16_t *scales = (uint16_t *)(side + NORIA_PAGE_POSITIONS * size) + slot * (size / WARP);
    sync_warp();
    for (int i = lane_index(); i < size; i += WARP) {
        float value = half_to_float(halves[i]);
        uint16_t scale = pack_halves(__uint_as_float(warp_max(magnitude_bits(value))) / 127, 0);
        float steps = scale ? rintf(value / half_to_float(scale)) : 0;
        side[slot * size + i] = (int8_t)fminf(fmaxf(steps, -127), 127);
        if (lane_index() == 0) scales[i / WARP] = scale;
    }
}

/* A query's floats make room for two sets of halves: the second is for the kept positions. */
template <int SIZE>
__global__ void store(Attention arguments) {
    release_dependents();
    const Attention &a = in_place(arguments);
    StepRow row = a.row(blockIdx.x);
    HeadTransform<SIZE> transform(a, row.position, row.evicted);
    await_dependencies();
    int first = (blockIdx.y * HEAD_WARPS + warp_index()) * HEADS_AT_ONCE, end = heads_to_store(a);
    typename HeadTransform<SIZE>::Head loaded[HEADS_AT_ONCE];
    UNROLLED_FOR (int i = 0; i < HEADS_AT_ONCE; i++)
        if (first + i < end) loaded[i] = transform.load(input_head(a, blockIdx.x, first + i), first + i);
    UNROLLED_FOR (int i = 0; i < HEADS_AT_ONCE; i++) {
        int head = first + i, slot = row.position % NORIA_PAGE_POSITIONS;
        if (head >= end) break;
        uint16_t *out = (uint16_t *)input_head(a, blockIdx.x, head);
        uint8_t *side = nullptr;
        bool is_value = transform.is_value(head), as_bytes = false;
        if (head >= a.op.heads) {
            History history(a, row, (head - a.op.heads) % a.kv_heads);
            side = history.keys_near(row.position) + (is_value ? history.to_values : 0);
            as_bytes = is_value ? a.byte_values : a.byte_keys;
            out = as_bytes ? (uint16_t *)shared_memory() + warp_index() * SIZE : (uint16_t *)side + slot * a.head_size;
        }
        transform.store(loaded[i], head, out);
        if (as_bytes) round_to_bytes(out, a.head_size, side, slot);
        if (row.kept && !side) HeadTransform<SIZE>(a, row.position).store(loaded[i], head, out + a.head_size);
    }
}

__global__ void finish(Attention a) {
    release_dependents();
    await_dependencies();
    int head = blockIdx.y * HEAD_WARPS + warp_index(), size = a.head_size;
    if (head >= a.op.heads) return;
    float *output = output_head(a, blockIdx.x, head), along = 0;
    const float *gate = input_head(a, blockIdx.x, head) + size, *value = nullptr;
    if (a.op.exclusive) {
        value = input_head(a, blockIdx.x, a.op.heads + a.kv_heads + head / (a.op.heads / a.kv_heads));
        float squares = 0;
        for (int i = lane_index(); i < size; i += WARP)
            along = fmaf(output[i], value[i], along), squares = fmaf(value[i], value[i], squares);
        along = lanes_sum(along) / fmaxf(lanes_sum(squares), 1e-6f);
    }
    for (int i = lane_index(); i < size; i += WARP) {
        float result = value ? fmaf(-along, value[i], output[i]) : output[i];
        output[i] = a.op.gated ? fast_divide(result, 1 + fast_exp2(-LOG2_E * gate[i])) : result;
    }
}

}  // namespace

void store_heads(Queue &queue, const Attention &a, int n_rows) {
    dim3 grid(n_rows, ceil_div(heads_to_store(a), HEAD_WARPS * HEADS_AT_ONCE));
    with_size(a.head_size, [&](auto size) {
        queue.launch(store<decltype(size)::value>, grid, HEAD_WARPS * WARP, HEAD_WARPS * size * sizeof(uint16_t), a);
    });
}

void finish_heads(Queue &queue, const Attention &a, int n_rows) {
    queue.launch(finish, dim3(n_rows, ceil_div(a.op.heads, HEAD_WARPS)), HEAD_WARPS * WARP, 0, a);
}
