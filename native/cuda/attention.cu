/* Causal attention over paged keys and values. Kernels are compiled for heads of up to 64, 128, 256 and 512 values. */
#include "heads.h"
#include "softmax.h"

namespace {

constexpr int MOST_WARPS = 8, WARP_POSITIONS = 16;
constexpr int SPLIT_BLOCKS_EACH = 2; /* multiprocessor, at most */

HOST_DEVICE constexpr int slices_of(int size) { return size / slice_columns(size); }
/* Of a position's key and a slice of its value, in shared memory. */
HOST_DEVICE constexpr int staged_bytes(int size) { return head_stride(size) + head_stride(slice_columns(size)); }

DEVICE int oldest_seen(const Attention &a, int position) {
    return a.op.window ? max(0, position - a.op.window + 1) : 0;
}

/* What a sink adds to the total of weights that are taken against `peak`. */
DEVICE float sink_weight(const Attention &a, int head, float peak) {
    return a.sinks ? fast_exp2(a.sinks[head] * LOG2_E - peak) : 0;
}

/* Some positions of one page, for some threads to copy. */
struct Staging {
    int slot, present, head_size, thread, threads;

    /* COLUMNS values from `column` on, as halves; zeros past the head's end, and for positions that are not present. */
    template <int COLUMNS, int POSITIONS>
    DEVICE void copy(uint8_t *to, const uint8_t *side, int column, bool bytes) const {
        constexpr int STRIDE = head_stride(COLUMNS);
        if (bytes) return widen<COLUMNS, POSITIONS>(to, side, column);
        _Pragma("unroll 4") for (int i = opaque(thread); i < POSITIONS * COLUMNS / 8; i += threads) {
            int row = (unsigned)i / (COLUMNS / 8), at = (unsigned)i % (COLUMNS / 8) * 8;
            bool valid = row < present && column + at < head_size;
            copy_async(to + row * STRIDE + 2 * at, side + (valid ? 2 * ((slot + row) * head_size + column + at) : 0),
                       valid);
        }
    }

    template <int COLUMNS, int POSITIONS>
    DEVICE void widen(uint8_t *to, const uint8_t *side, int column) const {
        constexpr uint32_t HALF_1024 = 0x64006400, HALF_1152 = 0x64806480; /* 1024 + byte is exact */
        const uint16_t *scales = (const uint16_t *)(side + NORIA_PAGE_POSITIONS * head_size);
        _Pragma("unroll 2") for (int i = opaque(thread); i < POSITIONS * COLUMNS / 16; i += threads) {
            int row = (unsigned)i / (COLUMNS / 16), at = (unsigned)i % (COLUMNS / 16) * 16;
            uint32_t words[4] = {}, scale = 0, pairs[8];
            if (row < present && column + at < head_size) {
                unsigned place = (slot + row) * head_size + column + at;
                spread(*(const uint4 *)(side + place), words);
                scale = scales[place / GROUP_VALUES] * 0x10001u;
            }
            UNROLLED_FOR (int n = 0; n < 8; n++) {
                uint32_t raised = permute_bytes(words[n / 2] ^ each_byte(0x80), HALF_1024, n % 2 ? 0x5352 : 0x5150);
                pairs[n] = halves_fma(halves_sub(raised, HALF_1152), scale, 0);
            }
            uint4 *out = (uint4 *)(to + row * head_stride(COLUMNS) + 2 * at);
            out[0] = {pairs[0], pairs[1], pairs[2], pairs[3]}, out[1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
        }
    }
};

/* Copies the keys, then a slice of the values, of POSITIONS positions in one page; zeros for those from `end` on. */
template <int SIZE, int POSITIONS>
DEVICE void stage_positions(const Attention &a, const History &history, uint8_t *to, int first, int end, int column,
                            int thread, int threads) {
    Staging staging = {first % NORIA_PAGE_POSITIONS, end - first, a.head_size, thread, threads};
    const uint8_t *keys = history.keys_near(first);
    staging.copy<SIZE, POSITIONS>(to, keys, 0, a.byte_keys);
    staging.copy<slice_columns(SIZE), POSITIONS>(to + POSITIONS * head_stride(SIZE), keys + history.to_values, column,
                                                 a.byte_values);
    commit_copies();
}

/* Copies `count` queries that store_heads left; `source` gives null for a query of zeros. */
template <int SIZE, class Source>
DEVICE void stage_queries(const Attention &a, uint8_t *to, int count, bool for_kept, Source source) {
    for (int i = threadIdx.x; i < count * (SIZE / 8); i += blockDim.x) {
        int query = i / (SIZE / 8), chunk = i % (SIZE / 8);
        const float *from = 8 * chunk < a.head_size ? source(query) : nullptr;
        copy_async(to + query * head_stride(SIZE) + 16 * chunk,
                   from ? from + 4 * chunk + (for_kept ? a.head_size / 2 : 0) : a.input, from);
    }
    commit_copies();
}

/* ---- One row at a time ---- */

/* A share of a query's attention is SIZE sums, then their peak and total. */
HOST_DEVICE constexpr int share_floats(int size) { return size + 8; }

struct Merged {
    float4 sums;
    float peak, total;
};

/* Four columns of `count` shares that lie `stride` floats apart. */
template <int SIZE, class Load>
DEVICE Merged merge_shares(const float *first, int stride, int count, int column, Load load) {
    Merged m = {{0, 0, 0, 0}, NO_SCORE, 0};
    _Pragma("unroll 8") for (int i = 0; i < count; i++) m.peak = fmaxf(m.peak, load(first + i * stride + SIZE).x);
    _Pragma("unroll 8") for (int i = 0; i < count; i++) {
        float4 tail = load(first + i * stride + SIZE), sums = load(first + i * stride + column);
        float weight = fast_exp2(tail.x - m.peak);
        m.total = fmaf(weight, tail.y, m.total);
        m.sums = {fmaf(weight, sums.x, m.sums.x), fmaf(weight, sums.y, m.sums.y), fmaf(weight, sums.z, m.sums.z),
                  fmaf(weight, sums.w, m.sums.w)};
    }
    return m;
}

/* A block takes up to 16 query heads of one key and value head and a slice (x), over one split of the positions (y) of
 * one row (z). Its warps take 16 positions in turn. The last block of a row's splits to finish merges them. How a row
 * is split depends on its position alone. */
template <int SIZE>
struct SplitBlock {
    static constexpr int STRIDE = head_stride(SIZE), COLUMNS = slice_columns(SIZE), SLICES = slices_of(SIZE),
                         SHARE = share_floats(COLUMNS), WARP_BYTES = WARP_POSITIONS * staged_bytes(SIZE);
    /* Shared memory holds the queries, the row's own key and value, a flag, each warp's keys and values, and under a
     * rolling window the queries for the kept positions. */
    static constexpr int FLAG_AT = (WARP_QUERIES + 2) * STRIDE, WARPS_AT = FLAG_AT + 16;
    static_assert(WARP_QUERIES * SHARE * sizeof(float) <= WARP_BYTES);

