/* The loops of blockwise.py for bfloat16. A test requires the same bits from both. */
#include <math.h>

#include "../tensors/compiled.h"

/* Call a function with a constant as its first argument, so that each case has its own loop. */
#define BY_WIDTH(function, width, ...)                                                             \
    ((width) == 16   ? function(16, __VA_ARGS__)                                                   \
     : (width) == 32 ? function(32, __VA_ARGS__)                                                   \
                     : function(width, __VA_ARGS__))
#define BY_ELEMENT(function, element, ...)                                                         \
    ((element) == FP8   ? function(FP8, __VA_ARGS__)                                               \
     : (element) == FP4 ? function(FP4, __VA_ARGS__)                                               \
                        : function(INT4, __VA_ARGS__))

enum { FP8, FP4, INT4 };
enum { FLOAT32, BFLOAT16, E4M3, E8M0 };

typedef struct {
    int64_t rows, columns;
    int64_t height, width; /* of one block */
    int64_t element;
} Matrix;

typedef struct {
    uint32_t code;
    float value;
} Rounded;

/* Return the nearest code. Adding a large power of two rounds a float to that power's last bit. */
INLINE Rounded nearest(int element, float scaled) {
    uint32_t sign = as_bits(scaled) & SIGN, size = as_bits(scaled) & ~SIGN;
    if (element == FP8) {
        size = least(size, as_bits(448));
        uint32_t power = most(size & 0x7F800000, 121 << 23) + (20 << 23);
        float sum = as_float(size) + as_float(power);
        uint32_t code = (as_bits(sum) + (power >> 20) - (141 << 3)) & 0x7F;
        return (Rounded){code | sign >> 24, as_float(as_bits(sum - as_float(power)) | sign)};
    }
    if (element == FP4) {
        uint32_t normal = (least(most(size, as_bits(1)), as_bits(6)) + 0x1FFFFF) & ~0x3FFFFFu;
        uint32_t small = size > as_bits(0.25f) ? as_bits(0.5f) : 0;
        uint32_t value = size > as_bits(0.75f) ? normal : small;
        uint32_t code = most(value >> 22, 252) - 252 + (value == as_bits(0.5f));
        return (Rounded){code | sign >> 28, as_float(value | sign)};
    }
    float clipped = as_float(least(size, sign ? as_bits(8) : as_bits(7)) | sign);
    float sum = clipped + 0x1.8p23f;
    return (Rounded){(as_bits(sum) + 8) & 15, sum - 0x1.8p23f};
}

INLINE float value_of(int element, int32_t code) {
    if (element == FP8) {
        int32_t size = code & 0x7F;
        uint32_t bits = size < 8 ? as_bits(size * 0x1p-9f) : (uint32_t)(size + (120 << 3)) << 20;
        return as_float((size == 0x7F ? 0x7FC00000 : bits) | (uint32_t)(code & 0x80) << 24);
    }
    if (element == FP4) {
        int32_t size = code & 7;
        uint32_t bits = size < 2 ? as_bits(size * 0.5f) : (uint32_t)(size + 252) << 22;
        return as_float(bits | (uint32_t)(code & 8) << 28);
    }
    return code - 8;
}

/* Return the index of the first block that a row passes through. */
INLINE int64_t first_block(const Matrix *m, int64_t row) {
    return row / m->height * ((m->columns + m->width - 1) / m->width);
}

/* Give each column of a row the number that its block has. */
INLINE void spread(int64_t width, const float *numbers, int64_t columns, float *restrict out) {
    for (; columns >= width; columns -= width, out += width, numbers++) {
        float number = *numbers;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) out[i] = number;
    }
    for (int64_t i = 0; i < columns; i++) out[i] = *numbers;
}

INLINE uint32_t peak_of(const uint16_t *values, int64_t count) {
    uint16_t peak = 0;
#pragma omp simd reduction(max : peak)
    for (int64_t i = 0; i < count; i++) {
        uint16_t size = values[i] & 0x7FFF;
        peak = size > peak ? size : peak;
    }
    return (uint32_t)peak << 16;
}

