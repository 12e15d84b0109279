// softmax(query @ key.T / sqrt(size)) @ value without a mask, a block of keys at a time, as in FlashAttention.
//
// Each lane of a vector is another query. So the softmax needs no sum across lanes, a head may have any size that
// TILE_ROWS divides, and both products have one form: a tile of keys or values, as scalars, times vectors of queries.
#pragma once

#include <math.h>
#include <stdlib.h>

#include "numbers.h"
#include "threads.h"

constexpr int TILE_VECTORS = 3;
constexpr int TILE_ROWS = REGISTERS / 4;  // the sums then fill three quarters of the registers
constexpr int TILE_QUERIES = TILE_VECTORS * LANES;
constexpr int BLOCK_KEYS = 96;  // whose scores stay in the first cache
constexpr int TASK_TILES = 4;   // of queries, which share a block while it is in the second cache
constexpr int PREFETCH_FLOATS = 256;
constexpr int MAX_HEAD_SIZE = 128;
constexpr int64_t PASS_BYTES = 16 << 20;  // of keys and values that are laid out at a time

typedef Floats Queries[TILE_VECTORS];  // one number for each query of a tile

struct Attention {
    const float *qkv;  // (batch, length, 3, heads, size)
    float *y;          // (batch, length, heads, size)
    int64_t length;
    int64_t heads;
    int64_t size;

    // `head` counts through the whole batch. `part` is 0 for the query, 1 for the key and 2 for the value.
    const float *input(int64_t head, int64_t position, int part) const {
        return qkv + (((head / heads * length + position) * 3 + part) * heads + head % heads) * size;
    }
    float *output(int64_t head, int64_t position) const {
        return y + ((head / heads * length + position) * heads + head % heads) * size;
    }
    int64_t blocks() const { return divide_up(length, BLOCK_KEYS); }
    int64_t block_floats() const { return 2 * BLOCK_KEYS * size; }
};

// What a tile of queries has gathered from the keys so far. Scores are in units of ln(2).
struct QueryTile {
    Queries queries[MAX_HEAD_SIZE];
    Queries outputs[MAX_HEAD_SIZE];
    Queries highest_score;
    Queries total_weight;
};

// 2^x for x <= 0, to 1e-7. It stops at 2^-60, since subnormal numbers are slow. A NaN stays one.
INLINE Floats power_of_two(Floats x) {
    constexpr float FITTED[] = {1.00000007f, 0.693146967f, 0.240221197f, 0.0555071328f, 0.00967554174f, 0.0013276472f};
    const Floats least = Floats{} - 60;
    x = least > x ? least : x;
    const Floats shifted = x + (ROUNDER + 127);  // its low bits are those of the result's exponent
    const Floats fraction = x - (shifted - (ROUNDER + 127));
    Floats series = Floats{} + FITTED[5];
    UNROLLED for (int term = 4; term >= 0; term--) series = series * fraction + FITTED[term];
    typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
    return series * (Floats)((Words)shifted << 23);
}

// sums (TILE_ROWS) = sums * kept + scalars (depth, TILE_ROWS).T @ vectors (depth). Without `kept`, they start at zero.
INLINE void add_products(
    const float *scalars, const Queries *vectors, int64_t depth, const Floats *kept, Queries *sums
) {
    Queries tile[TILE_ROWS];
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        UNROLLED for (int i = 0; i < TILE_VECTORS; i++) tile[row][i] = kept ? sums[row][i] * kept[i] : Floats{};
    }
    for (int64_t step = 0; step < depth; step++) {
        __builtin_prefetch(scalars + step * TILE_ROWS + PREFETCH_FLOATS);
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            const float scalar = scalars[step * TILE_ROWS + row];
            UNROLLED for (int i = 0; i < TILE_VECTORS; i++) tile[row][i] += scalar * vectors[step][i];
        }
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        UNROLLED for (int i = 0; i < TILE_VECTORS; i++) sums[row][i] = tile[row][i];
    }
}

// In the order in which they are read: keys as (BLOCK_KEYS / TILE_ROWS, size, TILE_ROWS), and then values as
// (size / TILE_ROWS, BLOCK_KEYS, TILE_ROWS). Past the end, the last position stands in, and gets no weight.
inline void lay_out_block(const Attention &job, int64_t head, int64_t block, float *keys) {
    const int64_t size = job.size;
    float *values = keys + BLOCK_KEYS * size;
    for (int index = 0; index < BLOCK_KEYS; index++) {
        const int64_t position = smaller(block * BLOCK_KEYS + index, job.length - 1);
        const float *key = job.input(head, position, 1);
        const float *value = job.input(head, position, 2);
        float *column = keys + index / TILE_ROWS * TILE_ROWS * size + index % TILE_ROWS;
        for (int64_t channel = 0; channel < size; channel++) column[channel * TILE_ROWS] = key[channel];
        for (int64_t channel = 0; channel < size; channel += TILE_ROWS) {
            memcpy(values + channel * BLOCK_KEYS + index * TILE_ROWS, value + channel, TILE_ROWS * sizeof *value);
        }
    }
}