    const Attention &a;
    StepRow row;
    int slice, kv_head, first_head, n_heads, n_splits, oldest, first, end;

    DEVICE explicit SplitBlock(const Attention &a) : a(a), row(a.row(blockIdx.z)), slice(blockIdx.x % SLICES) {
        int group = a.op.heads / a.kv_heads, blocks = ceil_div(group, WARP_QUERIES),
            skipped = blockIdx.x / SLICES % blocks * WARP_QUERIES;
        kv_head = blockIdx.x / SLICES / blocks, first_head = kv_head * group + skipped,
        n_heads = min(WARP_QUERIES, group - skipped);
        oldest = oldest_seen(a, row.position);
        int start = oldest / WARP_POSITIONS * WARP_POSITIONS, count = row.position + 1 - start;
        int length = round_up(ceil_div(count, gridDim.y), warp_count() * WARP_POSITIONS);
        n_splits = ceil_div(count, length);
        first = start + blockIdx.y * length, end = min(row.position + 1, first + length);
    }

    static DEVICE uint8_t *kept_queries() { return shared_memory() + WARPS_AT + warp_count() * WARP_BYTES; }
    static DEVICE uint8_t *own() { return shared_memory() + WARPS_AT + warp_index() * WARP_BYTES; }

    /* What `store` does for a longer step, but into shared memory. Waits for the input. */
    DEVICE void transform_heads() const {
        HeadTransform<SIZE> transform(a, row.position);
        for (int i = threadIdx.x; i < FLAG_AT / 16; i += blockDim.x) ((uint4 *)shared_memory())[i] = {0, 0, 0, 0};
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            const float *weights = i ? a.key_norm.weights : a.query_norm.weights;
            if (weights && (int)threadIdx.x < a.head_size) prefetch(weights + threadIdx.x);
        }
        __syncthreads();
        await_dependencies();
        int count = n_heads + (end > row.position ? 2 : 0);
        auto head_of = [&](int n) {
            return n < n_heads ? first_head + n : a.op.heads + (n - n_heads) * a.kv_heads + kv_head;
        };
        ROLLED_FOR (int start = warp_index(); start < count; start += HEADS_AT_ONCE * warp_count()) {
            typename HeadTransform<SIZE>::Head loaded[HEADS_AT_ONCE];
            UNROLLED_FOR (int i = 0, n = start; i < HEADS_AT_ONCE; i++, n += warp_count())
                if (n < count) loaded[i] = transform.load(input_head(a, 0, head_of(n)), head_of(n));
            UNROLLED_FOR (int i = 0, n = start; i < HEADS_AT_ONCE; i++, n += warp_count()) {
                uint8_t *out = shared_memory() + (n < n_heads ? n : WARP_QUERIES + n - n_heads) * STRIDE;
                if (n < count) transform.store(loaded[i], head_of(n), (uint16_t *)out);
            }
        }
    }

