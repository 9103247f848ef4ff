#include "tiles.h"

#define X(name) .name = TIERED(name),
const cpu_kernels TIERED(kernels) = {.panel_rows = LANES,
                                     .strip_rows = TILE_PANELS * LANES,
                                     .narrow_tokens = NARROW_TOKENS,
                                     .scratch_bytes = sizeof(strip_scratch),
                                     TIER_FUNCTIONS(X)};
