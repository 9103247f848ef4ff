/* noria_store, noria_index and noria_latent. */
#include "curves.h"
#include "latent_vector.h"
#include "runner.h"

namespace {

struct StoreArguments {
    LatentRows rows;
    const float *input, *gate_biases;
    float *output;
    int size;
    LeadingNorm norm;
    LatentRope rope;
};

DEVICE float pool_channel(const StoreArguments &a, const slot_run &run, int last, int channel) {
    float peak = -INFINITY, total = 0, sum = 0;
    for (int position = first_pooled(&run, last); position <= last; position++) {
        pooled_row row = pooled_at(&run, a.input, a.gate_biases, a.size, a.rows.layout.ratio, last, position);
        float gate = row.gates[channel] + row.biases[channel], next = fmaxf(peak, gate);
        float kept = exponential(peak - next), weight = exponential(gate - next);
        total = fmaf(total, kept, weight), sum = fmaf(sum, kept, weight * row.values[channel]), peak = next;
    }
    return sum / total;
}

DEVICE float saturated(float value) { return value > 65504 ? 65504 : value < -65504 ? -65504 : value; }

/* A block pools a row's entry, and its first warp finishes it. */
__global__ void store_entries(StoreArguments a) {
    release_dependents();
    await_dependencies();
    slot_run run = {};
    int row = blockIdx.x, last = a.rows.position(row), ratio = max(a.rows.layout.ratio, 1);
    if (!a.rows.find_run(row, run)) return;
    bool completes = (last + 1) % ratio == 0;
    float *out = a.output + (size_t)row * a.size;
    for (int i = threadIdx.x; i < a.size; i += blockDim.x)
        out[i] = !completes ? 0 : a.rows.runs.count ? pool_channel(a, run, last, i) : a.input[(size_t)row * a.size + i];
    __syncthreads();
    if (!completes || warp_index()) return;
    LatentVector entry = LatentVector::of(out, a.size);
    entry.normalise(a.norm);
    entry.rotate(a.rope, a.size, last + 1 - ratio, a.rows.evicted(row));
    entry.store(out, a.size);
    if (!a.rows.layout.ratio) return;
    uint32_t *halves = (uint32_t *)entry_at(a.rows.pages(row), a.rows.layout, last / ratio);
    entry.for_pairs(a.size,
                    [&](float2 &own, int pair) { halves[pair] = pack_halves(saturated(own.x), saturated(own.y)); });
}

constexpr int INDEX_THREADS = 128, INDEX_ENTRIES = 4, DIGITS = 256;

struct IndexArguments {
    LatentRows rows;
    int skipped; /* rows of the tile before this launch's first */
    const float *queries, *head_weights;
    int heads, wanted;
    LatentRope rope;
    uint32_t *keys, *chosen;
    size_t keys_stride;