    /* The row's own key and value join the warp's others, and the page. */
    DEVICE void append(uint8_t *key, int to_value) const {
        for (int i = opaque(lane_index()); i < 2 * (SIZE / 8); i += WARP) {
            int is_value = i / (SIZE / 8), at = i % (SIZE / 8) * 16;
            uint4 chunk = *(const uint4 *)(shared_memory() + (WARP_QUERIES + is_value) * STRIDE + at);
            *(uint4 *)(own() + (is_value * WARP_POSITIONS + row.position % WARP_POSITIONS) * STRIDE + at) = chunk;
            if (at < 2 * a.head_size && first_head == kv_head * (a.op.heads / a.kv_heads))
                *(uint4 *)(key + is_value * to_value + at) = chunk;
        }
        sync_warp();
    }

    DEVICE void leave_shares(const RunningSoftmax<SIZE> &softmax) const {
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            int query = (opaque(lane_index()) >> 2) + 8 * r;
            float *share = (float *)own() + query * SHARE, total = softmax.total(r);
            if (query >= n_heads) continue;
            UNROLLED_FOR (int i = 0; i < COLUMNS / 8; i++)
                ((float2 *)share)[4 * i + lane_index() % 4] = {softmax.sums[i][2 * r], softmax.sums[i][2 * r + 1]};
            if (lane_index() % 4 == 0) *(float4 *)(share + COLUMNS) = {softmax.peaks[r], total, 0, 0};
        }
    }

    template <class Visit>
    DEVICE void for_each_four_columns(Visit visit) const {
        ROLLED_FOR (int i = opaque(threadIdx.x); i < n_heads * (COLUMNS / 4); i += blockDim.x)
            if (slice * COLUMNS + i % (COLUMNS / 4) * 4 < a.head_size) visit(i / (COLUMNS / 4), i % (COLUMNS / 4) * 4);
    }

    DEVICE void write(int query, int column, Merged m) const {
        float factor = fast_divide(1, m.total + sink_weight(a, first_head + query, m.peak));
        *(float4 *)(output_head(a, blockIdx.z, first_head + query) + slice * COLUMNS + column) = {
            m.sums.x * factor, m.sums.y * factor, m.sums.z * factor, m.sums.w * factor};
    }

    DEVICE void merge() const {
        auto splits_of = [&](int query) {
            return a.partials +
                   (((size_t)blockIdx.z * a.op.heads + first_head + query) * SLICES + slice) * gridDim.y * SHARE;
        };
        for_each_four_columns([&](int query, int column) {
            Merged m = merge_shares<COLUMNS>((const float *)(shared_memory() + WARPS_AT) + query * SHARE,
                                             WARP_BYTES / sizeof(float), warp_count(), column,
                                             [](const float *at) { return *(const float4 *)at; });
            if (n_splits == 1) return write(query, column, m);
            float *share = splits_of(query) + blockIdx.y * SHARE;
            *(float4 *)(share + column) = m.sums;
            if (column == 0) *(float4 *)(share + COLUMNS) = {m.peak, m.total, 0, 0};
        });
        if (n_splits == 1) return;

        bool &is_last = *(bool *)(shared_memory() + FLAG_AT);
        __syncthreads();
        if (threadIdx.x == 0) {
            int32_t *arrivals = a.arrivals + blockIdx.z * gridDim.x + blockIdx.x;
            __threadfence();
            is_last = atomicAdd(arrivals, 1) == n_splits - 1;
            __threadfence();
            if (is_last) *arrivals = 0;
        }
        __syncthreads();
        if (!is_last) return;
        for_each_four_columns([&](int query, int column) {
            write(query, column, merge_shares<COLUMNS>(splits_of(query), SHARE, n_splits, column, [](const float *at) {
                      return load_coherent((const float4 *)at);
                  }));
        });
    }
};

