/* What the descriptions in formats.h are made of. */
#ifndef NORIA_CUDA_UNPACKING_H
#define NORIA_CUDA_UNPACKING_H

#include "codebooks.h"
#include "warp.h"

/* Group 4 * half + quarter of one row of a tile. */
struct GroupAt {
    const uint8_t *tile;
    int row, half, quarter;

    DEVICE int index() const { return 4 * half + quarter; }
};

/* Quads are four weights each. The second scale and minimum are for the last 16, where a type has SPLIT_SCALES. */
struct Group {
    uint32_t quads[8];
    float scales[2], minimums[2];
};

struct BlockLayout {
    int values, bytes, fields[MOST_FIELDS];
};

template <int VALUES, int... FIELDS>
struct Blocks {
    static constexpr bool IS_FLOAT = false, SIGNED = false, SPLIT_SCALES = false, HAS_MINIMUM = false;
    static constexpr int ZERO = 0, BYTES = (FIELDS + ...), ROW_BLOCKS = TILE_COLUMNS / VALUES;
    static constexpr int TILE_BLOCKS = STRIP_ROWS * ROW_BLOCKS, TILE_BYTES = TILE_BLOCKS * BYTES;

    static constexpr BlockLayout layout() { return {VALUES, BYTES, {FIELDS...}}; }

    static HOST_DEVICE constexpr int field_start(int field) {
        int start = 0, index = 0;
        ((start += index++ < field ? FIELDS : 0), ...);
        return start;
    }

    /* A field of the group's block, or the one `later` places on in a run of fields of one size. */
    template <int FIELD, class T>
    static DEVICE const T *field(GroupAt at, int later = 0) {
        constexpr int START = field_start(FIELD), SIZE = field_start(FIELD + 1) - START;
        int block = ROW_BLOCKS == 8 ? (at.half * STRIP_ROWS + at.row) * 4 + at.quarter
                                    : block_place(at.row, at.index() * ROW_BLOCKS / 8, ROW_BLOCKS);
        return (const T *)(at.tile + (START + later * SIZE) * TILE_BLOCKS + block * SIZE);
    }

    template <int FIELD>
    static DEVICE float half_field(GroupAt at) {
        return half_to_float(*field<FIELD, uint16_t>(at));
    }
};

/* Adds bits [from, from + COUNT) of each of 32 bytes to the group's weights, as their bits from TO on. */
template <int COUNT, int TO>
DEVICE void add_bits(Group &group, const uint4 *bytes, int from) {
    uint32_t words[8];
    spread(bytes[0], words), spread(bytes[1], words + 4);
    UNROLLED_FOR (int i = 0; i < 8; i++) group.quads[i] |= (words[i] >> from & each_byte((1 << COUNT) - 1)) << TO;
}

/* 16 bytes, whose low nibbles come first. */
DEVICE Group nibble_group(uint4 bytes, float scale) {
    Group group = {{}, {scale}, {}};
    spread(bytes, group.quads);
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        group.quads[4 + i] = group.quads[i] >> 4 & each_byte(15);
        group.quads[i] &= each_byte(15);
    }
    return group;
}

/* Four bits, as the low bits of four bytes. */
DEVICE uint32_t bits_to_bytes(uint32_t bits) { return (bits & 15) * 0x00204081 & each_byte(1); }

DEVICE Group with_fifth_bits(Group group, uint32_t bits) {
    UNROLLED_FOR (int i = 0; i < 8; i++) group.quads[i] |= bits_to_bytes(bits >> 4 * i) << 4;
    return group;
}

/* `halves` holds the scale, and above it what is added to every weight. */
DEVICE Group offset_nibble_group(uint4 bytes, uint32_t halves) {
    Group group = nibble_group(bytes, half_to_float(halves));
    group.minimums[0] = -half_to_float(halves >> 16);
    return group;
}

