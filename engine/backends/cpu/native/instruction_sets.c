// Finds out, at run time, which instruction sets this processor has.
#include "instruction_sets.h"

#include <string.h>

#include "program.h"

extern const Kernel portable_kernels[KINDS], avx2_kernels[KINDS], avx_vnni_kernels[KINDS], avx512_kernels[KINDS],
    neon_kernels[KINDS];

#if defined(__x86_64__)
#include <cpuid.h>

// __builtin_cpu_supports also checks that the system saves the registers, but not every compiler's knows every feature.
static bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#endif

#if defined(BUILDS_AVX_VNNI)
static bool has_avx_vnni(void) {
    enum { AVX_VNNI_BIT = 1 << 4 };
    unsigned eax, ebx, ecx, edx;
    return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & AVX_VNNI_BIT);
}
#endif

#if defined(BUILDS_NEON) && defined(__linux__)
#include <sys/auxv.h>

static bool has_neon_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(BUILDS_NEON) && defined(__APPLE__)
static bool has_neon_dot(void) { return true; }  // Every Mac with an ARM processor has it.
#elif defined(BUILDS_NEON)
static bool has_neon_dot(void) { return false; }
#endif

// Returns the kernels for an instruction set, or NULL if they were not built or this processor cannot run them.
EXPORT const Kernel *kernels_for(const char *name) {
#if defined(__x86_64__)
    if (strcmp(name, "avx512") == 0 && has_avx512()) return avx512_kernels;
    if (strcmp(name, "avx2") == 0 && has_avx2()) return avx2_kernels;
#endif
#if defined(BUILDS_AVX_VNNI)
    if (strcmp(name, "avx_vnni") == 0 && has_avx_vnni()) return avx_vnni_kernels;
#endif
#if defined(BUILDS_NEON)
    if (strcmp(name, "neon") == 0 && has_neon_dot()) return neon_kernels;
#endif
    return strcmp(name, "portable") == 0 ? portable_kernels : NULL;
}

bool prefers_non_temporal;

#if defined(__x86_64__)
// Only Zen 5 is known to gain from non-temporal prefetches. They fill the L1 cache, which is slower on Zen 4.
__attribute__((constructor)) static void choose_prefetches(void) {
    enum { ZEN_5_FAMILY = 0x1a };
    unsigned eax, ebx, ecx, edx;
    bool is_amd = __get_cpuid(0, &eax, &ebx, &ecx, &edx) && ebx == signature_AMD_ebx;
    if (!is_amd || !__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return;
    prefers_non_temporal = (eax >> 8 & 15) + (eax >> 20 & 255) == ZEN_5_FAMILY;
}
#endif
