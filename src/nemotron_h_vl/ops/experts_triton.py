"""The routed experts of a decoding step in Triton. Importing this module needs Triton.

The choice of experts never reaches the host, so the launches can be captured in a CUDA graph. A program finds its
expert's matrix in a table of addresses. The matrices therefore stay the separate tensors that the checkpoint has.
"""

import torch
from torch import Tensor

from nemotron_h_vl.ops.expert_tables import ExpertTable
from nemotron_h_vl.ops.packed_torch import GROUP
from nemotron_h_vl.ops.packed_triton import FP8_UNIT, LEAST_TOKENS, NVFP4_UNIT, add_step

# transformers refuses a checkpoint whose files import a missing package, unless they do so inside `try`.
try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError(f"The experts' kernels need Triton: {error}") from error

MOST_TOKENS = 32  # that share one reading of an expert
# So few rows a program that six of Nano Omni's experts give each of an H100's SMs two or three, with whole rows.
ROWS = 32
WARPS = 2
STAGES = 4
COLUMNS_A_STEP = {"plain": 128, "FP8": 256, "NVFP4": 256}
UNITS = {"plain": 1.0, "FP8": FP8_UNIT, "NVFP4": NVFP4_UNIT}
COLUMNS_A_SCALE = tl.constexpr(GROUP)


@triton.jit
def _score_kernel(x, gate, scores, EXPERTS: tl.constexpr, COLUMNS: tl.constexpr, PADDED: tl.constexpr):
    expert = tl.program_id(0)
    token = tl.program_id(1)
    column = tl.arange(0, PADDED)
    inputs = tl.load(x + token * COLUMNS + column, mask=column < COLUMNS, other=0.0).to(tl.float32)
    row = tl.load(gate + expert * COLUMNS + column, mask=column < COLUMNS, other=0.0).to(tl.float32)
    tl.store(scores + token * EXPERTS + expert, tl.sigmoid(tl.sum(inputs * row)))


@triton.jit
def _choose_kernel(
    scores,
    bias,
    chosen,
    weights,
    factor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    NORMALIZES: tl.constexpr,
):
    token = tl.program_id(0)
    expert = tl.arange(0, PADDED_EXPERTS)
    slot = tl.arange(0, PADDED_COUNT)
    own_scores = tl.load(scores + token * EXPERTS + expert, mask=expert < EXPERTS, other=0.0)
    # A NaN counts as 0 here, so that the choice is always of distinct experts that exist.
    keys = tl.where(own_scores >= 0, own_scores, 0.0) + tl.load(bias + expert, mask=expert < EXPERTS, other=0.0)
    keys = tl.where(expert < EXPERTS, keys, -float("inf"))

    indices = tl.zeros((PADDED_COUNT,), tl.int32)
    shares = tl.zeros((PADDED_COUNT,), tl.float32)
    for place in range(COUNT):
        best = tl.argmax(keys, 0)
        indices = tl.where(slot == place, best, indices)
        shares = tl.where(slot == place, tl.sum(tl.where(expert == best, own_scores, 0.0)), shares)
        keys = tl.where(expert == best, -float("inf"), keys)
    if NORMALIZES:
        shares /= tl.sum(shares) + 1e-20
    tl.store(chosen + token * COUNT + slot, tl.minimum(indices, EXPERTS - 1), mask=slot < COUNT)
    tl.store(weights + token * COUNT + slot, shares * factor, mask=slot < COUNT)


@triton.jit
def _start_of(addresses, expert, dtype: tl.constexpr):
    return tl.multiple_of(tl.load(addresses + expert).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["tokens"])
