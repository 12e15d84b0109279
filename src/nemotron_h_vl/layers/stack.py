"""Run a decoder's layers on a batch: masked positions are moved aside, and a long input goes in slices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.cache import DecoderCache
from nemotron_h_vl.layers.compaction import Compaction
from nemotron_h_vl.layers.span import Replay, Span

# Without gradients, a larger input (batch x length) runs in slices. That bounds the memory for activations, and
# keeps the kernels' 32-bit offsets from wrapping.
TOKENS_PER_SLICE = 8192


class Stack(Protocol):
    """A decoder's layers, from embeddings to the final norm."""

    def run_layers(self, embeds: Tensor, span: Span, cache: DecoderCache | None, every_layer: bool) -> list[Tensor]:
        """The input of every layer, if asked for, and then the normalised output. Each is (batch, width, size)."""

    def new_cache(self) -> DecoderCache: ...


@dataclass(frozen=True)
class StackCall:
    stack: Stack
    embeds: Tensor  # (batch, length, size)
    layout: BatchLayout
    cache: DecoderCache | None
    keep: int  # results are wanted for so many positions, counted from the end
    every_layer: bool = False
    may_slice: bool = True
    attentions: list[Tensor] | None = None  # the layers add to these two; see `Span`
    replays: list[Replay] | None = None


# Gives the results of `Stack.run_layers` at the caller's positions, and advances the cache. `run_eagerly` is the
# ordinary one. `generate` may hand `forward` another, which replays a CUDA graph or makes the call reversible.
Runner = Callable[[StackCall], list[Tensor]]


def run_eagerly(call: StackCall) -> list[Tensor]:
    rows = Compaction(call.layout)
    if call.cache is not None:
        call.cache.begin_call()
    results = _run_in_slices(call, rows)
    if call.cache is not None:
        call.cache.advance(call.layout.length - call.layout.prefix_length, rows.lengths, results)
    return results


def _run_in_slices(call: StackCall, rows: Compaction) -> list[Tensor]:
    width = _slice_width(call, rows)
    cache = call.cache
    if cache is None and width < rows.width:
        cache = call.stack.new_cache()

    starts = list(call.layout.cached_lengths)
    results: list[Tensor] = []
    for first in range(0, rows.width, width):
        end = min(first + width, rows.width)
        lengths = [min(max(total - first, 0), width) for total in rows.lengths]
        span = Span(starts, lengths, end - first, call.embeds.device, rows.samples)
        span.attentions = call.attentions
        span.replays = call.replays
        parts = call.stack.run_layers(rows.compact(call.embeds, first, end), span, cache, call.every_layer)
        if rows.unmasked is None and span.width == call.keep == call.layout.length:
            return parts

        results = results or _blank_results(call, parts)
        for part, result in zip(parts, results, strict=True):
            rows.restore(part, first, result)
        starts = [start + length for start, length in zip(starts, lengths, strict=True)]
        del parts, part  # or they would stay through the next slice
    return results


def _slice_width(call: StackCall, rows: Compaction) -> int:
    needs_whole_rows = torch.is_grad_enabled() or call.attentions is not None or rows.samples is not None
    if needs_whole_rows or not call.may_slice:
        return rows.width
    return max(1, TOKENS_PER_SLICE // call.layout.batch)


def _blank_results(call: StackCall, parts: list[Tensor]) -> list[Tensor]:
    """What a position gets that has no unmasked one ahead of it in this call."""
    results = [part.new_zeros(call.layout.batch, call.keep, part.shape[2]) for part in parts]
    if call.cache is not None and call.cache.last_output is not None:
        results[-1][:] = call.cache.last_output
        for result, last in zip(results[:-1], call.cache.last_layer_inputs, strict=False):
            result[:] = last
    return results
