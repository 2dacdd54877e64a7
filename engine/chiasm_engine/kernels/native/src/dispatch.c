/* What Python needs in order to choose among the builds of this library. */
#include "chiasm.h"
#include "simd.h"

int64_t chiasm_lanes(void) { return LANES; }

int64_t chiasm_widest_lanes(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) return 16;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
    return 4;
}
