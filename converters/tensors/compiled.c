/* The loops of numpy_math.py for bfloat16. A test requires the same bits from both. */
#include "compiled.h"

/* Add `weight` times each value to `total`. */
FOR_EACH_CPU void unshard_add(int64_t count, float weight, const uint16_t *restrict values,
                              float *restrict total) {
    for (int64_t i = 0; i < count; i++) total[i] += widened(values[i]) * weight;
}

/* Return whether every value is finite in bfloat16. If not, `out` must not be used. */
FOR_EACH_CPU int unshard_round(int64_t count, const float *restrict values,
                               uint16_t *restrict out) {
    uint32_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        largest = most(largest, as_bits(values[i]) & ~SIGN);
        out[i] = to_bfloat16(values[i]);
    }
    return largest < 0x7F7F8000;
}

/* Replace each 16-bit value by its entry in a table. */
void unshard_look_up(int64_t count, const uint16_t *restrict table, const uint16_t *restrict values,
                     uint16_t *restrict out) {
    for (int64_t i = 0; i < count; i++) out[i] = table[values[i]];
}