INLINE void row_peaks(int64_t width, const uint16_t *values, int64_t columns, uint32_t *out) {
    for (; columns >= width; columns -= width, values += width) *out++ = peak_of(values, width);
    if (columns) *out = peak_of(values, columns);
}

/* In each function, `scratch` has room for six rows of floats. */
FOR_EACH_CPU void unshard_peaks(const Matrix *m, uint16_t *restrict scratch,
                                const uint16_t *restrict values, uint32_t *out) {
    int64_t columns = m->columns;
    for (int64_t top = 0; top < m->rows; top += m->height) {
        const uint16_t *strip = values + top * columns;
        if (m->height > 1) {
            memset(scratch, 0, columns * sizeof *scratch);
            for (int64_t row = top; row < top + m->height && row < m->rows; row++)
                for (int64_t i = 0; i < columns; i++) {
                    uint16_t size = values[row * columns + i] & 0x7FFF;
                    scratch[i] = size > scratch[i] ? size : scratch[i];
                }
            strip = scratch;
        }
        BY_WIDTH(row_peaks, m->width, strip, columns, out + first_block(m, top));
    }
}

INLINE float at_least(float value, float bound) { return value < bound ? bound : value; }
INLINE float at_most(float value, float bound) { return value > bound ? bound : value; }

INLINE void find_scales(int dtype, int64_t count, const float *rule, const float *peaks,
                        float *restrict out) {
    float divisor = rule[0], factor = rule[1], smallest = rule[2], largest = rule[3];
    for (int64_t i = 0; i < count; i++) {
        float scale = at_most(at_least(peaks[i] / divisor * factor, smallest), largest);
        if (dtype == BFLOAT16) scale = as_float(to_bfloat16(scale) << 16);
        if (dtype == E4M3) scale = nearest(FP8, scale).value;
        if (dtype == E8M0) scale = as_float((as_bits(scale) + 0x7FFFFF) & 0x7F800000);
        out[i] = (peaks[i] == 0) | (scale == 0) ? 1 : scale;
    }
}

FOR_EACH_CPU void unshard_scales(int64_t count, int dtype, const float *rule, const float *peaks,
                                 float *out) {
    if (dtype == FLOAT32) find_scales(FLOAT32, count, rule, peaks, out);
    if (dtype == BFLOAT16) find_scales(BFLOAT16, count, rule, peaks, out);
    if (dtype == E4M3) find_scales(E4M3, count, rule, peaks, out);
    if (dtype == E8M0) find_scales(E8M0, count, rule, peaks, out);
}

INLINE void row_misfits(int element, const uint16_t *values, const float *inverses,
                        const float *units, int64_t columns, uint32_t *restrict out) {
    for (int64_t i = 0; i < columns; i++) {
        float scaled = widened(values[i]) * inverses[i];
        float error = fabsf(nearest(element, scaled).value - scaled) * units[i];
        int32_t whole = (int32_t)as_float(least(as_bits(error), as_bits(255)));
        out[i] = whole * whole;
    }
}

INLINE uint32_t sum_of(const uint32_t *numbers, int64_t count) {
    uint32_t sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += numbers[i];
    return sum;
}

INLINE void add_by_block(int64_t width, const uint32_t *numbers, int64_t columns, int64_t *out) {
    for (; columns >= width; columns -= width, numbers += width) *out++ += sum_of(numbers, width);
    if (columns) *out += sum_of(numbers, columns);
}

