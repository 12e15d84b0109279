// Vectors of 32-bit lanes. Arithmetic uses the vector extensions of GCC and Clang. What those cannot say is in one
// header for each instruction set, which defines LANES, REGISTERS, the vector types and the functions declared below.
#pragma once

#include <stdint.h>
#include <string.h>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// From and to any address, aligned or not.
template <class Value>
INLINE Value load(const void *from) {
    Value value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <class Value>
INLINE void store(void *to, Value value) {
    memcpy(to, &value, sizeof value);
}

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

#if defined(USE_AVX2)
#include "avx2.h"
#elif defined(USE_AVX512)
#include "avx512.h"
#elif defined(USE_NEON)
#include "neon.h"
#endif

// Whether this CPU has the extension for byte products that the build uses, if it uses one.
INLINE bool has_extensions();

// LANES numbers from memory.
INLINE Floats widen_bfloat16(const uint8_t *numbers);
INLINE Floats widen_float16(const uint8_t *numbers);
// A byte's low nibble comes first.
INLINE Floats widen_fp4(const uint8_t *pairs);

// The first or the second LANES of these float16 numbers.
INLINE Floats widen_half(Shorts numbers, int half);

INLINE void store_float16(uint8_t *to, Floats values);

// Each instruction set has an order of lanes in which shuffling is fastest. This goes to that order, and back again.
INLINE Ints reorder(Ints lanes);
// 2 * LANES words of 32 bits: those at even places, and those at odd ones. Both are in the shuffle order.
INLINE void load_pairs(const void *words, Ints &even, Ints &odd);
// 2 * LANES signed bytes. Each half is in the shuffle order.
INLINE Shorts load_bytes_times_128(const uint8_t *bytes);

// The low nibble of each byte is an FP4 code. Gives twice its value, which is a whole number, plus FP4_OFFSET.
INLINE Ints fp4_as_bytes(Ints codes);

// In each lane, the sum of the 16 products of such bytes with signed ones.
INLINE Ints sum_byte_products(const Ints (&weights)[4], const Ints (&inputs)[4]);

// Floats near this number are 1 apart. So adding it rounds, and leaves the whole number in the sum's low bits.
constexpr float ROUNDER = 3 << 22;

INLINE Floats select(Ints condition, Floats if_true, Floats if_false) {
    return (Floats)(((Ints)if_true & condition) | ((Ints)if_false & ~condition));
}

// `load_pairs` in the natural order.
INLINE void load_split(const Floats *two_vectors, Floats &even, Floats &odd) {
    Ints first, second;
    load_pairs(two_vectors, first, second);
    even = (Floats)reorder(first);
    odd = (Floats)reorder(second);
}

INLINE void store_bfloat16(uint8_t *to, Floats values) {
    typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    const Words bits = (Words)values;
    const Words nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    const Words is_nan = (Words)(values != values);
    store(to, __builtin_convertvector(nearest_even | is_nan, Halves));
}

// (LANES, COUNT) -> (COUNT, LANES), for a power of two. Each round moves the lowest bit of an index to its top.
template <int COUNT>
INLINE void transpose(Floats *vectors) {
    for (int round = 1; round < COUNT; round *= 2) {
        Floats split[COUNT];
        UNROLLED for (int i = 0; i < COUNT / 2; i++) load_split(vectors + 2 * i, split[i], split[COUNT / 2 + i]);
        memcpy(vectors, split, sizeof split);
    }
}

// Lane i of the result is the sum of the lanes of vectors[i], which are overwritten.
INLINE Floats sum_each(Floats *vectors) {
    UNROLLED for (int count = LANES / 2; count > 0; count /= 2) {
        UNROLLED for (int i = 0; i < count; i++) {
            Ints even, odd;
            load_pairs(vectors + 2 * i, even, odd);
            vectors[i] = (Floats)reorder((Ints)((Floats)even + (Floats)odd));
        }
    }
    return vectors[0];
}
