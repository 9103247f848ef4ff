/* Each tensor type, described once for every kernel: the sizes of its block's fields, and how to read a group, which is
 * 32 consecutive values of one row. A quantised type unpacks a group to bytes, and a weight is
 * scale * (its byte - ZERO) - minimum. A float type gives eight values at a time. */
#ifndef NORIA_CUDA_FORMATS_H
#define NORIA_CUDA_FORMATS_H

#include "unpacking.h"

namespace format {

struct F32 : Blocks<32, 16, 16, 16, 16, 16, 16, 16, 16> {
    static constexpr bool IS_FLOAT = true;
    static DEVICE void octet(GroupAt at, int index, float (&values)[8]) {
        uint32_t words[8];
        spread(*field<0, uint4>(at, 2 * index), words), spread(*field<0, uint4>(at, 2 * index + 1), words + 4);
        UNROLLED_FOR (int i = 0; i < 8; i++) values[i] = __uint_as_float(words[i]);
    }
};

template <bool BRAIN>
struct SixteenBits : Blocks<32, 16, 16, 16, 16> {
    static constexpr bool IS_FLOAT = true;
    static DEVICE void octet(GroupAt at, int index, float (&values)[8]) {
        uint32_t words[4];
        spread(*field<0, uint4>(at, index), words);
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            uint32_t bits = words[i / 2] >> i % 2 * 16;
            values[i] = BRAIN ? __uint_as_float(bits << 16) : half_to_float(bits);
        }
    }
};
using F16 = SixteenBits<false>;
using BF16 = SixteenBits<true>;

/* scale | 32 signed bytes */
struct Q8_0 : Blocks<32, 2, 16, 16> {
    static constexpr bool SIGNED = true;
    static DEVICE Group unpack(GroupAt at) {
        Group group = {{}, {half_field<0>(at)}, {}};
        spread(*field<1, uint4>(at), group.quads), spread(*field<2, uint4>(at), group.quads + 4);
        return group;
    }
};

/* scale | nibbles */
struct Q4_0 : Blocks<32, 2, 16> {
    static constexpr int ZERO = 8;
    static DEVICE Group unpack(GroupAt at) { return nibble_group(*field<1, uint4>(at), half_field<0>(at)); }
};

/* scale | fifth bits | nibbles */
struct Q5_0 : Blocks<32, 2, 4, 16> {
    static constexpr int ZERO = 16;
    static DEVICE Group unpack(GroupAt at) {
        return with_fifth_bits(nibble_group(*field<2, uint4>(at), half_field<0>(at)), *field<1, uint32_t>(at));
    }
};

/* scale and offset | nibbles */
struct Q4_1 : Blocks<32, 4, 16> {
    static constexpr bool HAS_MINIMUM = true;
    static DEVICE Group unpack(GroupAt at) {
        return offset_nibble_group(*field<1, uint4>(at), *field<0, uint32_t>(at));
    }
};

/* scale and offset | fifth bits | nibbles */
struct Q5_1 : Blocks<32, 4, 4, 16> {
    static constexpr bool HAS_MINIMUM = true;
    static DEVICE Group unpack(GroupAt at) {
        return with_fifth_bits(offset_nibble_group(*field<2, uint4>(at), *field<0, uint32_t>(at)),
                               *field<1, uint32_t>(at));
    }
};

/* 16 pairs of a 4-bit scale and minimum | bit pairs of each half | the scale of the scales, and of the minimums */
struct Q2_K : Blocks<256, 16, 32, 32, 4> {
    static constexpr bool SPLIT_SCALES = true, HAS_MINIMUM = true;
    static DEVICE Group unpack(GroupAt at) {
        int pairs = field<0, uint16_t>(at)[at.index()];
        uint32_t halves = *field<3, uint32_t>(at);
        float scale = half_to_float(halves), minimum = half_to_float(halves >> 16);
        Group group = {{},
                       {scale * (pairs & 15), scale * (pairs >> 8 & 15)},
                       {minimum * (pairs >> 4 & 15), minimum * (pairs >> 12)}};
        add_bits<2, 0>(group, field<1, uint4>(at, at.half), 2 * at.quarter);
        return group;
    }
};