    DEVICE entry_list entries(int row) const {
        return entries_seen(rows.pages(row), rows.layout, rows.position(row), nullptr, 0);
    }
};

/* A lane is a head, and a warp takes a few entries at a time. */
__global__ void __launch_bounds__(INDEX_THREADS) score_entries(IndexArguments a) {
    release_dependents();
    await_dependencies();
    constexpr int BLOCK_ENTRIES = INDEX_THREADS / WARP * INDEX_ENTRIES;
    int row = a.skipped + blockIdx.y, pairs = a.rows.layout.size / 2;
    entry_list entries = a.entries(row);
    if (entries.count <= a.wanted || (int)blockIdx.x * BLOCK_ENTRIES >= entries.count) return;
    float2 *columns = (float2 *)shared_memory();
    const float2 *queries = (const float2 *)a.queries + (size_t)row * a.heads * pairs;
    for (int i = threadIdx.x; i < a.heads * pairs; i += INDEX_THREADS)
        columns[i % pairs * a.heads + i / pairs] =
            a.rope.rotate(queries[i], i % pairs, 2 * pairs, a.rows.position(row));
    __syncthreads();
    for (int first = blockIdx.x * BLOCK_ENTRIES + warp_index() * INDEX_ENTRIES; first < entries.count;
         first += gridDim.x * BLOCK_ENTRIES) {
        const uint32_t *halves[INDEX_ENTRIES];
        float merits[INDEX_ENTRIES] = {};
        UNROLLED_FOR (int i = 0; i < INDEX_ENTRIES; i++)
            halves[i] = (const uint32_t *)listed_entry(&entries, min(first + i, entries.count - 1));
        for (int head = lane_index(); head < a.heads; head += WARP) {
            float dots[INDEX_ENTRIES] = {};
            for (int pair = 0; pair < pairs; pair++) {
                float2 query = columns[pair * a.heads + head];
                UNROLLED_FOR (int i = 0; i < INDEX_ENTRIES; i++) {
                    uint32_t bits = halves[i][pair];
                    dots[i] =
                        fmaf(query.x, half_to_float(bits & 0xffff), fmaf(query.y, half_to_float(bits >> 16), dots[i]));
                }
            }
            UNROLLED_FOR (int i = 0; i < INDEX_ENTRIES; i++)
                merits[i] = fmaf(dots[i] < 0 ? 0 : dots[i], a.head_weights[(size_t)row * a.heads + head], merits[i]);
        }
        UNROLLED_FOR (int i = 0; i < INDEX_ENTRIES; i++) {
            uint32_t key = order_key(lanes_sum(merits[i]));
            if (lane_index() == 0 && first + i < entries.count) a.keys[blockIdx.y * a.keys_stride + first + i] = key;
        }
    }
}

/* The key of the last entry to be chosen, found a digit at a time, and how many with that key are chosen. */
DEVICE uint2 find_threshold(const uint32_t *keys, int count, int wanted, int *tally) {
    uint32_t threshold = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (int i = threadIdx.x; i < DIGITS; i += INDEX_THREADS) tally[i] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += INDEX_THREADS)
            if ((keys[i] & known) == threshold) atomicAdd(&tally[keys[i] >> shift & (DIGITS - 1)], 1);
        __syncthreads();
        uint32_t digit = DIGITS - 1;
        while (tally[digit] < wanted) wanted -= tally[digit--];
        threshold |= digit << shift, known |= (DIGITS - 1u) << shift;
        __syncthreads();
    }
    return {threshold, (uint32_t)wanted};
}

__global__ void __launch_bounds__(INDEX_THREADS) choose_entries(IndexArguments a) {
    release_dependents();
    await_dependencies();
    int row = a.skipped + blockIdx.x, count = a.entries(row).count;
    uint32_t *chosen = a.chosen + (size_t)row * a.wanted;
    if (count <= a.wanted) {
        for (int i = threadIdx.x; i < a.wanted; i += INDEX_THREADS) chosen[i] = i;
        return;
    }
    const uint32_t *keys = a.keys + blockIdx.x * a.keys_stride;
    uint2 threshold = find_threshold(keys, count, a.wanted, (int *)shared_memory());

    /* Each thread lists a stretch, after what those before it list. */
    int stretch = ceil_div(count, INDEX_THREADS), first = threadIdx.x * stretch, end = min(first + stretch, count);
    int2 *found = (int2 *)shared_memory(), own = {0, 0}; /* above the threshold, and at it */
    for (int i = first; i < end; i++) own.x += keys[i] > threshold.x, own.y += keys[i] == threshold.x;
    found[threadIdx.x] = own;
    __syncthreads();
    int above = 0, tied = 0, most_tied = threshold.y;
    for (int i = 0; i < (int)threadIdx.x; i++) above += found[i].x, tied += found[i].y;
    chosen += above + min(tied, most_tied);
    for (int i = first; i < end; i++)
        if (keys[i] > threshold.x || (keys[i] == threshold.x && tied++ < most_tied)) *chosen++ = i;
}

constexpr int WARP_HEADS = 2, LATENT_WARPS = 4, FEWEST_CHUNK_KEYS = 32;

struct LatentArguments {
    LatentRows rows;
    const float *queries, *recent, *sinks;
    const uint32_t *chosen;
    float *output, *partials; /* the latter where a row's keys are cut into chunks */
    int heads, size, value_size, most_chosen;
    LeadingNorm query_norm;
    LatentRope rope;
    float scale;

    DEVICE float *partial(int row, int head, int chunk) const {
        return partials + (((size_t)row * heads + head) * LATENT_CHUNKS + chunk) * LATENT_PARTIAL_FLOATS;
    }
};

/* One head's softmax so far. */
struct HeadSums {
    LatentVector values = {};
    float peak = -INFINITY, total = 0;

    DEVICE void add(float score, float weight, const LatentVector &more) {
        if (score > peak) {
            float kept = exponential(peak - score);
            values.scale(kept), total *= kept, peak = score;
        }
        float factor = exponential(score - peak);
        values.add(factor, more), total = fmaf(factor, weight, total);
    }

