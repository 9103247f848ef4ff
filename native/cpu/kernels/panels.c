/* Changes of layout: from the file's to the packed one, and from either to plain integers and scales. */
#include "panels.h"

INLINE void pack_block(format f, const uint8_t *rows, size_t stride, uint8_t *out) {
    const int words = words_in(f), start = f.half_at == 0 ? 2 : 0;
    vu32 four[4];
    UNROLL for (int next = 0; next < words; next += 4) {
        int first = MIN(next, words - 4);
        transpose_words(rows + start + 4 * first, stride, four);
        UNROLL for (int i = next - first; i < 4; i++) store_words(out + (first + i) * VECTOR_BYTES, four[i]);
    }
    if (f.half_at == NO_HALF) return;
    transpose_words(rows + (start ? 0 : f.bytes - 16), stride, four);
    store_halves(out + words * VECTOR_BYTES, low_halves(start ? four[0] : four[3] >> 16));
}

#define X(name, ...) \
    static void pack_##name(const uint8_t *rows, size_t stride, int blocks, uint8_t *out) { \
        format f = format_of(TYPE_##name); \
        for (int b = 0; b < blocks; b++) pack_block(f, rows + b * f.bytes, stride, out + b * packed_block_bytes(f)); \
    }
ALL_TYPES(X)
#undef X

static void pack_blocks(uint32_t type, const uint8_t *rows, size_t stride, int blocks, uint8_t *out) {
#define X(name, ...) \
    case TYPE_##name: \
        return pack_##name(rows, stride, blocks, out);
    SWITCH_ON_TYPE(ALL_TYPES);
#undef X
}

static __attribute__((noinline)) void pack_edge(uint32_t type, const panel *p, size_t offset, int blocks, uint8_t *out) {
    size_t stride = (size_t)blocks * (size_t)format_of(type).bytes;
    uint8_t padded[MAX_CHUNK_BYTES];
    memset(padded, 0, LANES * stride);
    for (int row = 0; row < p->rows; row++)
        memcpy(padded + row * stride, p->data + row * p->row_bytes + offset, MIN(stride, p->row_bytes - offset));
    pack_blocks(type, padded, stride, blocks, out);
}

INLINE void pack_chunk_as(uint32_t type, const panel *p, int column, uint8_t *out) {
    format f = format_of(type);
    int blocks = blocks_in_chunk(f, p, column);
    size_t offset = (size_t)(column / f.values) * (size_t)f.bytes;
    if (p->rows == LANES && column + blocks * f.values <= p->columns)
        pack_blocks(type, p->data + offset, p->row_bytes, blocks, out);
    else
        pack_edge(type, p, offset, blocks, out);
}

void TIERED(pack_chunk)(uint32_t type, const panel *p, int column, uint8_t *out) {
#define X(name, ...) \
    case TYPE_##name: \
        return pack_chunk_as(TYPE_##name, p, column, out);
    SWITCH_ON_TYPE(ALL_TYPES);
#undef X
}

size_t TIERED(panel_bytes)(uint32_t type, int32_t columns) {
    return columns % format_of(type).values ? 0 : LANES * row_bytes(type, columns);
}

void TIERED(pack)(const matrix *m, int32_t first_row, int32_t end_row, uint8_t *out) {
    for (int row = first_row; row < end_row; row += LANES) {
        panel p = panel_of(m, row);
        for (int column = 0; column < m->columns; column += CHUNK_COLUMNS)
            TIERED(pack_chunk)(m->type, &p, column, out + row * p.row_bytes + LANES * row_bytes(m->type, column));
    }
}

INLINE void unpack_block(uint32_t type, block b, vu32 *restrict out, int spacing) {
    format f = format_of(type);
    if (!f.group) {
        UNROLL for (int i = 0; i < f.values; i++) out[i * spacing] = (vu32)value_of(type, b, i);
        return;
    }
    if (f.has_minimum) {
        out[0] = (vu32)minimum_scale_of(b);
        UNROLL for (int pair = 0; pair < groups_in(f) / 2; pair++) out[(1 + pair) * spacing] = minimum_pair_of(b, pair);
    }
    UNROLL for (int group = 0; group < groups_in(f); group++) {
        UNROLL for (int i = 0; i < f.group / 4; i++)
            out[unpacked_quad_at(f, group, i) * spacing] = quad_of(type, b, group * f.group / 4 + i);
        out[unpacked_scale_at(f, group) * spacing] = (vu32)scale_of(type, b, group);
    }
}

INLINE void unpack_chunk_as(uint32_t type, const panel *p, int column, vu32 *out, int spacing) {
    format f = format_of(type);
    _Alignas(VECTOR_BYTES) uint8_t buffer[MAX_CHUNK_BYTES];
    const uint8_t *chunk = packed_chunk(type, p, column, buffer);
    for (int b = 0; b < blocks_in_chunk(f, p, column); b++)
        unpack_block(type, block_at(f, chunk + b * packed_block_bytes(f)), out + b * unpacked_vectors(f) * spacing, spacing);
}

static void unpack_chunk(uint32_t type, const panel *p, int column, vu32 *out, int spacing) {
#define X(name, ...) \
    case TYPE_##name: \
        return unpack_chunk_as(TYPE_##name, p, column, out, spacing);
    SWITCH_ON_TYPE(ALL_TYPES);
#undef X
}

void TIERED(unpack_panel)(uint32_t type, const panel *p, vu32 *out, int spacing) {
    format f = format_of(type);
    int chunk_vectors = CHUNK_COLUMNS / f.values * unpacked_vectors(f) * spacing;
    for (int column = 0; column < p->columns; column += CHUNK_COLUMNS, out += chunk_vectors)
        unpack_chunk(type, p, column, out, spacing);
}

size_t TIERED(unpacked_bytes)(uint32_t type, int32_t columns) {
    format f = format_of(type);
    return (size_t)CEIL_DIV(columns, f.values) * (size_t)unpacked_vectors(f) * TILE_PANELS * VECTOR_BYTES;
}

static void read_lane(format f, const vu32 *unpacked, int lane, float scale, int count, float *out) {
    if (!f.group)
        for (int i = 0; i < count; i++) out[i] = ((vf32)unpacked[i])[lane] * scale;
    for (int group = 0; group < groups_in(f); group++) {
        float step = ((vf32)unpacked[unpacked_scale_at(f, group)])[lane], minimum = 0;
        if (f.has_minimum)
            minimum = ((vf32)unpacked[0])[lane] * (float)(unpacked[1 + group / 2][lane] >> group % 2 * 16 & 0xffff);
        for (int quad = 0; quad < f.group / 4; quad++) {
            uint32_t bytes = unpacked[unpacked_quad_at(f, group, quad)][lane];
            UNROLL for (int i = 0; i < 4; i++) *out++ = (step * (float)(int8_t)((bytes >> 8 * i) - (uint32_t)f.zero) - minimum) * scale;
        }
    }
}

void TIERED(read_row)(const matrix *m, int32_t row, float scale, float *out) {
    format f = format_of(m->type);
    int lane = row % LANES;
    panel p = panel_of(m, row - lane);
    vu32 unpacked[CHUNK_COLUMNS];
    for (int column = 0; column < m->columns; column += CHUNK_COLUMNS) {
        unpack_chunk(m->type, &p, column, unpacked, 1);
        for (int b = 0; b < blocks_in_chunk(f, &p, column); b++) {
            int first = column + b * f.values;
            read_lane(f, unpacked + b * unpacked_vectors(f), lane, scale, MIN(f.values, m->columns - first), out + first);
        }
    }
}
