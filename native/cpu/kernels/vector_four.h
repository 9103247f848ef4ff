/* What the tiers of four lanes do in plain C. */

typedef uint16_t vu16 __attribute__((vector_size(VECTOR_BYTES)));

INLINE void store_past_cache(float *at, vf32 values) { store_floats(at, values); }
INLINE vf32 load_first(const float *at, int count) {
    vf32 values = {0};
    for (int i = 0; i < count; i++) values[i] = at[i];
    return values;
}
INLINE void store_first(float *at, vf32 values, int count) {
    for (int i = 0; i < count; i++) at[i] = values[i];
}

INLINE vu32 load_bytes(const uint8_t *at) { return (vu32){at[0], at[1], at[2], at[3]}; }
INLINE vi32 load_signed_bytes(const uint8_t *at) {
    return (vi32)(splat_word(load_word(at)) << (vu32){24, 16, 8, 0}) >> 24;
}
INLINE vu32 repeat_table(byte_table table) { return (vu32)table; }

INLINE vu32 look_up_pairs(const uint16_t *table, int size, vu32 pairs) {
    (void)size;
    vu16 found = (vu16)pairs;
    UNROLLED_FOR (int i = 0; i < 2 * LANES; i++) found[i] = table[found[i]];
    return (vu32)found;
}

INLINE void transpose_words(const row_set *rows, int at, int count, vu32 *out) {
    (void)count;
    vi32 a = (vi32)load_words(row_in(rows, 0) + at), b = (vi32)load_words(row_in(rows, 1) + at);
    vi32 c = (vi32)load_words(row_in(rows, 2) + at), d = (vi32)load_words(row_in(rows, 3) + at);
    out[0] = (vu32)even_lanes(even_lanes(a, b), even_lanes(c, d));
    out[1] = (vu32)even_lanes(odd_lanes(a, b), odd_lanes(c, d));
    out[2] = (vu32)odd_lanes(even_lanes(a, b), even_lanes(c, d));
    out[3] = (vu32)odd_lanes(odd_lanes(a, b), odd_lanes(c, d));
}
