"""What a decoder without position encoding remembers between calls: tensors, and the length of each row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from nemotron_h_vl.layers.span import Span

MIN_SPARE_POSITIONS = 512
# These are (batch, heads, capacity, size), and a call appends to them. It overwrites any other tensor of a layer.
GROWING = ("keys", "values")


class LayerCache:
    """One layer's tensors, batch first, allocated by its first call on its own device and then updated in place.

    While autograd records, they are replaced instead, since the backward pass needs the earlier values.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def store(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            if name not in self.tensors or torch.is_grad_enabled():
                self.tensors[name] = tensor
            elif tensor is not self.tensors[name]:
                self.tensors[name].copy_(tensor)

    def append(self, name: str, new: Tensor, span: Span) -> Tensor:
        """Write keys or values (batch, heads, width, size) after each row's cached ones, and return the buffer.

        Padding is written too. It lies past the row's length, so the next call overwrites it.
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
            positions = span.positions(new.device)
            buffer.scatter_(2, positions[:, None, :, None].expand_as(new), new)
        self.tensors[name] = buffer
        return buffer

    def recurrent_tensors(self) -> list[Tensor]:
        return [tensor for name, tensor in self.tensors.items() if name not in GROWING]

    def select_rows(self, rows: Tensor) -> None:
        for name, tensor in self.tensors.items():
            self.tensors[name] = tensor[rows.to(tensor.device)]


class DecoderCache(Cache):
    """Masked positions are counted, but not stored."""

    def __init__(self, depth: int) -> None:
        super().__init__(layers=[])
        self.layers: list[LayerCache] = [LayerCache() for _ in range(depth)]  # type: ignore[assignment]
        self.reset()

    def reset(self) -> None:
        self.positions_seen = 0  # the caller's, masked ones included
        self.lengths: list[int] = []  # each row's stored positions
        # The decoder's output (batch, 1, size) at each row's last stored position, for a later call that adds none.
        self.last_output: Tensor | None = None
        self.last_layer_inputs: list[Tensor] = []  # likewise, if the latest call gave the hidden states
        self.is_midway = False  # through a call: if that is over, it has failed
        for layer in self.layers:
            layer.tensors = {}

    def starts(self, batch: int) -> list[int]:
        """Each row's length, for a call that continues a batch of this size."""
        if self.is_midway:
            raise ValueError(
                "An earlier call failed or was interrupted while it was changing this cache, or another thread is "
                "using it. Start again with an empty cache. To be able to retry a call, give it a copy.deepcopy."
            )
        if self.lengths and len(self.lengths) != batch:
            raise ValueError(
                f"The cache holds {len(self.lengths)} rows, but the input has {batch}. Choose its rows with "
                "cache.batch_select_indices or cache.batch_repeat_interleave."
            )
        return self.lengths or [0] * batch

    def begin_call(self) -> None:
        """Before the layers change their tensors."""
        self.is_midway = True

    def advance(self, positions: int, stored: Sequence[int], results: Sequence[Tensor]) -> None:
        """After a call on `positions` of the caller's, which added `stored[i]` to row i and gave these results."""
        starts = self.lengths or [0] * len(stored)
        self.positions_seen += positions
        self.lengths = [start + count for start, count in zip(starts, stored, strict=True)]
        *self.last_layer_inputs, self.last_output = [result[:, -1:].clone() for result in results]
        self.is_midway = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The caller's positions, masked ones included: `generate` slices its input by this."""
        return self.positions_seen

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def batch_select_indices(self, indices: Tensor) -> None:
        if not self.lengths:
            return
        rows = torch.as_tensor(indices)
        self.lengths = torch.tensor(self.lengths)[rows.cpu()].tolist()
        if self.last_output is not None:
            self.last_output = self.last_output[rows.to(self.last_output.device)]
        self.last_layer_inputs = [states[rows.to(states.device)] for states in self.last_layer_inputs]
        for layer in self.layers:
            layer.select_rows(rows)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.lengths)).repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        return len(self.lengths) or -1

    @property
    def is_initialized(self) -> bool:
        return self.positions_seen > 0

    @property
    def is_compileable(self) -> bool:
        return False


@contextmanager
def until_result_is_given(cache: DecoderCache | None) -> Iterator[None]:
    """After an error in the head or the loss, the cache has moved on too, and the caller would not know."""
    before = None if cache is None else cache.positions_seen
    try:
        yield
    except BaseException:
        if cache is not None and cache.positions_seen != before:
            cache.is_midway = True
        raise


Kind = TypeVar("Kind", bound=DecoderCache)


def given_cache(kind: type[Kind], past_key_values: object, cache: object) -> Kind | None:
    """The cache that a caller passed under either of its names."""
    if past_key_values is not None and cache is not None:
        raise ValueError("`past_key_values` and `cache` are two names for one argument. Pass only one.")
    given = past_key_values if cache is None else cache
    if given is None:
        return None
    # By name: remote code and the installed package each have their own copy of the class.
    if kind.__name__ not in (base.__name__ for base in type(given).__mro__):
        raise TypeError(
            f"This model keeps its state in a {kind.__name__}, not a {type(given).__name__}. Pass the cache that an "
            "earlier call returned, or none."
        )
    return cast(Kind, given)