struct SplitArguments {
    Attention attention;
    bool alone; /* no `store` came before; the positions before the row's are from earlier steps */
};

template <int SIZE>
__global__ void __launch_bounds__(MOST_WARPS *WARP, SIZE > 128 ? 1 : 2) attend_split(SplitArguments arguments) {
    release_dependents();
    const Attention &a = in_place(arguments).attention;
    SplitBlock<SIZE> block(a);
    if (block.first >= block.end) return;
    History history(a, block.row, block.kv_head);
    int position = block.row.position, at = block.first + warp_index() * WARP_POSITIONS;
    uint8_t *own = block.own(),
            *own_key = history.keys_near(position) + position % NORIA_PAGE_POSITIONS * 2 * a.head_size;
    bool alone = slices_of(SIZE) == 1 && arguments.alone;
    auto stage = [&] {
        if (at < block.end)
            stage_positions<SIZE, WARP_POSITIONS>(a, history, own, at, position + !alone, block.slice * block.COLUMNS,
                                                  lane_index(), WARP);
    };
    if (!alone) await_dependencies();
    stage();
    if (alone) {
        block.transform_heads();
    } else {
        auto source = [&](int query) {
            return query < block.n_heads ? input_head(a, blockIdx.z, block.first_head + query) : nullptr;
        };
        stage_queries<SIZE>(a, shared_memory(), WARP_QUERIES, false, source);
        if (block.first < block.row.kept) stage_queries<SIZE>(a, block.kept_queries(), WARP_QUERIES, true, source);
        wait_copies<0>();
    }
    __syncthreads();

    RunningSoftmax<SIZE> softmax;
    while (at < block.end) {
        wait_copies<0>();
        sync_warp();
        if (alone && position < at + WARP_POSITIONS) block.append(own_key, history.to_values);
        Visible visible = {block.oldest - at, block.end - at};
        softmax.template add<WARP_POSITIONS>(at < block.row.kept ? block.kept_queries() : shared_memory(), own,
                                             own + WARP_POSITIONS * block.STRIDE, {visible, visible}, a.op.scale,
                                             a.op.score_cap);
        sync_warp();
        at += warp_count() * WARP_POSITIONS;
        stage();
    }
    block.leave_shares(softmax);
    __syncthreads();
    block.merge();
}

/* ---- Many rows of one sequence ---- */

HOST_DEVICE constexpr int tile_positions(int size) { return size > 256 ? 16 : size > 128 ? 32 : 64; }

struct TileArguments {
    Attention attention;
    int n_rows, stages;
};

/* Query q of a key and value head and a slice (x) is head q % group of row q / group. Each warp takes 16 of them, and
 * all share the staged positions. The latest rows cost most, so they go first. */
template <int SIZE>
__global__ void __launch_bounds__(MOST_WARPS *WARP) attend_tiles(TileArguments arguments) {
    constexpr int STRIDE = head_stride(SIZE), POSITIONS = tile_positions(SIZE), COLUMNS = slice_columns(SIZE);
    release_dependents();
    const Attention &a = in_place(arguments).attention;
    StepRow first_row = a.row(0);
    int kv_head = blockIdx.x / slices_of(SIZE), column = blockIdx.x % slices_of(SIZE) * COLUMNS;
    History history(a, first_row, kv_head);
    int group = a.op.heads / a.kv_heads, n_queries = arguments.n_rows * group,
        block_queries = warp_count() * WARP_QUERIES;
    int first = (gridDim.y - 1 - blockIdx.y) * block_queries, own = first + warp_index() * WARP_QUERIES;
    auto length_of = [&](int query) { return first_row.position + min(query, n_queries - 1) / group + 1; };
    int start = oldest_seen(a, length_of(first) - 1) / POSITIONS * POSITIONS;
    int end = length_of(first + block_queries - 1), own_end = own < n_queries ? length_of(own + WARP_QUERIES - 1) : 0;
    int2 lengths = {length_of(own + lane_index() / 4), length_of(own + lane_index() / 4 + 8)};
    auto stage_of = [&](int at) {
        return shared_memory() + block_queries * STRIDE +
               (at / POSITIONS & (arguments.stages - 1)) * POSITIONS * staged_bytes(SIZE);
    };
    auto stage = [&](int at) {
        if (at < end)
            stage_positions<SIZE, POSITIONS>(a, history, stage_of(at), at, end, column, threadIdx.x, blockDim.x);
    };
    auto source = [&](int i) {
        int query = first + i;
        return query < n_queries ? input_head(a, query / group, kv_head * group + query % group) : nullptr;
    };

    await_dependencies();
    stage_queries<SIZE>(a, shared_memory(), block_queries, start < first_row.kept, source);
    stage(start);
    RunningSoftmax<SIZE> softmax;
    ROLLED_FOR (int at = start; at < end; at += POSITIONS) {
        if (at == first_row.kept && at > start) {
            __syncthreads();
            stage_queries<SIZE>(a, shared_memory(), block_queries, false, source);
        }
        wait_copies<0>();
        __syncthreads();
        if (arguments.stages == 2) stage(at + POSITIONS);
        auto visible = [&](int length) { return Visible{oldest_seen(a, length - 1) - at, length - at}; };
        if (at < own_end)
            softmax.template add<POSITIONS>(shared_memory() + (own - first) * STRIDE, stage_of(at),
                                            stage_of(at) + POSITIONS * STRIDE, {visible(lengths.x), visible(lengths.y)},
                                            a.op.scale, a.op.score_cap);
        if (arguments.stages == 1) {
            __syncthreads();
            stage(at + POSITIONS);
        }
    }

    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int query = own + lane_index() / 4 + 8 * r, head = kv_head * group + query % group;
        float factor = fast_divide(1, softmax.total(r) + sink_weight(a, head, softmax.peaks[r]));
        if (query >= n_queries) continue;
        float2 *out = (float2 *)(output_head(a, query / group, head) + column) + lane_index() % 4;
        UNROLLED_FOR (int i = 0; i < COLUMNS / 8; i++)
            if (column + 8 * i < a.head_size)
                out[4 * i] = {softmax.sums[i][2 * r] * factor, softmax.sums[i][2 * r + 1] * factor};
    }
}

