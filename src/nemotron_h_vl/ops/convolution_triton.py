"""`convolve` and `convolve_step` of `mamba_torch` in Triton, for inference without causal-conv1d.

Each is one launch. They take any sizes and strides, and are fastest where channels are adjacent in memory. Offsets
have 64 bits, and sums are in float32. There is no backward pass. Importing this module needs Triton.
"""

import torch
from torch import Tensor

# transformers refuses a checkpoint whose files import a missing package, unless they do so inside `try`.
try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError(f"The Triton convolution needs Triton: {error}") from error

# In 16 bits, a row of the tile is one cache line. It must have fewer channels than the program has threads (128):
# otherwise Triton gives the weights a layout of their own, and moves all of x to it through shared memory.
TILE_POSITIONS = 64
TILE_CHANNELS = 64
STEP_CHANNELS = 128


@triton.jit
def _load_float32(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


# The stride of `samples` is the length, too. Triton would compile again when either became 1 or a multiple of 16.
@triton.jit(do_not_specialize=["length", "samples_row_stride"])
def _convolve_kernel(
    x,
    weight,
    bias,
    history,
    samples,
    y,
    length,
    channels,
    x_row_stride,
    x_position_stride,
    x_channel_stride,
    weight_channel_stride,
    weight_tap_stride,
    bias_stride,
    history_row_stride,
    history_position_stride,
    history_channel_stride,
    samples_row_stride,
    samples_position_stride,
    TAPS: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """One tile of y (b, l, c). Each tap reads the tile of x again, shifted, and finds most of it in the cache."""
    # One axis of programs, because the others of a grid end at 65,535. Neighbours read adjacent memory.
    channel_tiles = tl.cdiv(channels, CHANNELS)
    position_tiles = tl.cdiv(length, POSITIONS)
    tile = tl.program_id(0)
    first_channel = (tile % channel_tiles).to(tl.int64) * CHANNELS
    first_position = (tile // channel_tiles % position_tiles).to(tl.int64) * POSITIONS
    row = (tile // channel_tiles // position_tiles).to(tl.int64)

    position = first_position + tl.arange(0, POSITIONS)[:, None]
    channel = first_channel + tl.arange(0, CHANNELS)[None, :]
    is_position = position < length
    is_channel = channel < channels
    x += row * x_row_stride + channel * x_channel_stride
    history += row * history_row_stride + channel * history_channel_stride
    weight += channel * weight_channel_stride
    if samples is not None:
        samples += row * samples_row_stride
        own_sample = tl.load(samples + position * samples_position_stride, mask=is_position, other=0)

    total = tl.zeros((POSITIONS, CHANNELS), tl.float32)
    for tap in tl.static_range(TAPS):
        source = position + tap - (TAPS - 1)
        is_in_x = is_position & (source >= 0)
        if samples is not None:
            sample = tl.load(samples + source * samples_position_stride, mask=is_in_x, other=0)
            is_in_x = is_in_x & (sample == own_sample)
        inputs = _load_float32(x + source * x_position_stride, is_in_x & is_channel)
        total += inputs * _load_float32(weight + tap * weight_tap_stride, is_channel)

    # Past the first positions of a row, this loop is empty.
    for early_tap in range(TAPS - 1 - first_position):
        slot = position + early_tap
        is_in_history = is_position & (slot < TAPS - 1)
        if samples is not None:
            is_in_history = is_in_history & (own_sample == 0)  # the history belongs to the first sample
        earlier = _load_float32(history + slot * history_position_stride, is_in_history & is_channel)
        total += earlier * _load_float32(weight + early_tap * weight_tap_stride, is_channel)

    if bias is not None:
        total += _load_float32(bias + channel * bias_stride, is_channel)
    y += (row * length + position) * channels + channel
    tl.store(y, total * tl.sigmoid(total), mask=is_position & is_channel)


@triton.jit
def _convolve_step_kernel(
    x,
    weight,
    bias,
    history,
    y,
    channels,
    x_row_stride,
    x_channel_stride,
    weight_channel_stride,
    weight_tap_stride,
    bias_stride,
    history_row_stride,
    history_position_stride,
    history_channel_stride,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Some channels of one row of y (b, c). No other program touches their history."""
    channel_tiles = tl.cdiv(channels, CHANNELS)
    tile = tl.program_id(0)
    first_channel = (tile % channel_tiles).to(tl.int64) * CHANNELS
    row = (tile // channel_tiles).to(tl.int64)

    tap = tl.arange(0, PADDED_TAPS).to(tl.int64)[:, None]
    channel = first_channel + tl.arange(0, CHANNELS)[None, :]
    is_channel = channel < channels
    history += row * history_row_stride + tap * history_position_stride + channel * history_channel_stride
    weight += channel * weight_channel_stride + tap * weight_tap_stride

    earlier = _load_float32(history, (tap < TAPS - 1) & is_channel)
    latest = _load_float32(x + row * x_row_stride + channel * x_channel_stride, is_channel)
    window = tl.where(tap == TAPS - 1, latest, earlier)
    taps = _load_float32(weight, (tap < TAPS) & is_channel)
    total = tl.sum(window * taps, axis=0, keep_dims=True)
    if bias is not None:
        total += _load_float32(bias + channel * bias_stride, is_channel)
    tl.store(y + row * channels + channel, total * tl.sigmoid(total), mask=is_channel)

    # A thread overwrites what another one reads, so all must have read first.
    tl.debug_barrier()
    tl.store(history - history_position_stride, window, mask=(tap > 0) & (tap < TAPS) & is_channel)


def _tiles(size: int, tile_size: int) -> int:
    return (size + tile_size - 1) // tile_size


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor, samples: Tensor | None = None) -> Tensor:
    batch, length, channels = x.shape
    y = x.new_empty(x.shape)
    bias_stride = 0 if bias is None else bias.stride(0)
    samples_strides = (0, 0) if samples is None else samples.stride()
    programs = batch * _tiles(length, TILE_POSITIONS) * _tiles(channels, TILE_CHANNELS)
    with torch.cuda.device(x.device.index):  # Triton launches on the current device
        _convolve_kernel[(programs,)](
            x,
            weight,
            bias,
            history,
            samples,
            y,
            length,
            channels,
            *x.stride(),
            *weight.stride(),
            bias_stride,
            *history.stride(),
            *samples_strides,
            TAPS=weight.shape[1],
            POSITIONS=TILE_POSITIONS,
            CHANNELS=TILE_CHANNELS,
        )
    return y


def convolve_step(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor) -> Tensor:
    batch, channels = x.shape
    taps = weight.shape[1]
    y = x.new_empty(x.shape)
    bias_stride = 0 if bias is None else bias.stride(0)
    programs = batch * _tiles(channels, STEP_CHANNELS)
    with torch.cuda.device(x.device.index):
        _convolve_step_kernel[(programs,)](
            x,
            weight,
            bias,
            history,
            y,
            channels,
            *x.stride(),
            *weight.stride(),
            bias_stride,
            *history.stride(),
            TAPS=taps,
            PADDED_TAPS=triton.next_power_of_2(taps),
            CHANNELS=STEP_CHANNELS,
        )
    return y
