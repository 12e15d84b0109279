// The product of product.h for a packed matrix and many tokens of bfloat16, on Intel's matrix unit. It sums exact
// products in float32. This is a library of its own beside kernels.cpp, because it needs a newer compiler.
//
// One instruction multiplies a tile of 16 rows by one of 16 tokens, over a step of 32 columns. A task is a chunk of
// rows times a batch of tokens, and goes through the columns in slabs. A panel, which is two tiles of a slab's rows, is
// decoded into the first cache, and multiplied by all of the batch. The slab's inputs and the sums stay in the second.

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "amx_formats.h"
#include "interface.h"
#include "product.h"

constexpr int TILE = 16;
constexpr int STEP_COLUMNS = 32;
constexpr int PANEL_ROWS = 2 * TILE;
constexpr int64_t SLAB_STEPS = 16;
constexpr int64_t AMX_CHUNK_ROWS = 256;
constexpr int64_t BATCH_TILES = 20;
constexpr int64_t AMX_PASS_TOKENS = 4 * BATCH_TILES * TILE;  // prepared at a time

// Of weights (rows, columns), of inputs (pairs of columns, tokens, 2), or of sums (rows, tokens).
struct alignas(CACHE_LINE) Tile {
    Floats lines[TILE];
};

// A thread holds this while it uses the unit.
struct TileRegisters {
    struct alignas(CACHE_LINE) Configuration {
        uint8_t palette = 1;
        uint8_t reserved[15] = {};
        uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
        uint8_t lines[16] = {TILE, TILE, TILE, TILE, TILE, TILE, TILE, TILE};
    };

    TileRegisters() {
        static constexpr Configuration ALL_WHOLE;
        _tile_loadconfig(&ALL_WHOLE);
    }
    ~TileRegisters() { _tile_release(); }
};

// Asks the second cache for so many runs of bytes, which lie `stride` apart, a few lines at each call of `advance`.
struct Prefetcher {
    const uint8_t *run;
    int64_t runs;
    int64_t bytes;
    int64_t stride;
    int64_t lines_a_call;
    int64_t offset = 0;

    Prefetcher(const void *first, int64_t runs, int64_t bytes, int64_t stride, int64_t calls)
        : run((const uint8_t *)first), runs(bytes ? runs : 0), bytes(bytes), stride(stride),
          lines_a_call(divide_up(runs * divide_up(bytes, CACHE_LINE), calls)) {}

    INLINE void advance() {
        for (int64_t line = 0; line < lines_a_call && runs > 0; line++) {
            __builtin_prefetch(run + offset, 0, 2);
            offset += CACHE_LINE;
            if (offset < bytes) continue;
            offset = 0;
            run += stride;
            runs--;
        }
    }
};

// What the next panel, and the next slab, will read.
struct Upcoming {
    Prefetcher codes;
    Prefetcher scales;
    Prefetcher inputs;
};

// Adds a panel (steps, 2) times one or two tiles of tokens to their sums (tiles, 2). The registers are the sums in 0 to
// 3, the weights in 4 and 5, and the inputs in 6 and 7.
template <bool HAS_SECOND>
INLINE void multiply_panel(
    const Tile *panel, const Tile *inputs, const Tile *second_inputs, int64_t steps, Tile *sums, Upcoming &upcoming
) {
    constexpr int STRIDE = sizeof(Floats);
    asm volatile("" ::: "memory");  // GCC does not know that the tile instructions touch memory
    _tile_loadd(0, sums, STRIDE);
    _tile_loadd(1, sums + 1, STRIDE);
    if (HAS_SECOND) {
        _tile_loadd(2, sums + 2, STRIDE);
        _tile_loadd(3, sums + 3, STRIDE);
    }
    for (int64_t step = 0; step < steps; step++) {
        _tile_stream_loadd(6, inputs + step, STRIDE);
        _tile_loadd(4, panel + 2 * step, STRIDE);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(5, panel + 2 * step + 1, STRIDE);
        _tile_dpbf16ps(1, 5, 6);
        if (HAS_SECOND) {
            _tile_stream_loadd(7, second_inputs + step, STRIDE);
            _tile_dpbf16ps(2, 4, 7);
            _tile_dpbf16ps(3, 5, 7);
        }
        upcoming.codes.advance();
        upcoming.scales.advance();
        upcoming.inputs.advance();
    }
    _tile_stored(0, sums, STRIDE);
    _tile_stored(1, sums + 1, STRIDE);
    if (HAS_SECOND) {
        _tile_stored(2, sums + 2, STRIDE);
        _tile_stored(3, sums + 3, STRIDE);
    }
    asm volatile("" ::: "memory");
}

