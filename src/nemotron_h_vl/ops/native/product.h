// y = factor * x @ matrix.T + bias, on the matrix as it is stored. The rows of x are called tokens here.
//
// A task is a chunk of the matrix's rows. It multiplies them in tiles of a few rows by a few tokens, so that weights
// are decoded into registers once for each tile. An output does not depend on the other tokens, or on the threads.
#pragma once

#include <stdlib.h>

#include "formats.h"
#include "threads.h"

constexpr int CHUNK_ROWS = 64;
constexpr int MOST_TILE_ROWS = 8;
constexpr int64_t SLAB_BYTES = 20 << 10;  // of a tile's inputs, which stay in the first cache for the whole chunk
constexpr int64_t PASS_TOKENS = 256;      // prepared at a time, which stay in the last cache
constexpr int64_t PREFETCH_BYTES = 1024;
constexpr int CACHE_LINE = 64;

struct Matrix {
    const uint8_t *codes;
    const uint8_t *scales;
    int64_t rows;
    int64_t columns;
    float factor;
};

struct Operands {
    Type type;
    const uint8_t *x;  // (tokens, columns)
    const uint8_t *bias;
    uint8_t *y;  // (tokens, rows)
    int64_t tokens;
};

// A place in a row of the matrix.
struct Cursor {
    const uint8_t *codes;
    const uint8_t *scales;
};

template <class Format>
INLINE Cursor cursor_at(const Matrix &matrix, int64_t row, int64_t block) {
    const uint64_t index = row * matrix.columns + block * Format::COLUMNS;
    return {
        matrix.codes + index * Format::CODE_BYTES / Format::COLUMNS,
        matrix.scales + index * Format::SCALE_BYTES / Format::COLUMNS,
    };
}

// A copy of a row's last block, where that is not whole, filled up with zeros.
template <class Format>
struct PaddedBlock {
    uint8_t codes[Format::CODE_BYTES] = {};
    uint8_t scales[Format::COLUMNS / GROUP] = {};

    Cursor fill(Cursor from, int64_t columns) {
        memcpy(codes, from.codes, columns * Format::CODE_BYTES / Format::COLUMNS);
        if (Format::SCALE_BYTES) memcpy(scales, from.scales, columns / GROUP);
        return {codes, scales};
    }
};

template <class Format, int ROWS, int TOKENS>
INLINE void add_block(const Cursor *rows, int64_t block, const typename Format::Input *inputs, Floats (*tile)[TOKENS]) {
    UNROLLED for (int part = 0; part < Format::PARTS; part++) {
        typename Format::Weights weights[ROWS];
        UNROLLED for (int row = 0; row < ROWS; row++) {
            const uint8_t *codes = rows[row].codes + block * Format::CODE_BYTES;
            const uint8_t *scales = rows[row].scales + block * Format::SCALE_BYTES;
            weights[row] = Format::decode(codes, scales, part);
        }
        UNROLLED for (int token = 0; token < TOKENS; token++) {
            const auto &input = inputs[token * Format::PARTS + part];
            UNROLLED for (int row = 0; row < ROWS; row++) {
                tile[row][token] = Format::add_product(weights[row], input, tile[row][token]);
            }
        }
    }
}

