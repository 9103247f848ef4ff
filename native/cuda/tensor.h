/* A warp's product of 16 rows by 16 rows, over 32 bytes of each: on tensor cores, or else by dot products.
 * Either way lane 4g + t holds sums[i][2r + c] for row g + 8r of the first operand and row 8i + 2t + c of the second.
 * Rows in shared memory are named by a function from (row, which 16 bytes) to an address. */
#ifndef NORIA_CUDA_TENSOR_H
#define NORIA_CUDA_TENSOR_H

#include "warp.h"

struct StridedRows {
    const uint8_t *first;
    int stride;

    DEVICE const uint8_t *operator()(int row, int chunk) const { return first + row * stride + 16 * chunk; }
};

template <bool ON_TENSOR_CORES>
struct Operand;

template <>
struct Operand<true> {
    uint32_t words[4];

    /* Words t and 4 + t of rows g and g + 8, in the order of the PTX manual's A fragment. */
    static DEVICE Operand from_fragment(const uint32_t (&fragment)[4]) {
        return {{fragment[0], fragment[1], fragment[2], fragment[3]}};
    }

    static DEVICE Operand from_rows(StridedRows rows) {
        Operand a;
        load_matrices(a.words, rows(lane_index() % 16, lane_index() / 16));
        return a;
    }

    template <class Rows>
    static DEVICE void load_second(uint32_t (&b)[4], Rows rows) {
        load_matrices(b, rows(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2));
    }

    template <class Rows>
    DEVICE void times_halves(float (*sums)[4], Rows rows) const {
        uint32_t b[4];
        load_second(b, rows);
        mma_f16(sums[0], words, b[0], b[1]), mma_f16(sums[1], words, b[2], b[3]);
    }

    /* The second operand's rows are the columns of these. */
    DEVICE void times_columns(float (*sums)[4], StridedRows rows) const {
        uint32_t b[4];
        load_matrices_transposed(b, rows(lane_index() % 16, lane_index() / 16));
        mma_f16(sums[0], words, b[0], b[1]), mma_f16(sums[1], words, b[2], b[3]);
    }

    /* Over the rows' 16-byte chunks from FIRST up to END. */
    template <int FIRST, int END>
    DEVICE void times_bytes(int (&sums)[2][4], StridedRows rows) const {
        uint32_t b[4];
        load_second(b, rows);
        UNROLLED_FOR (int i = 0; i < 2; i++)
            mma_s8(sums[i], words, FIRST == 0 ? b[2 * i] : 0, END == 2 ? b[2 * i + 1] : 0);
    }
};

template <bool ON_TENSOR_CORES>
struct Operand {
    uint32_t words[2][8];

    static DEVICE Operand from_fragment(const uint32_t (&fragment)[4]) {
        Operand a;
        int first_lane = opaque(lane_index()) & ~3;
        UNROLLED_FOR (int i = 0; i < 16; i++)
            a.words[i / 8][i % 8] = shuffle(fragment[i / 8 + i % 8 / 4 * 2], first_lane + i % 4);
        return a;
    }

    template <class Rows>
    static DEVICE void load_row(uint32_t (&out)[8], Rows rows, int row) {
        spread(*(const uint4 *)rows(row, 0), out), spread(*(const uint4 *)rows(row, 1), out + 4);
    }

    static DEVICE Operand from_rows(StridedRows rows) {
        Operand a;
        UNROLLED_FOR (int r = 0; r < 2; r++) load_row(a.words[r], rows, (opaque(lane_index()) >> 2) + 8 * r);
        return a;
    }

    /* Keeps the next product's loads behind this one's sums. Otherwise the compiler starts them all, and spills. */
    static DEVICE void finish(float (*sums)[4]) {
        UNROLLED_FOR (int n = 0; n < 8; n++)
            sums[n / 4][n % 4] = __int_as_float(opaque(__float_as_int(sums[n / 4][n % 4])));
    }

    /* Calls add(i, 2r + c, a word of each row) for the words from FIRST up to END. */
    template <int FIRST, int END, class Rows, class Add>
    DEVICE void pair_words(Rows rows, Add add) const {
        int quarter = opaque(lane_index()) & 3;
        UNROLLED_FOR (int n = 0; n < 4; n++) {
            uint32_t b[8];
            load_row(b, rows, n / 2 * 8 + quarter * 2 + n % 2);
            UNROLLED_FOR (int k = FIRST; k < END; k++) {
                UNROLLED_FOR (int r = 0; r < 2; r++) add(n / 2, 2 * r + n % 2, words[r][k], b[k]);
            }
        }
    }

    template <class Rows>
    DEVICE void times_halves(float (*sums)[4], Rows rows) const {
        pair_words<0, 8>(rows, [&](int i, int at, uint32_t a, uint32_t b) { sums[i][at] = dot2(a, b, sums[i][at]); });
        finish(sums);
    }

    DEVICE void times_columns(float (*sums)[4], StridedRows rows) const {
        int quarter = opaque(lane_index()) & 3;
        UNROLLED_FOR (int n = 0; n < 16; n++) {
            int i = n / 8, k = n % 8;
            uint32_t even = ((const uint32_t *)rows(2 * k, i))[quarter];
            uint32_t odd = ((const uint32_t *)rows(2 * k + 1, i))[quarter];
            uint32_t columns[2] = {permute_bytes(even, odd, 0x5410), permute_bytes(even, odd, 0x7632)};
            UNROLLED_FOR (int at = 0; at < 4; at++) sums[i][at] = dot2(words[at / 2][k], columns[at % 2], sums[i][at]);
        }
        finish(sums);
    }

    template <int FIRST, int END>
    DEVICE void times_bytes(int (&sums)[2][4], StridedRows rows) const {
        pair_words<4 * FIRST, 4 * END>(
            rows, [&](int i, int at, uint32_t a, uint32_t b) { sums[i][at] = dot4(a, b, sums[i][at]); });
    }
};

using WarpOperand = Operand<HAS_MMA>;

#endif
