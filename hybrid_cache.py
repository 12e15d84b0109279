"""What the hybrid stack remembers between calls: recurrent states, keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedConfig

from .padding import Span
from .static_steps import StaticSteps

MIN_SPARE_POSITIONS = 512
RECURRENT = ("history", "state")
Redo = Callable[[int], None]  # takes one Mamba layer through the first so many positions of a call again


class Bookmark(NamedTuple):
    """What it takes to put one row back. Keys and values need no copy: later ones only follow them."""

    live_length: int
    tensors: list[Tensor]


@dataclass
class Call:
    """What it takes to go back to any position of one call, in a batch of one row."""

    before: Bookmark
    redos: list[Redo] = field(default_factory=list)
    outputs: Sequence[Tensor] = ()  # the stack's, one for each position
    masked: int = 0  # positions, all at its start


class LayerCache:
    """One layer's tensors, batch first, allocated by its first call on its own device and then updated in place.

    While autograd records, they are replaced instead, since the backward pass needs the earlier values.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.redos: list[Redo] | None = None  # a list asks a Mamba layer to add its own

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


class NemotronHCache(Cache):
    """The cache of `forward` and `generate`. Masked positions are counted, but not stored."""

    _is_user_defined = False  # transformers' mark on a cache that was passed to `generate`

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(layers=[])
        self.layers: list[LayerCache] = [LayerCache() for _ in config.get_text_config().hybrid_override_pattern]  # type: ignore[assignment]
        self.reset()

    def reset(self) -> None:
        self.positions_seen = 0
        self.live_lengths: list[int] = []
        # The stack's output (batch, 1, size) at each row's last live position, for a later call that adds none.
        self.last_output: Tensor | None = None
        # For a row that `generate` ended early, the padding token that it wrote at the next position; otherwise -1.
        self.next_padding: Tensor | None = None
        # These two are set only while `generate` runs. The journal holds the calls that `crop` can take back.
        self.static_steps: StaticSteps | None = None
        self.journal: list[Call] | None = None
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

    def begin_call(self) -> None:
        if self.journal is not None:
            self.journal.append(call := Call(self.bookmark(0)))
            for layer in self.layers:
                layer.redos = call.redos

    def end_call(self, output: Tensor, length: int, lengths: Sequence[int]) -> None:
        """Record a call on `length` positions, `lengths[i]` of them live in row i, whose last ones gave `output`."""
        if self.journal:
            self.journal[-1].outputs, self.journal[-1].masked = output.split(1, dim=1), length - lengths[0]
            for layer in self.layers:
                layer.redos = None
        self.positions_seen += length
        self.live_lengths = [start + live for start, live in zip(self.starts(len(output)), lengths, strict=True)]
        self.last_output, self.next_padding = output[:, -1:].clone(), None

    def bookmark(self, row: int) -> Bookmark:
        return Bookmark(
            self.live_lengths[row] if self.live_lengths else 0, [tensor[row].clone() for tensor in self._overwritten()]
        )

    def rewind(self, row: int, bookmark: Bookmark) -> None:
        """The positions that the row has seen since the bookmark become masked ones."""
        self.live_lengths[row] = bookmark.live_length
        # The bookmark of an empty cache has no tensors.
        for tensor, saved in zip_longest(self._overwritten(), bookmark.tensors):
            tensor[row] = 0 if saved is None else saved

    def _overwritten(self) -> list[Tensor]:
        """The tensors whose earlier values a call destroys."""
        states = [layer.tensors.get(name) for layer in self.layers for name in RECURRENT]
        return [tensor for tensor in (*states, self.last_output) if tensor is not None]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The caller's positions, masked ones included: `generate` slices its input by this."""
        return self.positions_seen

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.last_output is None:
            return
        indices = torch.as_tensor(indices)
        self.live_lengths = torch.tensor(self.live_lengths)[indices.cpu()].tolist()
        self.last_output = self.last_output[indices.to(self.last_output.device)]
        if self.next_padding is not None:
            self.next_padding = self.next_padding[indices.to(self.next_padding.device)]
        for layer in self.layers:
            layer.select_rows(indices, in_place=self.static_steps is not None)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.live_lengths)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """Take back rejected drafts. transformers gives their number with a minus sign."""
        count, calls = -int(tokens_to_remove), self.journal or []
        if not 0 <= count <= sum(len(call.outputs) for call in calls):
            raise NotImplementedError("A recurrent state cannot be rewound. Keep a copy.deepcopy of the cache instead.")
        self.positions_seen -= count
        while count > 0:
            call = calls.pop()
            self.rewind(0, call.before)
            kept, count = len(call.outputs) - count, count - len(call.outputs)
            if kept > call.masked:
                for redo in call.redos:
                    redo(kept - call.masked)
                self.live_lengths[0] += kept - call.masked
                self.last_output = call.outputs[kept - 1].clone()
        calls.clear()

    @property
    def batch_size(self) -> int:
        return len(self.live_lengths) or -1

    @property
    def is_initialized(self) -> bool:
        return self.positions_seen > 0

    @property
    def is_compileable(self) -> bool:
        return False

    @property
    def is_croppable(self) -> bool:
        return self.journal is not None
