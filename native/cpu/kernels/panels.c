/* Changes of layout: from the file's to the packed one, and from either to plain integers and scales. */
#include "panels.h"

/* The compiler must not see through these pointers, or it makes one for each row and spills them. */
INLINE void hide_origins(row_set *rows) {
    UNROLLED_FOR (int i = 0; i < LANES / 4; i++) __asm__ volatile("" : "+r"(rows->fours[i]));
    __asm__ volatile("" : "+r"(rows->stride), "+r"(rows->three_strides));
}

/* Asks for every other line from `ahead`, so that memory is busy during this as during the arithmetic. */
INLINE void pack_block(format f, row_set *rows, const uint8_t *ahead, uint8_t *out) {
    const int words = words_in(f), lone_bytes = f.bytes % 4, start = f.lone_first ? lone_bytes : 0;
    const int widest = words < TRANSPOSED_WORDS ? 4 : TRANSPOSED_WORDS;
    UNROLLED_FOR (int next = 0; next < words; next += widest) {
        int count = words - next > 4 ? widest : 4, first = MIN(next, words - count);
        vu32 transposed[TRANSPOSED_WORDS];
        UNROLLED_FOR (int i = 0; i < count * VECTOR_BYTES; i += 2 * CACHE_LINE)
            __builtin_prefetch(ahead + next * VECTOR_BYTES + i);
        hide_origins(rows);
        transpose_words(rows, start + 4 * first, count, transposed);
        UNROLLED_FOR (int i = next - first; i < count; i++)
            store_words(out + (first + i) * VECTOR_BYTES, transposed[i]);
    }
    if (!lone_bytes) return;
    hide_origins(rows);
    vu32 four[4];
    transpose_words(rows, start ? 0 : f.bytes - 16, 4, four);
    vu32 lone = start ? four[0] : four[3] >> (32 - 8 * lone_bytes);
    if (lone_bytes == 2)
        store_halves(out + words * VECTOR_BYTES, low_halves(lone));
    else
        store_bytes(out + words * VECTOR_BYTES, (vi32)(lone << 24) >> 24);
}

INLINE void pack_blocks_as(format f, const uint8_t *data, size_t stride, int blocks, const uint8_t *ahead, uint8_t *out,
                           int spacing) {
    row_set rows = {.stride = stride, .three_strides = 3 * stride};
    UNROLLED_FOR (int i = 0; i < LANES / 4; i++) rows.fours[i] = data + 4 * i * stride;
    for (; blocks; blocks--, ahead += packed_block_bytes(f), out += spacing) {
        pack_block(f, &rows, ahead, out);
        UNROLLED_FOR (int i = 0; i < LANES / 4; i++) rows.fours[i] += f.bytes;
    }
}

