/* Turns a row of floats into the input blocks that formats.h describes. */
#include "formats.h"
#include "tier.h"

/* Reduces each of LANES vectors to one lane of the result, far sooner than one by one. */
INLINE vi32 fold(vi32 *vectors, bool take_largest) {
    UNROLLED_FOR (int count = LANES / 2; count; count /= 2) {
        UNROLLED_FOR (int i = 0; i < count; i++) {
            vi32 even = even_lanes(vectors[2 * i], vectors[2 * i + 1]),
                 odd = odd_lanes(vectors[2 * i], vectors[2 * i + 1]);
            vectors[i] = take_largest ? larger_ints(even, odd) : (vi32)((vu32)even + (vu32)odd);
        }
    }
    return vectors[0];
}

/* For each of `count` runs of `length` values, the largest magnitude. It is found on the bit
 * patterns, where a NaN is the largest of all, so that a NaN reaches the logits. */
INLINE vf32 peaks_of(const float *values, int count, int length) {
    vi32 peaks[LANES];
    for (int run = 0; run < LANES; run++) {
        vi32 peak = {0};
        if (run < count) {
            UNROLLED_FOR (int i = 0; i < length; i += LANES)
                peak = larger_ints(peak, (vi32)(load_words(values + run * length + i) & 0x7fffffff));
        }
        peaks[run] = peak;
    }
    return (vf32)fold(peaks, true);
}

/* Quantises up to LANES blocks. */
INLINE void quantise(format f, const float *values, int blocks, uint8_t *out) {
    const int groups = groups_in(f), stride = input_block_bytes(f);
    vf32 peaks = peaks_of(values, blocks, f.values);
    float scales[LANES], inverses[LANES];
    store_floats(scales, peaks / 127);
    store_floats(inverses, select_floats(peaks > 1e-30f, 127 / peaks, splat(0)));
    for (int b = 0; b < blocks; b++) store_float(out + b * stride + input_scale_at(f), scales[b]);

    for (int first = 0; first < blocks * groups; first += LANES) {
        int count = MIN(LANES, blocks * groups - first);
        vi32 sums[LANES];
        for (int i = 0; i < LANES; i++) {
            vi32 sum = {0};
            unsigned b = (unsigned)(first + i) / groups, at = (unsigned)(first + i) % groups * f.group;
            if (i < count) {
                UNROLLED_FOR (int j = 0; j < f.group; j += LANES) {
                    vi32 bytes = round_to_ints(load_floats(values + b * f.values + at + j) * inverses[b]);
                    store_bytes(out + b * stride + at + j, bytes);
                    sum = (vi32)((vu32)sum + (vu32)bytes);
                }
            }
            sums[i] = sum;
        }
        vi32 totals = fold(sums, false);
        if (!f.has_minimum)
            totals = (vi32)((vu32)totals * (uint32_t)-f.zero);
        else if (groups == 1)
            totals = (vi32)(to_floats(totals) * load_floats(scales));
        for (int i = 0; i < count; i++) {
            unsigned b = (unsigned)(first + i) / groups, group = (unsigned)(first + i) % groups;
            uint8_t *block_sums = out + b * stride + input_sums_at(f);
            if (has_group_minimums(f))
                memcpy(block_sums + 2 * minimum_slot((int)group), &(int16_t){(int16_t)totals[i]}, 2);
            else
                store_word(block_sums + 4 * group, (uint32_t)totals[i]);
        }
    }
}

INLINE void normalise(const float *input, int count, const float *weight, float factor, float *out) {
    for (int i = 0; i < count; i += LANES)
        store_floats(out + i, load_some(input + i, count - i) * factor * load_some(weight + i, count - i));
}

/* Compiled for each shape of block rather than for each type. */
static void quantise_any(format f, const float *values, int blocks, uint8_t *out) {
#define X(block_values, group_values)                                                                                \
    if (f.values == block_values && f.group == group_values)                                                         \
        return quantise((format){block_values, .group = group_values, .zero = f.zero, .has_minimum = f.has_minimum}, \
                        values, blocks, out);
    X(32, 32)
    X(64, 16)
    X(256, 16) X(256, 32)
#undef X
        __builtin_trap();
}

void TIERED(prepare)(uint32_t type, const float *input, int32_t columns, rms_norm norm, uint8_t *out) {
    const format f = format_of(type);
    float factor = norm.weight ? inverse_rms(input, columns, norm.epsilon) : 1;
    if (!f.group) {
        memset(out + 4 * columns, 0, 4 * (size_t)(-columns & (f.values - 1)));
        if (norm.weight)
            normalise(input, columns, norm.weight, factor, (float *)out);
        else
            memcpy(out, input, 4 * (size_t)columns);
        return;
    }
    _Alignas(VECTOR_BYTES) float normalised[LANES * 256];
    for (int first = 0; first < columns; first += LANES * f.values) {
        int count = MIN(LANES * f.values, columns - first);
        if (norm.weight) normalise(input + first, count, norm.weight + first, factor, normalised);
        quantise_any(f, norm.weight ? normalised : input + first, count / f.values,
                     out + first / f.values * input_block_bytes(f));
    }
}

size_t TIERED(prepared_bytes)(uint32_t type, int32_t columns) {
    format f = format_of(type);
    return ROUND_UP((size_t)CEIL_DIV(columns, f.values) * (size_t)input_block_bytes(f), 64);
}
