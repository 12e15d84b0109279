"""Decoding steps with fixed shapes and addresses, which a GPU replays as one CUDA graph.

A graph is captured on the cache's own tensors and ends with its call of `generate`. So it is never stale, whatever
happens to weights or adapters between calls, and the cache that the caller gets belongs to no graph.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nemotron_h_vl.layers.padding import Span

Step = Callable[[Tensor, Span, Any, bool], list[Tensor]]  # (embeddings, span, cache, every layer) -> hidden states

# torch.compile's modes without graphs of its own, which could not be part of ours.
COMPILE_MODES = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_SIDE_STREAM_LOCK = threading.Lock()


class StaticSteps:
    """Runs up to `count` steps. `compile_config` is transformers', and `capture` asks for a CUDA graph."""

    def __init__(self, count: int, compile_config: Any, capture: bool) -> None:
        self.count, self.compile_config, self.capture = count, compile_config, capture
        self.span: Span | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Step, embeds: Tensor, cache: Any, every_layer: bool) -> list[Tensor]:
        starts = cache.live_lengths
        if self.span is None or max(starts) >= self.span.end:
            self.close()
            self.span, self.embeds = Span.fixed(starts, self.count, embeds.device), embeds.clone()
            # Compiling and tuning cannot be captured, so each form of the step first runs as it is.
            self.warm_ups = [step] if self.compile_config is None else [step, _compile(step, self.compile_config)]
        self.span.move_to(starts)
        self.embeds.copy_(embeds)
        if self.graph is None:
            arguments = (self.embeds, self.span, cache, every_layer)
            if self.warm_ups:
                self.step = self.warm_ups.pop(0)
                with _side_stream(embeds.device, self.capture):
                    outputs = self.step(*arguments)
                return [output.clone() for output in outputs]
            if not self.capture:
                return [output.clone() for output in self.step(*arguments)]
            self.graph = self._capture(arguments)
        self.graph.replay()
        return [output.clone() for output in self.outputs]

    def _capture(self, arguments: tuple[Tensor, Span, Any, bool]) -> torch.cuda.CUDAGraph:
        """Not with `torch.cuda.graph`, which empties the allocator's cache and so slows the next prompt."""
        with _side_stream(self.embeds.device):
            graph, self.pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool()
            graph.capture_begin(self.pool.id, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                self.outputs = self.step(*arguments)
            finally:
                graph.capture_end()
        return graph

    def close(self) -> None:
        """The pool hands its memory back only if it is the last to go."""
        if self.graph is not None:
            self.graph = None
            del self.outputs, self.pool


@contextmanager
def static_steps_if_asked(model: Any, cache: Any, config: Any, prompt_length: int) -> Iterator[None]:
    """For one call of `generate`, with that call's `GenerationConfig`."""
    if config.cache_implementation != "static":
        yield
        return
    devices = {parameter.device for parameter in model.get_decoder().parameters()}
    obstacle = None
    if len(devices) > 1 or torch.device("meta") in devices:
        obstacle = "The language model is not on one GPU"
    elif getattr(model, "is_loaded_in_8bit", False):
        obstacle = "bitsandbytes' 8-bit layers wait for the device"
    if obstacle:
        warnings.warn(f"{obstacle}, so the steps run without a CUDA graph.", stacklevel=1)
    capture = devices.pop().type == "cuda" and not obstacle and not config.disable_compile
    compile_config = None if config.disable_compile else config.compile_config
    cache.static_steps = StaticSteps(config.max_length - prompt_length, compile_config, capture)
    try:
        yield
    finally:
        cache.static_steps.close()
        cache.static_steps = None


def _compile(step: Step, config: Any) -> Step:
    options = config.to_dict()
    mode = options.pop("mode")
    return torch.compile(step, mode=None if options["options"] else COMPILE_MODES.get(mode, mode), **options)


@functools.cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _side_stream(device: torch.device, needed: bool = True) -> Iterator[None]:
    """CUDA does not capture the default stream."""
    if not needed:
        yield
        return
    main, side = torch.cuda.current_stream(device), _stream_of(device)
    with _SIDE_STREAM_LOCK, torch.cuda.stream(side):
        side.wait_stream(main)
        yield
        main.wait_stream(side)
