/* The grids of the IQ types, in the form that kernels/types_grid.h reads. */
#include <stdint.h>

#include "codebooks.h"

#define SWAP_MIDDLE_NIBBLES(entry) (entry & 0xf00f) | (entry >> 4 & 0x00f0) | (entry << 4 & 0x0f00),
/* One entry of padding lets a gather read 32 bits at the last. */
#define DEFINE_GRID(name, entries) \
    __attribute__((visibility("hidden"))) _Alignas(64) const uint16_t name[] = {entries(SWAP_MIDDLE_NIBBLES) 0}

DEFINE_GRID(iq1_grid, IQ1_GRID);
DEFINE_GRID(iq2_xxs_grid, IQ2_XXS_GRID);
DEFINE_GRID(iq2_xs_grid, IQ2_XS_GRID);
DEFINE_GRID(iq2_s_grid, IQ2_S_GRID);
DEFINE_GRID(iq3_xxs_grid, IQ3_XXS_GRID);
DEFINE_GRID(iq3_s_grid, IQ3_S_GRID);
