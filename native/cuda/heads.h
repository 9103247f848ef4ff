/* A warp turns one head of the attention's input into halves: normalised, and rotated to its position. */
#ifndef NORIA_CUDA_HEADS_H
#define NORIA_CUDA_HEADS_H

#include "kernels.h"
#include "warp.h"

/* For heads of up to SIZE values. A lane holds pairs that rotate together; past the rotated part, neighbours.
 * Heads are numbered as in the input: queries, keys, values. */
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
    DEVICE HeadTransform(const Attention &a, int position) : a(a) {
        constexpr float TURN = 6.28318548f, TURN_REST = -1.74845553e-7f; /* together, 2 pi */
        UNROLLED_FOR (int i = 0; i < PAIRS; i++) {
            int pair = lane_index() + WARP * i;
            places[i] = {2 * pair, 2 * pair + 1}, turns[i] = {1, 0};
            if (pair >= a.rotated_pairs) continue;
            if (a.rope_style == NORIA_ROPE_HALVES) places[i] = {pair, pair + a.rotated_pairs};
            float angle = position * a.frequencies[pair], whole = rintf(angle * (1 / TURN));
            angle = fmaf(-whole, TURN_REST, fmaf(-whole, TURN, angle));
            turns[i] = {fast_cosine(angle) * a.rope_magnitude, fast_sine(angle) * a.rope_magnitude};
        }
    }

    DEVICE bool is_value(int head) const { return head >= a.heads + a.kv_heads; }
    DEVICE Norm norm_of(int head) const { return head < a.heads ? a.query_norm : is_value(head) ? Norm{} : a.key_norm; }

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
