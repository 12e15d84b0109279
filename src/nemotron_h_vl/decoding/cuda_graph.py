"""A static step as one CUDA graph, which the host launches with a single call in place of several hundred."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nemotron_h_vl.decoding.static_step import StaticStep
from nemotron_h_vl.layers.cache import DecoderCache
from nemotron_h_vl.layers.stack import Stack, StackCall

# How far a graph's results may be from eager ones, relative to their norm. Rounding stays well within these, as the
# two split attention differently. A stale input or address does not.
TOLERANCE_IN_16_BITS = 0.1
TOLERANCE_IN_32_BITS = 0.01
# Some calls of CUDA's, such as freeing memory, spoil a capture in any other thread.
CAPTURE_LOCK = threading.RLock()


class GraphStep(StaticStep):
    graph: torch.cuda.CUDAGraph
    outputs: list[Tensor]

    def capture(self, stack: Stack, stream: torch.cuda.Stream) -> None:
        """On the buffers while they hold nothing of value. CUDA does not capture the default stream.

        Not with `torch.cuda.graph`, which runs Python's garbage collector in some releases. The graph's memory is a
        pool of its own, and no `MemPool`: in torch 2.11, destroying one during a capture aborts the process.
        """
        self.span.is_captured = True
        with CAPTURE_LOCK, _on_side_stream(stream), _without_autocast_cache():
            # Compiling, and cuBLAS's first call on a stream, cannot be captured.
            super().run(stack)
            if self.compiled is not None:
                super().run(stack)
            self.graph = torch.cuda.CUDAGraph()
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.outputs = super().run(stack)
            finally:
                self.graph.capture_end()

    def run(self, stack: Stack) -> list[Tensor]:
        self.replay()
        return self.outputs

    def replay(self) -> None:
        self.graph.replay()

    def agrees_with(self, cache: DecoderCache, results: list[Tensor], eager_results: list[Tensor]) -> bool:
        """After one step here, and the same step eagerly on that cache: the results, and the recurrent states."""
        pairs = list(zip(results, eager_results, strict=True))
        for own, given in zip(self.buffers.layers, cache.layers, strict=True):
            pairs += zip(own.recurrent_tensors(), given.recurrent_tensors(), strict=True)
        return self._are_close(pairs)

    def repeats_direct_run(self, call: StackCall) -> bool:
        """Whether a replay gives what the same kernels give outside the graph. The call's cache is left alone."""
        assert call.cache is not None
        self.copy_from(call.cache)
        replayed = self.results_for(call)
        self.copy_from(call.cache)
        direct = [output[:, -call.keep :] for output in super().run(call.stack)]
        return self._are_close(list(zip(replayed, direct, strict=True)))

    def _are_close(self, pairs: list[tuple[Tensor, Tensor]]) -> bool:
        is_narrow = self.embeds.itemsize < 4 or torch.is_autocast_enabled("cuda")
        tolerance = TOLERANCE_IN_16_BITS if is_narrow else TOLERANCE_IN_32_BITS
        return bool(torch.stack([_is_close(got, want, tolerance) for got, want in pairs]).all())


def _is_close(got: Tensor, want: Tensor, tolerance: float) -> Tensor:
    """Where the eager step overflows, the graph is not to blame."""
    counts = want.isfinite()
    error: Tensor = (got.float() - want).where(counts, 0).norm()
    size: Tensor = want.float().where(counts, 0).norm()
    return error <= tolerance * size


@contextmanager
def _on_side_stream(side: torch.cuda.Stream) -> Iterator[None]:
    main = torch.cuda.current_stream(side.device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """autocast frees its casts of the weights when its block ends, and the graph would go on reading them."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