/* third bits, one for each group | bit pairs of each half | 16 scales: their nibbles, then their high pairs | scale */
struct Q3_K : Blocks<256, 32, 32, 32, 12, 2> {
    static constexpr bool SPLIT_SCALES = true;
    static constexpr int ZERO = 4;
    static DEVICE Group unpack(GroupAt at) {
        const uint16_t *scales = field<3, uint16_t>(at);
        int low = scales[at.quarter] >> 4 * at.half & 0x0f0f,
            high = scales[4 + at.quarter % 2] >> at.index() / 2 * 2 & 0x0303;
        int pair = low | high << 4;
        float scale = half_field<4>(at);
        Group group = {{}, {scale * ((pair & 255) - 32), scale * ((pair >> 8) - 32)}, {}};
        add_bits<2, 0>(group, field<1, uint4>(at, at.half), 2 * at.quarter);
        add_bits<1, 2>(group, field<0, uint4>(at), at.index());
        return group;
    }
};

/* scales | nibbles of each half, where two groups share 32 bytes */
struct Q4_K : Blocks<256, 16, 64, 64> {
    static constexpr bool HAS_MINIMUM = true;
    static DEVICE Group unpack(GroupAt at) {
        Group group = six_bit_scales(*field<0, uint4>(at), at);
        add_bits<4, 0>(group, field<1, uint4>(at, at.half) + at.quarter / 2 * 2, at.quarter % 2 * 4);
        return group;
    }
};

/* scales | fifth bits, one for each group | nibbles as in Q4_K */
struct Q5_K : Blocks<256, 16, 32, 64, 64> {
    static constexpr bool HAS_MINIMUM = true;
    static DEVICE Group unpack(GroupAt at) {
        Group group = six_bit_scales(*field<0, uint4>(at), at);
        add_bits<4, 0>(group, field<2, uint4>(at, at.half) + at.quarter / 2 * 2, at.quarter % 2 * 4);
        add_bits<1, 4>(group, field<1, uint4>(at), at.index());
        return group;
    }
};

/* nibbles of each half | high bit pairs of each half | 16 signed scales | scale */
struct Q6_K : Blocks<256, 64, 64, 32, 32, 16, 2> {
    static constexpr bool SPLIT_SCALES = true;
    static constexpr int ZERO = 32;
    static DEVICE Group unpack(GroupAt at) {
        float scale = half_field<5>(at);
        uint16_t pair = field<4, uint16_t>(at)[at.index()];
        Group group = {{}, {scale * (int8_t)pair, scale * (int8_t)(pair >> 8)}, {}};
        add_bits<4, 0>(group, field<0, uint4>(at, at.half) + at.quarter % 2 * 2, at.quarter / 2 * 4);
        add_bits<2, 4>(group, field<2, uint4>(at, at.half), 2 * at.quarter);
        return group;
    }
};

/* scale | indexes of levels */
struct IQ4_NL : Blocks<32, 2, 16> {
    static constexpr bool SIGNED = true;
    static DEVICE Group unpack(GroupAt at) {
        return Levels<IQ4_LEVELS>::group<4>(*field<1, uint4>(at), half_field<0>(at));
    }
};

/* scale | high pairs of 8 scales | their nibbles | indexes of each half */
struct IQ4_XS : Blocks<256, 2, 2, 4, 64, 64> {
    static constexpr bool SIGNED = true;
    static DEVICE Group unpack(GroupAt at) {
        int scale = (*field<2, uint32_t>(at) >> 4 * at.index() & 15) | (*field<1, uint16_t>(at) >> 2 * at.index() & 3)
                                                                           << 4;
        return Levels<IQ4_LEVELS>::group<4>(field<3, uint4>(at, at.half)[at.quarter], half_field<0>(at) * (scale - 32));
    }
};

/* exponent | indexes of levels, which are doubled */
struct MXFP4 : Blocks<32, 1, 16> {
    static constexpr bool SIGNED = true;
    static DEVICE Group unpack(GroupAt at) {
        uint32_t exponent = *field<0, uint8_t>(at), bits = exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23;
        return Levels<FP4_LEVELS>::group<4>(*field<1, uint4>(at), __uint_as_float(bits));
    }
};

