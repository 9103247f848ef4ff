/* Everything that differs between vendors comes from one of the three headers below. The rest of this folder uses
 * CUDA's runtime names, its built-in variables and vector types, and what is listed here.
 *
 * A warp is always 32 lanes: a 64-wide wave holds two, which may diverge. Blocks are one-dimensional, kernels take
 * one struct, and all shared memory is dynamic. Compile without contraction: kernels write fmaf where they mean it.
 *
 * Host
 *   PLATFORM_NAME                                   "CUDA" or "ROCm", for messages
 *   shared_memory_limit(device, &bytes)             the most that one block can have
 *   allow_shared_memory(kernel, bytes)              once per kernel, before its first launch
 *   launch_kernel(kernel, grid, threads, shared_bytes, stream, overlap, arguments)
 *                                                   with `overlap` it may start before the kernel ahead of it ends
 * Device
 *   shared_memory()                                 aligned to 1024 bytes
 *   in_place(arguments)                             the kernel's own; indexing its arrays then makes no copy
 *   opaque(i)                                       i, but what is derived from it cannot be moved out of a loop
 *   sync_warp(), shuffle(v, lane), shuffle_xor(v, mask)   for int, uint32_t and float
 *   warp_max(v)                                     of uint32_t, given to every lane
 *   dot4(a, b, sum)                                 four signed bytes by four
 *   half_to_float(bits), pack_halves(low, high)     rounds to nearest
 *   halves_sub(a, b), halves_fma(a, b, c)           on pairs of halves
 *   permute_bytes(a, b, selector)                   each nibble of the selector picks one of the eight bytes
 *   fast_exp2(x), fast_divide(a, b), fast_sine(x), fast_cosine(x)   the last two for |x| <= pi
 *   load_coherent(p)                                a float4, with what other blocks wrote before a fence
 *   prefetch(p)                                     a hint for one 128-byte line
 *   copy_async(shared, global, valid)               16 bytes, or zeros where not `valid`
 *   commit_copies(), wait_copies<PENDING>()         this thread's copies, in groups
 *   release_dependents(), await_dependencies()      the two sides of an overlapped launch
 * Where HAS_MMA (fragments as in the PTX manual; elsewhere these need only be declared)
 *   load_matrices(r, row), load_matrices_transposed(r, row)   ldmatrix.x4
 *   mma_f16(c, a, b0, b1), mma_s8(c, a, b0, b1)     m16n8k16 and m16n8k32
 * Elsewhere
 *   dot2(a, b, sum)                                 two halves by two, summed as floats
 * Where HAS_BULK_COPY
 *   barrier_init(barrier)                           for one copy at a time
 *   bulk_copy(shared, global, bytes, barrier)       by one thread; completes the barrier's phase
 *   barrier_wait(barrier, parity)
 * Where HAS_GROUP_MMA (wgmma, by four warps)
 *   group_mma(c, a, tile, step)                     as mma_f16 for each c[i], with b from rows 8i to 8i + 7 of `tile`:
 *                                                   the step-th 16 halves of 128-byte rows, whose 16-byte chunk j
 *                                                   lies at j ^ (row % 8)
 *   group_begin(), group_commit(), group_wait<PENDING>(c), publish_copies()
 *   group_replace(a, next, sum)                     a = next, after the wait that gave `sum`; the only way to change
 * `a` */
#ifndef NORIA_CUDA_PLATFORM_H
#define NORIA_CUDA_PLATFORM_H

#include <stddef.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for

#if defined(NORIA_EMULATION)
#include "emulation.h"
#elif defined(__HIP__)
#include "rocm/amd.h"
#else
#include "nvidia.h"
#endif

#endif
