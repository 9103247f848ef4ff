/* Fits a narrow product to the card's multiprocessors and shared memory. */
#include "narrow.h"

namespace {

constexpr int JOB_BYTES = 3400;
/* Two blocks of this size share a multiprocessor, so that a kernel fetches its weights while the one before it runs. */
constexpr int HALF_OF_SHARED_BYTES = 113 * 1024;
constexpr int MOST_WARPS = NARROW_MOST_WARPS;

int count_blocks(const Product &product, int block_strips, int (&part_blocks)[NORIA_MAX_PARTS]) {
    int total = 0;
    for (int i = 0; i < (product.gate ? 1 : product.n_parts); i++)
        total += part_blocks[i] = ceil_div(product.parts[i].rows, block_strips * STRIP_ROWS);
    return total;
}

/* The fewest strips for each block that need no more than `most_blocks`, as far as the parts allow. */
int spread_strips(const Product &product, int most_blocks) {
    int blocks[NORIA_MAX_PARTS], strips = ceil_div(product.width, STRIP_ROWS * most_blocks);
    while (count_blocks(product, strips, blocks) > std::max(most_blocks, product.n_parts)) strips++;
    return strips;
}

/* Lays out shared memory for `plan.warps`. False if that many do not fit. */
bool fit(NarrowPlan &plan, const Card &card, const Product &product, int budget, int blocks_at_once) {
    int strip_jobs = plan.n_terms * plan.strip_jobs, sum_bytes = plan.block_rows * STRIP_ROWS * sizeof(float);
    int strip_bytes = strip_jobs * (sizeof(NarrowJob) + sum_bytes);
    int squares_bytes = round_up(plan.block_rows * plan.strip_tiles * sizeof(float), 16);
    int job_input_bytes = plan.n_inputs * plan.job_tiles * plan.input_bytes;
    plan.block_strips = spread_strips(product, blocks_at_once);

    int ring_bytes = std::min<int64_t>((int64_t)plan.block_strips * strip_jobs, 2 * plan.warps) * plan.slot_bytes;
    int room = budget - ring_bytes - (int)sizeof(NarrowHeader) - squares_bytes - CACHE_LINE;
    if (room < strip_bytes + job_input_bytes || (plan.warps > 1 && ring_bytes > budget * 7 / 10)) return false;
    int wanted_for_sums = std::min<int64_t>((int64_t)plan.block_strips * strip_bytes, std::max(room / 2, strip_bytes));
    int panel_jobs = std::clamp((room - wanted_for_sums) / job_input_bytes, 1, plan.strip_jobs);
    plan.panel_jobs = panel_jobs, plan.panel_tiles = panel_jobs * plan.job_tiles;
    int most_strips = (room - panel_jobs * job_input_bytes) / strip_bytes;
    if (plan.block_strips > most_strips) {
        int rounds = ceil_div(plan.block_strips, most_strips);
        plan.block_strips = std::min(most_strips, spread_strips(product, rounds * blocks_at_once));
    }

    int jobs = plan.block_strips * strip_jobs;
    plan.jobs_at = sizeof(NarrowHeader);
    plan.squares_at = plan.jobs_at + jobs * sizeof(NarrowJob);
    plan.sums_at = plan.squares_at + squares_bytes;
    plan.inputs_at = plan.sums_at + jobs * sum_bytes;
    plan.ring_at = round_up(plan.inputs_at + panel_jobs * job_input_bytes, CACHE_LINE);
    int slots =
        std::min((budget - plan.ring_at) / plan.slot_bytes, card.bulk_copies ? NARROW_MOST_SLOTS : 2 * plan.warps);
    plan.slots = jobs <= slots ? jobs : slots / plan.warps * plan.warps;
    plan.shared_bytes = plan.ring_at + plan.slots * plan.slot_bytes;
    return true;
}

}  // namespace

NarrowPlan plan_narrow(const Card &card, const Product &product, int n_rows, const NarrowRouting &routed) {
    NarrowPlan plan = {};
    int used = routed.choice.used, tile_bytes = 0;
    bool sums_pairs = routed.mode == Routed::PAIRS_TO_ROWS;
    for (int i = 0; i < product.n_parts; i++) {
        tile_bytes = std::max(tile_bytes, product.parts[i].tile_bytes);
        if (!is_float(product.parts[i].type)) plan.floats_at = 2 * RECORD_BYTES;
    }
    plan.input_bytes = plan.floats_at + (product.has_floats() ? FLOAT_INPUT_BYTES : 0);
    plan.strip_tiles = ceil_div(product.columns, TILE_COLUMNS);
    plan.job_tiles = std::clamp(JOB_BYTES / tile_bytes, 1, plan.strip_tiles);
    plan.strip_jobs = ceil_div(plan.strip_tiles, plan.job_tiles);
    plan.slot_bytes = plan.job_tiles * tile_bytes;

    plan.n_rows = n_rows;
    plan.grid.y = routed.mode == Routed::NO ? ceil_div(n_rows, NARROW_BLOCK_ROWS) : sums_pairs ? n_rows : n_rows * used;
    plan.block_rows = routed.mode == Routed::NO ? ceil_div(n_rows, plan.grid.y) : 1;
    plan.n_terms = sums_pairs ? used : product.gate ? 2 : 1;
    plan.n_inputs = sums_pairs ? used : plan.block_rows;

    int busy = routed.wave.count ? std::min<int>(routed.wave.count, plan.grid.y) : plan.grid.y;
    int budget = plan.block_rows == 1 ? std::min(card.shared_bytes, HALF_OF_SHARED_BYTES) : card.shared_bytes;
    for (plan.warps = MOST_WARPS; plan.warps; plan.warps /= 2) {
        if (!fit(plan, card, product, budget, std::max(card.multiprocessors / busy, 1))) continue;
        while (plan.n_inputs << (plan.input_warps_log + 1) <= plan.warps) plan.input_warps_log++;
        plan.grid.x = count_blocks(product, plan.block_strips, plan.part_blocks);
        return plan;
    }
    refuse("a matrix of %d columns is too wide for this GPU's shared memory", product.columns);
}
