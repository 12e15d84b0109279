"""A decoding step with fixed shapes and addresses: what torch.compile needs, and what a CUDA graph replays."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers import CompileConfig

from nemotron_h_vl.layers.cache import GROWING, MIN_SPARE_POSITIONS, DecoderCache
from nemotron_h_vl.layers.span import Constants, Span
from nemotron_h_vl.layers.stack import Stack, StackCall, run_eagerly

# Keys and values get room for a power of two of positions. Short sequences share one size, so that they share a step.
MIN_POSITIONS_IN_BATCH = 4096
MIN_POSITIONS_IN_ROW = 256
# torch.compile's modes without graphs of its own, which could not be part of ours.
COMPILE_MODES = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class StaticSpan(Span):
    """One span for many steps. They differ only in the values of `row_starts`."""

    row_starts: Tensor

    def __init__(self, batch: int, width: int, capacity: int, device: torch.device) -> None:
        super().__init__([0] * batch, [width] * batch, width, device)
        self.end = capacity
        self.row_starts = torch.zeros(batch, 1, dtype=torch.long, device=device)
        self._constants: dict[Hashable, tuple[Any, ...]] = {}
        self._makers: dict[Hashable, Callable[[], tuple[Any, ...]]] = {}

    @property
    def is_static(self) -> bool:
        return True

    def move_to(self, starts: Sequence[int]) -> None:
        """In decoding, every row moves alike. That takes no copy from the host, which could wait for the device."""
        shifts = {new - old for new, old in zip(starts, self.starts, strict=True)}
        if len(shifts) == 1:
            self.row_starts.add_(shifts.pop())
        else:
            self.row_starts.copy_(torch.tensor(starts)[:, None])
        self.starts = starts

    def constants(self, key: Hashable, make: Callable[[], Constants]) -> Constants:
        if key not in self._constants:
            self._constants[key] = make()
            self._makers[key] = make
        return cast(Constants, self._constants[key])

    def refresh_constants(self) -> None:
        """In place, after the weights that they come from may have changed."""
        for key, make in self._makers.items():
            for old, new in zip(self._constants[key], make(), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():  # or it is the weight itself
                    old.copy_(new)


class StaticStep:
    """Owns the step's input and a buffer for each tensor of the cache, and lends those to the caller's cache."""

    def __init__(self, call: StackCall, capacity: int, compile_config: CompileConfig | None) -> None:
        assert call.cache is not None
        self.every_layer = call.every_layer
        self.embeds = torch.zeros_like(call.embeds, memory_format=torch.contiguous_format)
        self.span = StaticSpan(call.layout.batch, call.layout.length, capacity, call.embeds.device)
        self.buffers = call.stack.new_cache()
        for own, given in zip(self.buffers.layers, call.cache.layers, strict=True):
            own.tensors = {name: _make_buffer(name, tensor, capacity) for name, tensor in given.tensors.items()}
        self.compiled = None if compile_config is None else _compile(compile_config)
        self.has_run = False

    @property
    def capacity(self) -> int:
        return self.span.end

    def fits(self, call: StackCall) -> bool:
        has_same_input = self.embeds.shape == call.embeds.shape and self.embeds.dtype == call.embeds.dtype
        return has_same_input and self.every_layer == call.every_layer and positions_needed(call) <= self.capacity

    def __call__(self, call: StackCall) -> list[Tensor]:
        """As a `Runner`."""
        assert call.cache is not None
        call.cache.begin_call()
        self.copy_from(call.cache)
        self.lend_to(call.cache)
        results = self.results_for(call)
        call.cache.advance(self.span.width, [self.span.width] * call.layout.batch, results)
        return results

    def results_for(self, call: StackCall) -> list[Tensor]:
        """Run on the buffers, whatever the call's cache holds."""
        self.span.move_to(call.layout.cached_lengths)
        self.embeds.copy_(call.embeds)
        return [output[:, -call.keep :].clone() for output in self.run(call.stack)]

    def run(self, stack: Stack) -> list[Tensor]:
        # The first run makes the constants, which does not compile.
        run_layers = self.compiled if self.compiled is not None and self.has_run else _run_layers
        self.has_run = True
        return run_layers(stack, self.embeds, self.span, self.buffers, self.every_layer)

    def copy_from(self, cache: DecoderCache) -> None:
        """Those of its tensors that are not the buffers already: at first, and after beams have changed places."""
        for own, given in zip(self.buffers.layers, cache.layers, strict=True):
            for name, buffer in own.tensors.items():
                tensor = given.tensors[name]
                if tensor is buffer:
                    continue
                if name in GROWING:
                    used = max(cache.lengths)
                    buffer[:, :, :used] = tensor[:, :, :used]
                    buffer[:, :, used:] = 0  # even a masked NaN of an earlier call would spread
                else:
                    buffer.copy_(tensor)

    def lend_to(self, cache: DecoderCache) -> None:
        for own, given in zip(self.buffers.layers, cache.layers, strict=True):
            given.tensors.update(own.tensors)

    def take_back_from(self, cache: DecoderCache) -> None:
        """The cache gets copies in place of the buffers, so that later steps leave it alone."""
        for own, given in zip(self.buffers.layers, cache.layers, strict=True):
            for name, tensor in given.tensors.items():
                if tensor is not own.tensors[name]:
                    continue
                if name in GROWING:
                    tensor = tensor[:, :, : max(cache.lengths) + MIN_SPARE_POSITIONS]
                given.tensors[name] = tensor.clone(memory_format=torch.contiguous_format)