/* four E4M3 scales, in which 127 stands for zero | indexes of levels, which are doubled */
struct NVFP4 : Blocks<64, 4, 32> {
    static constexpr bool SIGNED = true, SPLIT_SCALES = true;
    static DEVICE float scale_of(int byte) { return byte == 127 ? 0 : 128 * half_to_float((byte & 127) << 7); }
    static DEVICE Group unpack(GroupAt at) {
        int pair = field<0, uint16_t>(at)[at.quarter % 2];
        return Levels<FP4_LEVELS>::group<2>(field<1, uint4>(at)[at.quarter % 2], scale_of(pair & 255),
                                            scale_of(pair >> 8));
    }
};

/* scale | for each group: four entries, then four times seven signs and a 4-bit scale */
struct IQ2_XXS : Blocks<256, 2, 64> {
    static constexpr bool SIGNED = true;
    static DEVICE Group unpack(GroupAt at) {
        uint2 bits = field<1, uint2>(at)[at.index()];
        Group group = {{}, {half_field<0>(at) * odd(bits.y >> 28) * 0.125f}, {}};
        UNROLLED_FOR (int i = 0; i < 4; i++)
            set_iq2_octet(group, i, grid::IQ2_XXS[bits.x >> 8 * i & 255], eight_signs(bits.y >> 7 * i));
        return group;
    }
};

/* scale | 9-bit entries, each under seven signs | 4-bit scales */
struct IQ2_XS : Blocks<256, 2, 64, 8> {
    static constexpr bool SIGNED = true, SPLIT_SCALES = true;
    static DEVICE Group unpack(GroupAt at) {
        uint2 bits = field<1, uint2>(at)[at.index()];
        Group group = nibble_scales(half_field<0>(at) * 0.125f, field<2, uint8_t>(at)[at.index()]);
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            uint32_t octet = (i / 2 ? bits.y : bits.x) >> i % 2 * 16;
            set_iq2_octet(group, i, grid::IQ2_XS[octet & 511], eight_signs(octet >> 9));
        }
        return group;
    }
};

/* scale | entries | signs | the entries' high pairs | 4-bit scales */
struct IQ2_S : Blocks<256, 2, 32, 32, 8, 8> {
    static constexpr bool SIGNED = true, SPLIT_SCALES = true;
    static DEVICE Group unpack(GroupAt at) {
        int n = at.index();
        uint32_t low = field<1, uint32_t>(at)[n], signs = field<2, uint32_t>(at)[n], high = field<3, uint8_t>(at)[n];
        Group group = nibble_scales(half_field<0>(at) * 0.125f, field<4, uint8_t>(at)[n]);
        UNROLLED_FOR (int i = 0; i < 4; i++)
            set_iq2_octet(group, i, grid::IQ2_S[(low >> 8 * i & 255) | (high >> 2 * i & 3) << 8], signs >> 8 * i);
        return group;
    }
};

/* scale | entries of four values | for each group: four times seven signs and a 4-bit scale */
struct IQ3_XXS : Blocks<256, 2, 64, 32> {
    static constexpr bool SIGNED = true;
    static DEVICE Group unpack(GroupAt at) {
        uint2 entries = field<1, uint2>(at)[at.index()];
        uint32_t signs = field<2, uint32_t>(at)[at.index()];
        Group group = {{}, {half_field<0>(at) * odd(signs >> 28) * 0.25f}, {}};
        UNROLLED_FOR (int i = 0; i < 8; i++)
            group.quads[i] = with_signs(Levels<IQ3_XXS_LEVELS>::of(grid::IQ3_XXS[byte_of(entries, i)]),
                                        eight_signs(signs >> i / 2 * 7) >> i % 2 * 4);
        return group;
    }
};

/* scale | entries of four values | their ninth bits | signs | 4-bit scales */
struct IQ3_S : Blocks<256, 2, 64, 8, 32, 4> {
    static constexpr bool SIGNED = true;
    static DEVICE Group unpack(GroupAt at) {
        int n = at.index();
        uint2 entries = field<1, uint2>(at)[n];
        uint32_t high = field<2, uint8_t>(at)[n], signs = field<3, uint32_t>(at)[n];
        Group group = {{}, {half_field<0>(at) * odd(*field<4, uint32_t>(at) >> 4 * n & 15)}, {}};
        UNROLLED_FOR (int i = 0; i < 8; i++)
            group.quads[i] = with_signs(
                Levels<IQ3_S_LEVELS>::of(grid::IQ3_S[byte_of(entries, i) | (high >> i & 1) << 8]), signs >> 4 * i);
        return group;
    }
};

