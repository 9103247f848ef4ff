/* One warp's attention for 16 queries, over keys and values that come a few at a time. */
#ifndef NORIA_CUDA_SOFTMAX_H
#define NORIA_CUDA_SOFTMAX_H

#include "tensor.h"

constexpr int WARP_QUERIES = 16;
constexpr float NO_SCORE = -1e30f; /* finite, so that a query that has seen nothing yet makes no NaN */

/* A head in shared memory, zero past its size. The padding spreads eight rows over all of the banks. */
HOST_DEVICE constexpr int head_stride(int size) { return 2 * size + 16; }

/* Lane 4g + t holds queries g and g + 8, and `sums` as tensor.h says. Scores are in powers of two. */
template <int SIZE>
struct RunningSoftmax {
    static constexpr int STRIDE = head_stride(SIZE);
    float peaks[2] = {NO_SCORE, NO_SCORE}, totals[2] = {}, sums[SIZE / 8][4] = {};

    /* Each of the lane's queries sees the first `visible` of these positions. */
    template <int POSITIONS>
    DEVICE void add(const uint8_t *queries, const uint8_t *keys, const uint8_t *values, int2 visible, float scale) {
        float scores[POSITIONS / 8][4] = {};
        UNROLLED_FOR (int k = 0; k < SIZE / 16; k++) {
            WarpOperand q = WarpOperand::from_rows({queries + 32 * k, STRIDE});
            UNROLLED_FOR (int i = 0; i < POSITIONS / 16; i++)
                q.times_halves(scores + 2 * i, StridedRows{keys + 16 * i * STRIDE + 32 * k, STRIDE});
        }
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            int limit = (r ? visible.y : visible.x) - lane_index() % 4 * 2;
            float peak = peaks[r];
            UNROLLED_FOR (int n = 0; n < POSITIONS / 4; n++) {
                float &score = scores[n / 2][2 * r + n % 2];
                score = n / 2 * 8 + n % 2 < limit ? score * (scale * LOG2_E) : -INFINITY;
                peak = fmaxf(peak, score);
            }
            peak = fmaxf(peak, shuffle_xor(peak, 1));
            peak = fmaxf(peak, shuffle_xor(peak, 2));
            float fade = fast_exp2(peaks[r] - peak);
            peaks[r] = peak, totals[r] *= fade;
            UNROLLED_FOR (int n = 0; n < POSITIONS / 4; n++)
                totals[r] += scores[n / 2][2 * r + n % 2] = fast_exp2(scores[n / 2][2 * r + n % 2] - peak);
            UNROLLED_FOR (int i = 0; i < SIZE / 8; i++) sums[i][2 * r] *= fade, sums[i][2 * r + 1] *= fade;
        }
        UNROLLED_FOR (int i = 0; i < POSITIONS / 16; i++) {
            uint32_t fragment[4];
            UNROLLED_FOR (int n = 0; n < 4; n++)
                fragment[n] = pack_halves(scores[2 * i + n / 2][n % 2 * 2], scores[2 * i + n / 2][n % 2 * 2 + 1]);
            WarpOperand p = WarpOperand::from_fragment(fragment);
            UNROLLED_FOR (int k = 0; k < SIZE / 16; k++)
                p.times_columns(sums + 2 * k, {values + 16 * i * STRIDE + 32 * k, STRIDE});
        }
    }

    DEVICE float total(int r) const { return lanes_sum<4>(totals[r]); }
};

#endif
