/* How a narrow product is cut up: narrow_plan.cu decides, and narrow.cu follows.
 *
 * A block owns a few strips of each of its terms: one matrix, a gate's two, or all of a row's experts. A job is a few
 * consecutive tiles of one strip, which one warp copies to shared memory and multiplies. Each job's sum is kept, and
 * the sums are added in the order of their columns. Only `job_tiles` shapes that order, and it depends on the matrices
 * alone; so a row's result is the same whatever else the step holds. */
#ifndef NORIA_CUDA_NARROW_H
#define NORIA_CUDA_NARROW_H

#include "activations.h"
#include "kernels.h"

constexpr int NARROW_MOST_WARPS = 16, NARROW_BLOCK_ROWS = 8, NARROW_MOST_SLOTS = 128;
/* The padding keeps the four groups that a warp reads at once in different banks. */
constexpr int FLOAT_GROUP_BYTES = 4 * GROUP_VALUES + 16, FLOAT_INPUT_BYTES = 8 * FLOAT_GROUP_BYTES;

struct alignas(16) NarrowJob {
    const uint8_t *tiles; /* of the expert at place 0 */
    uint16_t input_tile;  /* among the staged ones */
    uint16_t bytes;
    uint8_t type, n_tiles, term;
};

/* The start of a block's shared memory. */
struct alignas(16) NarrowHeader {
    uint64_t barriers[NARROW_MOST_SLOTS];
    size_t term_offsets[NORIA_MAX_USED_EXPERTS];
    int32_t term_experts[NORIA_MAX_USED_EXPERTS]; /* among the held ones */
    int32_t routing[2 * NORIA_MAX_USED_EXPERTS];
    bool absent; /* the block's expert is not in the wave */
};

struct NarrowPlan {
    int n_rows, block_rows; /* of the input */
    int n_terms, n_inputs;  /* inputs are the rows that a block stages: its own, or one for each term */
    int block_strips, part_blocks[NORIA_MAX_PARTS];
    int strip_tiles, job_tiles, strip_jobs;
    int panel_tiles, panel_jobs; /* the input is staged this much of a strip at a time */
    int input_warps_log;         /* 2 to this power warps stage each input */
    int slots, slot_bytes;       /* the ring that jobs are copied to: a multiple of the warps, or one for every job */
    /* A staged tile holds int8 records, floats from `floats_at` on, or both. */
    int input_bytes, floats_at;
    int jobs_at, squares_at, sums_at, inputs_at, ring_at; /* in shared memory */

    dim3 grid;
    int warps, shared_bytes;
};

NarrowPlan plan_narrow(const Card &card, const Product &product, int n_rows, const NarrowRouting &routed);

#endif