class StaticRunner:
    """Runs the steps of one call of `generate` statically but without a graph, and anything else eagerly."""

    def __init__(self, width: int, most_new_tokens: int, compile_config: CompileConfig | None) -> None:
        self.width = width
        self.most_new_tokens = most_new_tokens
        self.compile_config = compile_config
        self.step: StaticStep | None = None

    def __call__(self, call: StackCall) -> list[Tensor]:
        if not is_step(call, self.width):
            return run_eagerly(call)
        if self.step is None or not self.step.fits(call):
            # Without flash, attention reads the whole capacity. So it is no larger than this call can use.
            capacity = min(choose_capacity(call), positions_needed(call) + self.most_new_tokens)
            self.step = StaticStep(call, capacity, self.compile_config)
        return self.step(call)


def is_step(call: StackCall, width: int) -> bool:
    """Whether the call adds `width` unmasked positions to each row of a cache, and asks only for their outputs."""
    layout = call.layout
    if call.cache is None or not any(layout.cached_lengths):
        return False
    needs_replays = call.replays is not None and any(layer.recurrent_tensors() for layer in call.cache.layers)
    return layout.length == width and layout.unmasked is None and call.attentions is None and not needs_replays


def positions_needed(call: StackCall) -> int:
    return max(call.layout.cached_lengths) + call.layout.length


def choose_capacity(call: StackCall) -> int:
    """Memory follows the length that is reached. So does time: flash divides the capacity among its blocks."""
    least = max(positions_needed(call), MIN_POSITIONS_IN_BATCH // call.layout.batch, MIN_POSITIONS_IN_ROW)
    return 1 << (least - 1).bit_length()


def _make_buffer(name: str, like: Tensor, capacity: int) -> Tensor:
    shape = list(like.shape)
    if name in GROWING:
        shape[2] = capacity
    return like.new_zeros(shape)


def _run_layers(stack: Stack, embeds: Tensor, span: Span, cache: DecoderCache, every_layer: bool) -> list[Tensor]:
    return stack.run_layers(embeds, span, cache, every_layer)


def _compile(config: CompileConfig) -> Callable[..., list[Tensor]]:
    options = config.to_dict()
    mode = options.pop("mode")
    if not options["options"]:  # torch takes a mode or options, not both
        options["mode"] = COMPILE_MODES.get(mode, mode)
    return torch.compile(_run_layers, **options)