/* Q4_K's and Q5_K's first field: two halves, then eight 6-bit scales and as many minimums. */
DEVICE Group six_bit_scales(uint4 field, GroupAt at) {
    uint32_t scales = field.y & each_byte(63), minimums = field.z & each_byte(63);
    if (at.half) {
        scales = (field.w & each_byte(15)) | (field.y >> 2 & each_byte(48));
        minimums = (field.w >> 4 & each_byte(15)) | (field.z >> 2 & each_byte(48));
    }
    return {{},
            {half_to_float(field.x) * (int)(scales >> 8 * at.quarter & 255)},
            {half_to_float(field.x >> 16) * (int)(minimums >> 8 * at.quarter & 255)}};
}

/* Up to 16 signed values that a type's indexes stand for. They live in registers. */
template <int... LEVELS>
struct Levels {
    template <int WORD>
    static HOST_DEVICE constexpr uint32_t word() {
        uint32_t bytes = 0;
        int index = 0;
        ((bytes |= index / 4 == WORD ? uint32_t(LEVELS & 255) << index % 4 * 8 : 0, index++), ...);
        return bytes;
    }

    /* The quad for four nibbles. */
    static DEVICE uint32_t of(uint32_t nibbles) {
        uint32_t low = permute_bytes(word<0>(), word<1>(), nibbles & 0x7777);
        if (sizeof...(LEVELS) <= 8) return low;
        return permute_bytes(low, permute_bytes(word<2>(), word<3>(), nibbles & 0x7777),
                             0x3210 | (nibbles >> 1 & 0x4444));
    }

    /* 16 bytes of indexes, in runs of RUN words whose low nibbles come before their high ones. */
    template <int RUN>
    static DEVICE Group group(uint4 bytes, float scale, float later_scale = 0) {
        Group group = {{}, {scale, later_scale}, {}};
        uint32_t words[4];
        spread(bytes, words);
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            uint32_t early = of(words[i]), late = of(words[i] >> 16);
            group.quads[i + i / RUN * RUN] = permute_bytes(early, late, 0x6420);
            group.quads[i + i / RUN * RUN + RUN] = permute_bytes(early, late, 0x7531);
        }
        return group;
    }
};

namespace grid {
#define E(entry) entry,
static __device__ const uint16_t IQ1[] = {IQ1_GRID(E)}, IQ2_XXS[] = {IQ2_XXS_GRID(E)}, IQ2_XS[] = {IQ2_XS_GRID(E)},
                                 IQ2_S[] = {IQ2_S_GRID(E)}, IQ3_XXS[] = {IQ3_XXS_GRID(E)}, IQ3_S[] = {IQ3_S_GRID(E)};
#undef E
}  // namespace grid

/* Negates the bytes, none of them zero, whose bits are set. */
DEVICE uint32_t with_signs(uint32_t quad, uint32_t bits) {
    return (quad ^ bits_to_bytes(bits) * 255) + bits_to_bytes(bits);
}

/* The eighth sign makes the count of minus signs even. */
DEVICE uint32_t eight_signs(uint32_t seven) { return (seven & 127) | (__popc(seven & 127) & 1) << 7; }

DEVICE void set_iq2_octet(Group &group, int octet, uint32_t entry, uint32_t signs) {
    UNROLLED_FOR (int i = 0; i < 2; i++)
        group.quads[2 * octet + i] = with_signs(Levels<IQ2_LEVELS>::of(entry >> 2 * i & 0x3333), signs >> 4 * i);
}

/* The levels -1, 0 and 1, moved up or down by an eighth, in eighths. */
DEVICE void set_iq1_octet(Group &group, int octet, uint32_t entry, bool down) {
    uint32_t levels = down ? Levels<-9, -1, 7>::word<0>() : Levels<-7, 1, 9>::word<0>();
    UNROLLED_FOR (int i = 0; i < 2; i++) group.quads[2 * octet + i] = permute_bytes(levels, 0, entry >> 2 * i & 0x3333);
}

/* How the grid types turn a few bits into a multiple of the block's scale. */
DEVICE float odd(uint32_t bits) { return (int)(2 * bits + 1); }
DEVICE Group nibble_scales(float scale, uint32_t pair) {
    return {{}, {scale * odd(pair & 15), scale * odd(pair >> 4)}, {}};
}

DEVICE uint32_t byte_of(uint2 words, int index) { return (index / 4 ? words.y : words.x) >> index % 4 * 8 & 255; }

#endif
