/* Mixes one row's residual streams. */
#include "tier.h"

void TIERED(mix_streams)(const stream_weights *w, const float *streams, int32_t n_streams, const float *input,
                         float *out, int32_t n_out, int32_t width) {
    for (int at = 0; at < width; at += LANES) {
        vf32 values[NORIA_MAX_STREAMS + 1] = {0};
        UNROLLED_FOR (int i = 0; i < NORIA_MAX_STREAMS; i++)
            if (i < n_streams) values[i] = load_some(streams + i * width + at, width - at);
        if (input) values[NORIA_MAX_STREAMS] = load_some(input + at, width - at);
        for (int j = 0; j < n_out; j++) {
            vf32 sum = {0};
            UNROLLED_FOR (int i = 0; i <= NORIA_MAX_STREAMS; i++) sum = fused(values[i], splat(w->of[j][i]), sum);
            store_some(out + j * width + at, sum, width - at);
        }
    }
}