FOR_EACH_CPU void unshard_misfits(const Matrix *m, float *scratch, const uint16_t *values,
                                  const float *scales, const float *peaks, int64_t *out) {
    int64_t columns = m->columns, across = first_block(m, m->height);
    float *inverse = scratch, *unit = scratch + columns;
    uint32_t *squares = (uint32_t *)(scratch + 2 * columns);
    float *restrict inverses = scratch + 3 * columns, *restrict units = scratch + 4 * columns;
    for (int64_t row = 0; row < m->rows; row++, values += columns) {
        int64_t first = first_block(m, row);
        if (row % m->height == 0) {
            for (int64_t i = 0; i < across; i++) {
                float scale = at_least(scales[first + i], 0x1p-126f);
                inverses[i] = 1 / scale;
                units[i] = at_most(scale / at_least(peaks[first + i], 0x1p-126f), 1024) * 1024;
                out[first + i] = 0;
            }
            BY_WIDTH(spread, m->width, inverses, columns, inverse);
            BY_WIDTH(spread, m->width, units, columns, unit);
        }
        BY_ELEMENT(row_misfits, m->element, values, inverse, unit, columns, squares);
        BY_WIDTH(add_by_block, m->width, squares, columns, out + first);
    }
}

/* The codes are left in 32 bits, because a loop over types of one width vectorises best. */
INLINE void encode_row(int element, const uint16_t *values, const float *scales, int64_t columns,
                       uint32_t *restrict codes, float *restrict errors, float *restrict norms) {
    for (int64_t i = 0; i < columns; i++) {
        float value = widened(values[i]), scaled = value / scales[i];
        if (element == INT4) scaled = as_float(to_bfloat16(scaled) << 16);
        Rounded rounded = nearest(element, scaled);
        float error = rounded.value * scales[i] - value;
        codes[i] = rounded.code;
        errors[i] += error * error;
        norms[i] += value * value;
    }
}

/* The squared error and the squared norm are added to `sums`. */
FOR_EACH_CPU void unshard_encode(const Matrix *m, float *scratch, const uint16_t *values,
                                 const float *scales, uint8_t *restrict out, double *sums) {
    int64_t columns = m->columns, bytes = m->element == FP8 ? columns : columns / 2;
    float *errors = scratch + columns, *norms = scratch + 2 * columns;
    uint32_t *codes = (uint32_t *)(scratch + 3 * columns);
    memset(errors, 0, 2 * columns * sizeof *errors);
    for (int64_t row = 0; row < m->rows; row++, values += columns, out += bytes) {
        if (row % m->height == 0)
            BY_WIDTH(spread, m->width, scales + first_block(m, row), columns, scratch);
        BY_ELEMENT(encode_row, m->element, values, scratch, columns, codes, errors, norms);
        if (m->element == FP8)
            for (int64_t i = 0; i < bytes; i++) out[i] = codes[i];
        else
            for (int64_t i = 0; i < bytes; i++) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
    for (int64_t i = 0; i < columns; i++) {
        sums[0] += errors[i];
        sums[1] += norms[i];
    }
}

INLINE uint32_t decode_row(int element, const uint8_t *codes, const float *scales, int64_t columns,
                           uint16_t *restrict out) {
    uint32_t largest = 0;
    for (int64_t i = 0; i < columns; i++) {
        float value = value_of(element, codes[i]) * scales[i];
        largest = most(largest, as_bits(value) & ~SIGN);
        out[i] = to_bfloat16(value);
    }
    return largest;
}

/* Return whether every value is finite in bfloat16. If not, `out` must not be used. */
FOR_EACH_CPU int unshard_decode(const Matrix *m, float *scratch, const uint8_t *restrict packed,
                                const float *scales, uint16_t *out) {
    int64_t columns = m->columns;
    uint8_t *halves = (uint8_t *)(scratch + columns);
    uint32_t largest = 0;
    for (int64_t row = 0; row < m->rows; row++, out += columns) {
        if (row % m->height == 0)
            BY_WIDTH(spread, m->width, scales + first_block(m, row), columns, scratch);
        if (m->element != FP8)
            for (int64_t i = 0; i < columns / 2; i++) {
                halves[2 * i] = packed[row * (columns / 2) + i] & 15;
                halves[2 * i + 1] = packed[row * (columns / 2) + i] >> 4;
            }
        const uint8_t *codes = m->element == FP8 ? packed + row * columns : halves;
        largest = most(largest, BY_ELEMENT(decode_row, m->element, codes, scratch, columns, out));
    }
    return largest < 0x7F7F8000;
}
