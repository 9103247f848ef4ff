/* In every fragment layout, lane 4g + t holds parts of rows g and g + 8 of A and of the sums, and of column g of B. */
#include <array>
#include <map>

#include "cuda/platform.h"

#if EMULATED_WAVE == 32
using namespace emulation;

namespace {

int lane_group() { return threadIdx.x % WARP_LANES / 4; }
int lane_in_group() { return threadIdx.x % 4; }

void check_global(const char *operation, const void *address) {
    if ((uintptr_t)address % 16) fault("%s reads from an address that is not aligned to 16", operation);
}

const uint16_t *const *matrix_rows(const void *row) {
    check_shared("ldmatrix", row, 16, 16);
    return exchange("ldmatrix", (const uint16_t *)row);
}

/* Registers 0 to 3 are A's: row g, row g + 8, then the same for the later half of K. 4 and 5 are B's. */
struct half_fragments {
    float values[6][2];
};

const half_fragments *exchange_halves(const char *operation, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    const uint32_t words[] = {a[0], a[1], a[2], a[3], b0, b1};
    half_fragments own;
    for (int i = 0; i < 6; i++)
        for (int half = 0; half < 2; half++) own.values[i][half] = half_to_float(words[i] >> 16 * half);
    return exchange(operation, own);
}

using k_values = std::array<float, 16>;

k_values gather_k(const half_fragments *lanes, int group, int early_register, int late_register) {
    k_values values;
    for (int t = 0; t < 4; t++) {
        memcpy(&values[2 * t], lanes[4 * group + t].values[early_register], 8);
        memcpy(&values[8 + 2 * t], lanes[4 * group + t].values[late_register], 8);
    }
    return values;
}

float dot(const k_values &a, const k_values &b) {
    float sums[4] = {};
    for (int k = 0; k < 16; k += 4)
        for (int i = 0; i < 4; i++) sums[i] += a[k + i] * b[k + i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* Under the 128-byte swizzle, 16-byte chunk j of a row lies at j ^ (row % 8). */
k_values swizzled_row(const uint16_t *tile, int row, int step) {
    k_values values;
    for (int k = 0; k < 16; k++) values[k] = half_to_float(tile[64 * row + 8 * ((2 * step + k / 8) ^ row % 8) + k % 8]);
    return values;
}

/* A barrier's word: its phase's parity, whether a copy is under way, and a mark of initialisation. */
enum : uint64_t { PARITY = 1, COPYING = 2, INITIALISED = 0xba221e200 };
std::map<uint64_t *, std::function<void()>> bulk_copies;

void check_barrier(const uint64_t *barrier) {
    if ((*barrier & ~(PARITY | COPYING)) != INITIALISED) fault("a barrier is used before it is initialised");
}

template <class Operation>
uint32_t on_each_half(Operation operation) {
    /* A double holds the exact result, so it is rounded once. */
    auto half = [&](int shift) { return (uint32_t)__builtin_bit_cast(uint16_t, (_Float16)operation(shift)) << shift; };
    return half(0) | half(16);
}

}  // namespace

void copy_async(void *shared, const void *global, bool valid) {
    check_shared("cp.async", shared, 16, 16);
    if (valid) check_global("cp.async", global);
    memset(shared, POISON, 16);
    const uint4 *source = valid ? (const uint4 *)global : nullptr;
    defer(COPIES, [shared, source] { *(uint4 *)shared = source ? *source : uint4{}; });
}

void load_matrices(uint32_t (&r)[4], const void *row) {
    auto rows = matrix_rows(row);
    for (int i = 0; i < 4; i++) memcpy(&r[i], rows[8 * i + lane_group()] + 2 * lane_in_group(), 4);
    sync_warp(); /* One instruction reads for all lanes, before any of them goes on to write. */
}

void load_matrices_transposed(uint32_t (&r)[4], const void *row) {
    auto rows = matrix_rows(row) + 2 * lane_in_group();
    for (int i = 0; i < 4; i++) r[i] = rows[8 * i][lane_group()] | (uint32_t)rows[8 * i + 1][lane_group()] << 16;
    sync_warp();
}

void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    const half_fragments *lanes = exchange_halves("mma_f16", a, b0, b1);
    for (int i = 0; i < 4; i++)
        c[i] +=
            dot(gather_k(lanes, lane_group(), i / 2, i / 2 + 2), gather_k(lanes, 2 * lane_in_group() + i % 2, 4, 5));
}

void mma_s8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    auto lanes = exchange("mma_s8", std::array<uint32_t, 6>{a[0], a[1], a[2], a[3], b0, b1});
    for (int i = 0; i < 4; i++) {
        auto row = lanes + 4 * lane_group(), column = lanes + 4 * (2 * lane_in_group() + i % 2);
        for (int t = 0; t < 4; t++)
            c[i] = dot4(row[t][i / 2], column[t][4], dot4(row[t][i / 2 + 2], column[t][5], c[i]));
    }
}

