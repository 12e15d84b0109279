"""A preallocated cache for a decoder without position encoding, which stores only each row's live positions."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from nemotron_h_vl.layers.padding import Span

MIN_SPARE_POSITIONS = 512
Redo = Callable[[int], None]  # takes a recurrent layer through the first so many positions of a call again


class LayerCache:
    """One layer's tensors, batch first, allocated by its first call on its own device and then updated in place.

    While autograd records, they are replaced instead, since the backward pass needs the earlier values.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.redos: list[Redo] | None = None  # a list asks a recurrent layer to add its own

    def store(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            if name not in self.tensors or torch.is_grad_enabled():
                self.tensors[name] = tensor
            elif tensor is not self.tensors[name]:
                self.tensors[name].copy_(tensor)

    def append(self, name: str, new: Tensor, span: Span) -> Tensor:
        """Write keys or values (batch, heads, width, size) after each row's live ones, and return the buffer.

        Padding is written too. It lies past the row's live length, so the next call overwrites it.
        """
        buffer = self.tensors.get(name, new[:, :, :0])
        if buffer.shape[2] < span.end:
            capacity = span.end + max(MIN_SPARE_POSITIONS, span.end // 8)
            buffer = F.pad(buffer, (0, 0, 0, capacity - buffer.shape[2]))
        elif torch.is_grad_enabled():
            buffer = buffer.clone()
        if span.row_starts is None:
            buffer[:, :, span.end - span.width : span.end] = new
        else:
            positions = span.row_starts.to(new.device)
            if span.width > 1:
                positions = positions + torch.arange(span.width, device=new.device)
            buffer.scatter_(2, positions[:, None, :, None].expand_as(new), new)
        self.tensors[name] = buffer
        return buffer

    def select_rows(self, rows: Tensor, in_place: bool) -> None:
        for name, tensor in self.tensors.items():
            selected = tensor[rows.to(tensor.device)]
            self.tensors[name] = tensor.copy_(selected) if in_place else selected


class LiveCache(Cache):
    """Masked positions are counted, but not stored."""

    _is_user_defined = False  # transformers' mark on a cache that was passed to `generate`

    def __init__(self, depth: int) -> None:
        super().__init__(layers=[])
        self.layers: list[LayerCache] = [LayerCache() for _ in range(depth)]  # type: ignore[assignment]
        self.reset()

    def reset(self) -> None:
        self.positions_seen = 0
        self.live_lengths: list[int] = []
        for layer in self.layers:
            layer.tensors = {}

    def starts(self, batch: int) -> list[int]:
        """Each row's live length, for a call that continues a batch of this size."""
        if self.live_lengths and len(self.live_lengths) != batch:
            raise ValueError(
                f"The cache holds {len(self.live_lengths)} rows, but the input has {batch}. Choose its rows with "
                "cache.batch_select_indices or cache.batch_repeat_interleave."
            )
        return self.live_lengths or [0] * batch

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The caller's positions, masked ones included: `generate` slices its input by this."""
        return self.positions_seen

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.live_lengths:
            self._select_rows(torch.as_tensor(indices))

    def _select_rows(self, rows: Tensor, in_place: bool = False) -> None:
        self.live_lengths = torch.tensor(self.live_lengths)[rows.cpu()].tolist()
        for layer in self.layers:
            layer.select_rows(rows, in_place)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.live_lengths)).repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        return len(self.live_lengths) or -1

    @property
    def is_initialized(self) -> bool:
        return self.positions_seen > 0

    @property
    def is_compileable(self) -> bool:
        return False


def given_cache(past_key_values: Any, cache: Any, kind: str) -> Any:
    """The cache that a caller passed under either of its names. `kind` is the name of its class."""
    if past_key_values is not None and cache is not None:
        raise ValueError("`past_key_values` and `cache` are two names for one argument. Pass only one.")
    given = past_key_values if cache is None else cache
    # By name: remote code and the installed package each have their own copy of the class.
    if given is not None and kind not in (each.__name__ for each in type(given).__mro__):
        raise TypeError(
            f"This model keeps its state in a {kind}, not a {type(given).__name__}. Pass the cache that an earlier "
            "call returned, or none."
        )
    return given
