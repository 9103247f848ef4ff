/* platform.h for NVIDIA cards from Turing on. */
#ifndef NORIA_CUDA_NVIDIA_H
#define NORIA_CUDA_NVIDIA_H

#include <cuda_runtime.h>

#define PLATFORM_NAME "CUDA"

#ifdef __CUDA_ARCH__
#define ARCHITECTURE __CUDA_ARCH__
#else
#define ARCHITECTURE 0
#endif

/* Macros, since each pass of the compiler sees other values. The host asks the device for them. */
#define HAS_MMA true
#define HAS_BULK_COPY (ARCHITECTURE >= 900)
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_GROUP_MMA true
#else
#define HAS_GROUP_MMA false
#endif

inline cudaError_t shared_memory_limit(int device, int *bytes) {
    return cudaDeviceGetAttribute(bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
}

template <class Arguments>
cudaError_t allow_shared_memory(void (*kernel)(Arguments), int bytes) {
    /* Kernels can share a multiprocessor only if they divide its memory in the same way. */
    cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
    if (status != cudaSuccess) return status;
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

template <class Arguments>
cudaError_t launch_kernel(void (*kernel)(Arguments), dim3 grid, int threads, size_t shared_bytes, cudaStream_t stream,
                          bool overlap, const Arguments &arguments) {
    cudaLaunchAttribute attribute = {};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {grid, dim3(threads), shared_bytes, stream, &attribute, overlap ? 1u : 0u};
    return cudaLaunchKernelEx(&config, kernel, arguments);
}

DEVICE uint8_t *shared_memory() {
    extern __shared__ __align__(1024) uint8_t dynamic_shared[];
    return dynamic_shared;
}

DEVICE uint32_t shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

template <class Arguments>
DEVICE const Arguments &in_place(const Arguments &arguments) {
    return arguments;
}

DEVICE int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

DEVICE void sync_warp() { __syncwarp(); }

template <class T>
DEVICE T shuffle(T value, int lane) {
    return __shfl_sync(~0u, value, lane);
}

template <class T>
DEVICE T shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(~0u, value, mask);
}

DEVICE uint32_t warp_max(uint32_t value) {
#if ARCHITECTURE >= 800
    return __reduce_max_sync(~0u, value);
#else
    for (int mask = 16; mask; mask /= 2) value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}

DEVICE int dot4(uint32_t a, uint32_t b, int sum) { return __dp4a((int)a, (int)b, sum); }

DEVICE float half_to_float(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE uint32_t pack_halves(float low, float high) {
    uint32_t pair;
#if ARCHITECTURE >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) { return __byte_perm(a, b, selector); }

DEVICE uint32_t halves_sub(uint32_t a, uint32_t b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE uint32_t halves_fma(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }
DEVICE float fast_sine(float x) { return __sinf(x); }
DEVICE float fast_cosine(float x) { return __cosf(x); }

DEVICE float4 load_coherent(const float4 *pointer) { return __ldcg(pointer); }
DEVICE void prefetch(const void *pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

DEVICE void copy_async(void *shared, const void *global, bool valid) {
#if ARCHITECTURE >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(valid ? 16 : 0)
                 : "memory");
#else
    *(uint4 *)shared = valid ? *(const uint4 *)global : uint4{};
#endif
}

DEVICE void commit_copies() {
#if ARCHITECTURE >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING>
DEVICE void wait_copies() {
#if ARCHITECTURE >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

DEVICE void release_dependents() {
#if ARCHITECTURE >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void await_dependencies() {
#if ARCHITECTURE >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* ---- Tensor cores ---- */

DEVICE void load_matrices(uint32_t (&r)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&r)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if ARCHITECTURE >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    for (int k = 0; k < 2; k++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
#endif
}

DEVICE void mma_s8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if ARCHITECTURE >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    for (int i = 0; i < 4; i++)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
            : "r"(a[i]), "r"(i / 2 ? b1 : b0));
#endif
}

/* Named only in branches that are discarded here. */
__device__ float dot2(uint32_t a, uint32_t b, float sum);

/* ---- Bulk copies ---- */

DEVICE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void barrier_init(uint64_t *barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
    publish_copies();
}

/* What is copied is read once, so it is the first to leave the cache. */
DEVICE void bulk_copy(void *shared, const void *global, int bytes, uint64_t *barrier) {
    asm volatile(
        "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
        "policy;}" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(barrier))
        : "memory");
}

DEVICE void barrier_wait(uint64_t *barrier, int parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            shared_address(barrier)),
        "r"(parity)
        : "memory");
}

/* ---- Products by four warps ---- */

/* ptxas does not see that a product in flight still reads its registers, and would unpack the next operand into them.
 * Choosing by a sum keeps the old value alive and the write behind the wait. No arithmetic gives this NaN. */
DEVICE void group_replace(uint32_t &operand, uint32_t next, float sum) {
    asm volatile("{.reg .pred never; setp.eq.u32 never, %2, 0xffc12345; selp.b32 %0, %0, %1, never;}"
                 : "+r"(operand)
                 : "r"(next), "r"(__float_as_uint(sum)));
}

DEVICE void group_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void group_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

#define SUMS_1(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_4(i) SUMS_1(i), SUMS_1(i + 1), SUMS_1(i + 2), SUMS_1(i + 3)

template <int PENDING, int N>
DEVICE void group_wait(float (&c)[N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    if constexpr (PENDING == 0) {
#pragma unroll
        for (int i = 0; i < N; i++) asm volatile("" : SUMS_1(i)); /* keeps reads of the sums behind the wait */
    }
}

template <int N>
DEVICE void group_mma(float (&c)[N][4], const uint32_t (&a)[4], const void *tile, int step) {
    static_assert(N == 4 || N == 16);
    constexpr uint64_t SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = (1024ull >> 4) << 32, UNUSED_STRIDE = 1ull << 16;
    uint64_t b = SWIZZLE_128 | EIGHT_ROWS_APART | UNUSED_STRIDE | (((shared_address(tile) & 0x3FFFF) >> 4) + 2 * step);
    if constexpr (N == 4)
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
            "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
            "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
            : SUMS_4(0)
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    else
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
            "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
            "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
            "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
            "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
            "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
            : SUMS_4(0), SUMS_4(4), SUMS_4(8), SUMS_4(12)
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

#undef SUMS_4
#undef SUMS_1

#endif
