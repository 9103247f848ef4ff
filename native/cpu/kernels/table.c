#include "tier.h"

#define X(name) .name = TIERED(name),
const cpu_kernels TIERED(kernels) = {
    .panel_rows = LANES, .strip_rows = TILE_PANELS * LANES, .narrow_tokens = NARROW_TOKENS, TIER_FUNCTIONS(X)};
