/* A warp turns one head of the attention's input into halves: normalised, and rotated to its position. */
#ifndef NORIA_CUDA_HEADS_H
#define NORIA_CUDA_HEADS_H

#include "kernels.h"
#include "warp.h"

constexpr int HEADS_AT_ONCE = 2; /* loads in flight */

/* Calls `launch` with the compiled size that holds the head, as a constant. */
template <class Launch>
void with_size(int head_size, Launch launch) {
    if (head_size <= 64) return launch(std::integral_constant<int, 64>());
    if (head_size <= 128) return launch(std::integral_constant<int, 128>());
    if (head_size <= 256) return launch(std::integral_constant<int, 256>());
    launch(std::integral_constant<int, NORIA_MAX_HEAD_SIZE>());
}

/* Heads are numbered: queries, keys, values. */
DEVICE float *input_head(const Attention &a, size_t row, int head) {
    int gates = a.op.gated ? min(head, a.op.heads) : 0;
    if (a.op.supply == NORIA_KEYS && head >= a.op.heads + a.kv_heads) head -= a.kv_heads;
    return a.input + row * a.input_width + (head + gates) * a.head_size;
}

DEVICE float *output_head(const Attention &a, size_t row, int head) {
    return a.output + (row * a.op.heads + head) * a.head_size;
}

/* One key and value head of one sequence. */
struct History {
    uint8_t *const *pages;
    size_t offset;
    int to_values;

    DEVICE History(const Attention &a, StepRow row, int kv_head)
        : pages((uint8_t *const *)a.step + row.table), to_values(side_bytes(a.head_size, a.byte_keys)) {
        offset = a.state_offset + (size_t)kv_head * (to_values + side_bytes(a.head_size, a.byte_values));
    }

    /* The start of the keys in this position's page. */
    DEVICE uint8_t *keys_near(int position) const { return pages[position / NORIA_PAGE_POSITIONS] + offset; }
};

/* For heads of up to SIZE values. A lane holds pairs that rotate together; past the rotated part, neighbours. */
template <int SIZE>
struct HeadTransform {
    static constexpr int PAIRS = SIZE / 2 / WARP;
    struct Head {
        float2 values[PAIRS], weights[PAIRS];
    };

    const Attention &a;
    int2 places[PAIRS];
    float2 turns[PAIRS];

    /* Reads nothing that a kernel writes. */
    DEVICE HeadTransform(const Attention &a, int position, int evicted = 0) : a(a) {
        UNROLLED_FOR (int i = 0; i < PAIRS; i++) {
            int pair = lane_index() + WARP * i;
            places[i] = {2 * pair, 2 * pair + 1}, turns[i] = {1, 0};
            if (pair >= a.rotated_pairs) continue;
            if (a.op.rope_style == NORIA_ROPE_HALVES) places[i] = {pair, pair + a.rotated_pairs};
            float2 turn = turn_at(a.frequencies[pair], position, evicted);
            turns[i] = {turn.x * a.op.rope_magnitude, turn.y * a.op.rope_magnitude};
        }
    }

    DEVICE bool is_value(int head) const { return head >= a.op.heads + a.kv_heads; }
    DEVICE Norm norm_of(int head) const {
        return head < a.op.heads ? a.query_norm : is_value(head) ? a.value_norm : a.key_norm;
    }

    DEVICE Head load(const float *values, int head) const {
        const float *weights = norm_of(head).weights;
        Head loaded = {};
        UNROLLED_FOR (int i = 0; i < PAIRS; i++) {
            if (places[i].y >= a.head_size) continue;
            loaded.values[i] = {values[places[i].x], values[places[i].y]};
            if (weights) loaded.weights[i] = {weights[places[i].x], weights[places[i].y]};
        }
        return loaded;
    }

    /* `out` may be where the head came from. */
    DEVICE void store(Head loaded, int head, uint16_t *out) const {
        Norm norm = norm_of(head);
        if (norm.weights) {
            float squares = 0;
            UNROLLED_FOR (int i = 0; i < PAIRS; i++)
                squares =
                    fmaf(loaded.values[i].x, loaded.values[i].x, fmaf(loaded.values[i].y, loaded.values[i].y, squares));
            float factor = inverse_rms(lanes_sum(squares), a.head_size, norm.epsilon);
            UNROLLED_FOR (int i = 0; i < PAIRS; i++)
                loaded.values[i].x *= factor * loaded.weights[i].x, loaded.values[i].y *= factor * loaded.weights[i].y;
        }
        sync_warp();
        UNROLLED_FOR (int i = 0; i < PAIRS; i++) {
            if (places[i].y >= a.head_size) continue;
            float2 v = loaded.values[i], turn = is_value(head) ? float2{1, 0} : turns[i];
            uint32_t pair = pack_halves(fmaf(v.x, turn.x, -v.y * turn.y), fmaf(v.x, turn.y, v.y * turn.x));
            out[places[i].x] = pair, out[places[i].y] = pair >> 16;
        }
    }
};

#endif
