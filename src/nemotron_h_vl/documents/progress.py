"""Tell a caller how far the model is within a page, which takes minutes on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import StoppingCriteria


class Progress(NamedTuple):
    """First the vision encoder's layers, for all pages of a batch. Then the tokens, whose total is not known."""

    stage: Literal["encoding", "writing"]
    done: int
    total: int | None = None

    def __str__(self) -> str:
        if self.total is None:
            return f"{self.stage}, token {self.done:,}"
        return f"{self.stage}, {self.done / self.total:.0%}"


Listener = Callable[[Progress], None]


@contextmanager
def reporting_layers(layers: nn.Module, pages: int, listener: Listener) -> Iterator[None]:
    """Each page passes through each child of `layers` once."""
    children = list(layers.children())
    total = pages * len(children)
    done = 0

    def report(*_: object) -> None:
        nonlocal done
        done += 1
        listener(Progress("encoding", done, total))

    listener(Progress("encoding", 0, total))
    with ExitStack() as hooks:
        for layer in children:
            hooks.enter_context(layer.register_forward_hook(report))
        yield


class TokenCounter(StoppingCriteria):
    """Never stops `generate`. Unlike a streamer, it does not make the host wait for a GPU."""

    def __init__(self, prompt_length: int, listener: Listener) -> None:
        self._prompt_length = prompt_length
        self._listener = listener
        self._no_stop: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self._listener(Progress("writing", input_ids.shape[1] - self._prompt_length))
        if self._no_stop is None:
            self._no_stop = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        return self._no_stop
