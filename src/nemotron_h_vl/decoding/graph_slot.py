"""Where a model keeps its CUDA graph from one call of `generate` to the next."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from transformers import CompileConfig

from nemotron_h_vl.decoding.cuda_graph import CAPTURE_LOCK, GraphStep
from nemotron_h_vl.decoding.static_step import choose_capacity, is_step
from nemotron_h_vl.layers.stack import StackCall, run_eagerly

# A graph with up to this many times the room that a call needs is used as it is. So calls that each outgrow their
# first capacity share the larger graph.
MOST_EXCESS_CAPACITY = 4
STREAMS_IN_POOL = 32  # torch hands out a device's streams in turn
_SLOTS: "weakref.WeakSet[GraphSlot]" = weakref.WeakSet()


class GraphSlot:
    """Holds at most one graph, for one thread at a time."""

    def __init__(self) -> None:
        self.step: GraphStep | None = None
        self.captures = 0
        self.is_faulty = False  # a graph for this fingerprint has given wrong results
        self._fingerprint: object = None
        self._lock = threading.Lock()
        self._capture_stream: torch.cuda.Stream | None = None
        self._last_stream: torch.cuda.Stream | None = None
        self._reported: set[str] = set()
        with CAPTURE_LOCK:
            _SLOTS.add(self)

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """A copy or a pickle of the model starts without a graph."""
        return type(self), ()

    def report(self, obstacle: str) -> None:
        """Once for each model and cause."""
        if obstacle not in self._reported:
            self._reported.add(obstacle)
            warnings.warn(f"{obstacle}, so decoding runs without a CUDA graph, and more slowly.", stacklevel=1)

    def release(self) -> None:
        """Drop the graph and its buffers: now, or when the call that is using them ends."""
        self._fingerprint = None
        if self._lock.acquire(blocking=False):
            self.drop_step()
            self._lock.release()

    def drop_step(self) -> None:
        if self.step is not None:
            with CAPTURE_LOCK:
                self.step = None

    @contextmanager
    def hold(self, fingerprint: object, device: torch.device) -> Iterator[bool]:
        """For one call of `generate`. Gives False if another has the slot."""
        if not self._lock.acquire(blocking=False):
            yield False
            return
        try:
            self._prepare(fingerprint, device)
            yield True
        finally:
            if self._fingerprint is None:
                self.drop_step()
            self._lock.release()

    def _prepare(self, fingerprint: object, device: torch.device) -> None:
        if fingerprint != self._fingerprint:
            self.drop_step()
            self.is_faulty = False
            self._fingerprint = fingerprint
        stream = torch.cuda.current_stream(device)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)  # which may still be working on the buffers
        self._last_stream = stream
        if self.step is not None:
            self.step.span.refresh_constants()

    def capture_stream(self, device: torch.device) -> torch.cuda.Stream:
        """One that no other model uses: destroying a graph frees cuBLAS's workspace for the stream that it ran on."""
        if self._capture_stream is None or self._capture_stream.device != device:
            with CAPTURE_LOCK:
                taken = [slot._capture_stream for slot in _SLOTS if slot is not self]
                for _ in range(STREAMS_IN_POOL):
                    self._capture_stream = torch.cuda.Stream(device)
                    if self._capture_stream not in taken:
                        break
        assert self._capture_stream is not None
        return self._capture_stream


class GraphRunner:
    """Runs the steps of one call of `generate` on the graph in a slot that it holds, and anything else eagerly."""

    def __init__(self, decoder: "CapturableDecoder", width: int, compile_config: CompileConfig | None) -> None:
        self.slot = decoder.graph_slot
        self.amplifies_rounding = decoder.amplifies_rounding
        self.width = width
        self.compile_config = compile_config
        self.has_memory = True

    def __call__(self, call: StackCall) -> list[Tensor]:
        step = self.slot.step
        if step is not None and len(step.embeds) != call.layout.batch:
            step = None
            self.slot.drop_step()  # ahead of the prompt, which may need the memory
        if self.slot.is_faulty or not self.has_memory or not is_step(call, self.width):
            return run_eagerly(call)
        if step is not None and step.fits(call) and step.capacity <= MOST_EXCESS_CAPACITY * choose_capacity(call):
            return step(call)
        del step
        return self._run_on_new_graph(call)

    def _run_on_new_graph(self, call: StackCall) -> list[Tensor]:
        """The step runs both eagerly and as a replay, and the graph is kept only if they agree."""
        assert call.cache is not None
        step = self._capture(call)
        if step is None:
            return run_eagerly(call)
        if self.amplifies_rounding:
            agrees = step.repeats_direct_run(call)
            results = run_eagerly(call)
            step.copy_from(call.cache)
        else:
            step.copy_from(call.cache)
            replayed = step.results_for(call)
            results = run_eagerly(call)
            agrees = step.agrees_with(call.cache, replayed, results)
        if agrees:
            step.lend_to(call.cache)
            self.slot.step = step
        else:
            self.slot.is_faulty = True
            self.slot.report("A replayed step differed from the ordinary one (please report this)")
        return results

    def _capture(self, call: StackCall) -> GraphStep | None:
        self.slot.drop_step()  # before the next graph sets cuBLAS up on the same stream
        if self.slot.captures:
            free_unused_memory()
        try:
            step = GraphStep(call, choose_capacity(call), self.compile_config)
        except torch.OutOfMemoryError:
            self.has_memory = False
            self.slot.report("The GPU has no room for a second copy of the cache")
            return None
        step.capture(call.stack, self.slot.capture_stream(call.embeds.device))
        self.slot.captures += 1
        return step


def free_unused_memory() -> None:
    """The pool of a destroyed graph stays reserved until this."""
    with CAPTURE_LOCK:
        torch.cuda.empty_cache()


class CapturableDecoder(nn.Module):
    """A `Stack` with a slot. Moving it or training it frees the graph, which it could no longer use."""

    def step_modules(self) -> list[nn.Module]:
        """Those that `run_layers` calls."""
        raise NotImplementedError

    @property
    def amplifies_rounding(self) -> bool:
        """Whether kernels that round differently may give quite another result, as by choosing other experts."""
        return False

    @cached_property
    def graph_slot(self) -> GraphSlot:
        return GraphSlot()

    def train(self, mode: bool = True) -> Self:
        if mode:
            self.graph_slot.release()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.graph_slot.release()
        super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        return self


class HasDecoder(Protocol):
    @property
    def capturable_decoder(self) -> CapturableDecoder: ...


def slot_of(model: HasDecoder) -> GraphSlot:
    return model.capturable_decoder.graph_slot