def multiply_kernel(
    x,
    chosen,
    weights,
    addresses,
    scale_addresses,
    factors,
    y,
    tokens,
    rows,
    UNIT: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Some rows of y (tokens, COUNT, rows), for one token's choice and for the like choices of its tile of tokens.

    Without `weights` this is the up projection, squared ReLU included. With them it is the weighted down projection.
    """
    own_token = tl.program_id(1) // COUNT
    expert = tl.load(chosen + tl.program_id(1))
    token = own_token // TOKENS * TOKENS + tl.arange(0, TOKENS)
    slot = tl.arange(0, PADDED_COUNT)[None, :]
    is_choice = (token[:, None] < tokens) & (slot < COUNT)
    matches = tl.load(chosen + token[:, None] * COUNT + slot, mask=is_choice, other=-1) == expert
    has_chosen = tl.max(matches.to(tl.int32), 1) > 0
    if tl.min(tl.where(has_chosen, token, tokens)) < own_token:
        return  # an earlier token's program does this work

    # Tokens and rows that have no result read those of another, so that the loop needs no mask for them.
    choice = tl.where(has_chosen, token * COUNT + tl.sum(tl.where(matches, slot, 0), 1), tl.program_id(1))
    x += (choice // COUNT if weights is None else choice)[:, None] * COLUMNS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    read_row = tl.minimum(row, rows - 1)
    block_scales = None
    if scale_addresses is not None:
        width: tl.constexpr = COLUMNS // 8
        weight = _start_of(addresses, expert, tl.int32) + read_row * width
        block_scales = _start_of(scale_addresses, expert, tl.uint8) + read_row * (COLUMNS // COLUMNS_A_SCALE)
    else:
        width: tl.constexpr = COLUMNS  # type: ignore[no-redef]
        weight = _start_of(addresses, expert, x.dtype.element_ty if factors is None else tl.uint8) + read_row * width

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range(tl.cdiv(COLUMNS, STEP)):
        total = add_step(
            total, x, weight, block_scales, step, COLUMNS, width, COLUMNS // COLUMNS_A_SCALE, STEP, COLUMNS % STEP != 0
        )
    if factors is not None:
        total *= tl.load(factors + expert) * UNIT
    if weights is None:
        total = tl.where(total < 0, 0.0, total * total)
    else:
        total *= tl.load(weights + choice)[None, :]
    tl.store(y + choice[None, :] * rows + row, total, mask=has_chosen[None, :] & (row < rows))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def route(x: Tensor, gate: Tensor, bias: Tensor, count: int, normalizes: bool, factor: float) -> tuple[Tensor, Tensor]:
    """x (tokens, columns) -> each token's `count` experts, and their weights in float32."""
    tokens, columns = x.shape
    experts = len(gate)
    scores = x.new_empty(tokens, experts, dtype=torch.float32)
    chosen = x.new_empty(tokens, count, dtype=torch.int32)
    weights = x.new_empty(tokens, count, dtype=torch.float32)
    with torch.cuda.device(x.device.index):  # Triton launches on the current device
        _score_kernel[(experts, tokens)](
            x.contiguous(), gate.contiguous(), scores, EXPERTS=experts, COLUMNS=columns, PADDED=_power_of_two(columns)
        )
        _choose_kernel[(tokens,)](
            scores,
            bias,
            chosen,
            weights,
            float(factor),
            EXPERTS=experts,
            PADDED_EXPERTS=_power_of_two(experts),
            COUNT=count,
            PADDED_COUNT=_power_of_two(count),
            NORMALIZES=normalizes,
            num_warps=1,
        )
    return chosen, weights


def mix(x: Tensor, chosen: Tensor, weights: Tensor, up: ExpertTable, down: ExpertTable) -> Tensor:
    """x (tokens, width) -> the weighted sum of down(relu(up(x))^2) over each token's experts."""
    inner = _multiply(x.contiguous(), chosen, None, up)
    return _multiply(inner, chosen, weights, down).sum(1)


def _multiply(x: Tensor, chosen: Tensor, weights: Tensor | None, table: ExpertTable) -> Tensor:
    tokens, count = chosen.shape
    y = x.new_empty(tokens, count, table.rows)
    with torch.cuda.device(x.device.index):
        multiply_kernel[((table.rows + ROWS - 1) // ROWS, tokens * count)](
            x,
            chosen,
            weights,
            table.addresses,
            table.scale_addresses,
            table.factors,
            y,
            tokens,
            table.rows,
            UNIT=UNITS[table.format],
            COUNT=count,
            PADDED_COUNT=_power_of_two(count),
            TOKENS=LEAST_TOKENS if tokens <= LEAST_TOKENS else MOST_TOKENS,
            ROWS=ROWS,
            COLUMNS=x.shape[-1],
            STEP=COLUMNS_A_STEP[table.format],
            num_warps=WARPS,
            num_stages=STAGES,
        )
    return y
