/* wide.cu's product in int8: a warp unpacks its weights to shared memory, and scales each group's exact sums. */
#ifndef NORIA_CUDA_WIDE_BYTES_H
#define NORIA_CUDA_WIDE_BYTES_H

#include "activations.h"
#include "formats.h"
#include "tensor.h"

template <int BLOCK_ROWS>
struct ByteProduct {
    /* Weights are staged as records too. The padding spreads eight rows over all of the banks. */
    static constexpr int ROWS = BLOCK_ROWS, WARPS = 8, STAGES = 2, STEP_BYTES = RECORD_BYTES,
                         STRIDE = RECORD_BYTES + 16;
    static constexpr int STAGE_BYTES = ROWS * STRIDE, WARP_BYTES = 2 * STRIP_ROWS * STRIDE;
    static constexpr bool COMPILED = !HAS_GROUP_MMA;

    using Weights = PlainGroup;
    struct alignas(16) Scales {
        float scales[2], minimums[2];
    };
    bool split_scales, has_minimum;

    static DEVICE int chunk_at(int row, int chunk) { return row * STRIDE + chunk * 16; }

    static DEVICE void unpack(int type, GroupAt first, GroupAt second, Weights &of_first, Weights &of_second) {
        with_quant_format(type, [&](auto format) {
            of_first = plain_group<decltype(format)>(first), of_second = plain_group<decltype(format)>(second);
        });
    }

    DEVICE void settle(float (&)[ROWS / 8][4]) { sync_warp(); }
    DEVICE void publish() {}

    DEVICE void take(const Weights (&strips)[2], const float (&)[ROWS / 8][4], uint8_t *own) {
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            const Group &g = strips[i];
            uint8_t *record = own + (i * STRIP_ROWS + lane_index() / 4) * STRIDE;
            uint4 *bytes = (uint4 *)record + lane_index() % 4 * 2;
            bytes[0] = {g.quads[0], g.quads[1], g.quads[2], g.quads[3]};
            bytes[1] = {g.quads[4], g.quads[5], g.quads[6], g.quads[7]};
            ((Scales *)(record + RECORD_SCALES_AT))[lane_index() % 4] = {{g.scales[0], g.scales[1]},
                                                                         {g.minimums[0], g.minimums[1]}};
        }
        split_scales = strips[0].split_scales || strips[1].split_scales;
        has_minimum = strips[0].has_minimum || strips[1].has_minimum;
    }

    template <class T>
    static DEVICE const T &scales_of(const uint8_t *records, int row, int group) {
        return ((const T *)(records + row * STRIDE + RECORD_SCALES_AT))[group];
    }

    /* One group of the warp's weights, by every row of the stage. */
    template <bool SPLIT_SCALES, bool HAS_MINIMUM>
    static DEVICE void multiply_group(float (&sums)[ROWS / 8][4], const uint8_t *stage, const uint8_t *own, int group) {
        WarpOperand a = WarpOperand::from_rows({own + group * GROUP_VALUES, STRIDE});
        Scales w[2] = {scales_of<Scales>(own, lane_index() / 4, group),
                       scales_of<Scales>(own, lane_index() / 4 + 8, group)};
        UNROLLED_FOR (int i = 0; i < ROWS / 16; i++) {
            StridedRows b = {stage + 16 * i * STRIDE + group * GROUP_VALUES, STRIDE};
            int dots[2][2][4] = {};
            a.template times_bytes<0, SPLIT_SCALES ? 1 : 2>(dots[0], b);
            if (SPLIT_SCALES) a.template times_bytes<1, 2>(dots[1], b);
            UNROLLED_FOR (int n = 0; n < 4; n++) {
                GroupScale x = scales_of<GroupScale>(stage, 16 * i + n / 2 * 8 + lane_index() % 4 * 2 + n % 2, group);
                UNROLLED_FOR (int r = 0; r < 2; r++) {
                    int at = 2 * r + n % 2;
                    float value = w[r].scales[0] * dots[0][n / 2][at];
                    if (SPLIT_SCALES) value = fmaf(w[r].scales[1], dots[1][n / 2][at], value);
                    if (HAS_MINIMUM) value = fmaf(-w[r].minimums[0], SPLIT_SCALES ? x.half_sums[0] : x.sum, value);
                    if (HAS_MINIMUM && SPLIT_SCALES) value = fmaf(-w[r].minimums[1], x.half_sums[1], value);
                    sums[2 * i + n / 2][at] = fmaf(value, x.scale, sums[2 * i + n / 2][at]);
                }
            }
        }
    }

    DEVICE void multiply(float (&sums)[ROWS / 8][4], const uint8_t *stage, const uint8_t *own) {
        ROLLED_FOR (int group = 0; group < 4; group++) {
            if (split_scales)
                multiply_group<true, true>(sums, stage, own, group);
            else if (has_minimum)
                multiply_group<false, true>(sums, stage, own, group);
            else
                multiply_group<false, false>(sums, stage, own, group);
        }
    }
};

#endif