// Adds the products of so many blocks to sums (TOKENS, CHUNK_ROWS), where the tile's rows are CHUNK_ROWS / ROWS apart.
// `inputs` is (blocks, TOKENS, PARTS). The cache is asked for the weights that lie `ahead` blocks further on.
template <class Format, int ROWS, int TOKENS>
void multiply_tile(
    const Cursor *rows, const typename Format::Input *inputs, int64_t blocks, int64_t ahead, Floats *sums
) {
    Floats tile[ROWS][TOKENS];
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int token = 0; token < TOKENS; token++) {
            tile[row][token] = sums[token * CHUNK_ROWS + row * CHUNK_ROWS / ROWS];
        }
    }
    for (int64_t block = 0; block < blocks; block++) {
        UNROLLED for (int row = 0; row < ROWS; row++) {
            UNROLLED for (int line = 0; line < Format::CODE_BYTES; line += CACHE_LINE) {
                __builtin_prefetch(rows[row].codes + (block + ahead) * Format::CODE_BYTES + line);
            }
            if (Format::SCALE_BYTES) __builtin_prefetch(rows[row].scales + (block + ahead) * Format::SCALE_BYTES);
        }
        // Rows share the loads of several tokens' inputs. With one token, that would only cost registers.
        constexpr int TOGETHER = TOKENS == 1 ? 1 : ROWS;
        UNROLLED for (int first = 0; first < ROWS; first += TOGETHER) {
            add_block<Format, TOGETHER, TOKENS>(rows + first, block, inputs, tile + first);
        }
        inputs += TOKENS * Format::PARTS;
    }
    UNROLLED for (int row = 0; row < ROWS; row++) {
        UNROLLED for (int token = 0; token < TOKENS; token++) {
            sums[token * CHUNK_ROWS + row * CHUNK_ROWS / ROWS] = tile[row][token];
        }
    }
}

template <class Format, int TOKENS = Format::TILE_TOKENS>
auto tile_function(int64_t tokens) {
    if constexpr (TOKENS > 1) {
        if (tokens < TOKENS) return tile_function<Format, TOKENS - 1>(tokens);
    }
    return &multiply_tile<Format, Format::tile_rows(TOKENS), TOKENS>;
}

// Adds the products of a chunk with one tile's tokens to sums (tokens, CHUNK_ROWS).
template <class Format>
void multiply_chunk(
    const Matrix &matrix, int64_t first_row, const typename Format::Input *inputs, int64_t tokens, Floats *sums
) {
    const auto multiply_tile = tile_function<Format>(tokens);
    const int tile_rows = Format::tile_rows(tokens);
    const int tiles = CHUNK_ROWS / tile_rows;
    const int64_t whole_blocks = matrix.columns / Format::COLUMNS;
    const int64_t last_columns = matrix.columns % Format::COLUMNS;

    // Few tokens wait for memory, so each of a tile's rows reads on, without a jump, into that of the next tile.
    int64_t slab = whole_blocks;
    int64_t ahead = PREFETCH_BYTES / Format::CODE_BYTES;
    if (tokens > 2) {
        const int64_t most_blocks = SLAB_BYTES / (tokens * Format::PARTS * sizeof *inputs);
        slab = divide_up(whole_blocks, whole_blocks / most_blocks + 1);
        ahead = 2 * whole_blocks;
    }

    PaddedBlock<Format> padded[MOST_TILE_ROWS];
    for (int64_t block = 0; block * Format::COLUMNS < matrix.columns;) {
        const bool is_padded = block == whole_blocks;
        const int64_t blocks = is_padded ? 1 : smaller(slab, whole_blocks - block);
        for (int tile = 0; tile < tiles; tile++) {
            Cursor rows[MOST_TILE_ROWS];
            for (int row = 0; row < tile_rows; row++) {
                // Past the matrix's end, its last row stands in, and the results are dropped.
                rows[row] = cursor_at<Format>(matrix, smaller(first_row + row * tiles + tile, matrix.rows - 1), block);
                if (is_padded) rows[row] = padded[row].fill(rows[row], last_columns);
            }
            multiply_tile(rows, inputs + block * tokens * Format::PARTS, blocks, ahead, sums + tile);
        }
        block += blocks;
    }
}

// Writes one token's outputs for a chunk, from its CHUNK_ROWS sums.
inline void write_outputs(
    const Matrix &matrix, const Operands &operands, float unit, int64_t token, int64_t first_row, Floats *sums
) {
    uint8_t *y = operands.y + token * matrix.rows * size_of(operands.type);
    for (int64_t row = first_row; row < smaller(first_row + CHUNK_ROWS, matrix.rows); row += LANES) {
        Floats outputs = sum_each(sums + row - first_row) * (unit * matrix.factor);
        if (operands.bias) outputs += read_before(matrix.rows, operands.type, operands.bias, row);
        write_before(matrix.rows, operands.type, y, row, outputs);
    }
}