inline void start_tile(const Attention &job, int64_t head, int64_t first, QueryTile &tile) {
    const float scale = 1 / (sqrt(job.size) * M_LN2);
    for (int index = 0; index < TILE_QUERIES; index++) {
        const float *query = job.input(head, smaller(first + index, job.length - 1), 0);
        for (int64_t channel = 0; channel < job.size; channel++) {
            tile.queries[channel][index / LANES][index % LANES] = query[channel] * scale;
        }
    }
    memset(tile.outputs, 0, job.size * sizeof(Queries));
    for (int i = 0; i < TILE_VECTORS; i++) {
        tile.highest_score[i] = Floats{} - INFINITY;
        tile.total_weight[i] = Floats{};
    }
}

// Turns scores into weights, relative to the highest score so far. `kept` is the factor for what came before.
INLINE void weigh(Queries *scores, int64_t count, QueryTile &tile, Floats *kept) {
    Queries highest;
    Queries total = {};
    UNROLLED for (int i = 0; i < TILE_VECTORS; i++) highest[i] = tile.highest_score[i];
    for (int64_t key = 0; key < count; key++) {
        UNROLLED for (int i = 0; i < TILE_VECTORS; i++) {
            highest[i] = scores[key][i] > highest[i] ? scores[key][i] : highest[i];
        }
    }
    for (int64_t key = 0; key < count; key++) {
        UNROLLED for (int i = 0; i < TILE_VECTORS; i++) {
            scores[key][i] = power_of_two(scores[key][i] - highest[i]);
            total[i] += scores[key][i];
        }
    }
    UNROLLED for (int i = 0; i < TILE_VECTORS; i++) {
        kept[i] = power_of_two(tile.highest_score[i] - highest[i]);
        tile.highest_score[i] = highest[i];
        tile.total_weight[i] = tile.total_weight[i] * kept[i] + total[i];
    }
}

inline void attend_to_block(const float *keys, int64_t count, int64_t size, QueryTile &tile) {
    const float *values = keys + BLOCK_KEYS * size;
    Queries scores[BLOCK_KEYS];
    for (int64_t key = 0; key < count; key += TILE_ROWS) {
        add_products(keys + key * size, tile.queries, size, nullptr, scores + key);
    }
    Queries kept;
    weigh(scores, count, tile, kept);
    for (int64_t channel = 0; channel < size; channel += TILE_ROWS) {
        add_products(values + channel * BLOCK_KEYS, scores, count, kept, tile.outputs + channel);
    }
}

inline void finish_tile(const Attention &job, int64_t head, int64_t first, QueryTile &tile) {
    for (int64_t channel = 0; channel < job.size; channel++) {
        UNROLLED for (int i = 0; i < TILE_VECTORS; i++) tile.outputs[channel][i] /= tile.total_weight[i];
    }
    for (int index = 0; index < smaller(TILE_QUERIES, job.length - first); index++) {
        float *output = job.output(head, first + index);
        for (int64_t channel = 0; channel < job.size; channel++) {
            output[channel] = tile.outputs[channel][index / LANES][index % LANES];
        }
    }
}

// The queries of one task, from `first` on, against all of the head's blocks.
inline void attend_queries(const Attention &job, int64_t head, int64_t first, const float *blocks) {
    QueryTile tiles[TASK_TILES];
    const int64_t count = smaller(TASK_TILES, divide_up(job.length - first, TILE_QUERIES));
    for (int64_t tile = 0; tile < count; tile++) start_tile(job, head, first + tile * TILE_QUERIES, tiles[tile]);
    for (int64_t block = 0; block < job.blocks(); block++) {
        const int64_t keys = smaller(BLOCK_KEYS, job.length - block * BLOCK_KEYS);
        for (int64_t tile = 0; tile < count; tile++) {
            attend_to_block(blocks + block * job.block_floats(), keys, job.size, tiles[tile]);
        }
    }
    for (int64_t tile = 0; tile < count; tile++) finish_tile(job, head, first + tile * TILE_QUERIES, tiles[tile]);
}

// False if there was no memory.
inline bool attend(const Attention &job, int64_t batch, ParallelFor parallel_for) {
    const int64_t all_heads = batch * job.heads;
    const int64_t head_floats = job.blocks() * job.block_floats();
    const int64_t pass_heads = smaller(all_heads, divide_up(PASS_BYTES, head_floats * sizeof(float)));
    const int64_t head_tasks = divide_up(job.length, TASK_TILES * TILE_QUERIES);
    float *laid_out = (float *)malloc(pass_heads * head_floats * sizeof(float));
    if (!laid_out) return false;

    for (int64_t first_head = 0; first_head < all_heads; first_head += pass_heads) {
        const int64_t heads = smaller(pass_heads, all_heads - first_head);
        for_each_task(parallel_for, heads * job.blocks(), [&](int64_t index) {
            float *block = laid_out + index * job.block_floats();
            lay_out_block(job, first_head + index / job.blocks(), index % job.blocks(), block);
        });
        for_each_task(parallel_for, heads * head_tasks, [&](int64_t index) {
            const int64_t head = index / head_tasks;
            const int64_t first = index % head_tasks * TASK_TILES * TILE_QUERIES;
            attend_queries(job, first_head + head, first, laid_out + head * head_floats);
        });
    }
    free(laid_out);
    return true;
}
