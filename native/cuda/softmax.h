/* One warp's attention for 16 queries, over keys and values that come a few at a time. */
#ifndef NORIA_CUDA_SOFTMAX_H
#define NORIA_CUDA_SOFTMAX_H

#include "tensor.h"

constexpr int WARP_QUERIES = 16;
constexpr float NO_SCORE = -1e30f; /* finite, so that a query that has seen nothing yet makes no NaN */

/* A head in shared memory, zero past its size. The padding spreads eight rows over all of the banks. */
HOST_DEVICE constexpr int head_stride(int size) { return 2 * size + 16; }

/* The sums of a wider head would not fit in registers, so its values are cut into slices that each have a block. */
HOST_DEVICE constexpr int slice_columns(int size) { return size < 256 ? size : 256; }

/* Of some positions, a query sees those from `first` up to `end`. */
struct Visible {
    int first, end;
};

/* Lane 4g + t holds queries g and g + 8, and `sums` as tensor.h says. Scores are in powers of two. */
template <int SIZE>
struct RunningSoftmax {
    static constexpr int COLUMNS = slice_columns(SIZE), STRIDE = head_stride(SIZE), VALUE_STRIDE = head_stride(COLUMNS);
    float peaks[2] = {NO_SCORE, NO_SCORE}, totals[2] = {}, sums[COLUMNS / 8][4] = {};

    template <int POSITIONS>
    DEVICE void add(const uint8_t *queries, const uint8_t *keys, const uint8_t *values, const Visible (&visible)[2],
                    float scale, float cap) {
        float scores[POSITIONS / 8][4] = {};
        UNROLLED_FOR (int k = 0; k < SIZE / 16; k++) {
            WarpOperand q = WarpOperand::from_rows({queries + 32 * k, STRIDE});
            UNROLLED_FOR (int i = 0; i < POSITIONS / 16; i++)
                q.times_halves(scores + 2 * i, StridedRows{keys + 16 * i * STRIDE + 32 * k, STRIDE});
        }
        if (cap) {
            UNROLLED_FOR (int n = 0; n < POSITIONS / 2; n++) {
                float &score = scores[n / 4][n % 4];
                score = 1 - fast_divide(2, 1 + fast_exp2(score * fast_divide(2 * LOG2_E * scale, cap)));
            }
            scale = cap;
        }
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            int first = visible[r].first - lane_index() % 4 * 2, end = visible[r].end - lane_index() % 4 * 2;
            float peak = peaks[r];
            UNROLLED_FOR (int n = 0; n < POSITIONS / 4; n++) {
                float &score = scores[n / 2][2 * r + n % 2];
                int place = n / 2 * 8 + n % 2;
                score = place >= first && place < end ? score * (scale * LOG2_E) : -INFINITY;
                peak = fmaxf(peak, score);
            }
            peak = fmaxf(peak, shuffle_xor(peak, 1));
            peak = fmaxf(peak, shuffle_xor(peak, 2));
            float fade = fast_exp2(peaks[r] - peak);
            peaks[r] = peak, totals[r] *= fade;
            UNROLLED_FOR (int n = 0; n < POSITIONS / 4; n++)
                totals[r] += scores[n / 2][2 * r + n % 2] = fast_exp2(scores[n / 2][2 * r + n % 2] - peak);
            UNROLLED_FOR (int i = 0; i < COLUMNS / 8; i++) sums[i][2 * r] *= fade, sums[i][2 * r + 1] *= fade;
        }
        UNROLLED_FOR (int i = 0; i < POSITIONS / 16; i++) {
            uint32_t fragment[4];
            UNROLLED_FOR (int n = 0; n < 4; n++)
                fragment[n] = pack_halves(scores[2 * i + n / 2][n % 2 * 2], scores[2 * i + n / 2][n % 2 * 2 + 1]);
            WarpOperand p = WarpOperand::from_fragment(fragment);
            UNROLLED_FOR (int k = 0; k < COLUMNS / 16; k++)
                p.times_columns(sums + 2 * k, {values + 16 * i * VALUE_STRIDE + 32 * k, VALUE_STRIDE});
        }
    }

    DEVICE float total(int r) const { return lanes_sum<4>(totals[r]); }
};

#endif
