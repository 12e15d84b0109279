// Reads and writes tensors of float32, bfloat16 or float16. All arithmetic is in float32.
#pragma once

#include "vectors.h"

// As in ops/native_library.py. The first three are the plain types.
enum Type : int64_t { FLOAT32, BFLOAT16, FLOAT16, FP8, NVFP4, NVFP4_BY_INT8, FP8_ON_AMD };

INLINE int64_t size_of(Type type) { return type == FLOAT32 ? 4 : 2; }

// The numbers from this index on.
INLINE Floats read_vector(Type type, const uint8_t *numbers, int64_t index) {
    if (type == BFLOAT16) return widen_bfloat16(numbers + 2 * index);
    if (type == FLOAT16) return widen_float16(numbers + 2 * index);
    return load<Floats>(numbers + 4 * index);
}

INLINE void write_vector(Type type, uint8_t *numbers, int64_t index, Floats values) {
    if (type == BFLOAT16) return store_bfloat16(numbers + 2 * index, values);
    if (type == FLOAT16) return store_float16(numbers + 2 * index, values);
    store(numbers + 4 * index, values);
}

// These two stop at `end`, the index after the last. Lanes from there on are read as zeros.
INLINE Floats read_before(int64_t end, Type type, const uint8_t *numbers, int64_t index) {
    if (index + LANES <= end) return read_vector(type, numbers, index);
    uint8_t padded[sizeof(Floats)] = {};
    if (index < end) memcpy(padded, numbers + index * size_of(type), (end - index) * size_of(type));
    return read_vector(type, padded, 0);
}

INLINE void write_before(int64_t end, Type type, uint8_t *numbers, int64_t index, Floats values) {
    if (index + LANES <= end) return write_vector(type, numbers, index, values);
    uint8_t whole[sizeof(Floats)];
    write_vector(type, whole, 0, values);
    memcpy(numbers + index * size_of(type), whole, (end - index) * size_of(type));
}
