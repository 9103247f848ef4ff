/* Causal attention over paged keys and values. Kernels are compiled for heads of up to 64, 128 and 256 values. */
#include "heads.h"
#include "softmax.h"

namespace {

constexpr int MOST_WARPS = 8, STORE_WARPS = 4, WARP_POSITIONS = 16;
constexpr int SPLIT_BLOCKS_EACH = 2; /* multiprocessor, at most */

/* One key and value head of one sequence. */
struct History {
    uint8_t *const *pages;
    size_t offset;
    int head_bytes;

    DEVICE History(const Attention &a, StepRow row, int kv_head)
        : pages((uint8_t *const *)a.step + row.table), head_bytes(2 * a.head_size) {
        offset = a.state_offset + (size_t)kv_head * 2 * NORIA_PAGE_POSITIONS * head_bytes;
    }

    DEVICE uint8_t *key_at(int position) const {
        return pages[position / NORIA_PAGE_POSITIONS] + offset + position % NORIA_PAGE_POSITIONS * head_bytes;
    }
    DEVICE int to_value() const { return NORIA_PAGE_POSITIONS * head_bytes; }

    /* Copies the keys, then the values, of POSITIONS positions in one page; zeros for those from `end` on. */
    template <int SIZE, int POSITIONS>
    DEVICE void stage(uint8_t *to, int first, int end, int thread, int threads) const {
        constexpr int CHUNKS = SIZE / 8, STRIDE = head_stride(SIZE);
        const uint8_t *keys = key_at(first);
        _Pragma("unroll 4") for (int i = opaque(thread); i < POSITIONS * CHUNKS; i += threads) {
            int row = (unsigned)i / CHUNKS, at = (unsigned)i % CHUNKS * 16;
            bool valid = first + row < end && at < head_bytes;
            const uint8_t *from = keys + (valid ? row * head_bytes + at : 0);
            copy_async(to + row * STRIDE + at, from, valid);
            copy_async(to + (POSITIONS + row) * STRIDE + at, from + to_value(), valid);
        }
        commit_copies();
    }
};

DEVICE float *input_head(const Attention &a, size_t row, int head) {
    return a.input + (row * (a.heads + 2 * a.kv_heads) + head) * a.head_size;
}

DEVICE float *output_head(const Attention &a, size_t row, int head) {
    return a.output + (row * a.heads + head) * a.head_size;
}

/* Copies `count` queries that store_heads left; `source` gives null for a query of zeros. */
template <int SIZE, class Source>
DEVICE void stage_queries(const Attention &a, uint8_t *to, int count, Source source) {
    for (int i = threadIdx.x; i < count * (SIZE / 8); i += blockDim.x) {
        int query = i / (SIZE / 8), chunk = i % (SIZE / 8);
        const float *from = 8 * chunk < a.head_size ? source(query) : nullptr;
        copy_async(to + query * head_stride(SIZE) + 16 * chunk, from ? from + 4 * chunk : a.input, from);
    }
    commit_copies();
}

/* ---- Storing ---- */

constexpr int HEADS_AT_ONCE = 2; /* loads in flight */

template <int SIZE>
__global__ void store(Attention a) {
    release_dependents();
    StepRow row = a.step[a.first_row + blockIdx.x];
    HeadTransform<SIZE> transform(a, row.position);
    await_dependencies();
    int first = (blockIdx.y * STORE_WARPS + warp_index()) * HEADS_AT_ONCE, end = a.heads + 2 * a.kv_heads;
    typename HeadTransform<SIZE>::Head loaded[HEADS_AT_ONCE];
    UNROLLED_FOR (int i = 0; i < HEADS_AT_ONCE; i++)
        if (first + i < end) loaded[i] = transform.load(input_head(a, blockIdx.x, first + i), first + i);
    UNROLLED_FOR (int i = 0; i < HEADS_AT_ONCE; i++) {
        int head = first + i;
        if (head >= end) break;
        uint8_t *out = (uint8_t *)input_head(a, blockIdx.x, head);
        if (head >= a.heads) {
            History history(a, row, (head - a.heads) % a.kv_heads);
            out = history.key_at(row.position) + (transform.is_value(head) ? history.to_value() : 0);
        }
        transform.store(loaded[i], head, (uint16_t *)out);
    }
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

/* A block takes up to 16 query heads of one key and value head (x), over one split of the positions (y) of one row
 * (z). Its warps take 16 positions in turn. The last block of a row's splits to finish merges them. How a row is split
 * depends on its position alone. */
template <int SIZE>
struct SplitBlock {
    static constexpr int STRIDE = head_stride(SIZE), SHARE = share_floats(SIZE),
                         WARP_BYTES = 2 * WARP_POSITIONS * STRIDE;
    /* Shared memory holds the queries, the row's own key and value, a flag, and each warp's keys and values. */
    static constexpr int FLAG_AT = (WARP_QUERIES + 2) * STRIDE, WARPS_AT = FLAG_AT + 16;
    static_assert(WARP_QUERIES * SHARE * sizeof(float) == WARP_BYTES);

    const Attention &a;
    StepRow row;
    int kv_head, first_head, n_heads, n_splits, first, end;

    DEVICE explicit SplitBlock(const Attention &a) : a(a), row(a.step[a.first_row + blockIdx.z]) {
        int group = a.heads / a.kv_heads, blocks = ceil_div(group, WARP_QUERIES),
            skipped = blockIdx.x % blocks * WARP_QUERIES;
        kv_head = blockIdx.x / blocks, first_head = kv_head * group + skipped,
        n_heads = min(WARP_QUERIES, group - skipped);
        int length = round_up(ceil_div(row.position + 1, gridDim.y), warp_count() * WARP_POSITIONS);
        n_splits = ceil_div(row.position + 1, length);
        first = blockIdx.y * length, end = min(row.position + 1, first + length);
    }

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
            return n < n_heads ? first_head + n : a.heads + (n - n_heads) * a.kv_heads + kv_head;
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
            if (at < 2 * a.head_size && first_head == kv_head * (a.heads / a.kv_heads))
                *(uint4 *)(key + is_value * to_value + at) = chunk;
        }
        sync_warp();
    }

