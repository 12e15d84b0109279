"""The products of `packed_torch` in Triton, on the tensors as they are stored. Importing this module needs Triton.

A decoding step is bound by reading the weights, so `multiply` decodes them in registers, on their way to the tensor
cores. A prompt is bound by arithmetic, so `decode` writes the whole matrix for cuBLAS.

The kernels take FP8 values as bytes, because Triton has no such type for Ampere. They decode by moving bits, as
`packed_torch` does: a code's bits, in their places in a wider float, keep its value up to a power of two.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# transformers refuses a checkpoint whose files import a missing package, unless they do so inside `try`.
try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError(f"The FP8 and NVFP4 kernels need Triton: {error}") from error

LEAST_TOKENS = 8  # the width of a tensor core's result
MOST_TOKENS = 16
SUMS_A_PROGRAM = 256
WEIGHTS_A_PROGRAM = 4096  # in `decode`
# What the sums of `add_step` have to be multiplied by, beside the scalar scale.
FP8_UNIT = 2.0**8
NVFP4_UNIT = 2.0**7
HAS_PTX = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)
SIGNS = tl.constexpr(0x80008000 - 2**32)  # of both halves of an int32


class Tiling(NamedTuple):
    """A program takes `rows` of the matrix, and goes through its part of them in steps of `row_bytes`."""

    rows: int = 64
    row_bytes: int = 128  # a cache line
    warps: int = 2  # with four, Hopper would pass the decoded tile through shared memory
    stages: int = 3
    programs: int = 1024  # the columns are split until there are about so many: eight for each of an H100's SMs

    def columns(self, is_nvfp4: bool) -> int:
        return 2 * self.row_bytes if is_nvfp4 else self.row_bytes


TILING = Tiling()


@triton.jit
def _e4m3_over_256(codes):
    """uint8 seeeemmm -> float16 s0eeeemm m0000000."""
    shifted = codes.to(tl.int8).to(tl.int16) << 7  # the sign now fills the two top bits
    return (shifted & ~0x4000).to(tl.float16, bitcast=True)


@triton.jit
def _halves(words, dtype: tl.constexpr):
    """int32 (...) -> (..., 2) of a 16-bit dtype, the low half first."""
    if HAS_PTX:  # this move costs no instruction, and the shift one for each weight
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    else:
        low = words.to(tl.int16)
        high = (words >> 16).to(tl.int16)
    return tl.join(low, high).to(dtype, bitcast=True)


@triton.jit
def _e2m1_pair(words, NIBBLE: tl.constexpr, dtype: tl.constexpr):
    """Nibble 0 or 1 of each half of an int32, as the bits of bfloat16 code / 2^126 or of float16 code / 2^14."""
    if dtype == tl.bfloat16:  # seem -> s000000e em000000; one multiplication makes both shifted copies
        nibbles = words & (0x000F000F << 4 * NIBBLE)
        pair = (nibbles * (0x1040 >> 4 * NIBBLE)) & (SIGNS | 0x01C001C0)
    else:  # seem -> s000eem0 00000000; here the copies would overlap
        pair = ((words << (12 - 4 * NIBBLE)) & SIGNS) | ((words << (9 - 4 * NIBBLE)) & 0x0E000E00)
    return pair


@triton.jit
def _nvfp4_tile(words, scale_codes, dtype: tl.constexpr):
    """Code x block scale / 2^7, which is exact in both dtypes. Eight columns come in the order 0 4 1 5 2 6 3 7."""
    upper = words >> 8
    even = tl.join(_e2m1_pair(words, 0, dtype), _e2m1_pair(upper, 0, dtype))
    odd = tl.join(_e2m1_pair(words, 1, dtype), _e2m1_pair(upper, 1, dtype))
    codes = _halves(tl.join(even, odd), dtype)
    if dtype == tl.bfloat16:
        scales = (_e4m3_over_256(scale_codes).to(tl.float32) * 2.0**127).to(dtype)
    else:
        scales = _e4m3_over_256(scale_codes) * 2.0**15
    groups = codes.reshape(scales.shape[0], scales.shape[1], 16) * scales[:, :, None]
    return groups.reshape(scales.shape[0], scales.shape[1] * 16)


@triton.jit
def _fp8_tile(codes, dtype: tl.constexpr):
    """Value / 2^8, which is exact in both dtypes."""
    if dtype == tl.bfloat16:  # seeeemmm -> s0000eee emmm0000, which is value / 2^120
        shifted = codes.to(tl.int8).to(tl.int16) << 4
        tile = (shifted & ~0x7800).to(dtype, bitcast=True) * 2.0**112
    else:
        tile = _e4m3_over_256(codes)
    return tile


@triton.jit
def _load_tile(starts, step, length, WIDTH: tl.constexpr, IS_RAGGED: tl.constexpr):
    """The step's `WIDTH` items of some rows of this length, with zeros past their ends."""
    item = step * WIDTH + tl.arange(0, WIDTH)[None, :]
    if IS_RAGGED:
        tile = tl.load(starts + item, mask=item < length, other=0)
    else:
        tile = tl.load(starts + item)
    return tile