/* scale | entries | for each group: the entries' three high bits, a 3-bit scale and the offset's sign */
struct IQ1_S : Blocks<256, 2, 32, 16> {
    static constexpr bool SIGNED = true;
    static DEVICE Group unpack(GroupAt at) {
        uint32_t low = field<1, uint32_t>(at)[at.index()], high = field<2, uint16_t>(at)[at.index()];
        Group group = {{}, {half_field<0>(at) * odd(high >> 12 & 7) * 0.125f}, {}};
        UNROLLED_FOR (int i = 0; i < 4; i++)
            set_iq1_octet(group, i, grid::IQ1[(low >> 8 * i & 255) | (high >> 3 * i & 7) << 8], high >> 15);
        return group;
    }
};

/* entries | for each: three high bits and the offset's sign | four times four 3-bit scales and a nibble of the scale */
struct IQ1_M : Blocks<256, 32, 16, 8> {
    static constexpr bool SIGNED = true, SPLIT_SCALES = true;
    static DEVICE Group unpack(GroupAt at) {
        uint32_t low = field<0, uint32_t>(at)[at.index()], high = field<1, uint16_t>(at)[at.index()];
        uint2 words = *field<2, uint2>(at);
        float scale = 0.125f * half_to_float((words.x >> 12 & 15) | (words.x >> 24 & 0xf0) | (words.y >> 4 & 0xf00) |
                                             (words.y >> 16 & 0xf000));
        uint32_t scales = (at.half ? words.y : words.x) >> (at.quarter / 2 * 16 + at.quarter % 2 * 6);
        Group group = {{}, {scale * odd(scales & 7), scale * odd(scales >> 3 & 7)}, {}};
        UNROLLED_FOR (int i = 0; i < 4; i++)
            set_iq1_octet(group, i, grid::IQ1[(low >> 8 * i & 255) | (high >> 4 * i & 7) << 8], high >> 4 * i & 8);
        return group;
    }
};

}  // namespace format

#define X(name, id, values, bytes) \
    static_assert(format::name::TILE_BYTES == STRIP_ROWS * TILE_COLUMNS / values * bytes);
ALL_TYPES(X)
#undef X

/* These call `visit` with a value of the type's format. Kernels do so around their innermost work alone, so that a type
 * adds little to their size and to the time that they take to compile. */
#define X(name, ...)  \
    case TYPE_##name: \
        return visit(format::name{});
#define VISITOR_OF(function, types)                 \
    template <class Visitor>                        \
    DEVICE void function(int type, Visitor visit) { \
        switch (type) { types(X) }                  \
        __builtin_unreachable();                    \
    }
VISITOR_OF(with_format, ALL_TYPES)
VISITOR_OF(with_float_format, FLOAT_TYPES)
VISITOR_OF(with_quant_format, QUANT_TYPES)
#undef VISITOR_OF
#undef X

/* A group of any quantised type, with signed bytes, no zero, and both scales and minimums filled in. */
struct PlainGroup : Group {
    bool split_scales, has_minimum;
};

template <class F>
DEVICE PlainGroup plain_group(GroupAt at) {
    Group g = F::unpack(at);
    if (F::ZERO) {
        UNROLLED_FOR (int i = 0; i < 8; i++) g.quads[i] = (g.quads[i] + each_byte(128 - F::ZERO)) ^ each_byte(128);
    }
    if (!F::SPLIT_SCALES) g.scales[1] = g.scales[0], g.minimums[1] = g.minimums[0];
    return {g, F::SPLIT_SCALES, F::HAS_MINIMUM};
}

inline BlockLayout layout_of(int type) {
#define X(name, ...) type == TYPE_##name ? format::name::layout():
    return ALL_TYPES(X) BlockLayout{};
#undef X
}

#endif
