"""Several samples in one row, in any of the ways that transformers' and TRL's collators mark them."""

from typing import Any

import torch
from torch import Tensor

from nemotron_h_vl.layers.padding import number_samples

PACKING_ARGUMENTS = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def find_samples(
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,  # these two follow from the others
    max_length_k: int | None = None,
    **unknown: Any,
) -> Tensor | None:
    """Each position's sample (batch, length), counted from 0 in every row; None if no row has more than one."""
    if unknown:
        raise TypeError(f"forward() got an unexpected keyword argument {next(iter(unknown))!r}.")
    given = inputs_embeds if input_ids is None else input_ids
    if given is None or given.ndim < 2 or given.shape[1] < 2:
        return None
    batch, length = shape = len(given), given.shape[1]
    restarts = {}
    # With padding, a restart of the positions is only `generate`'s way of numbering it.
    if position_ids is not None and (attention_mask is None or attention_mask[:, -length:].all()):
        restarts["position_ids"] = _per_position("position_ids", position_ids, shape).diff() <= 0
    if seq_idx is not None:
        restarts["seq_idx"] = _per_position("seq_idx", seq_idx, shape).diff() != 0
    for name, bounds in (("cu_seq_lens_q", cu_seq_lens_q), ("cu_seq_lens_k", cu_seq_lens_k)):
        if bounds is None:
            continue
        if bounds.ndim != 1 or bounds[0] != 0 or bounds[-1] != batch * length or (bounds.diff() < 0).any():
            raise ValueError(f"{name} must rise from 0 to the input's {batch * length} positions, not be {bounds}.")
        restarts[name] = torch.isin(torch.arange(batch * length, device=bounds.device), bounds).view(shape)[:, 1:]
    # Positions that merely count up say nothing.
    marked = {name: each for name, each in restarts.items() if name != "position_ids" or each.any()}
    if not marked:
        return None
    first, *others = marked.values()
    if not all(torch.equal(first, other.to(first.device)) for other in others):
        raise ValueError(f"{' and '.join(marked)} mark different samples. Pass those of one collator, or only one.")
    return number_samples(first) if first.any() else None


def _per_position(name: str, values: Tensor, shape: tuple[int, int]) -> Tensor:
    if values.shape not in (shape, (1, shape[1])):
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but the input has {tuple(shape)} positions.")
    return values.expand(shape)
