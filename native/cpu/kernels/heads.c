/* What happens to one head before and after attention. */
#include "head_page.h"

size_t TIERED(head_page_bytes)(head_format format) {
    return key_bytes(format) + side_bytes(padded(format.size), format.byte_values);
}

void TIERED(transform_head)(const head_transform *how, const float *turns, float *head) {
    const int size = how->head_size, rotated = how->rotated, half = rotated / 2;
    if (how->norm.weight) {
        float factor = inverse_rms(head, size, how->norm.epsilon);
        for (int i = 0; i < size; i += LANES)
            store_some(head + i, load_some(head + i, size - i) * factor * load_some(how->norm.weight + i, size - i),
                       size - i);
    }
    const float *cosines = turns, *sines = turns + rotated;
    if (how->style == NORIA_ROPE_PAIRS) {
        for (int i = 0, left = rotated; left > 0; i += LANES, left -= LANES) {
            vf32 x = load_some(head + i, left), partner = (vf32)((vu64)x << 32 | (vu64)x >> 32);
            store_some(head + i,
                       fused(partner, load_some(sines + i, left), x * load_some(cosines + i, left)) * how->scale, left);
        }
    } else {
        for (int i = 0, left = half; left > 0; i += LANES, left -= LANES) {
            vf32 x = load_some(head + i, left), y = load_some(head + half + i, left);
            vf32 cosine = load_some(cosines + i, left), sine = load_some(sines + half + i, left);
            store_some(head + i, fused(y, -sine, x * cosine) * how->scale, left);
            store_some(head + half + i, fused(x, sine, y * cosine) * how->scale, left);
        }
    }
    for (int i = rotated; i < size; i += LANES)
        store_some(head + i, load_some(head + i, size - i) * how->scale, size - i);
}

INLINE vf32 bounded(vf32 values, float limit) { return smaller(splat(limit), larger(splat(-limit), values)); }

/* Saturates, since one infinity in a page would spoil every later position. */
INLINE vhalf to_halves(vf32 values) { return narrow(bounded(values, 65504)); }

void TIERED(round_to_halves)(const float *head, int32_t size, uint16_t *out) {
    for (int i = 0; i < size; i += LANES) store_halves(out + i, to_halves(load_some(head + i, size - i)));
}

static void round_to_bytes(const float *head, int size, uint16_t *scales, uint8_t *out) {
    for (int block = 0; block < size; block += SCALED_VALUES, scales += PAGE) {
        vf32 peaks = {0};
        UNROLLED_FOR (int i = 0; i < SCALED_VALUES; i += LANES)
            peaks = larger(peaks, (vf32)(load_words(head + block + i) & 0x7fffffff));
        vhalf scale = to_halves(splat(largest_lane(peaks) / 127));
        *scales = scale[0];
        float inverse = scale[0] ? 1 / widen(scale)[0] : 0;
        UNROLLED_FOR (int i = 0; i < SCALED_VALUES; i += LANES)
            store_bytes(out + block + i, round_to_ints(bounded(load_floats(head + block + i) * inverse, 127)));
    }
}

#define SPREAD_OVER_LANES(from, to)   \
    for (int i = 0; i < size; i += 8) \
        UNROLLED_FOR (int j = 0; j < 8; j++) (to)[(i + j) * LANES] = (from)[i + j]

void TIERED(store_head)(uint8_t *head_page, int32_t slot, const float *key, const float *value, head_format format) {
    const int size = format.size, place = slot / LANES * LANES * size + slot % LANES;
    if (format.byte_keys) {
        uint8_t bytes[NORIA_MAX_HEAD_SIZE];
        round_to_bytes(key, size, (uint16_t *)head_page + slot, bytes);
        SPREAD_OVER_LANES(bytes, head_page + scale_bytes(size) + place);
    } else {
        uint16_t halves[NORIA_MAX_HEAD_SIZE];
        TIERED(round_to_halves)(key, size, halves);
        SPREAD_OVER_LANES(halves, (uint16_t *)head_page + place);
    }
    uint8_t *values = head_page + key_bytes(format);
    if (format.byte_values)
        round_to_bytes(value, size, (uint16_t *)values + slot, values + scale_bytes(size) + slot * size);
    else
        TIERED(round_to_halves)(value, size, (uint16_t *)values + slot * padded(size));
}

static float dot(const float *a, const float *b, int size) {
    vf32 sums = {0};
    for (int i = 0; i < size; i += LANES) sums = fused(load_some(a + i, size - i), load_some(b + i, size - i), sums);
    return sum_lanes(sums);
}

void TIERED(finish_head)(float *output, const float *value, const float *gate, int32_t size) {
    float along = value ? dot(output, value, size) / MAX(dot(value, value, size), 1e-6f) : 0;
    for (int i = 0, left = size; left > 0; i += LANES, left -= LANES) {
        vf32 result = load_some(output + i, left);
        if (value) result = fused(splat(-along), load_some(value + i, left), result);
        if (gate) result /= 1 + exponential(-load_some(gate + i, left));
        store_some(output + i, result, left);
    }
}