// Lays out so many tokens of x as `multiply_tile` reads them.
template <class Format>
void prepare_tile(Type type, const uint8_t *x, int64_t tokens, int64_t columns, typename Format::Input *inputs) {
    for (int64_t first = 0; first < columns; first += Format::COLUMNS) {
        for (int64_t token = 0; token < tokens; token++) {
            const uint8_t *numbers = x + token * columns * size_of(type);
            Floats block[Format::COLUMNS / LANES];
            for (int i = 0; i < Format::COLUMNS; i += LANES) {
                block[i / LANES] = read_before(columns, type, numbers, first + i);
            }
            Format::prepare(block, inputs);
            inputs += Format::PARTS;
        }
    }
}

// False if there was no memory.
template <class Format>
bool multiply(const Matrix &matrix, const Operands &operands, ParallelFor parallel_for) {
    typedef typename Format::Input Input;
    const int64_t inputs_a_token = divide_up(matrix.columns, Format::COLUMNS) * Format::PARTS;
    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, smaller(operands.tokens, PASS_TOKENS) * inputs_a_token * sizeof(Input))) {
        return false;
    }
    Input *inputs = (Input *)memory;

    for (int64_t pass = 0; pass < operands.tokens; pass += PASS_TOKENS) {
        const int64_t tokens = smaller(PASS_TOKENS, operands.tokens - pass);
        const int64_t tiles = divide_up(tokens, Format::TILE_TOKENS);
        auto first_of = [&](int64_t tile) { return tile * tokens / tiles; };

        for_each_task(parallel_for, tiles, [&](int64_t tile) {
            const int64_t first = first_of(tile);
            const int64_t count = first_of(tile + 1) - first;
            const uint8_t *x = operands.x + (pass + first) * matrix.columns * size_of(operands.type);
            prepare_tile<Format>(operands.type, x, count, matrix.columns, inputs + first * inputs_a_token);
        });
        for_each_task(parallel_for, divide_up(matrix.rows, CHUNK_ROWS), [&](int64_t chunk) {
            [[maybe_unused]] const typename Format::Scope scope{};
            const int64_t first_row = chunk * CHUNK_ROWS;
            for (int64_t tile = 0; tile < tiles; tile++) {
                const int64_t first = first_of(tile);
                const int64_t count = first_of(tile + 1) - first;
                Floats sums[Format::TILE_TOKENS * CHUNK_ROWS];
                memset(sums, 0, count * CHUNK_ROWS * sizeof(Floats));
                multiply_chunk<Format>(matrix, first_row, inputs + first * inputs_a_token, count, sums);
                for (int64_t token = 0; token < count; token++) {
                    Floats *own_sums = sums + token * CHUNK_ROWS;
                    write_outputs(matrix, operands, Format::UNIT, pass + first + token, first_row, own_sums);
                }
            }
        });
    }
    free(memory);
    return true;
}

// The matrix in a plain type, for the products that torch does better.
template <class Format>
void unpack(const Matrix &matrix, Type type, uint8_t *to, ParallelFor parallel_for) {
    for_each_task(parallel_for, matrix.rows, [&](int64_t row) {
        const Matrix source = matrix;  // a copy, which the writes cannot alias
        uint8_t *numbers = to + row * source.columns * size_of(type);
        PaddedBlock<Format> padded;
        for (int64_t block = 0; block * Format::COLUMNS < source.columns; block++) {
            const int64_t columns = smaller(Format::COLUMNS, source.columns - block * Format::COLUMNS);
            Cursor cursor = cursor_at<Format>(source, row, block);
            if (columns < Format::COLUMNS) cursor = padded.fill(cursor, columns);
            for (int part = 0; part * LANES < columns; part++) {
                const Floats weights = Format::in_order(Format::decode(cursor.codes, cursor.scales, part));
                const int64_t column = block * Format::COLUMNS + part * LANES;
                write_before(source.columns, type, numbers, column, weights * (Format::UNIT * source.factor));
            }
        }
    });
}
