/* Which instruction sets this processor can run. */
#include <string.h>

#include "error.h"
#include "kernels.h"
#include "os.h"

/* The build leaves out a tier that the compiler is too old for. */
extern const cpu_kernels kernels_portable;
__attribute__((weak, visibility("hidden"))) extern const cpu_kernels kernels_avx2, kernels_avxvnni, kernels_avx512,
    kernels_neon;

static bool always(void) { return true; }

#ifdef __x86_64__
#include <cpuid.h>

/* The builtin also checks that the system saves the wider registers. */
static bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           (c & bit_F16C);
}

static bool has_avxvnni(void) {
    unsigned a, b, c, d;
    return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}
#endif

typedef struct {
    const char *name;
    bool (*usable)(void);
    const cpu_kernels *kernels;
} tier;

static const tier TIERS[] = {
#ifdef __x86_64__
    {"avx512", has_avx512, &kernels_avx512},
    {"avxvnni", has_avxvnni, &kernels_avxvnni},
    {"avx2", has_avx2, &kernels_avx2},
#elif defined(__aarch64__)
    {"neon", os_has_arm_dot_product, &kernels_neon},
#endif
    {"portable", always, &kernels_portable},
};

static const tier *usable_tier(int32_t index) {
    for (size_t i = 0; i < sizeof TIERS / sizeof *TIERS; i++)
        if (TIERS[i].kernels && TIERS[i].usable() && index-- == 0) return &TIERS[i];
    return NULL;
}

const char *noria_cpu_tier(int32_t index) {
    const tier *found = usable_tier(index);
    return found ? found->name : NULL;
}

noria_status select_kernels(const char *name, const cpu_kernels **out, noria_error *error) {
    const tier *candidate;
    for (int32_t i = 0; (candidate = usable_tier(i)); i++) {
        if (name && strcmp(name, candidate->name)) continue;
        *out = candidate->kernels;
        return NORIA_OK;
    }
    return fail(error, "this processor cannot run the CPU tier '%s'; its best is '%s'", name, noria_cpu_tier(0));
}