template <class Format>
void decode_panel(const Matrix matrix, int64_t first_row, int64_t first_block, int64_t blocks, Tile *panel) {
    const int64_t whole_blocks = smaller(blocks, matrix.columns / Format::COLUMNS - first_block);
    for (int row = 0; row < PANEL_ROWS; row++) {
        auto decode = [&](int64_t block, Cursor cursor) {
            Tile *tiles = panel + 4 * block + row / TILE;
            __m512i first, second;
            Format::decode(cursor.codes, cursor.scales, first, second);
            tiles[0].lines[row % TILE] = (Floats)first;
            tiles[2].lines[row % TILE] = (Floats)second;
        };
        // Past the matrix's end, its last row stands in, and the results are dropped.
        Cursor cursor = cursor_at<Format>(matrix, smaller(first_row + row, matrix.rows - 1), first_block);
        for (int64_t block = 0; block < whole_blocks; block++) {
            decode(block, cursor);
            cursor.codes += Format::CODE_BYTES;
            cursor.scales += Format::SCALE_BYTES;
        }
        if (whole_blocks < blocks) {
            PaddedBlock<Format> padded;
            decode(whole_blocks, padded.fill(cursor, matrix.columns % Format::COLUMNS));
        }
    }
}

// Lays out up to TILE tokens of x (tokens, columns) as one tile for each step, filled up with zeros.
template <class Format>
void prepare_tiles(const uint8_t *x, int64_t tokens, int64_t columns, int64_t steps, Tile *inputs) {
    for (int64_t step = 0; step < steps; step++) {
        const int64_t first = smaller(step * STEP_COLUMNS, columns);
        const __mmask32 inside = (uint64_t{1} << smaller(STEP_COLUMNS, columns - first)) - 1;
        Tile tile = {};
        for (int64_t token = 0; token < tokens; token++) {
            const __m512i numbers = _mm512_maskz_loadu_epi16(inside, x + 2 * (token * columns + first));
            tile.lines[token] = (Floats)Format::reorder(numbers);
        }
        transpose<TILE>(tile.lines);
        inputs[step] = tile;
    }
}

// Overwrites the sums.
inline void write_tile(const Matrix matrix, const Operands batch, int64_t first_row, int64_t first_token, Tile &sums) {
    if (first_row >= matrix.rows) return;
    transpose<TILE>(sums.lines);
    for (int64_t token = first_token; token < smaller(first_token + TILE, batch.tokens); token++) {
        const Floats outputs = sums.lines[token - first_token] * matrix.factor;
        write_before(matrix.rows, BFLOAT16, batch.y + 2 * token * matrix.rows, first_row, outputs);
    }
}

// `inputs` is (tiles, steps).
template <class Format>
void multiply_batch(const Matrix matrix, int64_t first_row, const Operands batch, const Tile *inputs, int64_t steps) {
    const int64_t tiles = divide_up(batch.tokens, TILE);
    const int64_t panels = divide_up(smaller(AMX_CHUNK_ROWS, matrix.rows - first_row), PANEL_ROWS);
    const int64_t code_stride = matrix.columns * Format::CODE_BYTES / Format::COLUMNS;
    const int64_t scale_stride = matrix.columns * Format::SCALE_BYTES / Format::COLUMNS;
    Tile panel[2 * SLAB_STEPS];
    Tile sums[AMX_CHUNK_ROWS / TILE * BATCH_TILES];  // (panels, tiles, 2)
    memset(sums, 0, panels * tiles * 2 * sizeof(Tile));

    const TileRegisters registers;
    for (int64_t step = 0; step < steps; step += SLAB_STEPS) {
        const int64_t count = smaller(SLAB_STEPS, steps - step);
        const int64_t calls = count * divide_up(tiles, 2);
        const Tile *next_inputs = inputs + (step + count) % steps;
        Prefetcher next_slab(next_inputs, tiles, count * sizeof(Tile), steps * sizeof(Tile), panels * calls);
        for (int64_t index = 0; index < panels; index++) {
            decode_panel<Format>(matrix, first_row + index * PANEL_ROWS, step / 2, count / 2, panel);
            const int64_t next_row = first_row + (index + 1) % panels * PANEL_ROWS;
            const Cursor next = cursor_at<Format>(matrix, next_row, (index + 1 < panels ? step : step + count) / 2);
            Upcoming upcoming = {
                {next.codes, PANEL_ROWS, count / 2 * Format::CODE_BYTES, code_stride, calls},
                {next.scales, PANEL_ROWS, count / 2 * Format::SCALE_BYTES, scale_stride, calls},
                next_slab,
            };
            for (int64_t tile = 0; tile < tiles; tile += 2) {
                const Tile *own_inputs = inputs + tile * steps + step;
                Tile *own_sums = sums + (index * tiles + tile) * 2;
                if (tile + 1 < tiles) {
                    multiply_panel<true>(panel, own_inputs, own_inputs + steps, count, own_sums, upcoming);
                } else {
                    multiply_panel<false>(panel, own_inputs, nullptr, count, own_sums, upcoming);
                }
            }
            next_slab = upcoming.inputs;
        }
    }
    for (int64_t tile = 0; tile < tiles; tile++) {
        for (int64_t part = 0; part < 2 * panels; part++) {
            Tile &own_sums = sums[(part / 2 * tiles + tile) * 2 + part % 2];
            write_tile(matrix, batch, first_row + part * TILE, tile * TILE, own_sums);
        }
    }
}

