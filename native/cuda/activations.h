/* A product's input, as a warp takes it: one tile's columns of one row, eight values to a lane. */
#ifndef NORIA_CUDA_ACTIVATIONS_H
#define NORIA_CUDA_ACTIVATIONS_H

#include "warp.h"

struct Octet {
    float values[8];
};

/* Both give zeros past the row's end. The first needs a multiple of 8 columns, which quantised types always have. */
DEVICE Octet load_aligned_octet(const float *row, int columns, int tile) {
    int first = tile * TILE_COLUMNS + 8 * lane_index();
    if (first >= columns) return {};
    float4 low = *(const float4 *)(row + first), high = *(const float4 *)(row + first + 4);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

DEVICE Octet load_octet(const float *row, int columns, int tile) {
    if (columns % 8 == 0) return load_aligned_octet(row, columns, tile);
    Octet octet = {};
    ROLLED_FOR (int n = 0, column = tile * TILE_COLUMNS + 8 * lane_index(); n < 8; n++, column++) {
        UNROLLED_FOR (int i = 0; i < 7; i++) octet.values[i] = octet.values[i + 1];
        octet.values[7] = column < columns ? row[column] : 0;
    }
    return octet;
}

/* Multiplies by a norm's weights, and returns the lane's sum of squares from before. The norm's common factor is left
 * for the product's result, so that nothing has to wait for the whole row. */
DEVICE float weigh_octet(Octet &octet, const Octet &factors) {
    float squares = 0;
    UNROLLED_FOR (int i = 0; i < 8; i++) {
        squares = fmaf(octet.values[i], octet.values[i], squares);
        octet.values[i] *= factors.values[i];
    }
    return squares;
}

DEVICE int peak_bits(const Octet &octet) {
    int peak = 0;
    UNROLLED_FOR (int i = 0; i < 8; i++) peak = max(peak, magnitude_bits(octet.values[i]));
    return peak;
}

/* Half a tile in int8: four groups' bytes, then their GroupScales. */
constexpr int RECORD_BYTES = 192, RECORD_SCALES_AT = 128;

struct alignas(16) GroupScale {
    float scale, sum, half_sums[2]; /* sums of the bytes: all 32, and each 16 */
};

/* Writes the tile's two records. */
DEVICE void quantise_octet(const Octet &octet, uint8_t *records) {
    int lane = lane_index(), peak = peak_bits(octet);
    peak = max(peak, shuffle_xor(peak, 1));
    peak = max(peak, shuffle_xor(peak, 2));
    float largest = __int_as_float(peak), inverse = largest > 1e-30f ? fast_divide(127, largest) : 0;
    uint32_t words[2] = {};
    UNROLLED_FOR (int i = 0; i < 8; i++)
        words[i / 4] |= (uint32_t)(__float2int_rn(octet.values[i] * inverse) & 255) << i % 4 * 8;
    uint8_t *record = records + lane / 16 * RECORD_BYTES;
    ((uint2 *)record)[lane % 16] = {words[0], words[1]};
    int own = lanes_sum<2>(dot4(words[0], each_byte(1), dot4(words[1], each_byte(1), 0))), other = shuffle_xor(own, 2);
    if (lane % 4 == 0)
        ((GroupScale *)(record + RECORD_SCALES_AT))[lane / 4 % 4] = {
            largest * (1.0f / 127), (float)(own + other), {(float)own, (float)other}};
}

#endif