    DEVICE void leave_shares(const RunningSoftmax<SIZE> &softmax) const {
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            int query = (opaque(lane_index()) >> 2) + 8 * r;
            float *share = (float *)own() + query * SHARE, total = softmax.total(r);
            if (query >= n_heads) continue;
            UNROLLED_FOR (int i = 0; i < SIZE / 8; i++)
                ((float2 *)share)[4 * i + lane_index() % 4] = {softmax.sums[i][2 * r], softmax.sums[i][2 * r + 1]};
            if (lane_index() % 4 == 0) *(float4 *)(share + SIZE) = {softmax.peaks[r], total, 0, 0};
        }
    }

    template <class Visit>
    DEVICE void for_each_four_columns(Visit visit) const {
        ROLLED_FOR (int i = opaque(threadIdx.x); i < n_heads * (SIZE / 4); i += blockDim.x)
            if (i % (SIZE / 4) * 4 < a.head_size) visit(i / (SIZE / 4), i % (SIZE / 4) * 4);
    }

    DEVICE void write(int query, int column, Merged m) const {
        float factor = fast_divide(1, m.total);
        *(float4 *)(output_head(a, blockIdx.z, first_head + query) + column) = {m.sums.x * factor, m.sums.y * factor,
                                                                                m.sums.z * factor, m.sums.w * factor};
    }

    DEVICE void merge() const {
        auto splits_of = [&](int query) {
            return a.partials + ((size_t)blockIdx.z * a.heads + first_head + query) * gridDim.y * SHARE;
        };
        for_each_four_columns([&](int query, int column) {
            Merged m =
                merge_shares<SIZE>((const float *)(shared_memory() + WARPS_AT) + query * SHARE, WARP_QUERIES * SHARE,
                                   warp_count(), column, [](const float *at) { return *(const float4 *)at; });
            if (n_splits == 1) return write(query, column, m);
            float *share = splits_of(query) + blockIdx.y * SHARE;
            *(float4 *)(share + column) = m.sums;
            if (column == 0) *(float4 *)(share + SIZE) = {m.peak, m.total, 0, 0};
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
            write(query, column, merge_shares<SIZE>(splits_of(query), SHARE, n_splits, column, [](const float *at) {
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
    const Attention &a = arguments.attention;
    SplitBlock<SIZE> block(a);
    if (block.first >= block.end) return;
    History history(a, block.row, block.kv_head);
    int position = block.row.position, at = block.first + warp_index() * WARP_POSITIONS;
    uint8_t *own = block.own(), *own_key = history.key_at(position);
    auto stage = [&] {
        if (at < block.end)
            history.stage<SIZE, WARP_POSITIONS>(own, at, position + !arguments.alone, lane_index(), WARP);
    };
    if (!arguments.alone) await_dependencies();
    stage();
    if (arguments.alone) {
        block.transform_heads();
    } else {
        stage_queries<SIZE>(a, shared_memory(), WARP_QUERIES, [&](int query) {
            return query < block.n_heads ? input_head(a, blockIdx.z, block.first_head + query) : nullptr;
        });
        wait_copies<0>();
    }
    __syncthreads();

    RunningSoftmax<SIZE> softmax;
    while (at < block.end) {
        wait_copies<0>();
        sync_warp();
        if (arguments.alone && position < at + WARP_POSITIONS) block.append(own_key, history.to_value());
        int2 visible = {block.end - at, block.end - at};
        softmax.template add<WARP_POSITIONS>(shared_memory(), own, own + WARP_POSITIONS * block.STRIDE, visible,
                                             a.scale);
        sync_warp();
        at += warp_count() * WARP_POSITIONS;
        stage();
    }
    block.leave_shares(softmax);
    __syncthreads();
    block.merge();
}

/* ---- Many rows of one sequence ---- */

HOST_DEVICE constexpr int tile_positions(int size) { return size > 128 ? 32 : 64; }

struct TileArguments {
    Attention attention;
    int n_rows, stages;
};

/* Query q of a key and value head (x) is head q % group of row q / group. Each warp takes 16 of them, and all share the
 * staged positions. The latest rows cost most, so they go first. */
template <int SIZE>
__global__ void __launch_bounds__(MOST_WARPS *WARP) attend_tiles(TileArguments arguments) {
    constexpr int STRIDE = head_stride(SIZE), POSITIONS = tile_positions(SIZE);
    release_dependents();
    const Attention &a = arguments.attention;
    StepRow first_row = a.step[a.first_row];
    History history(a, first_row, blockIdx.x);
    int group = a.heads / a.kv_heads, n_queries = arguments.n_rows * group, block_queries = warp_count() * WARP_QUERIES;
    int first = (gridDim.y - 1 - blockIdx.y) * block_queries, own = first + warp_index() * WARP_QUERIES;
    auto length_of = [&](int query) { return first_row.position + min(query, n_queries - 1) / group + 1; };
    int end = length_of(first + block_queries - 1), own_end = own < n_queries ? length_of(own + WARP_QUERIES - 1) : 0;
    int2 lengths = {length_of(own + lane_index() / 4), length_of(own + lane_index() / 4 + 8)};
    auto stage_of = [&](int at) {
        return shared_memory() + (block_queries + (at / POSITIONS & (arguments.stages - 1)) * 2 * POSITIONS) * STRIDE;
    };
    auto stage = [&](int at) {
        if (at < end) history.stage<SIZE, POSITIONS>(stage_of(at), at, end, threadIdx.x, blockDim.x);
    };

    await_dependencies();
    stage_queries<SIZE>(a, shared_memory(), block_queries, [&](int i) {
        int query = first + i;
        return query < n_queries ? input_head(a, query / group, blockIdx.x * group + query % group) : nullptr;
    });
    stage(0);
    RunningSoftmax<SIZE> softmax;
    ROLLED_FOR (int at = 0; at < end; at += POSITIONS) {
        wait_copies<0>();
        __syncthreads();
        if (arguments.stages == 2) stage(at + POSITIONS);
        if (at < own_end)
            softmax.template add<POSITIONS>(shared_memory() + (own - first) * STRIDE, stage_of(at),
                                            stage_of(at) + POSITIONS * STRIDE, {lengths.x - at, lengths.y - at},
                                            a.scale);
        if (arguments.stages == 1) {
            __syncthreads();
            stage(at + POSITIONS);
        }
    }

    UNROLLED_FOR (int r = 0; r < 2; r++) {
        int query = own + lane_index() / 4 + 8 * r;
        float factor = fast_divide(1, softmax.total(r));
        if (query >= n_queries) continue;
        float2 *out = (float2 *)output_head(a, query / group, blockIdx.x * group + query % group) + lane_index() % 4;
        UNROLLED_FOR (int i = 0; i < SIZE / 8; i++)
            if (8 * i < a.head_size)
                out[4 * i] = {softmax.sums[i][2 * r] * factor, softmax.sums[i][2 * r + 1] * factor};
    }
}

/* Calls `launch` with the compiled size that holds the head, as a constant. */
template <class Launch>
void with_size(int head_size, Launch launch) {
    if (head_size <= 64) return launch(std::integral_constant<int, 64>());
    if (head_size <= 128) return launch(std::integral_constant<int, 128>());
    launch(std::integral_constant<int, NORIA_MAX_HEAD_SIZE>());
}

int head_blocks(int heads, int kv_heads) { return kv_heads * ceil_div(heads / kv_heads, WARP_QUERIES); }

int most_splits(const Card &card, int heads, int kv_heads) {
    return std::clamp(SPLIT_BLOCKS_EACH * card.multiprocessors / head_blocks(heads, kv_heads), 1, 32);
}

void launch_split(Queue &queue, const Attention &a, int n_rows, bool alone) {
    with_size(a.head_size, [&](auto size) {
        using Block = SplitBlock<decltype(size)::value>;
        int warps = std::min(MOST_WARPS, (queue.card.shared_bytes - Block::WARPS_AT) / Block::WARP_BYTES);
        int splits = n_rows > NORIA_NARROW_ROWS ? 1 : most_splits(queue.card, a.heads, a.kv_heads);
        queue.launch(attend_split<decltype(size)::value>, dim3(head_blocks(a.heads, a.kv_heads), splits, n_rows),
                     warps * WARP, Block::WARPS_AT + warps * Block::WARP_BYTES, {a, alone});
    });
}

}  // namespace

size_t attention_partial_bytes(const Card &card, int heads, int kv_heads, int head_size) {
    size_t floats = 0;
    with_size(head_size, [&](auto size) { floats = share_floats(size); });
    return sizeof(float) * floats * NORIA_NARROW_ROWS * heads * most_splits(card, heads, kv_heads);
}

void store_heads(Queue &queue, const Attention &a, int n_rows) {
    dim3 grid(n_rows, ceil_div(a.heads + 2 * a.kv_heads, STORE_WARPS * HEADS_AT_ONCE));
    with_size(a.head_size,
              [&](auto size) { queue.launch(store<decltype(size)::value>, grid, STORE_WARPS * WARP, 0, a); });
}

void attend_alone(Queue &queue, const Attention &a) { launch_split(queue, a, 1, true); }
void attend_each(Queue &queue, const Attention &a, int n_rows) { launch_split(queue, a, n_rows, false); }

void attend_together(Queue &queue, const Attention &a, int n_rows) {
    with_size(a.head_size, [&](auto size) {
        auto bytes = [&](int warps, int stages) {
            return (warps * WARP_QUERIES + stages * 2 * tile_positions(size)) * head_stride(size);
        };
        int warps = 4, stages = bytes(warps, 2) <= queue.card.shared_bytes ? 2 : 1;
        while (bytes(warps, stages) > queue.card.shared_bytes) warps--;
        dim3 grid(a.kv_heads, ceil_div(n_rows * (a.heads / a.kv_heads), warps * WARP_QUERIES));
        queue.launch(attend_tiles<decltype(size)::value>, grid, warps * WARP, bytes(warps, stages),
                     {a, n_rows, stages});
    });
}
