"""Several samples in one row, in any of the ways that transformers' and TRL's collators mark them."""

from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor


class PackingArguments(TypedDict, total=False):
    position_ids: Tensor | None
    seq_idx: Tensor | None
    cu_seq_lens_q: Tensor | None
    cu_seq_lens_k: Tensor | None
    max_length_q: int | None  # these two follow from the others
    max_length_k: int | None


def number_samples(restarts: Tensor) -> Tensor:
    """Whether a sample begins at each position but the first (batch, length - 1) -> int32, as the kernels take it."""
    return F.pad(restarts, (1, 0)).cumsum(dim=1, dtype=torch.int32)


def find_samples(shape: tuple[int, int], is_padded: bool, packing: PackingArguments) -> Tensor | None:
    """Each position's sample (batch, length), counted from 0 in every row; None if no row has more than one."""
    for name in packing:
        if name not in PackingArguments.__annotations__:
            raise TypeError(f"forward() got an unexpected keyword argument {name!r}.")
    if shape[1] < 2:
        return None
    restarts = _restarts_by_argument(shape, is_padded, packing)
    if not restarts:
        return None
    first, *others = restarts.values()
    if not all(torch.equal(first, other.to(first.device)) for other in others):
        raise ValueError(f"{' and '.join(restarts)} mark different samples. Pass those of one collator, or only one.")
    return number_samples(first) if first.any() else None


def _restarts_by_argument(shape: tuple[int, int], is_padded: bool, packing: PackingArguments) -> dict[str, Tensor]:
    restarts = {}
    position_ids = packing.get("position_ids")
    # With padding, a restart of the positions is only `generate`'s way of numbering it.
    if position_ids is not None and not is_padded:
        falls = _per_position("position_ids", position_ids, shape).diff() <= 0
        if falls.any():  # positions that merely count up say nothing
            restarts["position_ids"] = falls

    seq_idx = packing.get("seq_idx")
    if seq_idx is not None:
        restarts["seq_idx"] = _per_position("seq_idx", seq_idx, shape).diff() != 0

    for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        bounds = packing.get(name)
        if isinstance(bounds, Tensor):
            restarts[name] = _restarts_at(name, bounds, shape)
        elif bounds is not None:
            raise TypeError(f"{name} must be a tensor, not {type(bounds).__name__}.")
    return restarts


def _restarts_at(name: str, bounds: Tensor, shape: tuple[int, int]) -> Tensor:
    """`bounds` count the positions of all rows, laid end to end."""
    total = shape[0] * shape[1]
    if bounds.ndim != 1 or bounds[0] != 0 or bounds[-1] != total or (bounds.diff() < 0).any():
        raise ValueError(f"{name} must rise from 0 to the input's {total} positions, not be {bounds}.")
    is_bound = torch.isin(torch.arange(total, device=bounds.device), bounds)
    return is_bound.view(shape)[:, 1:]


def _per_position(name: str, values: Tensor, shape: tuple[int, int]) -> Tensor:
    if values.shape not in (shape, (1, shape[1])):
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but the input has {shape} positions.")
    return values.expand(shape)