void queue_group_product(float (*c)[4], int n, const uint32_t (&a)[4], const void *tile, int step) {
    check_shared("wgmma", tile, 1024 * n, 1024);
    if (blockDim.x % 128 || step < 0 || step > 3) fault("wgmma needs whole groups of four warps, and a step below 4");
    const half_fragments *lanes = exchange_halves("wgmma", a, 0, 0);
    k_values rows[] = {gather_k(lanes, lane_group(), 0, 2), gather_k(lanes, lane_group(), 1, 3)};
    auto column = [=, first = 2 * lane_in_group()](int i) {
        return swizzled_row((const uint16_t *)tile, i / 2 * 8 + first + i % 2, step);
    };
    /* The tile may be read at any time until the wait. One column, by chance, is held to that. */
    int watched = random_below(2 * n);
    defer(PRODUCTS, [=, at_issue = column(watched)] {
        for (int i = 0; i < 2 * n; i++) {
            k_values b = column(i);
            if (i == watched && memcmp(&b, &at_issue, sizeof b)) fault("a tile changed while wgmma was reading it");
            for (int row = 0; row < 2; row++) c[i / 2][2 * row + i % 2] += dot(rows[row], b);
        }
    });
}

void barrier_init(uint64_t *barrier) {
    check_shared("mbarrier.init", barrier, 8, 8);
    *barrier = INITIALISED;
}

void bulk_copy(void *shared, const void *global, int bytes, uint64_t *barrier) {
    check_shared("cp.async.bulk", shared, bytes, 16);
    check_global("cp.async.bulk", global);
    check_barrier(barrier);
    if (bytes % 16) fault("cp.async.bulk of %d bytes, which is not a multiple of 16", bytes);
    if (*barrier & COPYING) fault("a second copy on a barrier before anybody waited for the first");
    memset(shared, POISON, bytes);
    *barrier |= COPYING;
    bulk_copies[barrier] = [=] { memcpy(shared, global, bytes); };
}

void barrier_wait(uint64_t *barrier, int parity) {
    check_barrier(barrier);
    while ((*barrier & PARITY) == (parity & PARITY)) {
        if (*barrier & COPYING) {
            bulk_copies[barrier]();
            *barrier ^= PARITY | COPYING;
        } else {
            spin();
        }
    }
}

uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
    uint64_t bytes = (uint64_t)b << 32 | a;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

uint32_t halves_sub(uint32_t a, uint32_t b) {
    return on_each_half([=](int shift) { return (double)half_to_float(a >> shift) - half_to_float(b >> shift); });
}

uint32_t halves_fma(uint32_t a, uint32_t b, uint32_t c) {
    return on_each_half([=](int shift) {
        return (double)half_to_float(a >> shift) * half_to_float(b >> shift) + half_to_float(c >> shift);
    });
}
#endif