// False if there was no memory.
template <class Format>
bool multiply_on_amx(const Matrix &matrix, const Operands &operands, ParallelFor parallel_for) {
    const int64_t steps = divide_up(matrix.columns, Format::COLUMNS) * 2;
    const int64_t most_tiles = divide_up(smaller(operands.tokens, AMX_PASS_TOKENS), TILE);
    void *memory;
    if (posix_memalign(&memory, CACHE_LINE, most_tiles * steps * sizeof(Tile))) return false;
    Tile *inputs = (Tile *)memory;

    for (int64_t pass = 0; pass < operands.tokens; pass += AMX_PASS_TOKENS) {
        const int64_t tokens = smaller(AMX_PASS_TOKENS, operands.tokens - pass);
        const int64_t tiles = divide_up(tokens, TILE);
        for_each_task(parallel_for, tiles, [&](int64_t tile) {
            const uint8_t *x = operands.x + 2 * (pass + tile * TILE) * matrix.columns;
            prepare_tiles<Format>(x, smaller(TILE, tokens - tile * TILE), matrix.columns, steps, inputs + tile * steps);
        });

        const int64_t batches = divide_up(tiles, BATCH_TILES);
        const int64_t chunks = divide_up(matrix.rows, AMX_CHUNK_ROWS);
        for_each_task(parallel_for, batches * chunks, [&](int64_t task) {
            const int64_t first_tile = task / chunks * tiles / batches;
            const int64_t end_tile = (task / chunks + 1) * tiles / batches;
            Operands batch = operands;
            batch.y += 2 * (pass + first_tile * TILE) * matrix.rows;
            batch.tokens = smaller(end_tile * TILE, tokens) - first_tile * TILE;
            multiply_batch<Format>(matrix, task % chunks * AMX_CHUNK_ROWS, batch, inputs + first_tile * steps, steps);
        });
    }
    free(memory);
    return true;
}

EXPORTED check_cpu() {
    constexpr unsigned AMX_BF16 = 1 << 22;
    unsigned eax, ebx, ecx, edx;
    const bool has_unit = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx & AMX_BF16;
    if (!has_unit || !__builtin_cpu_supports("avx512vbmi")) return ENOTSUP;
    // Linux wants to be asked for the tile registers, once for a process and its forks.
    constexpr long REQUEST_PERMISSION = 0x1023;
    constexpr long TILE_DATA = 18;
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0 ? 0 : ENOTSUP;
}

EXPORTED packed_product(
    ParallelFor parallel_for, Type format, const uint8_t *codes, const uint8_t *scales, int64_t rows, int64_t columns,
    double factor, const uint8_t *x, uint8_t *y, int64_t tokens
) {
    const Matrix matrix = {codes, scales, rows, columns, (float)factor};
    const auto multiply = format == FP8 ? multiply_on_amx<Fp8OnAmx> : multiply_on_amx<Nvfp4OnAmx>;
    return multiply(matrix, {BFLOAT16, x, nullptr, y, tokens}, parallel_for) ? 0 : ENOMEM;
}