@triton.jit
def add_step(
    total,
    x,
    weight,
    block_scales,
    step,
    columns,
    weight_width,
    scales_width,
    COLUMNS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
):
    """total (rows, tokens) plus the products over the step's columns. The pointers are to the starts of rows.

    `weight` is NVFP4 as int32, FP8 as bytes, or in the dtype of x.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    inputs = _load_tile(x, step, columns, COLUMNS, IS_RAGGED)
    if block_scales is None:
        tile = _load_tile(weight, step, weight_width, COLUMNS, IS_RAGGED)
        if tile.dtype == tl.uint8:
            tile = _fp8_tile(tile, dtype)
    else:
        words = _load_tile(weight, step, weight_width, COLUMNS // 8, IS_RAGGED)
        scale_codes = _load_tile(block_scales, step, scales_width, COLUMNS // 16, IS_RAGGED)
        tile = _nvfp4_tile(words, scale_codes, dtype)
        # The inputs are fewer than the weights, so it is they that change their order.
        tokens: tl.constexpr = inputs.shape[0]
        inputs = inputs.reshape(tokens, COLUMNS // 8, 2, 4).permute(0, 1, 3, 2).reshape(tokens, COLUMNS)
    return tl.dot(tile, inputs.T, total)


@triton.jit(do_not_specialize=["tokens", "steps_a_part"])
def multiply_kernel(
    x,
    weight,
    block_scales,
    parts,
    tokens,
    rows,
    columns,
    weight_width,
    scales_width,
    steps_a_part,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
):
    """Some rows of one of `parts` (parts, tokens, rows): the sums over that part's columns, without the last scale."""
    part = tl.program_id(1)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.arange(0, TOKENS)
    # Rows and tokens past the end repeat the last one, so that the loop needs no mask for them.
    read_row = tl.minimum(row, rows - 1).to(tl.int64)
    x += tl.minimum(token, tokens - 1)[:, None] * columns
    weight += read_row * weight_width
    if block_scales is not None:
        block_scales += read_row * scales_width

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    first_step = part * steps_a_part
    for step in range(first_step, tl.minimum(first_step + steps_a_part, tl.cdiv(columns, COLUMNS))):
        total = add_step(total, x, weight, block_scales, step, columns, weight_width, scales_width, COLUMNS, IS_RAGGED)

    parts += (part * tokens + token[None, :]) * rows + row
    tl.store(parts, total, mask=(token[None, :] < tokens) & (row < rows))


@triton.jit(do_not_specialize=["count"])
def _sum_kernel(parts, scale, y, size, count, FACTOR: tl.constexpr, SUMS: tl.constexpr):
    """In a fixed order. Atomic additions would need no second launch, but would round differently in each run."""
    index = tl.program_id(0) * SUMS + tl.arange(0, SUMS)
    total = tl.zeros((SUMS,), tl.float32)
    for part in tl.range(count, loop_unroll_factor=4):
        total += tl.load(parts + part * size + index, mask=index < size, other=0.0)
    tl.store(y + index, total * (tl.load(scale).to(tl.float32) * FACTOR), mask=index < size)


