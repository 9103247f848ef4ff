/* wide.cu's product in half precision: weights are unpacked straight into the first operand's registers. */
#ifndef NORIA_CUDA_WIDE_HALVES_H
#define NORIA_CUDA_WIDE_HALVES_H

#include "formats.h"
#include "tensor.h"

template <class F>
DEVICE void floats_to_halves(GroupAt at, uint32_t (&pairs)[16]) {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        float values[8];
        F::octet(at, i, values);
        UNROLLED_FOR (int k = 0; k < 4; k++) pairs[4 * i + k] = pack_halves(values[2 * k], values[2 * k + 1]);
    }
}

/* A quantised group on its way to halves. Under the high byte 0x64, an unsigned byte is the half 1024 + byte. */
struct HalfGroup {
    uint32_t quads[8], zeros, scales[2], offsets[2];

    template <class F>
    DEVICE void unpack(GroupAt at) {
        Group group = F::unpack(at);
        zeros = 0x00010001 * (0x6400 + (F::SIGNED ? 128 : F::ZERO));
        UNROLLED_FOR (int i = 0; i < 8; i++) quads[i] = group.quads[i] ^ (F::SIGNED ? each_byte(128) : 0);
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            float scale = group.scales[F::SPLIT_SCALES ? i : 0], offset = -group.minimums[F::SPLIT_SCALES ? i : 0];
            scales[i] = pack_halves(scale, scale), offsets[i] = F::HAS_MINIMUM ? pack_halves(offset, offset) : 0;
        }
    }

    DEVICE void to_halves(uint32_t (&pairs)[16]) const {
        UNROLLED_FOR (int i = 0; i < 16; i++) {
            uint32_t biased = permute_bytes(quads[i / 2], each_byte(0x64), i % 2 ? 0x4342 : 0x4140);
            pairs[i] = halves_fma(halves_sub(biased, zeros), scales[i / 8], offsets[i / 8]);
        }
    }
};

template <int BLOCK_ROWS, bool BY_GROUPS>
struct HalfProduct {
    static constexpr int ROWS = BLOCK_ROWS, WARPS = ROWS > 32 ? 8 : 4, STAGES = BY_GROUPS ? 3 : 2;
    static constexpr int STEP_BYTES = 256, STAGE_BYTES = ROWS * STEP_BYTES, WARP_BYTES = 0;
    static constexpr bool COMPILED = BY_GROUPS == HAS_GROUP_MMA;
    /* Whether the next step is unpacked while this one multiplies. Small blocks share a multiprocessor instead. */
    static constexpr bool OVERLAPS = BY_GROUPS && ROWS > 32;

    struct Weights {
        uint32_t pairs[16];
    };
    uint32_t operands[8][4] = {};

    /* A stage is two tiles of 128-byte rows, swizzled as group_mma wants them. */
    static DEVICE int chunk_at(unsigned row, unsigned chunk) {
        return chunk / 8 * ROWS * 128 + row * 128 + (chunk % 8 ^ row % 8) * 16;
    }

    static DEVICE void unpack(int type, GroupAt first, GroupAt second, Weights &of_first, Weights &of_second) {
        if (is_float(type))
            return with_float_format(type, [&](auto format) {
                floats_to_halves<decltype(format)>(first, of_first.pairs),
                    floats_to_halves<decltype(format)>(second, of_second.pairs);
            });
        HalfGroup groups[2];
        with_quant_format(type, [&](auto format) {
            groups[0].unpack<decltype(format)>(first), groups[1].unpack<decltype(format)>(second);
        });
        groups[0].to_halves(of_first.pairs), groups[1].to_halves(of_second.pairs);
    }

    DEVICE void settle(float (&sums)[ROWS / 8][4]) {
        if constexpr (OVERLAPS) group_wait<0>(sums);
    }

    DEVICE void take(const Weights (&strips)[2], const float (&sums)[ROWS / 8][4], uint8_t *) {
        UNROLLED_FOR (int i = 0; i < 32; i++) {
            if constexpr (OVERLAPS)
                group_replace(operands[i / 4][i % 4], strips[i % 2].pairs[i / 2], sums[0][0]);
            else
                operands[i / 4][i % 4] = strips[i % 2].pairs[i / 2];
        }
    }

    DEVICE void publish() {
        if constexpr (BY_GROUPS) publish_copies();
    }

    DEVICE void multiply(float (&sums)[ROWS / 8][4], const uint8_t *stage, const uint8_t *) {
        if constexpr (BY_GROUPS) {
            group_begin();
            UNROLLED_FOR (int k = 0; k < 8; k++) group_mma(sums, operands[k], stage + k / 4 * ROWS * 128, k % 4);
            group_commit();
            if constexpr (!OVERLAPS) group_wait<0>(sums);
        } else {
            UNROLLED_FOR (int k = 0; k < 8; k++) {
                WarpOperand a = WarpOperand::from_fragment(operands[k]);
                UNROLLED_FOR (int i = 0; i < ROWS / 16; i++)
                    a.times_halves(sums + 2 * i,
                                   [&](int row, int chunk) { return stage + chunk_at(16 * i + row, 2 * k + chunk); });
            }
        }
    }
};

#endif
