/* What the kernel's loops share. ctypes calls them with the interpreter's lock released.
 *
 * The loops are plain C that compilers vectorise. They must be built with -ffp-contract=off,
 * because a fused multiply-add rounds differently from numpy, which is their reference.
 */
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))
#define SIGN 0x80000000u

INLINE float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t as_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE uint32_t least(uint32_t a, uint32_t b) { return a < b ? a : b; }
INLINE uint32_t most(uint32_t a, uint32_t b) { return a > b ? a : b; }
INLINE float widened(uint16_t bits) { return as_float((uint32_t)bits << 16); }

INLINE uint32_t to_bfloat16(float value) {
    uint32_t bits = as_bits(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