@triton.jit
def _decode_fp8_kernel(weight, scale, matrix, size, WEIGHTS: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * WEIGHTS + tl.arange(0, WEIGHTS)
    values = _e4m3_over_256(tl.load(weight + index, mask=index < size)).to(tl.float32)
    tl.store(matrix + index, values * (tl.load(scale).to(tl.float32) * 2.0**8), mask=index < size)


@triton.jit
def _decode_nvfp4_kernel(words, block_scales, scale, matrix, size, WEIGHTS: tl.constexpr):
    word = tl.program_id(0).to(tl.int64) * (WEIGHTS // 8) + tl.arange(0, WEIGHTS // 8)[:, None]
    nibble = tl.arange(0, 8)[None, :]
    is_word = word < size // 8
    on_top = (tl.load(words + word, mask=is_word) >> (4 * nibble)).to(tl.int16) << 12
    codes = ((on_top >> 3) & ~0x71FF).to(tl.float16, bitcast=True).to(tl.float32)  # over 2^14
    scales = _e4m3_over_256(tl.load(block_scales + word // 2, mask=is_word)).to(tl.float32)
    scales *= tl.load(scale).to(tl.float32) * 2.0 ** (8 + 14)
    tl.store(matrix + word * 8 + nibble, codes * scales, mask=is_word)


def _tiles(size: int, tile_size: int) -> int:
    return (size + tile_size - 1) // tile_size


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(dtype)


def multiply(x: Tensor, weight: Tensor, scale: Tensor, scale_2: Tensor | None, tiling: Tiling = TILING) -> Tensor:
    """x (tokens, columns) @ matrix.T, for 1 to `MOST_TOKENS` tokens in bfloat16 or float16. Sums are in float32."""
    tokens, columns = x.shape
    rows = len(weight)
    is_fp8 = scale_2 is None
    stored = _as(torch.uint8 if is_fp8 else torch.int32, weight)
    tile_columns = tiling.columns(is_nvfp4=not is_fp8)
    row_tiles = _tiles(rows, tiling.rows)
    steps = _tiles(columns, tile_columns)
    steps_a_part = _tiles(steps, _tiles(tiling.programs, row_tiles))
    count = _tiles(steps, steps_a_part)

    parts = x.new_empty(count, tokens, rows, dtype=torch.float32)
    y = x.new_empty(tokens, rows)
    with torch.cuda.device(x.device.index):  # Triton launches on the current device
        multiply_kernel[(row_tiles, count)](
            x.contiguous(),
            stored,
            None if is_fp8 else _as(torch.uint8, scale),
            parts,
            tokens,
            rows,
            columns,
            stored.shape[1],
            0 if is_fp8 else scale.shape[1],
            steps_a_part,
            TOKENS=LEAST_TOKENS if tokens <= LEAST_TOKENS else MOST_TOKENS,
            ROWS=tiling.rows,
            COLUMNS=tile_columns,
            IS_RAGGED=columns % tile_columns != 0,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        _sum_kernel[(_tiles(y.numel(), SUMS_A_PROGRAM),)](
            parts,
            scale if is_fp8 else scale_2,
            y,
            y.numel(),
            count,
            FACTOR=FP8_UNIT if is_fp8 else NVFP4_UNIT,
            SUMS=SUMS_A_PROGRAM,
        )
    return y


def decode(weight: Tensor, scale: Tensor, scale_2: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The matrix (rows, columns), with the very bits that `packed_torch` gives it."""
    rows, row_bytes = weight.shape
    matrix = weight.new_empty(rows, row_bytes if scale_2 is None else 2 * row_bytes, dtype=dtype)
    grid = (_tiles(matrix.numel(), WEIGHTS_A_PROGRAM),)
    with torch.cuda.device(weight.device.index):
        if scale_2 is None:
            _decode_fp8_kernel[grid](_as(torch.uint8, weight), scale, matrix, matrix.numel(), WEIGHTS=WEIGHTS_A_PROGRAM)
        else:
            words = _as(torch.int32, weight)
            block_scales = _as(torch.uint8, scale)
            _decode_nvfp4_kernel[grid](words, block_scales, scale_2, matrix, matrix.numel(), WEIGHTS=WEIGHTS_A_PROGRAM)
    return matrix