static void pack_blocks(uint32_t type, const uint8_t *data, size_t stride, int blocks, const uint8_t *ahead,
                        uint8_t *out, int spacing) {
#define X(name, ...)  \
    case TYPE_##name: \
        return pack_blocks_as(format_of(TYPE_##name), data, stride, blocks, ahead, out, spacing);
    SWITCH_ON_TYPE(ALL_TYPES);
#undef X
}

static __attribute__((noinline)) void pack_edge(uint32_t type, const panel *p, size_t offset, int blocks, uint8_t *out,
                                                int spacing) {
    size_t stride = (size_t)blocks * (size_t)format_of(type).bytes;
    uint8_t padded[MAX_CHUNK_BYTES];
    memset(padded, 0, LANES * stride);
    for (int row = 0; row < p->rows; row++)
        memcpy(padded + row * stride, p->data + row * p->row_bytes + offset, MIN(stride, p->row_bytes - offset));
    pack_blocks(type, padded, stride, blocks, padded, out, spacing);
}

void TIERED(pack_chunk)(uint32_t type, const panel *p, size_t offset, int blocks, uint8_t *out, int spacing) {
    if (p->rows == LANES && offset + (size_t)(blocks * format_of(type).bytes) <= p->row_bytes)
        pack_blocks(type, p->data + offset, p->row_bytes, blocks, p->ahead + LANES * offset, out, spacing);
    else
        pack_edge(type, p, offset, blocks, out, spacing);
}

size_t TIERED(panel_bytes)(uint32_t type, int32_t columns) {
    return columns % format_of(type).values ? 0 : LANES * row_bytes(type, columns);
}

void TIERED(pack)(const matrix *m, int32_t first_row, int32_t end_row, uint8_t *out) {
    const format f = format_of(m->type);
    for (int row = first_row; row < end_row; row += LANES) {
        panel p = panel_of(m, row);
        for (int column = 0; column < m->columns; column += CHUNK_COLUMNS) {
            size_t offset = offset_of(f, column);
            TIERED(pack_chunk)(m->type, &p, offset, blocks_in_chunk(f, &p, column),
                               out + row * p.row_bytes + LANES * offset, packed_block_bytes(f));
        }
    }
}

INLINE void unpack_block(uint32_t type, block b, vu32 *restrict out) {
    format f = format_of(type);
    if (!f.group) {
        UNROLLED_FOR (int i = 0; i < f.values; i++) out[i * TILE_PANELS] = (vu32)value_of(type, b, i);
        return;
    }
    if (f.has_minimum) {
        out[0] = (vu32)-minimum_scale_of(type, b);
        UNROLLED_FOR (int pair = 0; pair < groups_in(f) / 2; pair++)
            out[(1 + pair) * TILE_PANELS] = minimum_pair_of(type, b, pair);
    }
    const int parts = SPAN_VALUES / f.group, quads = f.group / 4;
    ROLLED_FOR (int span = 0; span < spans_in(f); span++) {
        vu32 found[SPAN_QUADS]; /* a store between two quads would make them repeat the gathers that they share */
        UNROLLED_FOR (int i = 0; i < SPAN_QUADS; i++) found[i] = quad_of(type, b, span, i);
        UNROLLED_FOR (int i = 0; i < SPAN_QUADS; i++) {
            int group = span * parts + i / quads;
            out[unpacked_quad_at(f, group, i % quads) * TILE_PANELS] =
                f.factor_bits ? found[i] * factor_of(type, b, group) : found[i];
        }
        UNROLLED_FOR (int part = 0; part < parts; part++)
            out[unpacked_scale_at(f, span * parts + part) * TILE_PANELS] = (vu32)scale_of(type, b, span * parts + part);
    }
}

INLINE void unpack_chunk_as(uint32_t type, const panel *p, int column, uint8_t *buffer, vu32 *out) {
    const format f = format_of(type);
    const uint8_t *packed = packed_chunk(type, p, column, buffer);
    for (int b = blocks_in_chunk(f, p, column); b;
         b--, packed += block_spacing(f, p), out += unpacked_vectors(f) * TILE_PANELS)
        unpack_block(type, block_at(f, packed), out);
}

#define X(name, ...)                                                                                              \
    static __attribute__((noinline)) void unpack_##name(const panel *p, int column, uint8_t *buffer, vu32 *out) { \
        unpack_chunk_as(TYPE_##name, p, column, buffer, out);                                                     \
    }
ALL_TYPES(X)
#undef X

void TIERED(unpack_chunk)(uint32_t type, const panel *p, int column, vu32 *out) {
    _Alignas(VECTOR_BYTES) uint8_t buffer[MAX_CHUNK_BYTES];
#define X(name, ...)  \
    case TYPE_##name: \
        return unpack_##name(p, column, buffer, out);
    SWITCH_ON_TYPE(ALL_TYPES);
#undef X
}

static void read_lane(format f, const vu32 *unpacked, int lane, float scale, int count, float *out) {
    if (!f.group)
        for (int i = 0; i < count; i++) out[i] = ((vf32)unpacked[i * TILE_PANELS])[lane] * scale;
    for (int group = 0; group < groups_in(f); group++) {
        float step = ((vf32)unpacked[unpacked_scale_at(f, group) * TILE_PANELS])[lane];
        float offset = f.has_minimum ? ((vf32)unpacked[0])[lane] : 0;
        if (has_group_minimums(f)) {
            uint32_t pair = unpacked[(1 + minimum_slot(group) / 2) * TILE_PANELS][lane];
            offset *= (float)(pair >> minimum_slot(group) % 2 * 16 & 0xffff);
        }
        for (int quad = 0; quad < f.group / 4; quad++) {
            uint32_t bytes = unpacked[unpacked_quad_at(f, group, quad) * TILE_PANELS][lane];
            UNROLLED_FOR (int i = 0; i < 4; i++)
                *out++ = (step * (float)(int8_t)((bytes >> 8 * i) - (uint32_t)f.zero) + offset) * scale;
        }
    }
}

void TIERED(read_row)(const matrix *m, int32_t row, float scale, float *out) {
    format f = format_of(m->type);
    int lane = row % LANES;
    panel p = panel_of(m, row - lane);
    vu32 unpacked[CHUNK_COLUMNS * TILE_PANELS];
    for (int column = 0; column < m->columns; column += CHUNK_COLUMNS) {
        TIERED(unpack_chunk)(m->type, &p, column, unpacked);
        for (int b = 0; b < blocks_in_chunk(f, &p, column); b++) {
            int first = column + b * f.values;
            read_lane(f, unpacked + b * unpacked_vectors(f) * TILE_PANELS, lane, scale,
                      MIN(f.values, m->columns - first), out + first);
        }
    }
}