    DEVICE void write(const LatentArguments &a, int row, int head) {
        values.scale(1 / (total + (a.sinks ? exponential(a.sinks[head] - peak) : 0)));
        if (a.value_size == a.size) values.rotate(a.rope.unit(), a.size, -a.rows.position(row), -a.rows.evicted(row));
        values.store(a.output + ((size_t)row * a.heads + head) * a.value_size, a.value_size);
    }
};

/* A warp takes a few heads of row x through chunk z of its keys, which the block's warps share through the cache. */
__global__ void __launch_bounds__(LATENT_WARPS *WARP) attend_latent(LatentArguments a) {
    release_dependents();
    await_dependencies();
    slot_run run = {};
    int row = blockIdx.x, first_head = (blockIdx.y * warp_count() + warp_index()) * WARP_HEADS;
    if (first_head >= a.heads || !a.rows.find_run(row, run)) return;
    int position = a.rows.position(row), n_recent = a.recent ? min(position + 1, run.state.tail + 1) : 0;
    entry_list entries = entries_seen(a.rows.pages(row), a.rows.layout, position,
                                      a.chosen ? a.chosen + (size_t)row * a.most_chosen : nullptr, a.most_chosen);
    int n_keys = n_recent + entries.count, chunk_keys = max(ceil_div(n_keys, gridDim.z), FEWEST_CHUNK_KEYS);
    int first = blockIdx.z * chunk_keys, end = min(first + chunk_keys, n_keys), kept = a.rows.kept(row);

    LatentVector queries[WARP_HEADS];
    HeadSums sums[WARP_HEADS];
    UNROLLED_FOR (int i = 0; i < WARP_HEADS; i++) {
        if (first >= end) break;
        queries[i] =
            LatentVector::of(a.queries + ((size_t)row * a.heads + min(first_head + i, a.heads - 1)) * a.size, a.size);
        queries[i].normalise(a.query_norm);
        queries[i].rotate(a.rope, a.size, position, a.rows.evicted(row));
    }
    for (int at = first; at < end; at++) {
        LatentVector key = at < n_recent
                               ? LatentVector::of(row_at(&run, a.recent, position + 1 - n_recent + at), a.size)
                               : LatentVector::of(listed_entry(&entries, at - n_recent), a.size);
        if (at >= n_recent && at - n_recent < kept) key.rotate(a.rope.unit(), a.size, 0, a.rows.evicted(row));
        UNROLLED_FOR (int i = 0; i < WARP_HEADS; i++) sums[i].add(a.scale * queries[i].dot(key), 1, key);
    }
    UNROLLED_FOR (int i = 0; i < WARP_HEADS; i++) {
        if (first_head + i >= a.heads) break;
        if (!a.partials) {
            sums[i].write(a, row, first_head + i);
            continue;
        }
        float *partial = a.partial(row, first_head + i, blockIdx.z);
        if (lane_index() == 0) partial[0] = sums[i].peak, partial[1] = sums[i].total;
        if (first < end) sums[i].values.store(partial + 2, a.value_size);
    }
}

__global__ void merge_chunks(LatentArguments a) {
    release_dependents();
    await_dependencies();
    HeadSums sums;
    for (int chunk = 0; chunk < LATENT_CHUNKS; chunk++) {
        const float *partial = a.partial(blockIdx.x, blockIdx.y, chunk);
        if (partial[1] != 0) sums.add(partial[0], partial[1], LatentVector::of(partial + 2, a.value_size));
    }
    sums.write(a, blockIdx.x, blockIdx.y);
}

/* Builds the arguments that the three operations have in common. */
struct Operands {
    const Runner &runner;
    const noria_program &program = *runner.setup.program;