int head_blocks(int heads, int kv_heads, int size) {
    return kv_heads * ceil_div(heads / kv_heads, WARP_QUERIES) * slices_of(size);
}

int most_splits(const Card &card, int blocks) {
    return std::clamp(SPLIT_BLOCKS_EACH * card.multiprocessors / blocks, 1, 32);
}

void launch_split(Queue &queue, const Attention &a, int n_rows, bool alone) {
    with_size(a.head_size, [&](auto size) {
        using Block = SplitBlock<decltype(size)::value>;
        int fixed = Block::WARPS_AT + (a.rolling ? WARP_QUERIES * Block::STRIDE : 0);
        int warps = std::clamp((queue.card.shared_bytes - fixed) / Block::WARP_BYTES, 1, MOST_WARPS);
        int blocks = head_blocks(a.op.heads, a.kv_heads, size);
        int splits = n_rows > NORIA_NARROW_ROWS ? 1 : most_splits(queue.card, blocks);
        queue.launch(attend_split<decltype(size)::value>, dim3(blocks, splits, n_rows), warps * WARP,
                     fixed + warps * Block::WARP_BYTES, {a, alone});
    });
}

}  // namespace

size_t attention_partial_bytes(const Card &card, int heads, int kv_heads, int head_size) {
    size_t floats = 0;
    with_size(head_size, [&](auto size) {
        floats =
            slices_of(size) * share_floats(slice_columns(size)) * most_splits(card, head_blocks(heads, kv_heads, size));
    });
    return sizeof(float) * floats * NORIA_NARROW_ROWS * heads;
}

bool can_attend_alone(const Attention &a) {
    return a.op.supply != NORIA_NOTHING && !a.rolling && !a.byte_keys && !a.byte_values &&
           a.head_size == slice_columns(a.head_size);
}

void attend_alone(Queue &queue, const Attention &a) { launch_split(queue, a, 1, true); }
void attend_each(Queue &queue, const Attention &a, int n_rows) { launch_split(queue, a, n_rows, false); }

void attend_together(Queue &queue, const Attention &a, int n_rows) {
    with_size(a.head_size, [&](auto size) {
        auto bytes = [&](int warps, int stages) {
            return warps * WARP_QUERIES * head_stride(size) + stages * tile_positions(size) * staged_bytes(size);
        };
        int warps = 4, stages = bytes(warps, 2) <= queue.card.shared_bytes ? 2 : 1;
        while (bytes(warps, stages) > queue.card.shared_bytes) warps--;
        dim3 grid(a.kv_heads * slices_of(size), ceil_div(n_rows * (a.op.heads / a.kv_heads), warps * WARP_QUERIES));
        queue.launch(attend_tiles<decltype(size)::value>, grid, warps * WARP, bytes(warps, stages),
                     {a, n_rows, stages});
    });
}