    LatentRows rows(int32_t state, tile rows) const {
        LatentRows all = {runner.pages.step(), rows.first_row, {}, {}};
        if (state != NORIA_NONE)
            all.layout = {runner.pages.state_offset(state), program.states[state].head_size,
                          program.states[state].ratio};
        return all;
    }
    LeadingNorm norm(noria_norm norm) const {
        return {runner.weights.norm(norm), norm.weight == NORIA_NONE ? 0 : program.weights[norm.weight].columns};
    }
    LatentRope rope(int32_t frequencies, float magnitude) const {
        return {runner.weights.vector(frequencies), program.weights[frequencies].columns, magnitude};
    }
    int width(int32_t buffer) const { return buffer == NORIA_NONE ? 0 : program.buffers[buffer].width; }
    float *at(int32_t buffer, tile rows) const {
        return buffer == NORIA_NONE ? nullptr : runner.buffers.at(buffer, rows);
    }
    std::vector<SlotRuns> runs(const noria_op &op, tile rows) const {
        return op.fixed_state == NORIA_NONE ? std::vector<SlotRuns>(1) : runner.fixed.runs_of(op, rows);
    }
};

}  // namespace

IndexRoom index_room(const backend_setup &setup, const noria_op &op) {
    constexpr size_t USUAL_KEYS = 8 << 20;
    size_t entries =
        (size_t)setup.settings->max_pages * NORIA_PAGE_POSITIONS / setup.program->states[op.index.state].ratio + 1;
    return {std::min<int>(std::max<size_t>(USUAL_KEYS / entries, 1), setup.tile_rows), entries};
}

void Runner::store(const noria_op &op, tile rows) {
    const Operands of = {*this};
    StoreArguments a = {of.rows(op.store.state, rows),
                        of.at(op.input, rows),
                        weights.vector(op.store.gate_biases),
                        of.at(op.output, rows),
                        of.width(op.output),
                        of.norm(op.store.norm),
                        of.rope(op.store.rope_frequencies, op.store.rope_magnitude)};
    for (const SlotRuns &runs : of.runs(op, rows)) {
        a.rows.runs = runs;
        queue.launch(store_entries, rows.n_rows, runs.count ? round_up(a.size, WARP) : WARP, 0, a);
        keep_rows(queue, runs, {1, {of.width(op.input)}, {a.input}});
    }
}

void Runner::choose(const noria_op &op, tile rows) {
    const Operands of = {*this};
    IndexRoom room = index_room(setup, op);
    IndexArguments a = {of.rows(op.index.state, rows),
                        0,
                        of.at(op.input, rows),
                        of.at(op.index.head_weights, rows),
                        of.width(op.index.head_weights),
                        of.width(op.output),
                        of.rope(op.index.rope_frequencies, 1),
                        buffers.scratch<uint32_t>(LATENT_PARTIALS),
                        (uint32_t *)of.at(op.output, rows),
                        room.entries};
    size_t query_bytes = of.width(op.input) * sizeof(float);
    if (query_bytes > (size_t)card.shared_bytes)
        refuse("an indexer with %d heads is too wide for this GPU's shared memory", a.heads);
    for (; a.skipped < rows.n_rows; a.skipped += room.rows) {
        int count = std::min(room.rows, rows.n_rows - a.skipped);
        queue.launch(score_entries, dim3(ceil_div(2 * card.multiprocessors, count), count), INDEX_THREADS, query_bytes,
                     a);
        queue.launch(choose_entries, count, INDEX_THREADS, DIGITS * sizeof(int), a);
    }
}

void Runner::latent(const noria_op &op, tile rows) {
    const Operands of = {*this};
    const noria_latent &l = op.latent;
    LatentArguments a = {of.rows(l.state, rows),
                         of.at(op.input, rows),
                         of.at(l.recent, rows),
                         weights.vector(l.sinks),
                         (const uint32_t *)of.at(l.chosen, rows),
                         of.at(op.output, rows),
                         is_narrow(op.input) ? buffers.scratch<float>(LATENT_PARTIALS) : nullptr,
                         l.heads,
                         of.width(op.input) / l.heads,
                         of.width(op.output) / l.heads,
                         of.width(l.chosen),
                         of.norm(l.query_norm),
                         of.rope(l.rope_frequencies, l.rope_magnitude),
                         l.scale};
    int warps = std::min(ceil_div(l.heads, WARP_HEADS), LATENT_WARPS);
    dim3 grid(rows.n_rows, ceil_div(l.heads, warps * WARP_HEADS), a.partials ? LATENT_CHUNKS : 1);
    for (const SlotRuns &runs : of.runs(op, rows)) {
        a.rows.runs = runs;
        queue.launch(attend_latent, grid, warps * WARP, 0, a);
        keep_rows(queue, runs, {1, {a.size}, {a.recent}});
    }
    if (a.partials) queue.launch(merge_chunks, dim3(rows.n_rows, l.heads), WARP, 0, a);
}
